"""Settling a sampled tree's thresholds on all rows, with one query for all its levels.

Each threshold gets a window that holds its likely error, cut into fine bins. A row that passes a
window on its way down is counted there, by its bin and by the leaves that it would reach on either
side. That histogram is a node move's input, as in the kernels. A further query zooms in
where the loss has a sharp minimum, and follows a threshold that ran into the end of its window.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ibis
import numpy as np
from msgspec.structs import replace

from duckopt.fit.finalize.node_statistics import sum_cells
from duckopt.fit.finalize.pruning import prune
from duckopt.fit.settings import FeatureRule
from duckopt.fit.thresholds import shortest_decimal, threshold
from duckopt.model.schema import TIMES, Feature
from duckopt.model.splits import Hyperplane, Threshold
from duckopt.model.tree import Node, Tree
from duckopt.predict import formulas
from duckopt.predict.arrays.rows import find_leaves
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.cases import leaf_expression
from duckopt.predict.sql.columns import TableRows
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.sums import sum_by
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double, integer
from duckopt.tasks.task import COUNT, Minimum, Task
from duckopt_udfs.common.layout import Floats, Ints

Cut = Threshold | Hyperplane

# A tree with more leaves gets one query and not two.
_ZOOMED_LEAVES = 128
_BINS = 1024
_WINDOW_SHARE, _WINDOW_CELLS = 0.015, 20
# Deeper splits move few rows. Each level repeats every leaf in the query, which Ibis must compile.
_MAX_DEPTH, _MAX_WRITTEN_LEAVES = 6, 600
# A subtree gets no window if it saves less than this many sampled cells weigh, and less than this
# share of a single leaf's loss.
_CHANCE_CELLS, _SLIGHT = 5, 1e-4
# A minimum is sharp if this many bins either way cost this many standard errors more.
_SHARP_BINS, _SHARP_ERRORS = 4, 3
_LAST_STRETCH = 1 / 8
# Another window takes a pass over all rows, so it must stand to save this share of the tree's loss.
_WORTH_A_PASS = 1e-3
# A row counts only in the first window that it meets, so leaves aim a little above their minimums.
_MARGIN = 1.001


class Window(NamedTuple):
    """Bin i holds the values in ((first + i) * step, (first + i + 1) * step]."""

    first: int
    n_bins: int
    step: float
    is_whole: bool

    @classmethod
    def over(cls, low: float, high: float, is_whole: bool) -> "Window | None":
        """Round bins over a range, if doubles can tell them apart."""
        least = high / _BINS - low / _BINS
        if not least > 1e-300:
            return None
        power = 10.0 ** math.floor(math.log10(least))
        step = max(float(is_whole), next(m * power for m in (1, 2, 5, 10) if m * power >= least))
        first = math.floor(low / step)
        fits = abs(first) < 2**48
        return cls(first, math.ceil(high / step) - first, step, is_whole) if fits else None

    def edge(self, bins: int) -> float:
        """The value with this many bins at or below it."""
        return float(f"{(self.first + bins) * self.step:.15g}")


class Histogram(NamedTuple):
    """Groups of rows in a window: their bin, their leaf on each side and now, and their sums."""

    bins: Ints
    lower: Ints
    upper: Ints
    current: Ints
    sums: Floats


def refine(
    training: TrainingData,
    task: Task,
    cells: CellTable,
    tree: Tree,
    rules: tuple[FeatureRule, ...],
    limits: Sequence[Minimum] = (),
) -> Tree:
    """The tree with each threshold at its best place on all rows that keeps the leaf minimums."""
    windows = _first_windows(tree, cells, rules)
    if not limits:
        gains, chance = _gains(task, cells, tree), _CHANCE_CELLS * float(np.median(cells.weights))
        least = min(chance, _SLIGHT * task.baseline(cells.total))
        windows = {index: window for index, window in windows.items() if gains[index] > least}
    for _ in range(2 if len(tree.leaves()) <= _ZOOMED_LEAVES else 1):
        if not windows:
            break
        by_leaf, histograms = _count(training, task, tree, windows)
        gradients, nodes = (
            task.gradients(np.where(by_leaf[:, [COUNT]] > 0, by_leaf, cells.total)),
            {},
        )
        stake, ends = 0.0, tree.ends()
        # Lower splits go first, since they can mend a small leaf by moving fewer rows.
        for index in sorted(windows, reverse=True):
            own, window, split = histograms[index], windows.pop(index), tree.nodes[index].split
            assert isinstance(split, Cut)
            regrets = ((gradients[own.lower] - gradients[own.upper]) * own.sums).sum(axis=1)
            shortfalls = _shortfalls(own, by_leaf, limits, window.n_bins)
            costs = np.r_[0.0, np.cumsum(np.bincount(own.bins, regrets, window.n_bins))]
            start, stop = _best_edges(costs, shortfalls, 1e-9 * np.abs(regrets).sum())
            nodes[index] = replace(
                tree.nodes[index], split=_move(training.features, split, window, start, stop)
            )
            np.subtract.at(by_leaf, own.current, own.sums)
            np.add.at(by_leaf, np.where(own.bins < start, own.lower, own.upper), own.sums)
            if (start == 0) == (stop == window.n_bins):
                following, gain = _zoom(window, own, regrets, costs, start, stop)
            else:
                side = tree.children(index)[start > 0]
                left = by_leaf[side : ends[side], COUNT].sum()
                following, gain = _follow(window, own, costs, start, left)
            if following:
                windows[index] = following
                stake += math.inf if shortfalls[start] else gain
        tree = Tree(tuple(nodes.get(index, node) for index, node in enumerate(tree.nodes)))
        is_settled = stake <= _WORTH_A_PASS * task.losses(by_leaf[tree.leaves()]).sum()
        tree, windows = _without_idle(task, tree, by_leaf, {} if is_settled else windows)
    return tree


def _gains(task: Task, cells: CellTable, tree: Tree) -> Floats:
    """Per node, what its subtree saves on the sample."""
    losses = task.losses(sum_cells(cells, tree).sums)
    return losses - tree.add_up(losses.copy())


def _without_idle(
    task: Task, tree: Tree, by_leaf: Floats, windows: dict[int, Window]
) -> tuple[Tree, dict[int, Window]]:
    """Drop the subtrees that save nothing on all rows, so that later queries read fewer columns."""
    sums = tree.add_up(by_leaf)
    losses = task.losses(sums) / max(task.baseline(sums[0]), 1e-300)
    # A node's `n_rows` carries its old id through the pruning.
    costed = (replace(node, loss=losses[i], n_rows=i) for i, node in enumerate(tree.nodes))
    kept = prune(Tree(tuple(costed)), 0, keeps_root=True)
    moved = {
        i: windows[kept.nodes[i].n_rows]
        for i, _ in kept.splits()
        if kept.nodes[i].n_rows in windows
    }
    return Tree(tuple(Node(node.split, node.upper) for node in kept.nodes)), moved


def _first_windows(
    tree: Tree, cells: CellTable, rules: tuple[FeatureRule, ...]
) -> dict[int, Window]:
    windows, paths, ends = {}, tree.paths(), tree.ends()
    leaves = find_leaves(tree, cells.rows)
    depth = min(_MAX_DEPTH, _MAX_WRITTEN_LEAVES // len(tree.leaves()))
    for index, split in reversed(list(tree.splits())):
        if not isinstance(split, Cut) or len(paths[index]) >= depth:
            continue
        if isinstance(split, Threshold) and rules[split.feature].cut_points is not None:
            continue
        rows = cells.rows.take(np.flatnonzero((index <= leaves) & (leaves < ends[index])))
        if isinstance(split, Hyperplane):
            values = formulas.projection(rows, split)
        else:
            values = rows.value(split.feature)
            values = values[~np.isin(values, rules[split.feature].special_codes)]
        values = np.sort(values[np.isfinite(values)])
        place = int(np.searchsorted(values, split.value, "right"))
        reach = int(_WINDOW_SHARE * len(values)) + _WINDOW_CELLS
        near = values[max(place - reach, 0) : place + reach]
        # A cut between two values that are both common is already in its place.
        if not 0 < place < len(values) or (len(near) > _WINDOW_CELLS and len(set(near)) == 2):
            continue
        is_whole = isinstance(split, Threshold) and not (values % 1).any()
        if window := Window.over(float(near[0]), float(near[-1]), is_whole):
            windows[index] = window
    return windows


def _count(
    training: TrainingData, task: Task, tree: Tree, windows: dict[int, Window]
) -> tuple[Floats, dict[int, Histogram]]:
    """The sums of all rows by leaf, and each window's histogram."""
    size = len(tree.nodes)
    groups, sums = sum_by(training.rows, task, [_key(training.columns, tree, windows)])
    keys, by_leaf = groups[:, 0], np.zeros((size, sums.shape[1]))
    nodes, bins, lower, upper, side = np.unravel_index(
        np.maximum(keys, 0), (size, _BINS + 2, size, size, 2)
    )
    current = np.where(keys < 0, -1 - keys, np.where(side, upper, lower))
    np.add.at(by_leaf, current, sums)
    parts: tuple[Any, ...] = (bins, lower, upper, current, sums)
    picks = {index: np.flatnonzero((keys >= 0) & (nodes == index)) for index in windows}
    return by_leaf, {index: Histogram(*(part[p] for part in parts)) for index, p in picks.items()}


def _key(rows: TableRows, tree: Tree, windows: dict[int, Window], top: int = 0) -> Vector:
    """Node, bin, both leaves and side as one number. For a row in no window, -1 less its leaf."""
    split, size = tree.nodes[top].split, len(tree.nodes)
    if split is None:
        return integer(-1 - top)
    children = tree.children(top)
    away, default = (
        _key(rows, tree, windows, child) for child in children[:: 1 if split.missing_upper else -1]
    )
    branches = [(rows.departs(split), away)]
    if window := windows.get(top):
        assert isinstance(split, Cut)
        value = _measure(rows, split)
        inside = (value > double(window.edge(0))) & (value <= double(window.edge(window.n_bins)))
        if isinstance(split, Threshold) and (codes := rows.features[split.feature].levels):
            inside &= ~rows.is_in(split.feature, codes)
        # A value such as 0.07 belongs below its edge, though 0.07 / 0.01 is a little over 7.
        place = value / double(window.step) - double(window.first) - double(1e-6)
        # Ibis's `clip` would write the value six times.
        bin_ = ibis.least(ibis.greatest(place.floor(), 0), window.n_bins - 1)
        lower, upper = (leaf_expression(rows, tree, child) for child in children)
        side = rows.cases([(value > double(split.value), integer(1))], integer(0))
        key = (((bin_ + top * (_BINS + 2)) * size + lower) * size + upper) * 2 + side
        branches.insert(0, (inside, key))
    return rows.cases(branches, default)


def _measure(rows: TableRows, split: Cut) -> Vector:
    """What a split compares, as a double."""
    if isinstance(split, Hyperplane):
        return formulas.projection(rows, split)
    is_time = rows.features[split.feature].type in TIMES
    return rows.time_count(split.feature) if is_time else rows.value(split.feature)


def _shortfalls(own: Histogram, by_leaf: Floats, limits: Sequence[Minimum], n_bins: int) -> Floats:
    """Per edge, the shares by which the leaves that the window feeds would miss their minimums."""
    leaves, places = np.unique([own.lower, own.upper, own.current], return_inverse=True)
    lower, upper, current = places.reshape(3, -1)
    shortfalls = np.zeros(n_bins + 1)
    for coefficients, least in limits:
        amounts, changes = own.sums @ coefficients, np.zeros((n_bins + 1, len(leaves)))
        changes[0] = by_leaf[leaves] @ coefficients
        for edges, gaining, losing in (
            (0 * own.bins, upper, current),
            (own.bins + 1, lower, upper),
        ):
            np.add.at(changes, (edges, gaining), amounts)
            np.subtract.at(changes, (edges, losing), amounts)
        shortfalls += np.maximum(_MARGIN - changes.cumsum(axis=0) / least, 0).sum(axis=1)
    return shortfalls


def _best_edges(costs: Floats, shortfalls: Floats, tolerance: float) -> tuple[int, int]:
    """The first and last edge of the best run."""
    allowed = np.where(shortfalls <= shortfalls.min() + 1e-9, costs, np.inf)
    is_best = allowed <= allowed.min() + tolerance
    start = stop = int(is_best.argmax())
    while stop + 1 < len(costs) and is_best[stop + 1]:
        stop += 1
    return start, stop


def _follow(
    window: Window, own: Histogram, costs: Floats, start: int, rows_left: float
) -> tuple[Window, float]:
    """The next window of a threshold that ran into an end, and what it stands to save.

    That is the saving per row of its last stretch, over the rows that it has not yet passed.
    """
    stretch = math.ceil(window.n_bins * _LAST_STRETCH)
    low, high = (window.n_bins - stretch, window.n_bins) if start else (0, stretch)
    passed = own.sums[(low <= own.bins) & (own.bins < high), COUNT].sum()
    gain = abs(costs[high] - costs[low]) * rows_left / max(passed, 1)
    return window._replace(first=window.first + start - window.n_bins // 2), float(gain)


def _zoom(
    window: Window, own: Histogram, regrets: Floats, costs: Floats, start: int, stop: int
) -> tuple[Window | None, float]:
    """A finer window if the minimum is sharp, and what it stands to save."""
    n_bins = window.n_bins
    low, high = max(start - _SHARP_BINS, 0), min(stop + _SHARP_BINS, n_bins)
    near = (low <= own.bins) & (own.bins < high)
    error = math.sqrt((regrets[near] ** 2 / own.sums[near, COUNT]).sum() / 2)
    is_sharp = min(costs[low], costs[high]) - costs[start] > _SHARP_ERRORS * error
    if not is_sharp or (window.is_whole and window.step == 1):
        return None, 0.0
    # The best cut inside a bin saves at most about half of what moving a whole bin costs.
    gain = (max(costs[max(start - 1, 0)], costs[min(stop + 1, n_bins)]) - costs[start]) / 2
    return Window.over(window.edge(start - 1), window.edge(stop + 1), window.is_whole), float(gain)


def _move(features: Sequence[Feature], split: Cut, window: Window, start: int, stop: int) -> Cut:
    """Move a split to the middle of a run of edges, unless it lies in that run already."""
    low, high = window.edge(start), window.edge(stop)
    if low <= (math.floor(split.value) if window.is_whole else split.value) <= high:
        return split
    middle = low if low == high else shortest_decimal(low, high)
    if isinstance(split, Hyperplane):
        return replace(split, value=middle)
    feature = features[split.feature]
    value = threshold(feature, round(low), round(high) + 1) if window.is_whole else middle
    exceptions = tuple(
        code
        for code in feature.levels
        if not isinstance(code, str)
        and (code > value) != ((code > split.value) != (code in split.exceptions))
    )
    return replace(split, value=value, exceptions=exceptions)
