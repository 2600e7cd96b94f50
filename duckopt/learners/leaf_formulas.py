"""What all optimal learners know of formulas in the leaves, and `refit_learner`."""

from abc import abstractmethod
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.learners.estimator import learner
from duckopt.learners.feature_sets import All
from duckopt.learners.hyperplanes import HyperplaneParameters, formula_obstacle, usable
from duckopt.learners.parameters import Kind, parameter
from duckopt.model.model import Model

if TYPE_CHECKING:
    from duckopt.pushdown.profile import Profile
    from duckopt.tasks.linear import LinearLeaves
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task
    from duckopt.training.refitting import Refitter

_REFITTER = Kind(
    "text",
    "'lasso', 'logistic' or a linear model of scikit-learn",
    lambda value: isinstance(value, str) or hasattr(value, "fit"),
)


@learner
class FormulaLearner(HyperplaneParameters):
    """A learner whose splits and leaves may be formulas."""

    refit_learner: Any = parameter(
        None, _REFITTER, "A linear or logistic model to fit in each leaf of the finished tree."
    )

    @abstractmethod
    def _task(self, rows: "Rows") -> "Task":
        """Set up the task on the training rows."""

    def _leaf_task(self, found: "Profile") -> "Task":
        """The task, with linear leaves if the parameters ask for them."""
        from duckopt.tasks.linear import linked

        if self.refit_learner is not None:
            self._refitter(found)
        task = self._task(found.rows)
        task.linear = self._linear_leaves(found, task)
        if task.linear:
            task.heads = tuple(map(linked, task.heads))
        return task

    def _linear_leaves(self, found: "Profile", task: "Task") -> "LinearLeaves | None":
        return None

    def _leaf_features(self, found: "Profile", default: Any) -> tuple[int, ...]:
        """The features that leaves' formulas may read: `regression_features`, or else a default."""
        given = getattr(self, "regression_features", None)
        is_unset = given is None or (isinstance(given, list | tuple) and not given)
        if is_unset and default is None:
            return ()
        if getattr(self, "monotonic_cst", None):
            raise DuckoptError(
                "monotonic_cst needs constant leaves: no regression_features or refit_learner."
            )
        obstacles = list(map(formula_obstacle, found.features, self._feature_rules(found)))
        chosen = default if is_unset else given
        return usable(chosen, found.features, obstacles, "regression_features")

    def _refitter(self, found: "Profile") -> "Refitter":
        from duckopt.training.refitting import check_refitter

        if self.task not in ("classification", "regression"):
            raise DuckoptError(
                f"refit_learner needs a class or a number to fit, so it cannot serve {self.task}."
            )
        if getattr(self, "criterion", None) == "hinge":
            raise DuckoptError("refit_learner needs the criterion 'mse' or 'tweedie', not 'hinge'.")
        n_features = len(self._leaf_features(found, All()))
        return check_refitter(self.refit_learner, self.task == "classification", n_features)

    def _with_formulas(
        self, model: Model, found: "Profile", task: "Task", max_cells: int | None
    ) -> Model:
        """The model with the inputs of its leaves, and with those refitted if that is asked for."""
        model = replace(model, inputs=task.linear.inputs if task.linear else ())
        if self.refit_learner is None:
            return model
        from duckopt.pushdown.aggregation import aggregate
        from duckopt.pushdown.moments import describe_leaves
        from duckopt.training.pruning import objective
        from duckopt.training.refitting import refit

        found = changed(found, features=model.features)
        linear = task.linear or describe_leaves(found, task, self._leaf_features(found, All()))
        if linear is None:
            return model
        cells, inputs = aggregate(found, task, max_cells), linear.inputs
        tree, heads, _ = refit(found, task, cells, model.trees[0], inputs, self._refitter(found))
        summary = model.summary.of_other_tree(objective(tree, model.summary.cp))
        return replace(
            model, trees=(tree,), heads=heads, inputs=inputs, summary=summary, alternatives=()
        )
