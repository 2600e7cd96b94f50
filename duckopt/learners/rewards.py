"""Estimating what every treatment would have given, from what one treatment did."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import Estimator, learner
from duckopt.learners.parameters.declaration import (
    FLAG,
    JOBS,
    SEED,
    SHARE,
    Kind,
    one_of,
    parameter,
    whole,
)
from duckopt.model.heads import TreatmentHead, label_text

if TYPE_CHECKING:
    import pandas as pd

    from duckopt.fit.policy.crossfit import Observed
    from duckopt.fit.runner import Runner
    from duckopt.predict.arrays.rows import Array

METHODS = one_of("doubly_robust", "direct_method", "inverse_propensity_weighting")
# The key in a frame's `attrs` for the columns that its rewards came from. They are no features.
SOURCES = "duckopt_reward_sources"

_CLASSIFIER = Kind(
    "json",
    "a classifier with predict_proba",
    lambda v: hasattr(v, "fit") and hasattr(v, "predict_proba"),
)
_MODEL = Kind(
    "json", "a regressor or a classifier", lambda v: hasattr(v, "fit") and hasattr(v, "predict")
)


@learner
class RewardEstimator(Estimator):
    """Builds the rewards for a policy tree. No row's reward comes from a model that saw the row.

    After a fit, `treatments_` names the columns of `propensities_` and `predicted_outcomes_`.
    Either of those is None if the method has no use for it.

    Examples
    --------
    >>> rewards = RewardEstimator().fit_predict("examples/penguins.csv", "island", "year")
    >>> list(rewards.columns)
    ['Biscoe', 'Dream', 'Torgersen']
    """

    method: str = parameter("doubly_robust", METHODS, "How outcomes and propensities combine.")
    outcome_estimator: Any = parameter(
        None, _MODEL, "Predicts the outcome, with a copy per treatment. None: gradient boosting."
    )
    propensity_estimator: Any = parameter(
        None, _CLASSIFIER, "Predicts the treatment that was given. None: a random forest."
    )
    propensity_floor: float | None = parameter(
        None, SHARE, "The least propensity. None: a twentieth of the treatment's share of rows."
    )
    n_folds: int = parameter(5, whole(2), "Each row is predicted from the other folds.")
    encode_features: bool = parameter(
        True,
        FLAG,
        "Give scikit-learn's estimators scaled numbers with no gaps. If false, a pandas frame.",
    )
    random_state: Any = parameter(0, SEED, "The seed of the folds and the default models.")
    n_jobs: int | None = parameter(None, JOBS, "Threads for the default models. None: all cores.")

    def fit_predict(
        self,
        data: Any,
        treatments: Any,
        outcomes: Any,
        sample_weight: Any = None,
        *,
        features: Sequence[str] | None = None,
        groups: Any = None,
    ) -> "pd.DataFrame":
        """A pandas frame with a row per row of the data, and a column per treatment."""
        import pandas as pd

        from duckopt.fit.policy.crossfit import observe
        from duckopt.fit.runner import Runner
        from duckopt.io.inputs import open_inputs
        from duckopt.pushdown.training_data import GROUP_ROLE, WEIGHT_ROLE, profile

        self.check_params()
        if treatments is None or outcomes is None:
            raise DuckoptError("RewardEstimator needs both the treatments and the outcomes.")
        roles = {"treatments": treatments, "outcomes": outcomes, WEIGHT_ROLE: sample_weight}
        roles[GROUP_ROLE] = None if groups is False else groups
        with open_inputs(data, roles, all_features=features is None) as inputs:
            training = profile(
                inputs, [features] if isinstance(features, str) else features, groups is None
            )
            rows = training.rows
            if rows.table is not inputs.source.table:
                raise DuckoptError(
                    "Every row gets rewards, so every row needs a treatment, an outcome and a "
                    "positive weight. Some are NULL, NaN or 0: leave those rows out first."
                )
            labels = rows.treatments()
            head = TreatmentHead(labels.type, labels.values, maximize=True)
            observed, _ = observe(rows, rows.targets["outcomes"][0], training.columns, head)
        with Runner(self.n_jobs, show_progress=False) as runner:
            rewards = self._estimate(observed, runner)
        index = data.index if isinstance(data, pd.DataFrame) else None
        frame = pd.DataFrame(rewards, index, [label_text(label) for label in head.labels])
        frame.attrs[SOURCES] = [
            t.name for ones in rows.targets.values() for t in ones if t.is_named
        ]
        return frame

    def _estimate(self, observed: "Observed", runner: "Runner") -> "Array":
        """(row, treatment): the rewards of rows that are in memory already."""
        import numpy as np

        from duckopt.fit.policy.crossfit import CrossFit
        from duckopt.predict.arrays.rows import label_array

        crossfit = CrossFit(observed, self.n_folds, self._seed, self.encode_features, runner)
        was_given = np.eye(len(observed.head.labels), dtype=bool)[observed.treatments]
        self.treatments_ = label_array(observed.head)
        self.propensities_ = self.predicted_outcomes_ = None
        rewards = np.zeros(was_given.shape)
        if self.method != "inverse_propensity_weighting":
            rewards = self.predicted_outcomes_ = crossfit.outcomes(self._outcome_model)
        if self.method != "direct_method":
            self.propensities_ = crossfit.propensities(self._propensity_model)
            floor = self.propensity_floor or np.average(was_given, 0, observed.weights) / 20
            errors = observed.outcomes[:, None] - rewards
            rewards = rewards + was_given * errors / np.maximum(self.propensities_, floor)
        return rewards

    def _outcome_model(self, n_rows: int) -> Any:
        if self.outcome_estimator is not None:
            return self.outcome_estimator

        from duckopt.learners.boosting import GradientBoostingRegressor

        # Few rows carry few trees: more would fit their noise.
        return GradientBoostingRegressor(
            n_estimators=min(max(round(1.5 * n_rows**0.5), 10), 150),
            max_depth=3 if n_rows < 2_000 else 4,
            min_samples_leaf=min(20, max(n_rows // 10, 1)),
            random_state=self._seed,
            n_jobs=self.n_jobs,
            show_progress=False,
        )

    def _propensity_model(self, n_rows: int) -> Any:
        if self.propensity_estimator is not None:
            return self.propensity_estimator

        from duckopt.learners.forest import RandomForestClassifier

        # Large leaves stabilise inverse-propensity weights.
        return RandomForestClassifier(
            n_estimators=30,
            min_samples_leaf=max(round(n_rows**0.5), 10),
            max_features=0.5,
            random_state=self._seed,
            n_jobs=self.n_jobs,
            show_progress=False,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return "treatments_" in vars(self)
