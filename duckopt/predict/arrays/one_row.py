"""A single row as Python's own numbers, which are far quicker than arrays of one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from duckopt.model.schema import Level
from duckopt.model.tree import Tree
from duckopt.predict import formulas
from duckopt.predict.arrays.rows import ArrayRows
from duckopt.predict.formulas import Algebra, Vector

# NumPy's booleans, since `~` does not negate Python's.
_TRUTHS = (np.False_, np.True_)


class OneRow(Algebra):
    """The first of some rows. None or NaN is missing."""

    def __init__(self, rows: ArrayRows) -> None:
        self._read: Any = (
            (lambda feature: rows.column(feature).tolist()[0])
            if rows.matrix is None
            else rows.matrix[0].item
        )

    def leaf(self, tree: Tree) -> int:
        """The leaf that the row reaches."""
        index, nodes = 0, tree.nodes
        while (split := nodes[index].split) is not None:
            is_upper = bool(formulas.departs(self, split)) != split.missing_upper
            index = nodes[index].upper if is_upper else index + 1
        return index

    def number(self, value: float) -> Vector:
        return float(value)

    def value(self, feature: int) -> Vector:
        value = self._read(feature)
        return math.nan if value is None else float(value)

    def is_missing(self, feature: int) -> Vector:
        value = self._read(feature)
        return _TRUTHS[value is None or value != value]

    def is_in(self, feature: int, levels: Sequence[Level]) -> Vector:
        return _TRUTHS[self._read(feature) in levels]

    def compare(self, feature: int, threshold: float, upper: bool) -> Vector:
        value = self._read(feature)
        return _TRUTHS[value is not None and (value > threshold if upper else value <= threshold)]

    def exceeds(self, value: Vector, threshold: float) -> Vector:
        return value > threshold

    def cases(self, branches: Sequence[tuple[Vector, Vector]], default: Vector) -> Vector:
        for condition, result in branches:
            if condition:
                return result
        return default

    def exp(self, value: Vector) -> Vector:
        return float(np.exp(value))

    def greatest(self, values: Sequence[Vector]) -> Vector:
        return max(values)
