"""What all optimal learners know of formulas in the leaves, and `refit_learner`."""

from abc import abstractmethod
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.feature_sets import All
from duckopt.learners.parameters.declaration import Kind, parameter
from duckopt.learners.parameters.hyperplanes import HyperplaneParameters, formula_obstacle, usable
from duckopt.model.model import Model

if TYPE_CHECKING:
    from duckopt.fit.finalize.refit_learner import Refitter
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.linear import LinearLeaves
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task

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

    def _leaf_task(self, training: "TrainingData") -> "Task":
        """The task, with linear leaves if the parameters ask for them."""
        from duckopt.tasks.linear import linked

        if self.refit_learner is not None:
            self._refitter(training)
        task = self._task(training.rows)
        task.linear = self._linear_leaves(training, task)
        if task.linear:
            task.heads = tuple(map(linked, task.heads))
        return task

    def _linear_leaves(self, training: "TrainingData", task: "Task") -> "LinearLeaves | None":
        return None

    def _leaf_features(self, training: "TrainingData", default: Any) -> tuple[int, ...]:
        """The features that leaves' formulas may read: `regression_features`, or else a default."""
        given = getattr(self, "regression_features", None)
        is_unset = given is None or (isinstance(given, list | tuple) and not given)
        if is_unset and default is None:
            return ()
        if getattr(self, "monotonic_cst", None):
            raise DuckoptError(
                "monotonic_cst needs constant leaves: no regression_features or refit_learner."
            )
        obstacles = list(map(formula_obstacle, training.features, self._feature_rules(training)))
        chosen = default if is_unset else given
        return usable(chosen, training.features, obstacles, "regression_features")

    def _refitter(self, training: "TrainingData") -> "Refitter":
        from duckopt.fit.finalize.refit_learner import check_refitter

        if self.task not in ("classification", "regression"):
            raise DuckoptError(
                f"refit_learner needs a class or a number to fit, so it cannot serve {self.task}."
            )
        if getattr(self, "criterion", None) == "hinge":
            raise DuckoptError("refit_learner needs the criterion 'mse' or 'tweedie', not 'hinge'.")
        n_features = len(self._leaf_features(training, All()))
        return check_refitter(self.refit_learner, self.task == "classification", n_features)

    def _with_formulas(
        self, model: Model, training: "TrainingData", task: "Task", max_cells: int | None
    ) -> Model:
        """The model with the inputs of its leaves, and with those refitted if that is asked for."""
        model = replace(model, inputs=task.linear.inputs if task.linear else ())
        if self.refit_learner is None:
            return model
        from duckopt.fit.finalize.pruning import objective
        from duckopt.fit.finalize.refit_learner import refit
        from duckopt.pushdown.aggregation import aggregate
        from duckopt.pushdown.moments import describe_leaves

        training = changed(training, features=model.features)
        linear = task.linear or describe_leaves(
            training, task, self._leaf_features(training, All())
        )
        if linear is None:
            return model
        cells, inputs = aggregate(training, task, max_cells), linear.inputs
        tree, heads, _ = refit(
            training, task, cells, model.trees[0], inputs, self._refitter(training)
        )
        summary = model.summary.of_other_tree(objective(tree, model.summary.cp))
        return replace(
            model, trees=(tree,), heads=heads, inputs=inputs, summary=summary, alternatives=()
        )
