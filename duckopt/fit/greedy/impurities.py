"""The criteria of CART: what rows add to the sums, and what a grown node then predicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from math import log
from typing import Any

import numpy as np

from duckopt.fit.greedy.bins import quantile_positions
from duckopt.fit.greedy.dataset import CodedRows
from duckopt.fit.greedy.grower import NodeValues, node_spans, sum_nodes
from duckopt.tasks.classification import Classification
from duckopt.tasks.regression import Regression
from duckopt.tasks.statistics import tweedie_saturated, weighted_median
from duckopt.tasks.task import Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import TERM, Floats, Indices, Ints, Loss
from duckopt_udfs.greedy.layout import VALUE, WEIGHT, Entries, GrowingTree

# The absolute error scores splits on this many bins of the target.
TARGET_BINS = 64
_NO_SLOTS, _NO_VALUES = np.zeros(0, np.uint16), np.zeros(0)
_ALL = slice(None)
# As a share of the target's spread, a sum below this may be rounding.
_LEAST_COUNTED = 1e-6

# The rows that a tree grew on and their leaves, a block at a time.
Parts = Iterable[tuple[Indices | Ints, Indices]]


def limited_loss(
    term: Term, n_slots: int, min_rows: int, min_weight: float, matrix: Floats | None = None
) -> Loss:
    """A loss on the greedy kernels' sums, with the least rows and weight of a leaf."""
    coefficients = np.zeros((2, max(n_slots, 2) + 1))
    coefficients[0, -1] = coefficients[1, :n_slots] = 1
    count = 2 if min_weight > 0 else 1
    # Sums of weights that reach a minimum may fall short of it in their last digits.
    minimums = np.array([min_rows, min_weight * (1 - 1e-9)])
    table = np.zeros((0, 0)) if matrix is None else matrix
    terms = np.array([tuple(term)], TERM)
    return Loss(terms, table, coefficients[:count], minimums[:count], ratio=coefficients[:0])


class Impurity(ABC):
    """A criterion on some rows. Times `unit`, a kernel's cost is in scikit-learn's terms."""

    term: Term
    n_slots: int = 1
    unit: float = 1.0
    matrix: Floats | None = None

    def __init__(self, rows: CodedRows) -> None:
        self.targets = rows.targets

    @abstractmethod
    def entries(self, weights: Floats, rows: slice | Ints = _ALL) -> Entries:
        """What some rows add, given the weights of all."""

    @abstractmethod
    def node_values(self, tree: GrowingTree, parts: Parts, weights: Floats) -> NodeValues:
        """Each node's prediction, and its impurity times its weight."""

    def loss(self, min_rows: int, min_weight: float) -> Loss:
        """The loss for the kernels."""
        return limited_loss(self.term, self.n_slots, min_rows, min_weight, self.matrix)


class _Classes(Impurity):
    def __init__(self, rows: CodedRows, task: Classification) -> None:
        super().__init__(rows)
        self._task = task
        self._slots = rows.store.compute(lambda block: rows.targets[block].astype(np.uint16))
        [self.term] = task.terms(task.criterion)
        self.n_slots = max(task.n_classes, 2)
        self.unit = 1 / log(2) if task.criterion == "entropy" else 1.0

    def entries(self, weights: Floats, rows: slice | Ints = _ALL) -> Entries:
        return Entries(self._slots[rows], weights[rows], _NO_VALUES, self.targets[rows])

    def node_values(self, tree: GrowingTree, parts: Parts, weights: Floats) -> NodeValues:
        sums = tree.sums[:, : self._task.n_classes]
        totals = sums.sum(axis=1)
        shares = sums / totals[:, None]
        costs = np.where(shares.max(axis=1) < 1, self._task.costs(sums) * self.unit, 0.0)
        return NodeValues(shares, totals, costs, np.round(shares, 12).argmax(axis=1))


class _Squared(Impurity):
    def __init__(self, rows: CodedRows, task: Regression) -> None:
        super().__init__(rows)
        [self.term], self._scale = task.terms(task.criterion), task.scale
        self.unit = task.scale.unit**2

    def _scaled(self, rows: slice | Indices | Ints) -> Floats:
        return (self.targets[rows] - self._scale.centre) / self._scale.unit

    def entries(self, weights: Floats, rows: slice | Ints = _ALL) -> Entries:
        own = weights[rows]
        return Entries(_NO_SLOTS, own, own * self._scaled(rows), self.targets[rows])

    def node_values(self, tree: GrowingTree, parts: Parts, weights: Floats) -> NodeValues:
        totals, (sums, savings) = tree.sums[:, WEIGHT], np.zeros((2, len(tree.nodes)))
        for rows, leaves in parts:
            own = weights[rows]
            sums += sum_nodes(tree.nodes, leaves, own * self.targets[rows])
            savings += sum_nodes(tree.nodes, leaves, own * self._savings(self._scaled(rows)))
        costs = savings - totals * self._savings(tree.sums[:, VALUE] / totals)
        costs[costs < 1e-13 * np.abs(savings)] = 0.0
        scores = np.clip(sums / totals, self._scale.low, self._scale.high)[:, None]
        return NodeValues(scores, totals, costs * self.unit, np.zeros(len(totals), np.int64))

    def _savings(self, means: Floats) -> Floats:
        """What a unit of weight saves in a leaf with this mean."""
        return means * means


class _Poisson(_Squared):
    def __init__(self, rows: CodedRows, task: Regression) -> None:
        super().__init__(rows, task)
        self.unit, self._least_value = task.scale.unit, _LEAST_COUNTED
        for block in rows.store.scan():
            halves = rows.weights_of(block) * self._scaled(block) / 2
            self._least_value = halves.min(where=halves > 0, initial=self._least_value)

    def loss(self, min_rows: int, min_weight: float) -> Loss:
        """A leaf of zeros would predict that nothing else can happen."""
        loss = super().loss(min_rows, min_weight)
        return loss._replace(
            coefficients=np.vstack([loss.coefficients, np.eye(3)[VALUE]]),
            minimums=np.r_[loss.minimums, self._least_value],
        )

    def _savings(self, means: Floats) -> Floats:
        return np.asarray(tweedie_saturated(means, 1))


class _Absolute(Impurity):
    def __init__(self, rows: CodedRows, task: Regression) -> None:
        super().__init__(rows)
        weights = rows.weights_of(slice(0, len(rows)))
        ranks = np.unique(rows.targets, return_inverse=True)[1]
        places = quantile_positions(np.bincount(ranks, weights), TARGET_BINS)
        self._slots = np.searchsorted(places, ranks).astype(np.uint16)
        self.n_slots, self.unit = max(int(self._slots.max()) + 1, 2), task.scale.unit
        # Medians, since one outlier would carry off the mean of its bin.
        centres = np.zeros(self.n_slots)
        for slot in np.unique(self._slots):
            own = self._slots == slot
            centres[slot] = weighted_median(rows.targets[own], weights[own]) / self.unit
        self.matrix = np.abs(centres[:, None] - centres)
        self.term = Term(losses.COST_MATRIX, 0, self.n_slots)

    def entries(self, weights: Floats, rows: slice | Ints = _ALL) -> Entries:
        slots = self._slots[rows]
        return Entries(slots, weights[rows], _NO_VALUES, slots.astype(np.float64))

    def node_values(self, tree: GrowingTree, parts: Parts, weights: Floats) -> NodeValues:
        columns = [(self.targets[rows], weights[rows], leaves) for rows, leaves in parts]
        targets, weights, leaves = map(np.concatenate, zip(*columns, strict=True))
        order, spans = node_spans(tree.nodes, leaves)
        targets, weights = targets[order], weights[order]
        medians = np.array([weighted_median(targets[span], weights[span]) for span in spans])
        pairs = zip(spans, medians, strict=True)
        errors = np.array([(weights[s] * np.abs(targets[s] - middle)).sum() for s, middle in pairs])
        totals = tree.sums[:, :-1].sum(axis=1)
        return NodeValues(medians[:, None], totals, errors, np.zeros(len(totals), np.int64))


def _poisson(rows: CodedRows, task: Regression) -> Impurity:
    """For a narrow target the task's terms are those of the squared error."""
    if not task.scale.is_narrow:
        return _Poisson(rows, task)
    impurity = _Squared(rows, task)
    impurity.unit /= 2 * task.scale.mean
    return impurity


# By scikit-learn's names.
IMPURITIES: dict[str, Callable[[CodedRows, Any], Impurity]] = {
    **dict.fromkeys(("gini", "entropy", "log_loss"), _Classes),
    **dict.fromkeys(("squared_error", "friedman_mse"), _Squared),
    "poisson": _poisson,
    "absolute_error": _Absolute,
}
