"""The parameters of leaves that the search fits as lasso regressions."""

from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import REGRESSION_FEATURES_DOC, OptimalTreeLearner
from duckopt.learners.feature_sets import FEATURE_SET
from duckopt.learners.parameters.declaration import FLAG, number, one_of, parameter

if TYPE_CHECKING:
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.linear import LinearLeaves
    from duckopt.tasks.task import Task


@learner
class LassoLearner(OptimalTreeLearner):
    """An optimal learner whose leaves may be lasso regressions."""

    regression_features: Any = parameter(None, FEATURE_SET, REGRESSION_FEATURES_DOC)
    regression_lambda: float | None = parameter(
        None,
        number(0),
        "The penalty on the summed sizes of each leaf's slopes. "
        "None: 0.01 if cp is given, else 0.05 over the square root of the rows.",
    )
    regression_cd_algorithm: str = parameter(
        "covariance",
        one_of("covariance", "naive"),
        "Whether the search fits a leaf on its moments, or on the residuals of its rows.",
    )
    regression_weighted_betas: bool = parameter(
        False, FLAG, "Weight each leaf's penalty by its share of the rows."
    )
    regression_intercept: bool = parameter(
        True, FLAG, "If false, formulas have no constant. Needs normalize_X and normalize_y off."
    )
    normalize_y: bool = parameter(
        True, FLAG, "Penalise slopes, and weigh outcomes, as if the target's spread were 1."
    )

    def _linear_leaves(self, training: "TrainingData", task: "Task") -> "LinearLeaves | None":
        if not self.regression_intercept and (self.normalize_X or self.normalize_y):
            raise DuckoptError(
                "regression_intercept=False needs normalize_X=False and normalize_y=False."
            )
        linear = super()._linear_leaves(training, task)
        if linear is None:
            return None
        if task.criterion in ("tweedie", "hinge"):
            raise DuckoptError(
                f"regression_features fits squared error, not the criterion {task.criterion!r}."
            )
        default = 0.05 / training.rows.n_rows**0.5 if self.cp is None else 0.01
        return linear._replace(
            strength=default if self.regression_lambda is None else float(self.regression_lambda),
            is_weighted=bool(self.regression_weighted_betas),
            has_intercept=bool(self.regression_intercept),
            is_naive=self.regression_cd_algorithm == "naive",
            normalises_inputs=bool(self.normalize_X),
            normalises_targets=bool(self.normalize_y),
        )
