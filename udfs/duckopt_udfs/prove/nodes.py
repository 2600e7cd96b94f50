"""A node's cells, its list of intervals, and the costs of leaves."""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, vectorised, view
from duckopt_udfs.common.layout import Floats, Indices, Ints
from duckopt_udfs.common.losses import combine, fill_costs
from duckopt_udfs.prove.layout import LOWER, UPPER, Problem, Workspace

# How far above a node's lowest bound its intervals are tightened, in resolutions.
_MARGIN, _DEPTH_TWO_MARGIN = 1.0, 10.0


@kernel
def _list_cells(work: Workspace, level: int, feature: int) -> None:
    for below in range(1, level + 1):
        if not work.is_listed[below, feature]:
            listed, is_member = work.lists[below, feature], work.is_member[below]
            count = np.uint64(0)
            for cell in work.lists[below - 1, feature][: work.nodes[below - 1]["size"]]:
                listed[count] = cell
                count += np.uint64(is_member[cell])
            work.is_listed[below, feature] = True
            work.effort[0] += work.nodes[below - 1]["size"]


@view
def sorted_cells(work: Workspace, level: int, feature: int) -> Indices:
    """The node's cells by rising code. They are filtered from its parent's on first use."""
    _list_cells(work, level, feature)
    return work.lists[level, feature][: work.nodes[level]["size"]]  # type: ignore[no-any-return]


@kernel
def count_below(codes: Indices, cells: Indices, threshold: int) -> int:
    """How many of the sorted cells go to the lower child."""
    low, high = 0, len(cells)
    while low < high:
        middle = (low + high) >> 1
        if codes[cells[middle]] < threshold:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def total(amounts: Floats, cells: Indices) -> float:
    """The sum of an amount over some cells."""
    result = 0.0
    for cell in cells:
        result += amounts[cell]
    return result


@kernel
def add_up(problem: Problem, cells: Indices, sums: Ints) -> None:
    """Add the entries of some cells to a vector of sums."""
    for entry in range(problem.slots.shape[1]):
        for cell in cells:
            sums[problem.slots[cell, entry]] += problem.values[cell, entry]


@vectorised
def cost_leaves(problem: Problem, work: Workspace, count: int) -> None:
    """Cost the first leaves in `work.sums`, and write their sizes if leaves have a minimum."""
    # Spare lanes cost less than a loop's scalar remainder.
    lanes, sizes, count = work.lanes, work.sizes, (count + 31) & -32
    for index in range(len(lanes.sums)):
        exact, rounded = work.sums[index], lanes.sums[index]
        for lane in range(count):
            rounded[lane] = exact[lane]
    fill_costs(problem.loss, lanes, count)
    costs, offsets, tally = lanes.costs, lanes.sums[len(lanes.sums) - 1], lanes.spare[0]
    if problem.has_offsets:
        for lane in range(count):
            costs[lane] += offsets[lane]
    for limit in range(len(problem.loss.minimums)):
        combine(lanes.sums, problem.loss.coefficients[limit], tally if limit else sizes, count)
        for lane in range(count if limit else 0):
            sizes[lane] = tally[lane] if tally[lane] < sizes[lane] else sizes[lane]
    work.effort[0] += count * len(lanes.sums)


@inline
def is_too_small(problem: Problem, work: Workspace, lane: int, slack: float) -> bool:
    """Whether a leaf misses a minimum even with all the cells that are still in doubt."""
    return bool(len(problem.loss.minimums) > 0 and work.sizes[lane] + slack < 1.0)


@kernel
def child_bound(work: Workspace, level: int, index: int, side: int) -> float:
    """The bound on one child of an interval, whatever its first split."""
    least = np.inf
    for bound in work.bounds[level, index, side]:
        least = bound if bound < least else least
    return least


@kernel
def update_bound(problem: Problem, work: Workspace, level: int, index: int) -> None:
    """Raise an interval's bound to that of its children."""
    interval = work.intervals[level, index]
    children = child_bound(work, level, index, LOWER) + child_bound(work, level, index, UPPER)
    interval["bound"] = max(interval["bound"], problem.penalty + children)


@inline
def child_splits(work: Workspace, level: int, index: int, side: int) -> int:
    """The most splits in one child of an interval."""
    lower = work.intervals[level, index]["lower_splits"]
    return work.nodes[level]["n_splits"] - 1 - lower if side == UPPER else lower  # type: ignore[no-any-return]


@kernel
def copy_interval(work: Workspace, level: int, source: int, target: int) -> None:
    """Copy an interval with its bounds."""
    work.intervals[level, target] = work.intervals[level, source]
    for side in range(2):
        old, new = work.bounds[level, source, side], work.bounds[level, target, side]
        for feature in range(len(old)):
            new[feature] = old[feature]


@kernel
def allocate(work: Workspace, level: int) -> int:
    """The index of one more interval. If there is no room, this ends the job."""
    node = work.nodes[level]
    if node["end"] == work.intervals.shape[1]:
        work.is_full[0] = True
    else:
        node["end"] += 1
    return node["end"] - 1  # type: ignore[no-any-return]


@inline
def are_alike(work: Workspace, level: int, first: int, second: int) -> bool:
    """Whether two intervals differ only in their thresholds."""
    one, other = work.intervals[level, first], work.intervals[level, second]
    return bool(one["feature"] == other["feature"] and one["lower_splits"] == other["lower_splits"])


@kernel
def emit(work: Workspace, level: int, index: int) -> None:
    """Add an interval to the node's output. Neighbours that both reach the cutoff become one."""
    node = work.nodes[level]
    last = node["end"] - 1
    interval, previous = work.intervals[level, index], work.intervals[level, last]
    bound = min(interval["bound"], previous["bound"])
    if last < node["output"] or bound < node["cutoff"] or not are_alike(work, level, index, last):
        copy_interval(work, level, index, allocate(work, level))
        return
    previous["high"], previous["bound"] = interval["high"], bound
    for side in range(2):
        own, merged = work.bounds[level, index, side], work.bounds[level, last, side]
        for feature in range(len(own)):
            merged[feature] = min(merged[feature], own[feature])


@kernel
def start_reading(work: Workspace, level: int) -> None:
    """Begin a pass over the node's intervals, at the feature with the lowest bound."""
    node, intervals = work.nodes[level], work.intervals[level]
    first = node["start"]
    for index in range(node["start"], node["stop"]):
        if intervals[index]["bound"] < intervals[first]["bound"]:
            first = index
    while first > node["start"] and are_alike(work, level, first - 1, first):
        first -= 1
    node["first"], node["n_read"], node["n_stacked"] = first, 0, 0
    node["output"], node["target"] = node["end"], node["cutoff"]


@kernel
def next_interval(work: Workspace, level: int) -> int:
    """The index of the first interval that the pass has not read, or -1."""
    node = work.nodes[level]
    index, count = node["first"] + node["n_read"], node["stop"] - node["start"]
    if node["n_read"] == count:
        return -1
    return index - count if index >= node["stop"] else index  # type: ignore[no-any-return]


@kernel
def settle(problem: Problem, work: Workspace, level: int, index: int) -> None:
    """Note that an interval is bounded as finely as asked, so the node can be bounded no higher.

    Other intervals are still tightened a little further, which finer passes would do at more cost.
    """
    node, interval = work.nodes[level], work.intervals[level, index]
    if node["resolution"] > 0:
        margin = _MARGIN if node["depth"] > 2 else _DEPTH_TWO_MARGIN
        node["target"] = min(node["target"], interval["bound"] + margin * node["resolution"])
    else:
        node["target"] = min(node["target"], work.costs[level, node["side"]] - problem.tolerance)
        # The interval is solved, and rounding must not leave it open.
        interval["bound"] = max(interval["bound"], node["target"])
