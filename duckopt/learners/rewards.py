"""Estimating what every treatment would have given, from what one treatment did."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import Estimator, learner
from duckopt.learners.optimal_prescription import given_treatments
from duckopt.learners.parameters.declaration import (
    FLAG,
    JOBS,
    SHARE,
    Kind,
    one_of,
    parameter,
    whole,
)
from duckopt.model.heads import TreatmentHead, label_text

if TYPE_CHECKING:
    from duckopt.predict.sql.columns import TableRows
    from duckopt.tasks.rows import Expression, Rows, Target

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


class Observed(NamedTuple):
    """Rows in memory: the features in Arrow, and the rest in NumPy."""

    features: Any
    # Positions among `head.labels`.
    treatments: Any
    outcomes: Any
    weights: Any
    head: TreatmentHead


def observe(
    rows: "Rows", outcome: "Target", columns: "TableRows", head: TreatmentHead, **more: "Expression"
) -> tuple[Observed, Any]:
    """Read what estimating rewards needs. Also gives an Arrow table of `more` for the same rows."""
    import pyarrow as pa

    from duckopt.predict.sql.compiler import label_place
    from duckopt.tasks.rows import number

    [treatment] = rows.targets["treatments"]
    # This refuses text and infinity.
    rows.scale(outcome)
    features = {f"x{index}": columns.column(index) for index in range(len(columns.features))}
    own = {"treatment": label_place(head, treatment.column), "outcome": number(outcome)}
    own |= {} if rows.weight is None else {"weight": rows.weight}
    query = rows.table.select(**features, **own, **more)
    table = pa.Table.from_batches(rows.batches(query, rows.n_rows))
    observed = Observed(
        table.select(list(features)).rename_columns([one.name for one in columns.features]),
        table["treatment"].to_numpy().astype(int),
        table["outcome"].to_numpy(),
        None if rows.weight is None else table["weight"].to_numpy(),
        head,
    )
    return observed, table.select(list(more))


@learner
class RewardEstimator(Estimator):
    """Builds the rewards for a policy tree. No row's reward comes from a model that saw the row.

    After a fit, `treatments_` names the columns of `propensities_` and `predicted_outcomes_`.
    Either of those is None if the method has no use for it.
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
    random_state: int = parameter(0, whole(0), "The seed of the folds and the default models.")
    n_jobs: int | None = parameter(None, JOBS, "Threads for the default models. None: all cores.")

    def fit_predict(
        self,
        data: Any,
        treatments: Any,
        outcomes: Any,
        sample_weight: Any = None,
        *,
        features: Sequence[str] | None = None,
    ) -> Any:
        """A pandas frame with a row per row of the data, and a column per treatment."""
        import pandas as pd

        from duckopt.io.inputs import open_inputs
        from duckopt.pushdown.training_data import WEIGHT_ROLE, profile

        self.check_params()
        if treatments is None or outcomes is None:
            raise DuckoptError("RewardEstimator needs both the treatments and the outcomes.")
        roles = {"treatments": treatments, "outcomes": outcomes, WEIGHT_ROLE: sample_weight}
        with open_inputs(data, roles) as inputs:
            training = profile(inputs, [features] if isinstance(features, str) else features)
            rows = training.rows
            if rows.table is not inputs.source.table:
                raise DuckoptError(
                    "Every row gets rewards, so every row needs a treatment, an outcome and a "
                    "positive weight. Some are NULL, NaN or 0: leave those rows out first."
                )
            labels = given_treatments(rows)
            head = TreatmentHead(labels.type, labels.values, maximize=True)
            observed, _ = observe(rows, rows.targets["outcomes"][0], training.columns, head)
        rewards = self.estimate(observed)
        index = data.index if isinstance(data, pd.DataFrame) else None
        frame = pd.DataFrame(rewards, index, [label_text(label) for label in head.labels])
        frame.attrs[SOURCES] = [
            t.name for ones in rows.targets.values() for t in ones if t.is_named
        ]
        return frame

    def estimate(self, observed: Observed) -> Any:
        """(row, treatment): the rewards of rows that are in memory already."""
        import numpy as np

        from duckopt.fit.policy.crossfit import CrossFit
        from duckopt.predict.arrays.rows import label_array

        crossing = CrossFit(observed, self.n_folds, self.random_state, self.encode_features)
        was_given = np.eye(len(observed.head.labels), dtype=bool)[observed.treatments]
        self.treatments_ = label_array(observed.head)
        self.propensities_ = self.predicted_outcomes_ = None
        rewards = np.zeros(was_given.shape)
        if self.method != "inverse_propensity_weighting":
            rewards = self.predicted_outcomes_ = crossing.outcomes(self._outcome_model)
        if self.method != "direct_method":
            self.propensities_ = crossing.propensities(self._propensity_model)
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
            random_state=self.random_state,
            n_jobs=self.n_jobs,
            show_progress=False,
        )

    def _propensity_model(self, n_rows: int) -> Any:
        if self.propensity_estimator is not None:
            return self.propensity_estimator

        from duckopt.learners.forest import RandomForestClassifier

        # A propensity is divided by, so it must be steady, which takes large leaves.
        return RandomForestClassifier(
            n_estimators=30,
            min_samples_leaf=max(round(n_rows**0.5), 10),
            max_features=0.5,
            random_state=self.random_state,
            n_jobs=self.n_jobs,
            show_progress=False,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return "treatments_" in vars(self)
