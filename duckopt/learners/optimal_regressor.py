"""The optimal regression tree."""

from typing import TYPE_CHECKING

from duckopt.learners.estimator import learner
from duckopt.learners.optimal import OptimalTreeLearner
from duckopt.learners.parameters import one_of, parameter

if TYPE_CHECKING:
    from duckopt.tasks.rows import Rows, Target
    from duckopt.tasks.task import Task


@learner
class RegressionParameters(OptimalTreeLearner):
    """The parameters of a regression task."""

    estimator_type = "regressor"
    task = "regression"

    criterion: str = parameter("mse", one_of("mse"), "The loss that the tree minimises.")

    def _target_task(self, rows: "Rows", target: "Target") -> "Task":
        from duckopt.tasks.regression import Regression

        return Regression(rows, target)


@learner
class OptimalTreeRegressor(RegressionParameters):
    """A regression tree whose splits are chosen together, and not one at a time."""

    def _task(self, rows: "Rows") -> "Task":
        return self._target_task(rows, rows.targets["y"][0])
