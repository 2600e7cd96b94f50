"""Optimal policy trees: treatments chosen from a reward for each."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import CRITERION_DOC
from duckopt.learners.base.treatment import TreatmentLearner
from duckopt.learners.parameters.declaration import (
    is_mapping,
    is_number,
    number,
    one_of,
    pairs_of,
    parameter,
    structure,
)
from duckopt.learners.parameters.feature_rules import with_ordered_levels
from duckopt.learners.rewards import METHODS, SOURCES, RewardEstimator
from duckopt.model.heads import TreatmentHead

if TYPE_CHECKING:
    import pyarrow as pa

    from duckopt.fit.policy.crossfit import Observed
    from duckopt.fit.runner import Runner
    from duckopt.metrics.base import Metrics
    from duckopt.predict.arrays.rows import Array
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task

_CAPS = structure(
    "a mapping from treatments to shares between 0 and 1",
    lambda value: is_mapping(value, lambda share: is_number(share) and 0 <= share <= 1),
)


@learner
class PolicyLearner(TreatmentLearner):
    """Each leaf takes the treatment with the best total reward.

    `rewards` is a list of column names, a frame or a matrix. With `treatments`, it is instead the
    one outcome that followed each row's treatment, and the rewards are estimated in memory.
    """

    task = "policy"
    roles: ClassVar[Mapping[str, bool]] = {"rewards": True}

    criterion: str = parameter("reward", one_of("reward"), CRITERION_DOC)
    ls_warmstart_criterion: str | None = parameter(
        None, one_of("reward"), "The loss that greedy starts minimise."
    )
    max_treatment_share: Any = parameter(
        None, _CAPS, "The greatest share of the training rows, by weight, that gets a treatment."
    )
    estimation_share: float = parameter(
        0.0,
        number(0, 0.9),
        "The share of rows to keep from the fit, for each leaf's ranking and standard errors.",
    )
    reward_method: str = parameter(
        "doubly_robust", METHODS, "How rewards are estimated, if `treatments` is given."
    )

    def fit(  # type: ignore[override]
        self,
        data: Any,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
        features: Sequence[str] | None = None,
        groups: Any = None,
    ) -> Self:
        """Fit to a reward per treatment, or to the `treatments` given and their outcome."""
        targets = {"rewards": rewards, "treatments": treatments}
        return self._fit(data, targets | {"groups": groups}, sample_weight, features)

    def score(  # type: ignore[override]
        self,
        data: Any,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
        criterion: str | None = None,
    ) -> float:
        """The mean reward of the prescribed treatments, negated for a minimizer."""
        targets = {"rewards": rewards, "treatments": treatments}
        return self._score(data, targets, sample_weight, criterion)

    def evaluate(  # type: ignore[override]
        self,
        data: Any,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
        by: Any = None,
    ) -> "pa.Table":
        """An Arrow table of `metric` and `value`: the policy's value, with a 95% interval."""
        return self._evaluate(
            data, {"rewards": rewards, "treatments": treatments}, sample_weight, by
        )

    def treatment_ranking(
        self,
        data: Any = None,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
    ) -> "pa.Table":
        """An Arrow table of each leaf's treatments, best first, with standard errors.

        They come from `data`, which should be rows that the fit did not see. Without it, they are
        those of the fit.
        """
        from duckopt.predict.sql.columns import TableRows
        from duckopt.report.treatment_ranking import ranking_table
        from duckopt.tasks.policy import with_rankings

        [tree], targets = self.model_.trees, {"rewards": rewards, "treatments": treatments}
        if data is not None:
            with self._measuring(data, targets, sample_weight) as metrics:
                rows = metrics.unscored
                columns = TableRows(rows.table, self.model_.features, metrics.dialect)
                tree = with_rankings(tree, rows, columns, are_held_out=True)
        return ranking_table(tree, self._head)

    @property
    def _head(self) -> TreatmentHead:
        return cast(TreatmentHead, self.model_.heads[0])

    def _estimate(self, observed: "Observed", runner: "Runner") -> "Array":
        return RewardEstimator(
            method=self.reward_method, random_state=self._seed, n_jobs=self.n_jobs
        )._estimate(observed, runner)

    def _arguments(self, targets: Mapping[str, Any]) -> dict[str, Any]:
        rewards, treatments = targets.get("rewards"), targets.get("treatments")
        arguments = super()._arguments({"rewards": rewards})
        if treatments is None:
            return arguments
        if isinstance(rewards, list | tuple) and any(isinstance(name, str) for name in rewards):
            if len(rewards) > 1:
                raise DuckoptError("With `treatments`, a policy takes one column: the outcome.")
            rewards = rewards[0]
        return {"rewards": rewards, "treatments": treatments}

    @contextmanager
    def _training(
        self,
        data: Any,
        targets: Mapping[str, Any],
        sample_weight: Any,
        features: Sequence[str] | None,
        *more: Any,
        **named: Any,
    ) -> Iterator[tuple["TrainingData", "Runner"]]:
        """The columns that given rewards were estimated from are no features."""
        opened = super()._training(data, targets, sample_weight, features, *more, **named)
        with opened as (training, runner):
            leaks = getattr(targets["rewards"], "attrs", {}).get(SOURCES, ())
            kept = [
                one for one in training.features if features is not None or one.name not in leaks
            ]
            yield dataclasses.replace(training, features=tuple(kept)), runner

    def _prepare(
        self, training: "TrainingData", runner: "Runner"
    ) -> AbstractContextManager["TrainingData"]:
        from duckopt.fit.policy.rows import with_rewards

        training = with_ordered_levels(training, self.ordered_levels)
        share, maximize = self.estimation_share, bool(self.maximizes)
        return with_rewards(training, runner, maximize, self._estimate, share, self._seed)

    def _task(self, rows: "Rows") -> "Task":
        import numpy as np

        from duckopt.tasks.policy import Policy, PolicyRows
        from duckopt.tasks.rows import label_position

        rows = cast(PolicyRows, rows)
        caps = np.ones(len(rows.head.labels))
        for label, share in pairs_of(self.max_treatment_share or {}):
            caps[label_position(rows.head.labels, label, "max_treatment_share")] = share
        if (caps < 1).all():
            raise DuckoptError(
                "max_treatment_share must leave one treatment without a cap, for the other rows."
            )
        return Policy(rows, caps)

    def _or_fitted(self, targets: Mapping[str, Any]) -> dict[str, Any]:
        """The treatments default to those of the fit, unless there is a reward for each."""
        rewards, treatments = targets.get("rewards"), targets.get("treatments")
        if treatments is None and (rewards is None or isinstance(rewards, str)):
            treatments = self._head.observed_in
        return super()._or_fitted(targets) | {"treatments": treatments}

    @contextmanager
    def _metrics(self, labelled: "TrainingData") -> Iterator["Metrics"]:
        """Rewards that have to be estimated come from the measured rows alone."""
        from duckopt.fit.policy.rows import with_estimated_rewards
        from duckopt.fit.runner import Runner
        from duckopt.metrics.treatment import refuse_unseen

        with ExitStack() as stack:
            if given := labelled.rows.targets.get("treatments"):
                refuse_unseen(self._head, labelled.rows, labelled.source.dialect)
                head = replace(self._head, observed_in=given[0].name)
                runner = stack.enter_context(Runner(self.n_jobs, show_progress=False))
                labelled = stack.enter_context(
                    with_estimated_rewards(labelled, head, self._estimate, runner)
                )
            yield stack.enter_context(super()._metrics(labelled))


@learner
class OptimalTreePolicyMinimizer(PolicyLearner):
    """Prescribes the treatments with the lowest rewards, which are thus costs.

    Examples
    --------
    >>> tree = OptimalTreePolicyMinimizer(max_depth=1, cp=0)
    >>> tree.fit([[0], [1]], rewards=[[3, 1], [1, 3]]).predict([[0], [1]]).tolist()
    [1, 0]
    """

    maximizes = False


@learner
class OptimalTreePolicyMaximizer(PolicyLearner):
    """Prescribes the treatments with the highest rewards.

    Examples
    --------
    >>> tree = OptimalTreePolicyMaximizer(max_depth=1, cp=0)
    >>> tree.fit([[0], [1]], rewards=[[3, 1], [1, 3]]).predict([[0], [1]]).tolist()
    [0, 1]
    """

    maximizes = True
