"""Optimal trees that predict several targets from one set of splits."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec.structs import replace

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import CRITERION_DOC, REGRESSION_FEATURES_DOC, OptimalTreeLearner
from duckopt.learners.base.predictor import is_vector
from duckopt.learners.feature_sets import FEATURE_SET
from duckopt.learners.optimal_classifier import (
    COSTS_DOC,
    CRITERIA,
    WARM_CRITERION_DOC,
    classification,
    is_cost_table,
)
from duckopt.learners.optimal_regressor import OptimalTreeRegressor
from duckopt.learners.parameters.declaration import (
    is_list,
    is_mapping,
    is_number,
    pairs_of,
    parameter,
    structure,
)
from duckopt.model.heads import ClassHead

if TYPE_CHECKING:
    from duckopt.predict.arrays.rows import Array
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task


def _is_weight(value: Any) -> bool:
    return is_number(value) and value >= 0


_WEIGHTS = structure(
    "a number of at least 0 per target, as a list or by name",
    lambda v: is_mapping(v, _is_weight) or (is_list(v) and all(map(_is_weight, v))),
)
_WEIGHTS_DOC = "How much each target counts. Those left out count 1."
_COSTS = structure(
    "a mapping {true class: {predicted class: cost}}, or one of those per target's name",
    lambda value: is_cost_table(value) or is_mapping(value, is_cost_table),
)


def _by_target(given: Any, names: list[str], option: str) -> dict[str, Any]:
    named = dict(pairs_of(given))
    for name in named:
        if name not in names:
            raise unknown(f"target in {option}:", name, names)
    return named


def _multi_task(rows: "Rows", parts: Sequence["Task"], given: Any) -> "Task":
    from duckopt.pushdown.sums import sum_by
    from duckopt.sqlgen.literals import integer
    from duckopt.tasks.multi import MultiTask

    names = [target.name for target in rows.targets["y"]]
    weights = {} if given is None else given
    if is_mapping(weights, _is_weight):
        named = _by_target(weights, names, "task_weights")
        weights = [named.get(name, 1.0) for name in names]
    if len(weights) != len(names) or not any(weights):
        raise DuckoptError(
            f"task_weights needs a weight for each of the {len(names)} targets, not all of "
            f"them 0, but is {given!r}."
        )
    task = MultiTask(parts, [float(weight) for weight in weights])
    task.balance(sum_by(rows, task, [integer(0)])[1][0])
    return task


@learner
class OptimalTreeMultiClassifier(OptimalTreeLearner):
    """One tree for several class targets: a list of column names, a frame or a matrix.

    Examples
    --------
    >>> tree = OptimalTreeMultiClassifier(max_depth=2, cp=0.01)
    >>> tree.fit("examples/penguins.csv", ["species", "sex"]).classes_[1].tolist()
    ['female', 'male']
    """

    estimator_type = "classifier"
    task = "classification"
    head_type = ClassHead
    roles: ClassVar[Mapping[str, bool]] = {"y": True}

    regression_features: Any = parameter(None, FEATURE_SET, REGRESSION_FEATURES_DOC)
    criterion: str = parameter("gini", CRITERIA, CRITERION_DOC)
    ls_warmstart_criterion: str | None = parameter(None, CRITERIA, WARM_CRITERION_DOC)
    costs: Any = parameter(None, _COSTS, COSTS_DOC)
    task_weights: Any = parameter(None, _WEIGHTS, _WEIGHTS_DOC)

    @property
    def classes_(self) -> "list[Array] | Array":
        """Per target, its classes, sorted. As in scikit-learn, a vector `y` gives no list."""
        return self._per_target(self._labels)

    def predict_proba(self, data: Any) -> "list[Array] | Array":
        """Per target, a column per class in the order of `classes_`."""
        return self._per_target(lambda head: self._scores(data, head))

    def _per_target(self, read: Callable[[int], "Array"]) -> "list[Array] | Array":
        results = list(map(read, range(len(self.model_.heads))))
        return results[0] if self.model_.summary.has_vector_target else results

    def _fit(self, data: Any, targets: Mapping[str, Any], *arguments: Any) -> Self:
        model = super()._fit(data, targets, *arguments).model_
        summary = replace(model.summary, has_vector_target=is_vector(targets["y"]))
        return self._adopt(replace(model, summary=summary))

    def _task(self, rows: "Rows") -> "Task":
        names, parts = [one.name for one in rows.targets["y"]], []
        is_shared = self.costs is None or is_cost_table(self.costs)
        for target in rows.targets["y"]:
            costs = (
                self.costs if is_shared else _by_target(self.costs, names, "costs").get(target.name)
            )
            parts.append(task := classification(rows, target, self.criterion, costs))
            if len(names) > 1:
                task.heads = (replace(task.heads[0], infix=f"{target.name}_"),)
        return _multi_task(rows, parts, self.task_weights)


@learner
class OptimalTreeMultiRegressor(OptimalTreeRegressor):
    """One tree for several numeric targets: a list of column names, a frame or a matrix.

    Examples
    --------
    >>> tree = OptimalTreeMultiRegressor(max_depth=2, cp=0.01)
    >>> tree = tree.fit("examples/penguins.csv", ["body_mass_g", "bill_depth_mm"])
    >>> tree.predict("examples/penguins.csv").shape
    (344, 2)
    """

    roles: ClassVar[Mapping[str, bool]] = {"y": True}

    task_weights: Any = parameter(None, _WEIGHTS, _WEIGHTS_DOC)

    def _task(self, rows: "Rows") -> "Task":
        parts = [self._target_task(rows, target) for target in rows.targets["y"]]
        return _multi_task(rows, parts, self.task_weights)
