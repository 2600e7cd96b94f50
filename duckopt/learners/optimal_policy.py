"""Optimal policy trees: treatments chosen from a reward for each."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.optimal_prescription import TreatmentLearner, given_treatments
from duckopt.learners.parameters.declaration import (
    is_mapping,
    is_number,
    number,
    one_of,
    pairs_of,
    parameter,
    structure,
)
from duckopt.learners.rewards import METHODS, SOURCES, RewardEstimator
from duckopt.model.heads import TreatmentHead
from duckopt.model.model import Model

if TYPE_CHECKING:
    from duckopt.fit.optimal.candidate_tree import CandidateTree
    from duckopt.fit.optimal.encoding import Encoding
    from duckopt.fit.optimal.jobs import JobRunner
    from duckopt.fit.optimal.search import SearchResult
    from duckopt.fit.runner import Runner
    from duckopt.fit.settings import Settings
    from duckopt.metrics.base import Metrics
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.sqlgen.dialects import Dialect
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task

_CAPS = structure(
    "a mapping from treatments to shares between 0 and 1",
    lambda value: is_mapping(value, lambda share: is_number(share) and 0 <= share <= 1),
)
# Tuning may find that no split pays at a cap's toll. A cap can still need one to be of any use.
_MOST_TUNED_CP = 0.01
_HELD_OUT = "Held out to rank the treatments"


@learner
class PolicyLearner(TreatmentLearner):
    """Each leaf takes the treatment with the best total reward.

    `rewards` is a list of column names, a frame or a matrix. With `treatments`, it is instead the
    one outcome that followed each row's treatment, and the rewards are estimated in memory.
    """

    task = "policy"
    roles: ClassVar[Mapping[str, bool]] = {"rewards": True}

    criterion: str = parameter("reward", one_of("reward"), "The loss that the tree minimises.")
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

    def fit(
        self,
        data: Any,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
        features: Sequence[str] | None = None,
    ) -> Self:
        """Fit to a reward per treatment, or to the `treatments` given and their outcome."""
        targets = {"rewards": rewards, "treatments": treatments}
        return self._fit(data, targets, sample_weight, features)

    def score(
        self,
        data: Any,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
        criterion: str | None = None,
    ) -> float:
        """The mean reward of the prescribed treatments, which a minimizer wants low."""
        targets = {"rewards": rewards, "treatments": treatments}
        return self._score(data, targets, sample_weight, criterion)

    def evaluate(
        self, data: Any, rewards: Any = None, sample_weight: Any = None, *, treatments: Any = None
    ) -> Any:
        """An Arrow table of `metric` and `value`: the policy's value, with a 95% interval."""
        return self._evaluate(data, {"rewards": rewards, "treatments": treatments}, sample_weight)

    def refit_leaves(self, data: Any, *targets: Any, **arguments: Any) -> Self:
        """Keep the splits, and choose each leaf's treatment on new rows, under the same caps."""
        rewards = targets[0] if targets else arguments.get("rewards")
        arguments["treatments"] = self._treatments(rewards, arguments.get("treatments"))
        return super().refit_leaves(data, *targets, **arguments)

    def treatment_ranking(
        self,
        data: Any = None,
        rewards: Any = None,
        sample_weight: Any = None,
        *,
        treatments: Any = None,
    ) -> Any:
        """An Arrow table of each leaf's treatments, best first, with standard errors.

        They come from `data`, which should be rows that the fit did not see. Without it, they are
        those of the fit.
        """
        from duckopt.predict.sql.columns import TableRows
        from duckopt.report.treatment_ranking import ranking_table
        from duckopt.tasks.treatment_ranking import with_rankings

        [tree], targets = self.model_.trees, {"rewards": rewards, "treatments": treatments}
        if data is not None:
            with self._measuring(data, targets, sample_weight) as metrics:
                rows = metrics.unscored
                columns = TableRows(rows.table, self.model_.features, metrics.dialect)
                tree = with_rankings(tree, rows, columns, are_held_out=True)
        return ranking_table(tree, self._head)

    @property
    def _head(self) -> TreatmentHead:
        head = self.model_.heads[0]
        assert isinstance(head, TreatmentHead)
        return head

    def _treatments(self, rewards: Any, treatments: Any) -> Any:
        """The treatments given, or those of the fit unless there is a reward for each."""
        is_observed = treatments is None and (rewards is None or isinstance(rewards, str))
        return self._head.observed_in if is_observed else treatments

    def _estimator(self) -> RewardEstimator:
        return RewardEstimator(
            method=self.reward_method, random_state=self.random_state, n_jobs=self.n_jobs
        )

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
        from duckopt.fit.policy import rows as policy_rows

        with ExitStack() as stack:
            opened = super()._training(data, targets, sample_weight, features, *more, **named)
            training, runner = stack.enter_context(opened)
            if "treatments" in training.rows.targets:
                labels, [given] = (
                    given_treatments(training.rows),
                    training.rows.targets["treatments"],
                )
                head = TreatmentHead(labels.type, labels.values, bool(self.maximizes), given.name)
                runner.stage("Estimating rewards")
                estimated = policy_rows.with_estimated_rewards(training, head, self._estimator())
                training = stack.enter_context(estimated)
            else:
                training = policy_rows.with_given_rewards(training, bool(self.maximizes))
            if features is None:
                leaks = getattr(targets["rewards"], "attrs", {}).get(SOURCES, ())
                kept = tuple(one for one in training.features if one.name not in leaks)
                training = dataclasses.replace(training, features=kept)
            if self.estimation_share:
                training = policy_rows.holding_out(
                    training, self.estimation_share, self.random_state
                )
            yield training, runner

    def _task(self, rows: "Rows") -> "Task":
        import numpy as np

        from duckopt.tasks.policy import Policy, PolicyRows
        from duckopt.tasks.rows import label_position

        assert isinstance(rows, PolicyRows)
        caps = np.ones(len(rows.head.labels))
        for label, share in pairs_of(self.max_treatment_share or {}):
            caps[label_position(rows.head.labels, label, "max_treatment_share")] = share
        if (caps < 1).all():
            raise DuckoptError(
                "max_treatment_share must leave one treatment without a cap, for the other rows."
            )
        return Policy(rows, caps)

    @property
    def _is_capped(self) -> bool:
        return any(share < 1 for _, share in pairs_of(self.max_treatment_share or {}))

    def _encode(
        self, cells: Any, task: "Task", settings: "Settings", job_runner: "JobRunner"
    ) -> "Encoding":
        encoding = super()._encode(cells, task, settings, job_runner)
        if not self._is_capped:
            return encoding

        from duckopt.fit.policy.caps import with_pilot_multipliers

        return with_pilot_multipliers(encoding, settings, job_runner)

    def _fit_tree(
        self,
        training: "TrainingData",
        encoding: "Encoding",
        settings: "Settings",
        job_runner: "JobRunner",
        starts: Sequence["CandidateTree"],
    ) -> "SearchResult":
        if not self._is_capped:
            return super()._fit_tree(training, encoding, settings, job_runner, starts)

        from duckopt.fit.policy.caps import fit_capped

        if self._earlier_model() is not None:
            raise DuckoptError("warm_start cannot be combined with max_treatment_share.")
        if self.cp is None:
            settings = dataclasses.replace(settings, cp=min(settings.cp or 0.0, _MOST_TUNED_CP))
        return fit_capped(training, encoding, settings, job_runner, starts)

    def _finish(self, model: Model, training: "TrainingData", task: "Task") -> Model:
        from duckopt.fit.finalize.node_statistics import NodeStatistics
        from duckopt.fit.finalize.pruning import objective
        from duckopt.tasks.policy import PolicyRows
        from duckopt.tasks.treatment_ranking import with_rankings

        [tree], rows, summary = model.trees, training.rows, model.summary
        assert isinstance(rows, PolicyRows)
        if self._is_capped:
            from duckopt.fit.policy.caps import assign

            node_statistics = NodeStatistics(training, task)
            tree = assign(node_statistics, node_statistics.sum([tree])[0], cp=None)
            summary = replace(summary, objective=objective(tree, summary.cp))
        if held := rows.held_out:
            training = dataclasses.replace(training, rows=held)
            notes = [note for note in summary.notes if not note.startswith(_HELD_OUT)]
            summary = replace(summary, notes=(*notes, f"{_HELD_OUT}: {held.n_rows:,} rows"))
        tree = with_rankings(tree, training.rows, training.columns, are_held_out=held is not None)
        return replace(
            model, trees=(tree,), summary=replace(summary, targets={"rewards": rows.names})
        )

    @contextmanager
    def _measuring(
        self, data: Any, targets: Mapping[str, Any], sample_weight: Any
    ) -> Iterator["Metrics"]:
        """Rewards that have to be estimated come from the measured rows alone."""
        from duckopt.fit.policy.rows import with_estimated_rewards
        from duckopt.io.inputs import open_inputs
        from duckopt.metrics.treatment import refuse_unseen
        from duckopt.predict.outputs import feature_types, match_columns
        from duckopt.pushdown.training_data import WEIGHT_ROLE, TrainingData, usable_rows

        model, rewards = self.model_, targets.get("rewards")
        treatments = self._treatments(rewards, targets.get("treatments"))
        if treatments is None:
            with super()._measuring(data, targets, sample_weight) as metrics:
                yield metrics
            return
        outcomes = model.summary.targets["rewards"] if rewards is None else rewards
        roles = self._arguments({"rewards": outcomes, "treatments": treatments})
        roles[WEIGHT_ROLE] = sample_weight
        with open_inputs(match_columns(model, data), roles, feature_types(model)) as inputs:
            training = TrainingData(inputs.source, usable_rows(inputs), model.features)
            refuse_unseen(self._head, training.rows)
            head = replace(self._head, observed_in=training.rows.targets["treatments"][0].name)
            with with_estimated_rewards(training, head, self._estimator()) as training:
                yield self._metrics(training.rows, training.source.dialect)

    def _metrics(self, rows: "Rows", dialect: "Dialect") -> "Metrics":
        from duckopt.fit.policy.rows import in_order_of
        from duckopt.metrics.treatment import PolicyMetrics

        return PolicyMetrics(self.model_, in_order_of(self._head, rows), dialect)


@learner
class OptimalTreePolicyMinimizer(PolicyLearner):
    """Prescribes the treatments with the lowest rewards, which are thus costs."""

    maximizes = False


@learner
class OptimalTreePolicyMaximizer(PolicyLearner):
    """Prescribes the treatments with the highest rewards."""

    maximizes = True
