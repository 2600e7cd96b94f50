"""The optimal regression tree."""

from typing import TYPE_CHECKING

from duckopt.learners.base.estimator import learner
from duckopt.learners.parameters.declaration import number, one_of, parameter
from duckopt.learners.parameters.linear_leaves import LassoParameters
from duckopt.model.model import Model

if TYPE_CHECKING:
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.rows import Rows, Target
    from duckopt.tasks.task import Task

_CRITERIA = one_of("mse", "tweedie", "hinge")


@learner
class RegressionParameters(LassoParameters):
    """The parameters of a regression task."""

    estimator_type = "regressor"
    task = "regression"

    criterion: str = parameter("mse", _CRITERIA, "The loss that the tree minimises.")
    ls_warmstart_criterion: str | None = parameter(
        None, _CRITERIA, "The loss that greedy starts minimise: mse, or the criterion itself."
    )
    tweedie_variance_power: float = parameter(
        1.5, number(1, 2), "For the tweedie criterion: from 1 (Poisson) to 2 (gamma)."
    )
    hinge_epsilon: float = parameter(
        0.0, number(0), "For the hinge criterion: errors up to this size cost nothing."
    )

    def _target_task(self, rows: "Rows", target: "Target") -> "Task":
        from duckopt.tasks.hinge import Hinge
        from duckopt.tasks.regression import Regression, Tweedie

        if self.criterion == "tweedie":
            return Tweedie(rows, target, float(self.tweedie_variance_power))
        if self.criterion == "hinge":
            return Hinge(rows, target, float(self.hinge_epsilon))
        return Regression(rows, target)


@learner
class OptimalTreeRegressor(RegressionParameters):
    """A regression tree whose splits are chosen together, and not one at a time."""

    def _task(self, rows: "Rows") -> "Task":
        return self._target_task(rows, rows.targets["y"][0])

    def _finish(self, model: Model, training: "TrainingData", task: "Task") -> Model:
        from duckopt.fit.refit import with_tree
        from duckopt.tasks.hinge import Hinge
        from duckopt.tasks.medians import fit_medians

        if isinstance(task, Hinge):
            tree = fit_medians(model.trees[0], training, task.scale, float(self.hinge_epsilon))
            model = with_tree(self, model, tree)
        return super()._finish(model, training, task)
