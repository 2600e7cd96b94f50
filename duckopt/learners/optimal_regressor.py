"""The optimal regression tree."""

from typing import TYPE_CHECKING

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.lasso import LassoLearner
from duckopt.learners.base.optimal import CRITERION_DOC
from duckopt.learners.parameters.declaration import number, one_of, parameter

if TYPE_CHECKING:
    from duckopt.tasks.rows import Rows, Target
    from duckopt.tasks.task import Task

_CRITERIA = one_of("mse", "poisson", "tweedie", "hinge")


@learner
class OptimalTreeRegressor(LassoLearner):
    """A regression tree whose splits are chosen together, and not one at a time.

    Examples
    --------
    >>> tree = OptimalTreeRegressor(max_depth=2).fit("examples/penguins.csv", "body_mass_g")
    >>> tree.get_depth()
    2
    """

    estimator_type = "regressor"
    task = "regression"

    criterion: str = parameter("mse", _CRITERIA, CRITERION_DOC)
    ls_warmstart_criterion: str | None = parameter(
        None, _CRITERIA, "The loss that greedy starts minimise: mse, or the criterion itself."
    )
    tweedie_variance_power: float = parameter(
        1.5, number(1, 2), "For the tweedie criterion: from 1 (Poisson) to 2 (gamma)."
    )
    hinge_epsilon: float = parameter(
        0.0, number(0), "For the hinge criterion: errors up to this size cost nothing."
    )

    def _task(self, rows: "Rows") -> "Task":
        return self._target_task(rows, rows.targets["y"][0])

    def _target_task(self, rows: "Rows", target: "Target") -> "Task":
        from duckopt.tasks.hinge import Hinge
        from duckopt.tasks.regression import Regression, Tweedie

        if self.criterion == "poisson":
            return Tweedie(rows, target, 1.0)
        if self.criterion == "tweedie":
            return Tweedie(rows, target, float(self.tweedie_variance_power))
        if self.criterion == "hinge":
            return Hinge(rows, target, float(self.hinge_epsilon))
        return Regression(rows, target)
