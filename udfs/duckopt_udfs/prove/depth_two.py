"""Bounding a node that has at most two levels of splits.

Its open intervals are cut down to the resolution. For each pair of features, a sweep along the
first then adds cells to a histogram of the second, which bounds the best stump beside each
interval. A stump whose threshold lies inside a bin costs at least what it would without that bin.
Only stumps that could still bring their interval below the node's target are bounded again.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, vectorised
from duckopt_udfs.common.layout import LEAF, ROOT, Floats, Indices, Ints
from duckopt_udfs.prove.layout import LOWER, UPPER, Problem, Workspace
from duckopt_udfs.prove.nodes import (
    allocate,
    are_alike,
    child_bound,
    copy_interval,
    cost_leaves,
    count_below,
    emit,
    is_too_small,
    next_interval,
    settle,
    sorted_cells,
    total,
    update_bound,
)

# Leaves are costed in batches of about this many, which stay in the first-level cache.
_BATCH = 256


@kernel
def _bin_cells(problem: Problem, work: Workspace, level: int, feature: int) -> None:
    """Group a feature's codes into bins of at most the resolution, or of a single label.

    Costs are concave, so within a run of one label no threshold beats both of its ends.
    """
    sweep, codes, cells = work.sweep, problem.codes[feature], sorted_cells(work, level, feature)
    bins, is_mixed = sweep.bins[feature], sweep.is_mixed[feature]
    limit = problem.resolutions.bin * work.nodes[level]["resolution"]
    count, mass, label, start = 0, np.inf, -1, 0
    while start < len(cells):
        cell = cells[np.uint64(start)]
        code, own_mass, own_label = codes[cell], problem.masses[cell], problem.labels[cell]
        stop = start + 1
        while stop < len(cells) and codes[cells[np.uint64(stop)]] == code:
            cell = cells[np.uint64(stop)]
            own_mass += problem.masses[cell]
            own_label = own_label if problem.labels[cell] == own_label else -1
            stop += 1
        mass += own_mass
        is_run = (own_label == label) & (label >= 0)
        if (mass > limit) & (not is_run):
            sweep.thresholds[feature, count], is_mixed[count] = code, 0
            count, mass, label = count + 1, own_mass, own_label
        else:
            is_mixed[np.uint64(count - 1)] = not is_run
            label = label if is_run else -1
        for position in range(start, stop):
            bins[cells[np.uint64(position)]] = count - 1
        start = stop
    sweep.n_bins[feature] = count
    work.effort[0] += 4 * len(cells)


@kernel
def _subdivide(problem: Problem, work: Workspace, level: int, index: int) -> None:
    """Append an interval, in about equal parts if it is open and wider than the resolution."""
    node, interval = work.nodes[level], work.intervals[level, index]
    low = interval["low"]
    if interval["bound"] < node["target"]:
        codes, cells = (
            problem.codes[interval["feature"]],
            sorted_cells(work, level, interval["feature"]),
        )
        gap = cells[count_below(codes, cells, low) : count_below(codes, cells, interval["high"])]
        limit, whole = problem.resolutions.gap * node["resolution"], total(problem.masses, gap)
        share, mass = whole / np.ceil(whole / limit), 0.0
        for cell in gap[: len(gap) if whole > limit else 0]:
            code = np.int64(codes[cell])
            mass += problem.masses[cell] if code >= low else 0.0
            if mass > share:
                part = allocate(work, level)
                copy_interval(work, level, index, part)
                work.intervals[level, part]["low"], work.intervals[level, part]["high"] = low, code
                low, mass = code + 1, 0.0
    part = allocate(work, level)
    copy_interval(work, level, index, part)
    work.intervals[level, part]["low"] = low


@kernel
def _add_cells(
    histogram: Floats, bins: Indices, cells: Indices, offsets: Indices, values: Floats
) -> None:
    for position in range(len(cells)):
        histogram[0, np.uint64(offsets[position]) + np.uint64(bins[cells[position]])] += values[
            position
        ]


@inline
def _accumulate(work: Workspace, n_bins: int, lane: int) -> None:
    """Write the sums below each edge of the histogram's bins, and after them the sums above."""
    last, middle = np.uint64(n_bins - 1), np.uint64(n_bins + 1)
    for index in range(len(work.lanes.sums)):
        histogram, sums = work.sweep.histogram[index], work.lanes.sums[index][lane:]
        below = above = sums[0] = sums[middle + np.uint64(n_bins)] = 0.0
        for step in range(n_bins):
            rising, falling = np.uint64(step), last - np.uint64(step)
            below += histogram[rising]
            above += histogram[falling]
            sums[rising + np.uint64(1)], sums[middle + falling] = below, above


@inline
def _best_bin(
    problem: Problem, work: Workspace, feature: int, lane: int, slack: float
) -> tuple[int, float]:
    """The bin in which a stump's two leaves have the least bound, and that bound."""
    n_bins, is_mixed = work.sweep.n_bins[feature], work.sweep.is_mixed[feature]
    start, stop, upper = 0, n_bins, lane + n_bins + 1
    while start < stop and is_too_small(problem, work, lane + start + is_mixed[start], slack):
        start += 1
    while start < stop and is_too_small(problem, work, upper + stop - 1, slack):
        stop -= 1
    below, above = work.lanes.costs[lane:], work.lanes.costs[upper:]
    best, least = 0, np.inf
    for index in range(start, stop):
        edge = np.uint64(index)
        cost = below[edge] + above[edge + np.uint64(is_mixed[edge])]
        if cost < least:
            best, least = index, cost
    return best, least


@kernel
def _bound_batch(
    problem: Problem, work: Workspace, level: int, first: int, side: int, feature: int, count: int
) -> None:
    """Cost the stumps in the lanes, and raise their intervals' bounds."""
    sweep = work.sweep
    width = 2 * sweep.n_bins[feature] + 2
    cost_leaves(problem, work, count * width)
    for place in range(count):
        part, lane = sweep.batch[place], place * width
        stump, bounds = sweep.stumps[side, part], work.bounds[level, first + part, side]
        if feature == len(problem.codes):
            is_invalid = is_too_small(problem, work, lane + 1, stump["slack"])
            cost = np.inf if is_invalid else work.lanes.costs[lane + 1]
            stump["cost"], stump["feature"] = cost, LEAF
            stump["cutoff"] = min(stump["cutoff"], cost - problem.tolerance)
        else:
            best, cost = _best_bin(problem, work, feature, lane, stump["slack"])
            cost += problem.penalty
            if cost < stump["cost"] - problem.tolerance:
                stump["cost"], stump["feature"] = cost, feature
                stump["threshold"] = sweep.thresholds[feature, best]
        bounds[feature] = max(bounds[feature], cost)


@kernel
def _sweep(
    problem: Problem, work: Workspace, level: int, first: int, side: int, feature: int
) -> None:
    """Bound the stumps on one feature, on one side of the intervals from `first` on."""
    sweep, n_parts = work.sweep, work.nodes[level]["end"] - first
    n_added, count, n_bins = 0, 0, -1
    for step in range(n_parts):
        part = n_parts - 1 - step if side == UPPER else step
        stump = sweep.stumps[side, part]
        if not work.bounds[level, first + part, side, feature] < stump["cutoff"]:
            continue
        if n_bins < 0:
            if sweep.n_bins[feature] < 0:
                _bin_cells(problem, work, level, feature)
            n_bins = sweep.n_bins[feature]
            for index in range(len(sweep.histogram)):
                for place in range(n_bins):
                    sweep.histogram[index, place] = 0.0
        cells = sweep.cells[n_added : stump["size"]]
        for entry in range(len(sweep.values)):
            offsets, values = sweep.offsets[entry][n_added:], sweep.values[entry][n_added:]
            _add_cells(sweep.histogram, sweep.bins[feature], cells, offsets, values)
        _accumulate(work, n_bins, count * (2 * n_bins + 2))
        sweep.batch[count] = part
        n_added, count = stump["size"], count + 1
        if count * (2 * n_bins + 2) >= _BATCH:
            _bound_batch(problem, work, level, first, side, feature, count)
            count = 0
    if count:
        _bound_batch(problem, work, level, first, side, feature, count)
    work.effort[0] += n_added * len(sweep.values) + n_parts


@kernel
def _start_side(problem: Problem, work: Workspace, level: int, first: int, side: int) -> bool:
    """Lay out one side of the intervals from `first` on. Returns whether any is open."""
    node, sweep, feature = work.nodes[level], work.sweep, work.intervals[level, first]["feature"]
    codes, cells, size = problem.codes[feature], sorted_cells(work, level, feature), -1
    for index in range(first, node["end"]):
        interval, stump = work.intervals[level, index], sweep.stumps[side, index - first]
        stump["cutoff"], stump["cost"] = -np.inf, np.inf
        if interval["bound"] < node["target"]:
            start = count_below(codes, cells, interval["low"])
            stop = count_below(codes, cells, interval["high"])
            stump["size"] = len(cells) - stop if side == UPPER else start
            stump["slack"] = node["slack"] + total(problem.slacks, cells[start:stop])
            other = child_bound(work, level, index, 1 - side)
            stump["cutoff"] = node["target"] - problem.penalty - other
            size = max(size, stump["size"])
    for position in range(size):
        sweep.cells[position] = cells[
            np.uint64(len(cells) - 1 - position if side == UPPER else position)
        ]
    for entry in range(len(problem.slots)):
        for position in range(size):
            cell = sweep.cells[position]
            sweep.offsets[entry, position] = problem.slots[entry, cell] * sweep.histogram.shape[1]
            sweep.values[entry, position] = problem.values[entry, cell]
    return size >= 0


@kernel
def _keep_best(problem: Problem, work: Workspace, level: int, first: int, index: int) -> None:
    """Make an exactly solved interval the node's tree, if it is the best so far."""
    node, interval, stumps = work.nodes[level], work.intervals[level, index], work.sweep.stumps
    cost = (
        problem.penalty
        + stumps[LOWER, index - first]["cost"]
        + stumps[UPPER, index - first]["cost"]
    )
    if cost < work.costs[level, node["side"]] - problem.tolerance:
        work.costs[level, node["side"]], tree = cost, work.trees[level, node["side"]]
        tree[ROOT, 0], tree[ROOT, 1] = interval["feature"], interval["low"]
        for side in range(2):
            stump, child = stumps[side, index - first], 2 * ROOT + side
            tree[child, 0], tree[child, 1] = stump["feature"], stump["threshold"]
            if node["depth"] == 2:
                tree[2 * child, 0] = tree[2 * child + 1, 0] = LEAF


@kernel
def _tighten_feature(problem: Problem, work: Workspace, level: int, first: int, halt: Ints) -> None:
    """Bound the intervals from `first` on, which are alike, and leave them in the output."""
    node, n_features = work.nodes[level], len(problem.codes)
    stop = node["end"]
    for side in range(2):
        if not _start_side(problem, work, level, first, side):
            break
        # The leaf comes first: no stump needs a bound above its cost.
        for step in range(n_features + 1):
            if halt[0]:
                return
            _sweep(problem, work, level, first, side, step - 1 if step else n_features)
        for index in range(first, stop):
            update_bound(problem, work, level, index)
    node["end"] = first
    for index in range(first, stop):
        if work.intervals[level, index]["bound"] < node["target"]:
            if node["resolution"] == 0:
                _keep_best(problem, work, level, first, index)
            settle(problem, work, level, index)
        emit(work, level, index)


@kernel
def tighten_depth_two(problem: Problem, work: Workspace, level: int, halt: Ints) -> None:
    """Make one pass over the node's intervals."""
    node = work.nodes[level]
    for feature in range(len(problem.codes)):
        work.sweep.n_bins[feature] = -1
    index = next_interval(work, level)
    while index >= 0:
        first, leader, is_open = node["end"], index, False
        while index >= 0 and are_alike(work, level, leader, index):
            is_open |= work.intervals[level, index]["bound"] < node["target"]
            _subdivide(problem, work, level, index)
            node["n_read"] += 1
            index = next_interval(work, level)
        if is_open and not work.is_full[0]:
            _tighten_feature(problem, work, level, first, halt)
