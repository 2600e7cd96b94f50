"""Rows as NumPy arrays, for the formulas to run on."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt.model.heads import Head
from duckopt.model.schema import Level
from duckopt.model.tree import Tree
from duckopt.predict import formulas
from duckopt.predict.formulas import Algebra, Vector

Array = NDArray[Any]
# Rows are routed in blocks that stay in the processor's cache.
_BLOCK_ROWS = 2**14


def to_array(column: Any) -> Array:
    """An Arrow column of a feature in NumPy. Dates and times become counts, as in a threshold."""
    import pyarrow as pa

    if pa.types.is_date32(column.type):
        column = column.cast(pa.int32())
    elif pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz)).cast(pa.int64())
    if not column.null_count or pa.types.is_floating(column.type):
        return np.asarray(column)
    is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    values = np.asarray(column.fill_null(pa.scalar(0).cast(column.type)) if is_whole else column)
    return np.ma.array(values, mask=np.asarray(column.is_null()))


def label_array(head: Head) -> Array:
    """A head's labels in the target's own type."""
    if head.label_type.startswith("decimal"):
        return np.array([Decimal(str(label)) for label in head.labels], object)
    types = {"string": "object", "boolean": "bool", "date": "datetime64[D]"}
    return np.array(head.labels, types.get(head.label_type, head.label_type))


class ArrayRows(Algebra):
    """Rows whose features are arrays. A masked entry or NaN is missing."""

    def __init__(
        self, column: Callable[[int], Array], n_rows: int, matrix: Array | None = None
    ) -> None:
        self.column, self.n_rows, self.matrix = column, n_rows, matrix
        self.n_jobs: int | None = None

    def on_threads(self, n_jobs: int | None) -> "ArrayRows":
        """Limit the threads that score these rows, as a learner's `n_jobs` does."""
        self.n_jobs = n_jobs
        return self

    @classmethod
    def of_matrix(cls, matrix: Array) -> "ArrayRows":
        """The rows of a matrix that has a column per feature."""
        return cls(lambda feature: matrix[:, feature], len(matrix), matrix)

    def take(self, picks: Array) -> "ArrayRows":
        """Some of the rows."""
        return ArrayRows(lambda feature: self.column(feature)[picks], len(picks))

    def between(self, start: int, stop: int) -> "ArrayRows":
        """A slice of the rows, without a copy."""
        if self.matrix is not None:
            return ArrayRows.of_matrix(self.matrix[start:stop])
        size = min(stop, self.n_rows) - start
        return ArrayRows(lambda feature: self.column(feature)[start:stop], size)

    def numbers(self, features: Iterable[int], width: int) -> Array:
        """(row, feature) floats, of which at least some features are filled in."""
        if self.matrix is not None:
            return (
                self.matrix if self.matrix.dtype == np.float32 else np.asarray(self.matrix, float)
            )
        values = np.zeros((width, self.n_rows)).T
        for feature in features:
            values[:, feature] = self.value(feature)
        return values

    def number(self, value: float) -> Vector:
        return np.float64(value)

    def value(self, feature: int) -> Vector:
        return np.ma.filled(self.column(feature).astype(np.float64, copy=False), np.nan)

    def is_missing(self, feature: int) -> Vector:
        column = self.column(feature)
        return np.ma.filled(column != column, True)

    def is_in(self, feature: int, levels: Sequence[Level]) -> Vector:
        column = self.column(feature)
        values = np.ma.getdata(column)
        if values.dtype == object:
            is_listed = np.fromiter(map(set(levels).__contains__, values), bool, len(values))
        else:
            is_listed = np.isin(values, levels)
        return is_listed & ~np.ma.getmask(column)

    def compare(self, feature: int, threshold: float, upper: bool) -> Vector:
        column = self.column(feature)
        # NumPy would round a Python number to a float32 column's precision.
        bound = np.float64(threshold) if column.dtype.kind == "f" else threshold
        return np.ma.filled(column > bound if upper else column <= bound, False)

    def exceeds(self, value: Vector, threshold: float) -> Vector:
        return value > threshold

    def cases(self, branches: Sequence[tuple[Vector, Vector]], default: Vector) -> Vector:
        for condition, result in reversed(branches):
            default = np.where(condition, result, default)
        return default

    def exp(self, value: Vector) -> Vector:
        return np.exp(value)

    def greatest(self, values: Sequence[Vector]) -> Vector:
        return reduce(np.maximum, values)


def find_leaves(tree: Tree, rows: ArrayRows) -> NDArray[np.int64]:
    """Each row's leaf."""
    leaves = np.empty(rows.n_rows, np.int64)
    starts = range(0, rows.n_rows, _BLOCK_ROWS)
    stack = [(0, np.arange(start, min(start + _BLOCK_ROWS, rows.n_rows))) for start in starts]
    with np.errstate(invalid="ignore", over="ignore"):
        while stack:
            index, picks = stack.pop()
            split = tree.nodes[index].split
            if split is None:
                leaves[picks] = index
                continue
            departs = formulas.departs(rows.take(picks), split)
            lower, upper = tree.children(index)
            away, default = (lower, upper) if split.missing_upper else (upper, lower)
            for child, part in ((away, picks[departs]), (default, picks[~departs])):
                if len(part):
                    stack.append((child, part))
    return leaves
