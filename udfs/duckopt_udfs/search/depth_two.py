"""The depth-2 move: rank a node's splits by the best two splits that could follow each.

Each feature is cut into a few bins, drawn anew for the node and placed most densely where the
current subtree loses most. A two-dimensional histogram for a pair of features, summed along both
axes, gives four quadrants at every pair of cuts:

                 second <= j   second > j
    first <= i       low          right         `first` on top: (low, right) and (down, far)
    first >  i       down         far           `second` on top: (low, down) and (right, far)

So one histogram serves both orders. The result is only a proposal for the top split, which the
search completes and evaluates on exact values.
"""

from typing import NamedTuple

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.layout import (
    LANES,
    Bytes,
    Cells,
    Floats,
    Indices,
    Ints,
    Loss,
    Problem,
    Scratch,
    Span,
    Tree,
)
from duckopt_udfs.common.losses import apply_limits, fill_costs
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.search.split_selection import cost_children, draw_direction, order_levels
from duckopt_udfs.search.stumps import sum_levels
from duckopt_udfs.search.trees import members

MAX_BINS = 64
MAX_AXES = 32
# Histograms filled together, so that consecutive additions are independent.
_INTERLEAVED = 4


class Grid(NamedTuple):
    """The bins of one node. An *axis* is a feature that the move considers."""

    features: Ints  # (feature,): a permutation, which starts with the axes
    n_bins: Ints  # (axis,)
    cuts: Ints  # (axis, bin): the highest ordered code in or below the bin
    level_bins: Bytes  # (axis, free code)
    bins: Bytes  # (axis, position)
    positions: Indices  # (cell,): the cell's place among the node's members
    importance: Floats  # (position,): the cell's weight in placing the cuts
    offsets: Indices  # (entry, position): the entry's slot, then its start in a histogram
    entries: Floats  # (entry, position)
    margins: Floats  # (axis, sum, bin): the sums in or below the bin
    children: Floats  # (axis, side, bin): the least cost of that child of the cut above the bin
    histograms: Floats  # (_INTERLEAVED, sum * bin * bin), all zero between uses
    above: Floats  # (sum, bin)


def new_grid(cells: Cells, n_sums: int, n_free: int) -> Grid:
    """Allocate a grid for nodes of up to all the cells."""
    n_features, n_cells = cells.codes.shape
    n_axes = min(n_features, MAX_AXES)
    return Grid(
        features=np.arange(n_features),
        n_bins=np.zeros(n_axes, np.int64),
        cuts=np.zeros((n_axes, MAX_BINS), np.int64),
        level_bins=np.zeros((n_axes, n_free), np.uint8),
        bins=np.zeros((n_axes, n_cells), np.uint8),
        positions=np.zeros(n_cells, np.uint32),
        importance=np.zeros(n_cells),
        offsets=np.zeros(cells.slots.shape, np.uint32),
        entries=np.zeros(cells.slots.shape),
        margins=np.zeros((n_axes, n_sums, MAX_BINS)),
        children=np.zeros((n_axes, 2, MAX_BINS)),
        histograms=np.zeros((_INTERLEAVED, n_sums * MAX_BINS**2 + 24)),
        above=np.zeros((n_sums, MAX_BINS)),
    )


@kernel
def _bin_axis(
    problem: Problem, scratch: Scratch, grid: Grid, axis: int, rows: Indices, max_bins: int
) -> None:
    """Bin the sorted `rows`, into bins of about equal importance. Free codes go to either end."""
    cells, feature = problem.cells, grid.features[axis]
    codes, bins, level_bins = cells.codes[feature], grid.bins[axis], grid.level_bins[axis]
    n_levels, n_free_cells = sum_levels(cells, scratch, feature, rows)
    for code in range(cells.n_free[feature]):
        level_bins[code] = 0
    n_low = n_levels
    if n_levels:
        draw_direction(problem.loss, scratch, scratch.vectors[0])
        order_levels(scratch, scratch.vectors[0], n_levels)
        if n_free_cells < len(rows):
            n_low = below(scratch.random, n_levels + 1)
    level_room = min(n_levels, max_bins if n_free_cells == len(rows) else max_bins // 2)
    current = 0
    for rank in range(n_low):
        level_bins[scratch.tags[0, scratch.tags[1, rank]]] = rank * level_room // n_levels
        current = rank * level_room // n_levels + 1
    for index in range(current):
        grid.cuts[axis, index] = cells.n_free[feature] - 1

    if n_free_cells < len(rows):
        last = max_bins - 1 - (n_low < n_levels)
        share = 0.0 if cells.n_codes[feature] < last - current else 1.0
        goal, passed = share * 2 * uniform(scratch.random) / (last + 1 - current), 0.0
        previous = codes[rows[n_free_cells]]
        for cell in rows[n_free_cells:]:
            position, code = grid.positions[cell], codes[cell]
            half = 0.5 * grid.importance[position]
            if passed + half >= goal and code != previous and current < last:
                grid.cuts[axis, current] = previous
                current += 1
                goal = share * (passed + (1.0 - passed) / (last + 1 - current))
            bins[position] = current
            passed += 2 * half
            previous = code
        grid.cuts[axis, current] = cells.n_codes[feature]
        current += 1
    for rank in range(n_low, n_levels):
        level_bins[scratch.tags[0, scratch.tags[1, rank]]] = current
    grid.n_bins[axis] = current + (n_low < n_levels)
    for cell in rows[:n_free_cells]:
        bins[grid.positions[cell]] = level_bins[codes[cell]]


@kernel
def _fill_histograms(grid: Grid, pairs: Ints, count: int, width: int) -> None:
    """Histogram the first `count` positions for four pairs of axes."""
    bins, stride = grid.bins, np.uint64(width)
    first0, first1, first2, first3 = bins[pairs[0]], bins[pairs[2]], bins[pairs[4]], bins[pairs[6]]
    next0, next1, next2, next3 = bins[pairs[1]], bins[pairs[3]], bins[pairs[5]], bins[pairs[7]]
    out = grid.histograms
    out0, out1, out2, out3 = out[0], out[1], out[2], out[3]
    for index in range(len(grid.offsets)):
        offsets, values = grid.offsets[index], grid.entries[index]
        for position in range(count):
            offset, value = offsets[position], values[position]
            out0[offset + first0[position] * stride + next0[position]] += value
            out1[offset + first1[position] * stride + next1[position]] += value
            out2[offset + first2[position] * stride + next2[position]] += value
            out3[offset + first3[position] * stride + next3[position]] += value


@kernel
def _scan_pair(
    problem: Problem,
    scratch: Scratch,
    grid: Grid,
    histogram: Floats,
    axes: tuple[int, int],
    width: int,
) -> None:
    """Lower `grid.children` by one pair's quadrants, and clear its histogram."""
    first, second = axes
    lanes, penalty = scratch.lanes, problem.rules.penalty
    n_rows, n_columns = grid.n_bins[first] - 1, grid.n_bins[second] - 1
    for index in range(len(grid.above)):
        for column in range(n_columns):
            grid.above[index, column] = 0.0
    batch = LANES // (4 * n_columns)
    for start in range(0, n_rows, batch):
        size = min(batch, n_rows - start)
        count = size * n_columns
        for index in range(len(grid.above)):
            whole = grid.margins[first, index, n_rows]
            above, columns, low = grid.above[index], grid.margins[second, index], lanes.sums[index]
            right, down, far = low[count:], low[2 * count :], low[3 * count :]
            for row in range(size):
                counts = histogram[(index * width + start + row) * width :]
                margin, running = grid.margins[first, index, start + row], 0.0
                for column in range(n_columns):
                    running += counts[column]
                    corner = above[column] + running
                    lane = np.uint64(row * n_columns + column)
                    above[column] = low[lane] = corner
                    right[lane] = margin - corner
                    down[lane] = columns[column] - corner
                    far[lane] = whole - margin - (columns[column] - corner)
        fill_costs(problem.loss, lanes, 4 * count)
        apply_limits(problem.loss, lanes, 4 * count)
        lower, upper = grid.children[second, 0], grid.children[second, 1]
        for row in range(size):
            low = lanes.costs[row * n_columns :]
            right, down, far = low[count:], low[2 * count :], low[3 * count :]
            least_lower = least_upper = np.inf
            for column in range(n_columns):
                least_lower = _less(low[column] + right[column], least_lower)
                least_upper = _less(down[column] + far[column], least_upper)
                lower[column] = _less(low[column] + down[column] + penalty, lower[column])
                upper[column] = _less(right[column] + far[column] + penalty, upper[column])
            children = grid.children[first]
            children[0, start + row] = _less(least_lower + penalty, children[0, start + row])
            children[1, start + row] = _less(least_upper + penalty, children[1, start + row])


@inline
def _less(one: float, other: float) -> float:
    return one if one < other else other


@kernel
def _cost_margins(
    loss: Loss, scratch: Scratch, grid: Grid, axis: int, total: Floats, count: int
) -> None:
    """Sum an axis's bins, and start each child at its cost as a leaf."""
    margins, lanes, n_bins = grid.margins[axis], scratch.lanes, grid.n_bins[axis]
    for index in range(len(total)):
        for place in range(n_bins):
            margins[index, place] = 0.0
    for index in range(len(grid.offsets)):
        for position in range(count):
            slot = grid.offsets[index, position]
            margins[slot, grid.bins[axis, position]] += grid.entries[index, position]
    for index in range(len(total)):
        running = 0.0
        for place in range(n_bins):
            running += margins[index, place]
            margins[index, place] = lanes.sums[index, place] = running
    cost_children(loss, lanes, total, n_bins)
    apply_limits(loss, lanes, 2 * n_bins)
    for place in range(n_bins):
        grid.children[axis, 0, place] = lanes.costs[place]
        grid.children[axis, 1, place] = lanes.costs[n_bins + place]


@kernel
def fill_grid(
    problem: Problem,
    scratch: Scratch,
    grid: Grid,
    span: Span,
    total: Floats,
    shape: tuple[int, int],
) -> None:
    """Fill `grid.children` for `shape` = (axes, bins per axis).

    `grid.importance` holds the importance of each of the span's members, adding up to 1.
    """
    cells, rows = problem.cells, members(span)
    n_axes, width = shape
    for position in range(len(rows)):
        grid.positions[rows[position]] = position
    for index in range(len(cells.slots)):
        for position in range(len(rows)):
            grid.offsets[index, position] = cells.slots[index, rows[position]]
            grid.entries[index, position] = cells.values[index, rows[position]]
    for axis in range(n_axes):
        sorted_rows = span.lists[grid.features[axis]][span.start : span.stop]
        _bin_axis(problem, scratch, grid, axis, sorted_rows, width)
        _cost_margins(problem.loss, scratch, grid, axis, total, len(rows))
    for index in range(len(cells.slots)):
        for position in range(len(rows)):
            grid.offsets[index, position] *= width * width

    pairs, count = scratch.tags[2], 0
    for first in range(n_axes):
        for second in range(first, n_axes):
            if grid.n_bins[first] > 1 and grid.n_bins[second] > 1:
                pairs[count] = first * MAX_AXES + second
                count += 1
    axes = scratch.tags[0]
    for start in range(0, count, _INTERLEAVED):
        for index in range(_INTERLEAVED):
            pair = pairs[min(start + index, count - 1)]
            axes[2 * index], axes[2 * index + 1] = pair // MAX_AXES, pair % MAX_AXES
        _fill_histograms(grid, axes, len(rows), width)
        for index in range(_INTERLEAVED):
            histogram = grid.histograms[index]
            if start + index < count:
                pair_axes = (axes[2 * index], axes[2 * index + 1])
                _scan_pair(problem, scratch, grid, histogram, pair_axes, width)
            for place in range(len(total) * width * width):
                histogram[place] = 0.0


@kernel
def take_proposal(cells: Cells, grid: Grid, n_axes: int, tree: Tree, node: int) -> float:
    """Give a node the best split left in the grid, and remove that feature.

    Returns the cost of its two subtrees on the grid: infinite if no split is left.
    """
    best_axis, best_bin, least = 0, 0, np.inf
    for axis in range(n_axes):
        for place in range(grid.n_bins[axis] - 1):
            cost = grid.children[axis, 0, place] + grid.children[axis, 1, place]
            if cost < least:
                best_axis, best_bin, least = axis, place, cost
    if least < np.inf:
        feature = grid.features[best_axis]
        tree.nodes[node]["feature"] = feature
        tree.nodes[node]["cut"] = grid.cuts[best_axis, best_bin]
        for code in range(cells.n_free[feature]):
            tree.sides[node, code] = grid.level_bins[best_axis, code] > best_bin
        grid.n_bins[best_axis] = 0
    return least
