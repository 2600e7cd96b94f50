"""The best single split of a leaf, over every threshold.

Costing every threshold would be most of the search's time, so sorted cells are summed in blocks
and only the ends of blocks are costed at first:

    cells     | . . . . | . . . . | . . . . | . . . . |
              <------ lower ------>  block  <- upper ->

No cut inside a block can cost less than `lower` and `upper` do without it, plus the lower bounds of
the block's own cells. Only blocks that this bound cannot rule out are then scanned cell by cell.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.layout import Cells, Floats, Indices, Problem, Scratch, Span, Tree
from duckopt_udfs.common.losses import apply_limits
from duckopt_udfs.search.monotone import DIRECTION, apply_monotonicity
from duckopt_udfs.search.split_selection import CANDIDATES, best_subset, cheapest, cost_children
from duckopt_udfs.search.trees import add_cell

MIN_BLOCK = 16
# Blocks filled in turn, so that consecutive additions are independent.
_INTERLEAVED = 8


@kernel
def sum_levels(cells: Cells, scratch: Scratch, feature: int, rows: Indices) -> tuple[int, int]:
    """Sum the free codes, which lead the sorted `rows`, into `groups`. List them in `tags[0]`.

    Returns the number of codes present and the number of cells that have them.
    """
    codes, groups = cells.codes[feature], scratch.groups
    weight_row = len(groups) - 1
    count, position, previous = 0, 0, -1
    while position < len(rows) and codes[rows[position]] < cells.n_free[feature]:
        cell = rows[position]
        if codes[cell] != previous:
            previous = scratch.tags[0, count] = np.int64(codes[cell])  # type: ignore[assignment]
            for index in range(len(groups)):
                groups[index, count] = 0.0
            count += 1
        level = np.uint64(count - 1)
        for index in range(len(cells.slots)):
            groups[cells.slots[index, cell], level] += cells.values[index, cell]
        groups[weight_row, level] += cells.weights[cell]
        position += 1
    return count, position


@kernel
def _sum_blocks(cells: Cells, rows: Indices, size: int, blocks: Floats, with_bounds: bool) -> None:
    """Write in `blocks[:, b]` the sums of the cells before block b, and last its lower bound."""
    n_full = len(rows) // size
    n_blocks = (len(rows) + size - 1) // size
    for index in range(len(blocks)):
        for block in range(n_blocks + 1):
            blocks[index, block] = 0.0
    for index in range(len(cells.slots)):
        slots, values = cells.slots[index], cells.values[index]
        for first in range(0, n_full - _INTERLEAVED + 1, _INTERLEAVED):
            for offset in range(size):
                for block in range(first, first + _INTERLEAVED):
                    cell = rows[np.uint64(block * size + offset)]
                    blocks[slots[cell], np.uint64(block + 1)] += values[cell]
        for block in range(n_full - n_full % _INTERLEAVED, n_blocks):
            for cell in rows[block * size : (block + 1) * size]:
                blocks[slots[cell], np.uint64(block + 1)] += values[cell]
    for index in range(len(blocks) - 1):
        running = 0.0
        for block in range(n_blocks + 1):
            running += blocks[index, block]
            blocks[index, block] = running
    if with_bounds:
        for block in range(n_blocks):
            total = 0.0
            for cell in rows[block * size : (block + 1) * size]:
                total += cells.lower_bounds[cell]
            blocks[len(blocks) - 1, block] = total


@kernel
def _best_cut(
    problem: Problem,
    scratch: Scratch,
    codes: Indices,
    rows: Indices,
    blocks: Floats,
    total: Floats,
    bound: float,
) -> tuple[int, float]:
    """How many of `rows` best join the sums in `vectors[3]` on the lower side, and the cost.

    Returns -1 and `bound` if nothing is cheaper than that.
    """
    loss, lanes, base, bounds = problem.loss, scratch.lanes, scratch.vectors[3], scratch.keys
    size = _block_size(len(rows))
    n_ends = (len(rows) + size - 1) // size + 1
    for index in range(len(total)):
        for end in range(n_ends):
            lanes.sums[index, end] = base[index] + blocks[index, end]
    cost_children(loss, lanes, total, n_ends)
    lower, upper = lanes.costs, lanes.costs[n_ends:]
    for block in range(n_ends - 1):
        bounds[block] = lower[block] + upper[block + 1] + blocks[len(total), block]
    apply_limits(loss, lanes, 2 * n_ends)
    apply_monotonicity(loss, lanes, n_ends)
    best = -1
    for end in range(n_ends):
        if lower[end] + upper[end] < bound:
            place = min(end * size, len(rows))
            if place == 0 or place == len(rows) or codes[rows[place - 1]] != codes[rows[place]]:
                best, bound = place, lower[end] + upper[end]

    running, places, count = scratch.vectors[1], scratch.tags[1], 0
    for block in range(n_ends - 1):
        start, last = block * size, min((block + 1) * size, len(rows)) - 1
        if bounds[block] < bound and codes[rows[start]] != codes[rows[last]]:
            for index in range(len(total)):
                running[index] = base[index] + blocks[index, block]
        else:
            start = last
        for position in range(start, last + 1):
            if position < last:
                add_cell(problem.cells, rows[position], running)
                for index in range(len(total)):
                    lanes.sums[index, count] = running[index]
                places[count] = position + 1
                count += codes[rows[position]] != codes[rows[position + 1]]
            if count == CANDIDATES // 2 or (count and position == len(rows) - 1):
                lane, cost = cheapest(loss, lanes, total, count)
                if cost < bound:
                    best, bound = places[lane], cost
                count = 0
    return best, bound


@inline
def _block_size(n_cells: int) -> int:
    return max(MIN_BLOCK, n_cells // (CANDIDATES // 2) + 1)


@inline
def place_cut(cells: Cells, feature: int, rows: Indices, n_lower: int) -> int:
    """The cut that sends the first `n_lower` of the sorted, ordered `rows` down: mid-gap."""
    if n_lower == 0:
        return int(cells.n_free[feature] - 1)
    if n_lower == len(rows):
        return int(cells.n_codes[feature])
    codes = cells.codes[feature]
    return int(np.int64(codes[rows[n_lower - 1]]) + np.int64(codes[rows[n_lower]]) - 1) // 2


@kernel
def split_on(
    problem: Problem,
    scratch: Scratch,
    tree: Tree,
    node: int,
    span: Span,
    feature: int,
    bound: float,
) -> float:
    """Give a summed node its best split on one feature, if the two leaves cost less than `bound`.

    Returns their cost, or else `bound`. The node's children are left as they were.
    """
    cells, record, total = problem.cells, tree.nodes[node], tree.sums[node]
    rows = span.lists[feature][span.start : span.stop]
    n_levels, n_free_cells = sum_levels(cells, scratch, feature, rows)
    rows = rows[n_free_cells:]
    # Later features must win by more than rounding noise, so that ties go to the first.
    least = bound - problem.rules.tolerance
    scratch.lanes.order[DIRECTION] = problem.rules.directions[feature] if len(rows) else 0
    if len(rows) == 0:
        restarts = problem.rules.categoric_restarts
        cost = best_subset(
            problem.loss, scratch, total, tree.sides[node], n_levels, restarts, least
        )
        if cost < least:
            record["feature"], record["cut"], bound = feature, cells.n_codes[feature], cost
        return bound

    blocks = scratch.groups[:, n_levels:]
    _sum_blocks(cells, rows, _block_size(len(rows)), blocks, record["lower_bound"] != 0.0)
    for uppers in range(1 << n_levels):
        for index in range(len(total)):
            base = 0.0
            for level in range(n_levels):
                base += 0.0 if uppers >> level & 1 else scratch.groups[index, level]
            scratch.vectors[3, index] = base
        n_lower, cost = _best_cut(
            problem, scratch, cells.codes[feature], rows, blocks, total, least
        )
        if n_lower >= 0:
            record["feature"], record["cut"] = feature, place_cut(cells, feature, rows, n_lower)
            bound, least = cost, cost - problem.rules.tolerance
            for level in range(n_levels):
                tree.sides[node, scratch.tags[0, level]] = uppers >> level & 1
    return bound
