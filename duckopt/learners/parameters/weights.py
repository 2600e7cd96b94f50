"""Weights by class, which `sample_weight` may give in place of a weight per row."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.learners.parameters.declaration import is_mapping, is_number, pairs_of

if TYPE_CHECKING:
    from duckopt.pushdown.training_data import TrainingData


def is_by_label(weight: Any) -> bool:
    """Whether a `sample_weight` is by class."""
    return isinstance(weight, Mapping) or (isinstance(weight, str) and weight == "autobalance")


def weigh_labels(training: "TrainingData", weights: Any, is_classifier: bool) -> "TrainingData":
    """Apply a weight per class: those given, or those that make the classes equal."""
    from duckopt.sqlgen.literals import double, literal

    if not is_classifier or len(training.rows.targets["y"]) > 1:
        raise DuckoptError("Weights by label need a classifier with one target.")
    [target] = training.rows.targets["y"]
    labels = training.rows.labels(target)
    if weights == "autobalance":
        present = labels.weights[labels.weights > 0]
        factors = [present.mean() / own if own else 1.0 for own in labels.weights]
    elif is_mapping(weights, lambda value: is_number(value) and value > 0):
        given = {labels.position(key, "sample_weight"): v for key, v in pairs_of(weights)}
        factors = [given.get(index, 1.0) for index in range(len(labels.values))]
    else:
        raise DuckoptError("Each weight by label in sample_weight must be a positive number.")
    keys = map(literal, labels.keys.to_pylist())
    branches = [(target.column == key, double(f)) for key, f in zip(keys, factors, strict=True)]
    return training.reweigh(training.columns.cases(branches, double(1)))
