"""Settling a sampled tree's thresholds on all rows, with one query for all its levels.

Each threshold gets a window that holds its likely error, cut into fine bins. A row that passes a
window on its way down is counted there, by its bin and by the leaves that it would reach on either
side. That histogram is a node move's input, as in `duckopt_udfs.resplit`.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.literals import double
from duckopt.model.schema import TIMES
from duckopt.model.splits import Hyperplane, Threshold
from duckopt.model.tree import Tree
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.profile import Profile
from duckopt.pushdown.sums import sum_by
from duckopt.scoring import formulas
from duckopt.scoring.arrays import find_leaves
from duckopt.scoring.columns import TableRows
from duckopt.scoring.compiler import integer, leaf_expression
from duckopt.scoring.formulas import Vector
from duckopt.tasks.task import Task
from duckopt.training.leaves import add_up
from duckopt.training.settings import FeatureRule
from duckopt.training.thresholds import shortest_decimal, threshold
from duckopt_udfs.layout import Floats, Ints

_BINS = 1024
_WINDOW_SHARE, _WINDOW_CELLS = 0.015, 20
# Deeper splits move few rows, and each would lengthen the query by the size of its subtree.
_MAX_DEPTH = 6
_TIME_UNITS = {"date": 86_400, "timestamp": 1e-6, "timestamptz": 1e-6}


class Window(NamedTuple):
    """Bin i holds the values in ((first + i) * step, (first + i + 1) * step]."""

    first: int
    n_bins: int
    step: float

    def edge(self, bins: int) -> float:
        """The value with this many bins at or below it."""
        return (self.first + bins) * self.step


def refine(
    found: Profile, task: Task, cells: CellTable, tree: Tree, rules: tuple[FeatureRule, ...]
) -> Tree:
    """The tree with each threshold moved to its best place on all rows."""
    leaves = find_leaves(tree, cells.rows)
    windows = _choose_windows(tree, cells, leaves, rules)
    if not windows:
        return tree
    size = len(tree.nodes)
    groups, sums = sum_by(found.rows, task, [_histogram_key(found.columns, tree, windows)])
    counted = groups[:, 0] >= 0
    nodes, bins, lower, upper = np.unravel_index(groups[counted, 0], (size, _BINS + 2, size, size))
    prices = task.prices(add_up(tree, cells.sum_by(leaves, size)))
    regrets = ((prices[lower] - prices[upper]) * sums[counted]).sum(axis=1)
    settled = list(tree.nodes)
    for index, window in windows.items():
        own = nodes == index
        split = _settle(found, tree.nodes[index].split, window, bins[own], regrets[own])
        settled[index] = replace(settled[index], split=split)
    return Tree(tuple(settled))


def _choose_windows(
    tree: Tree, cells: CellTable, leaves: Ints, rules: tuple[FeatureRule, ...]
) -> dict[int, Window]:
    windows, paths, ends = {}, tree.paths(), list(range(1, len(tree.nodes) + 1))
    for index, split in reversed(list(tree.splits())):
        ends[index] = ends[tree.nodes[index].upper]
        is_free = isinstance(split, Threshold) and rules[split.feature].cut_points is None
        if len(paths[index]) >= _MAX_DEPTH or not (is_free or isinstance(split, Hyperplane)):
            continue
        assert isinstance(split, Threshold | Hyperplane)
        rows = cells.rows.take(np.flatnonzero((index <= leaves) & (leaves < ends[index])))
        if isinstance(split, Hyperplane):
            values, is_whole = formulas.projection(rows, split), False
        else:
            values = rows.value(split.feature)
            is_whole = not cells.features[split.feature].type.startswith("float")
        if window := _window(np.sort(values[np.isfinite(values)]), split.value, is_whole):
            windows[index] = window
    return windows


def _window(values: Floats, cut: float, is_whole: bool) -> Window | None:
    """Round bins over the sorted `values` near a cut, if there is anything to settle."""
    place = int(np.searchsorted(values, cut, "right"))
    reach = int(_WINDOW_SHARE * len(values)) + _WINDOW_CELLS
    near = values[max(place - reach, 0) : place + reach]
    # A cut between two values that are both common is already in its place.
    if not 0 < place < len(values) or (len(near) > _WINDOW_CELLS and len(np.unique(near)) == 2):
        return None
    least = float(near[-1] / _BINS - near[0] / _BINS)
    if not least > 1e-300:
        return None
    power = 10.0 ** math.floor(math.log10(least))
    step = max(float(is_whole), next(m * power for m in (1, 2, 5, 10) if m * power >= least))
    first = math.floor(near[0] / step)
    # Past this, doubles could not tell the bins apart.
    return Window(first, math.ceil(near[-1] / step) - first, step) if abs(first) < 2**40 else None


def _histogram_key(rows: TableRows, tree: Tree, windows: dict[int, Window], top: int = 0) -> Vector:
    """Node, bin, lower leaf and upper leaf as one number, or -1 for a row that meets no window."""
    split, size = tree.nodes[top].split, len(tree.nodes)
    if split is None:
        return integer(-1)
    children = tree.children(top)
    away, default = (
        _histogram_key(rows, tree, windows, child)
        for child in children[:: 1 if split.missing_upper else -1]
    )
    branches = [] if away.op() == default.op() else [(rows.departs(split), away)]
    if window := windows.get(top):
        assert isinstance(split, Threshold | Hyperplane)
        value = _measure(rows, split)
        inside = (value > double(window.edge(0))) & (value <= double(window.edge(window.n_bins)))
        if isinstance(split, Threshold) and (codes := rows.features[split.feature].levels):
            inside &= ~rows.is_in(split.feature, codes)
        bin_ = ((value / double(window.step)).ceil() - (window.first + 1)).clip(
            0, window.n_bins - 1
        )
        lower, upper = (leaf_expression(rows, tree, child).cast("int64") for child in children)
        key = ((bin_ + top * (_BINS + 2)) * size + lower) * size + upper
        branches.insert(0, (inside, key))
    return rows.cases(branches, default)


def _measure(rows: TableRows, split: Threshold | Hyperplane) -> Vector:
    """What a split compares, as a double."""
    if isinstance(split, Hyperplane):
        return formulas.projection(rows, split)
    kind = rows.features[split.feature].type
    if kind not in TIMES:
        return rows.value(split.feature)
    seconds = rows.column(split.feature).epoch_seconds().cast("float64")
    return seconds / double(_TIME_UNITS[kind])


def _settle(
    found: Profile, split: object, window: Window, bins: Ints, regrets: Floats
) -> Threshold | Hyperplane:
    """Move a split to the middle of the best run of edges, unless it lies in that run already."""
    assert isinstance(split, Threshold | Hyperplane)
    costs = np.r_[0.0, np.cumsum(np.bincount(bins, regrets, window.n_bins))]
    is_best = costs <= costs.min() + 1e-9 * np.abs(regrets).sum()
    start = stop = int(is_best.argmax())
    while stop < window.n_bins and is_best[stop + 1]:
        stop += 1
    low, high = window.edge(start), window.edge(stop)
    if low <= split.value <= high:
        return split
    margin = window.step / 1000
    if isinstance(split, Hyperplane):
        return replace(split, value=shortest_decimal(low - margin, high + margin))
    feature = found.features[split.feature]
    if feature.type in ("float", "float32"):
        value: float = shortest_decimal(low - margin, high + margin)
    else:
        value = threshold(feature, round(low), round(high) + 1)
    exceptions = tuple(
        code
        for code in feature.levels
        if not isinstance(code, str)
        and (code > value) != ((code > split.value) != (code in split.exceptions))
    )
    return replace(split, value=value, exceptions=exceptions)
