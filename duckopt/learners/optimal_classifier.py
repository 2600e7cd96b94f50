"""The optimal classification tree."""

from typing import TYPE_CHECKING, Any

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.learner import Classifier
from duckopt.learners.parameters.declaration import (
    is_mapping,
    is_number,
    one_of,
    pairs_of,
    parameter,
    structure,
)
from duckopt.learners.parameters.linear_leaves import LinearLeafParameters

if TYPE_CHECKING:
    from duckopt.tasks.rows import Labels, Rows, Target
    from duckopt.tasks.task import Task


def is_cost_table(value: Any) -> bool:
    """Whether a value gives costs by true and then by predicted class."""
    return is_mapping(value, lambda row: is_mapping(row, is_number))


COSTS_DOC = "The cost of each decision. Those left out are 0 if right and 1 if wrong."
_COSTS = structure("a mapping {true class: {predicted class: cost}}", is_cost_table)
_CRITERIA = one_of("gini", "misclassification", "entropy")


@learner
class ClassificationParameters(LinearLeafParameters):
    """The parameters of a classification task."""

    estimator_type = "classifier"
    task = "classification"

    criterion: str = parameter("gini", _CRITERIA, "The loss that the tree minimises.")
    ls_warmstart_criterion: str | None = parameter(
        None,
        _CRITERIA,
        "The loss that greedy starts minimise. None: entropy for entropy, else gini.",
    )
    costs: Any = parameter(None, _COSTS, COSTS_DOC)

    def _target_task(self, rows: "Rows", target: "Target") -> "Task":
        from duckopt.tasks.classification import Classification

        labels = rows.labels(target)
        return Classification(target, labels, self.criterion, self._cost_matrix(labels))

    def _cost_matrix(self, labels: "Labels") -> Any:
        import numpy as np

        if self.costs is None:
            return None
        matrix = 1 - np.eye(len(labels.values))
        for true, row in pairs_of(self.costs):
            for predicted, cost in pairs_of(row):
                matrix[labels.position(true, "costs"), labels.position(predicted, "costs")] = cost
        return matrix


@learner
class OptimalTreeClassifier(Classifier, ClassificationParameters):
    """A classification tree whose splits are chosen together, and not one at a time."""

    def _task(self, rows: "Rows") -> "Task":
        return self._target_task(rows, rows.targets["y"][0])
