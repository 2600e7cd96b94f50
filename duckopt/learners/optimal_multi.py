"""Optimal trees that predict several targets from one set of splits."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.learners.optimal_classifier import COSTS_DOC, ClassificationParameters, is_cost_table
from duckopt.learners.optimal_regressor import RegressionParameters
from duckopt.learners.parameters.declaration import (
    is_list,
    is_mapping,
    is_number,
    pairs_of,
    parameter,
    structure,
)
from duckopt.model.heads import ClassHead
from duckopt.model.model import Model
from duckopt.model.tree import Tree

if TYPE_CHECKING:
    from duckopt.metrics.base import Metrics
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.sqlgen.dialects import Dialect
    from duckopt.tasks.rows import Rows, Target
    from duckopt.tasks.task import Task


def _is_weight(value: Any) -> bool:
    return is_number(value) and value >= 0


_WEIGHTS = structure(
    "a number of at least 0 per target, as a list or by name",
    lambda v: is_mapping(v, _is_weight) or (is_list(v) and all(map(_is_weight, v))),
)
_COSTS = structure(
    "a mapping {true class: {predicted class: cost}}, or one of those per target's name",
    lambda value: is_cost_table(value) or is_mapping(value, is_cost_table),
)


def _by_target(given: Any, names: list[str], option: str) -> dict[str, Any]:
    found = dict(pairs_of(given))
    for name in found:
        if name not in names:
            raise unknown(f"target in {option}:", name, names)
    return found


@learner
class MultiTaskLearner(OptimalTreeLearner):
    """`y` is a list of column names, a frame or a matrix. A row needs all its targets."""

    roles: ClassVar[Mapping[str, bool]] = {"y": True}

    task_weights: Any = parameter(
        None, _WEIGHTS, "How much each target counts. Those left out count 1."
    )

    @abstractmethod
    def _part(self, rows: "Rows", target: "Target") -> "Task":
        """The task of one target."""

    def _task(self, rows: "Rows") -> "Task":
        from duckopt.pushdown.sums import sum_by
        from duckopt.sqlgen.literals import integer
        from duckopt.tasks.multi import MultiTask

        targets = rows.targets["y"]
        weights = self._task_weights([target.name for target in targets])
        task = MultiTask([self._part(rows, target) for target in targets], weights)
        task.balance(sum_by(rows, task, [integer(0)])[1][0])
        return task

    def _task_weights(self, names: list[str]) -> list[float]:
        given = {} if self.task_weights is None else self.task_weights
        if is_mapping(given, _is_weight):
            named = _by_target(given, names, "task_weights")
            given = [named.get(name, 1.0) for name in names]
        weights = [float(weight) for weight in given]
        if len(weights) != len(names) or not any(weights):
            raise DuckoptError(
                f"task_weights needs a weight for each of the {len(names)} targets, not all of "
                f"them 0, but is {self.task_weights!r}."
            )
        return weights

    def _metrics(self, rows: "Rows", dialect: "Dialect") -> "Metrics":
        from duckopt.metrics.multi import MultiMetrics

        names = list(self.model_.summary.targets["y"])
        if len(rows.targets["y"]) != len(names):
            raise DuckoptError(
                f"This model has {len(names)} targets, but was given {len(rows.targets['y'])}."
            )
        return MultiMetrics(self.model_, rows, dialect, self._task_weights(names))


@learner
class OptimalTreeMultiClassifier(MultiTaskLearner, ClassificationParameters):
    """One tree for several class targets."""

    costs: Any = parameter(None, _COSTS, COSTS_DOC)

    @property
    def classes_(self) -> list[Any]:
        """Per target, its classes, sorted."""
        return [self._labels(head) for head in range(len(self.model_.heads))]

    def predict_proba(self, data: Any) -> list[Any]:
        """Per target, a column per class in the order of `classes_`."""
        return [self._scores(data, head) for head in range(len(self.model_.heads))]

    def _part(self, rows: "Rows", target: "Target") -> "Task":
        names, costs = [one.name for one in rows.targets["y"]], self.costs
        if costs is not None and not is_cost_table(costs):
            costs = _by_target(costs, names, "costs").get(target.name)
        task = self.with_params(costs=costs)._target_task(rows, target)
        if len(names) > 1:
            [head] = task.heads
            assert isinstance(head, ClassHead)
            task.heads = (replace(head, infix=f"{target.name}_"),)
        return task


@learner
class OptimalTreeMultiRegressor(MultiTaskLearner, RegressionParameters):
    """One tree for several numeric targets."""

    def _part(self, rows: "Rows", target: "Target") -> "Task":
        return self._target_task(rows, target)

    def _finish(self, model: Model, training: "TrainingData", task: "Task") -> Model:
        """Under the hinge loss, give each target its exact best constants."""
        from duckopt.fit.refit import with_tree
        from duckopt.tasks.hinge import Hinge
        from duckopt.tasks.medians import fit_medians
        from duckopt.tasks.multi import MultiTask

        assert isinstance(task, MultiTask)
        [tree], fitted = model.trees, []
        for index, part in enumerate(task.parts):
            if isinstance(part, Hinge):
                rows = changed(training.rows, targets={"y": (training.rows.targets["y"][index],)})
                nodes = tuple(replace(node, scores=(node.scores[index],)) for node in tree.nodes)
                own = changed(training, rows=rows)
                fitted.append(fit_medians(Tree(nodes), own, part.scale, float(self.hinge_epsilon)))
        if fitted:
            model = with_tree(self, model, task.join(tree, fitted))
        return super()._finish(model, training, task)
