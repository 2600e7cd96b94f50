"""Scoring NumPy arrays directly. Tests hold this equal to the SQL."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt.errors import DuckoptError
from duckopt.model.heads import LabelledHead
from duckopt.model.model import Model
from duckopt.model.schema import Level
from duckopt.model.tree import Tree
from duckopt.scoring import formulas
from duckopt.scoring.formulas import Algebra, Vector

Array = NDArray[Any]
# Rows are routed in runs that stay in the processor's cache.
_RUN = 2**14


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


def label_array(head: LabelledHead) -> Array:
    """A head's labels in the target's own type."""
    if head.label_type.startswith("decimal"):
        return np.array([Decimal(str(label)) for label in head.labels], object)
    types = {"string": "object", "boolean": "bool", "date": "datetime64[D]"}
    return np.array(head.labels, types.get(head.label_type, head.label_type))


class ArrayRows(Algebra):
    """Rows whose features are arrays. A masked entry or NaN is missing."""

    def __init__(self, column: Callable[[int], Array], n_rows: int) -> None:
        self.column, self.n_rows = column, n_rows

    @classmethod
    def of_matrix(cls, matrix: Array) -> "ArrayRows":
        """The rows of a matrix that has a column per feature."""
        return cls(lambda feature: matrix[:, feature], len(matrix))

    def take(self, picks: Array) -> "ArrayRows":
        """Some of the rows."""
        return ArrayRows(lambda feature: self.column(feature)[picks], len(picks))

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
            found = np.fromiter(map(set(levels).__contains__, values), bool, len(values))
        else:
            found = np.isin(values, levels)
        return found & ~np.ma.getmask(column)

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
    starts = range(0, rows.n_rows, _RUN)
    stack = [(0, np.arange(start, min(start + _RUN, rows.n_rows))) for start in starts]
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


class ArrayScorer:
    """A model's outputs for some rows."""

    def __init__(self, model: Model, rows: ArrayRows) -> None:
        for refused, message in formulas.refusals(rows, model):
            if refused.any():
                raise DuckoptError(message)
        self._model, self._rows = model, rows

    def leaves(self) -> NDArray[np.int64]:
        """Each row's leaf in the first tree."""
        return find_leaves(self._model.trees[0], self._rows)

    def scores(self, head: int) -> Array:
        """(row, score): a head's probabilities, values or outcomes."""
        model = self._model
        scores = formulas.link(self._rows, model.heads[head], self._raw_scores(head))
        return np.stack([np.broadcast_to(score, self._rows.n_rows) for score in scores], axis=1)

    def choices(self, head: int) -> NDArray[np.int64]:
        """The position of each row's class or treatment among a head's labels."""
        model, kind = self._model, self._model.heads[head]
        assert isinstance(kind, LabelledHead)
        if model.is_lookup:
            table = np.array([node.choices[head] for node in model.trees[0].nodes])
            return table[self.leaves()]
        options = range(len(kind.labels))
        chosen = formulas.choose(self._rows, kind, self._raw_scores(head), options)
        return np.broadcast_to(chosen, self._rows.n_rows)

    def _raw_scores(self, head: int) -> list[Array]:
        start, stop = self._model.starts()[head : head + 2]
        parts: dict[int, list[Array]] = {score: [] for score in range(start, stop)}
        for tree in self._model.trees:
            leaves = find_leaves(tree, self._rows)
            for own in range(len(tree.nodes[0].scores)):
                if tree.offset + own in parts:
                    parts[tree.offset + own].append(self._tree_score(tree, leaves, own))
        return [formulas.combine(self._rows, self._model, *pair) for pair in parts.items()]

    def _tree_score(self, tree: Tree, leaves: Array, score: int) -> Array:
        values: Array = np.array([node.scores[score] for node in tree.nodes])[leaves]
        for index, node in enumerate(tree.nodes):
            if node.split is None and node.slopes:
                picks = np.flatnonzero(leaves == index)
                rows = self._rows.take(picks)
                values[picks] = formulas.leaf_score(rows, self._model, node, score)
        return values
