"""Bounding a node that has at most two levels of splits.

Its open intervals are cut down to the resolution. For each pair of features, a sweep along the
first then adds cells to a histogram of the second, which bounds the best stump beside each
interval. A stump whose threshold lies inside a bin costs at least what it would without that bin.
Only stumps that could still bring their interval below the node's target are bounded again.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, vectorised
from duckopt_udfs.common.layout import LEAF, ROOT, Ints
from duckopt_udfs.prove.layout import LOWER, UPPER, Problem, Workspace
from duckopt_udfs.prove.nodes import (
    add_up,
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
    bins, is_mixed, marginal = (
        sweep.bins[feature],
        sweep.is_mixed[feature],
        sweep.marginals[feature],
    )
    limit, n_sums = problem.resolutions.bin * work.nodes[level]["resolution"], len(work.sums)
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
            sweep.thresholds[feature, count], is_mixed[count], sweep.starts[count] = code, 0, start
            count, mass, label = count + 1, own_mass, own_label
        else:
            is_mixed[np.uint64(count - 1)] = not is_run
            label = label if is_run else -1
        start = stop
    sweep.n_bins[feature], sweep.starts[count] = count, len(cells)
    for index in range(count * n_sums):
        marginal[index] = 0
    for index in range(count):
        own = cells[sweep.starts[index] : sweep.starts[index + 1]]
        add_up(problem, own, marginal[index * n_sums :])
        for cell in own:
            bins[cell] = index * n_sums
    work.effort[0] += (4 + problem.slots.shape[1]) * len(cells)


@kernel
def _append_part(
    work: Workspace, level: int, index: int, low: int, high: int, start: int, stop: int
) -> None:
    """Append some of an interval's thresholds, whose gap is from `start` to `stop`."""
    part = allocate(work, level)
    if work.is_full[0]:
        return
    copy_interval(work, level, index, part)
    work.intervals[level, part]["low"], work.intervals[level, part]["high"] = low, high
    stumps = work.sweep.stumps[2 * (part - work.nodes[level]["swept"]) :]
    stumps[LOWER]["position"], stumps[UPPER]["position"] = start, stop


@kernel
def _subdivide(problem: Problem, work: Workspace, level: int, index: int) -> None:
    """Append an interval, in about equal parts if it is open and wider than the resolution."""
    node, interval = work.nodes[level], work.intervals[level, index]
    feature, low, high, start, stop = interval["feature"], interval["low"], interval["high"], 0, 0
    if interval["bound"] < node["target"]:
        codes, cells = problem.codes[feature], sorted_cells(work, level, feature)
        start, stop = count_below(codes, cells, low), count_below(codes, cells, high)
        whole = total(problem.masses, cells[start:stop])
        limit = problem.resolutions.gap * node["resolution"]
        share, mass, position = whole / np.ceil(whole / limit), 0.0, start
        while whole > limit and position < stop:
            mass += problem.masses[cells[np.uint64(position)]]
            position += 1
            if mass > share:
                code = int(np.int64(codes[cells[position - 1]]))
                end = start + count_below(codes, cells[start:position], code)
                _append_part(work, level, index, low, code, start, end)
                while position < stop and codes[cells[np.uint64(position)]] == code:
                    position += 1
                low, start, mass = code + 1, position, 0.0
    _append_part(work, level, index, low, high, start, stop)


@kernel
def _queue_stumps(problem: Problem, work: Workspace, level: int) -> tuple[int, int]:
    """List the stumps beside open intervals, from whichever end makes the sweep shorter.

    Returns their number, and the side that the sweep starts on.
    """
    node, sweep, count = work.nodes[level], work.sweep, 0
    cells = sorted_cells(work, level, work.intervals[level, node["swept"]]["feature"])
    for index in range(node["swept"], node["end"]):
        if work.intervals[level, index]["bound"] < node["target"]:
            lower = 2 * (index - node["swept"])
            gap = cells[sweep.stumps[lower]["position"] : sweep.stumps[lower + 1]["position"]]
            slack = node["slack"] + (
                total(problem.slacks, gap) if len(problem.loss.minimums) else 0
            )
            for side in range(2):
                stump, other = sweep.stumps[lower + side], child_bound(work, level, index, 1 - side)
                stump["slack"], stump["cutoff"] = slack, node["target"] - problem.penalty - other
                sweep.queue[count] = lower + side
                count += 1
    queue, stumps = sweep.queue, sweep.stumps
    is_reversed = stumps[queue[0]]["position"] + stumps[queue[count - 1]]["position"] > len(cells)
    for place in range(count if is_reversed else 0):
        stumps[queue[place]]["position"] = len(cells) - stumps[queue[place]]["position"]
    for place in range(count // 2 if is_reversed else 0):
        queue[place], queue[count - 1 - place] = queue[count - 1 - place], queue[place]
    size = stumps[queue[count - 1]]["position"]
    for position in range(size):
        sweep.cells[position] = cells[
            np.uint64(len(cells) - 1 - position if is_reversed else position)
        ]
    for entry in range(problem.slots.shape[1]):
        for position in range(size):
            sweep.slots[position, entry] = problem.slots[sweep.cells[position], entry]
            sweep.values[position, entry] = problem.values[sweep.cells[position], entry]
    return count, UPPER if is_reversed else LOWER


@kernel
def _bound_leaves(problem: Problem, work: Workspace, level: int, n_queued: int, near: int) -> None:
    """Sum the cells of each stump and cost them as a leaf, which any split has to beat."""
    sweep, swept, n_swept = work.sweep, work.sweep.histogram[: len(work.sums)], 0
    for index in range(len(swept)):
        swept[index] = 0
    for lane in range(n_queued):
        place = sweep.queue[lane]
        add_up(problem, sweep.cells[n_swept : sweep.stumps[place]["position"]], swept)
        n_swept = sweep.stumps[place]["position"]
        for index in range(len(swept)):
            own = swept[index] if place & 1 == near else work.totals[level, index] - swept[index]
            work.sums[index, lane] = sweep.totals[place, index] = own
    cost_leaves(problem, work, n_queued)
    for lane in range(n_queued):
        place = sweep.queue[lane]
        stump = sweep.stumps[place]
        cost = (
            np.inf if is_too_small(problem, work, lane, stump["slack"]) else work.lanes.costs[lane]
        )
        stump["cost"], stump["feature"] = cost, LEAF
        stump["cutoff"] = min(stump["cutoff"], cost - problem.tolerance)
        work.bounds[
            level, work.nodes[level]["swept"] + (place >> 1), place & 1, len(problem.codes)
        ] = cost


@inline
def _add_cells(work: Workspace, feature: int, start: int, stop: int) -> None:
    """Add the next cells of the sweep to the histogram."""
    sweep, bins = work.sweep, work.sweep.bins[feature]
    cells, slots, values = sweep.cells[start:stop], sweep.slots[start:], sweep.values[start:]
    if values.shape[1] == 1:
        for position in range(len(cells)):
            sweep.histogram[np.uint32(bins[cells[position]] + slots[position, 0])] += values[
                position, 0
            ]
        return
    for position in range(len(cells)):
        first = bins[cells[position]]
        for entry in range(values.shape[1]):
            sweep.histogram[np.uint32(first + slots[position, entry])] += values[position, entry]


@inline
def _accumulate(work: Workspace, feature: int, place: int, is_near: bool, lane: int) -> None:
    """Write a stump's sums below each edge of the bins, and after them its sums above."""
    sweep, n_bins, n_sums = work.sweep, work.sweep.n_bins[feature], len(work.sums)
    for index in range(n_sums):
        swept, marginal = sweep.histogram[index:], sweep.marginals[feature][index:]
        below, above = work.sums[index][lane:], work.sums[index][lane + n_bins + 1 :]
        whole, running = sweep.totals[place, index], 0
        below[0], above[0] = 0, whole
        if is_near:
            for edge in range(n_bins):
                running += swept[np.uint64(edge * n_sums)]
                below[np.uint64(edge + 1)], above[np.uint64(edge + 1)] = running, whole - running
        else:
            for edge in range(n_bins):
                running += marginal[np.uint64(edge * n_sums)] - swept[np.uint64(edge * n_sums)]
                below[np.uint64(edge + 1)], above[np.uint64(edge + 1)] = running, whole - running


@inline
def _bound_stump(
    problem: Problem, work: Workspace, feature: int, place: int, lane: int, is_exact: bool
) -> float:
    """The least bound on a stump's two leaves over all bins, with its penalty."""
    sweep, stump = work.sweep, work.sweep.stumps[place]
    is_mixed, start, stop = sweep.is_mixed[feature], 0, sweep.n_bins[feature]
    upper = lane + stop + 1
    while start < stop and is_too_small(
        problem, work, lane + start + is_mixed[start], stump["slack"]
    ):
        start += 1
    while start < stop and is_too_small(problem, work, upper + stop - 1, stump["slack"]):
        stop -= 1
    below, above, least = work.lanes.costs[lane:], work.lanes.costs[upper:], np.inf
    for index in range(start, stop):
        edge = np.uint64(index)
        cost = below[edge] + above[edge + np.uint64(is_mixed[edge])]
        least = cost if cost < least else least
    if is_exact and least + problem.penalty < stump["cost"] - problem.tolerance:
        while below[start] + above[start] > least:
            start += 1
        stump["cost"], stump["feature"] = least + problem.penalty, feature
        stump["threshold"] = sweep.thresholds[feature, start]
    return least + problem.penalty


@vectorised
def _bound_batch(problem: Problem, work: Workspace, level: int, feature: int, count: int) -> None:
    """Cost the stumps in the lanes, and raise their intervals' bounds."""
    node, width = work.nodes[level], 2 * work.sweep.n_bins[feature] + 2
    cost_leaves(problem, work, count * width)
    for index in range(count):
        place = work.sweep.batch[index]
        bound = _bound_stump(problem, work, feature, place, index * width, node["resolution"] == 0)
        bounds = work.bounds[level, node["swept"] + (place >> 1), place & 1]
        bounds[feature] = max(bounds[feature], bound)


@vectorised
def _sweep(
    problem: Problem, work: Workspace, level: int, feature: int, n_queued: int, near: int
) -> None:
    """Bound the queued stumps on one feature, unless that bound has reached their cutoff."""
    sweep, bounds = work.sweep, work.bounds[level][work.nodes[level]["swept"] :]
    n_swept, count, width = 0, 0, 0
    for place in sweep.queue[:n_queued]:
        stump = sweep.stumps[place]
        if bounds[np.uint64(place >> 1), place & 1, np.uint64(feature)] >= stump["cutoff"]:
            continue
        if not width:
            if sweep.n_bins[feature] < 0:
                _bin_cells(problem, work, level, feature)
            width = 2 * sweep.n_bins[feature] + 2
            for index in range(sweep.n_bins[feature] * len(work.sums)):
                sweep.histogram[index] = 0
        _add_cells(work, feature, n_swept, stump["position"])
        _accumulate(work, feature, place, place & 1 == near, count * width)
        sweep.batch[count] = place
        n_swept, count = stump["position"], count + 1
        if count * width >= _BATCH:
            _bound_batch(problem, work, level, feature, count)
            count = 0
    if count:
        _bound_batch(problem, work, level, feature, count)
    work.effort[0] += n_swept * problem.slots.shape[1] + n_queued


@kernel
def _keep_best(problem: Problem, work: Workspace, level: int, index: int) -> None:
    """Make an exactly solved interval the node's tree, if it is the best so far."""
    node, interval = work.nodes[level], work.intervals[level, index]
    stumps = work.sweep.stumps[2 * (index - node["swept"]) :]
    cost = problem.penalty + stumps[LOWER]["cost"] + stumps[UPPER]["cost"]
    if cost < work.costs[level, node["side"]] - problem.tolerance:
        work.costs[level, node["side"]], tree = cost, work.trees[level, node["side"]]
        tree[ROOT, 0], tree[ROOT, 1] = interval["feature"], interval["low"]
        for side in range(2):
            child = 2 * ROOT + side
            tree[child, 0], tree[child, 1] = stumps[side]["feature"], stumps[side]["threshold"]
            if node["depth"] == 2:
                tree[2 * child, 0] = tree[2 * child + 1, 0] = LEAF


@kernel
def _tighten_parts(problem: Problem, work: Workspace, level: int, halt: Ints) -> None:
    """Bound the parts that were just appended, and leave them in the output."""
    node = work.nodes[level]
    n_queued, near = _queue_stumps(problem, work, level)
    _bound_leaves(problem, work, level, n_queued, near)
    for feature in range(len(problem.codes)):
        if halt[0]:
            return
        _sweep(problem, work, level, feature, n_queued, near)
    stop, node["end"] = node["end"], node["swept"]
    for index in range(node["swept"], stop):
        if work.intervals[level, index]["bound"] < node["target"]:
            update_bound(problem, work, level, index)
        if work.intervals[level, index]["bound"] < node["target"]:
            if node["resolution"] == 0:
                _keep_best(problem, work, level, index)
            settle(problem, work, level, index)
        emit(work, level, index)


@kernel
def tighten_depth_two(problem: Problem, work: Workspace, level: int, halt: Ints) -> None:
    """Make one pass over the node's intervals, taking those that are alike together."""
    node = work.nodes[level]
    for feature in range(len(problem.codes)):
        work.sweep.n_bins[feature] = -1
    index = next_interval(work, level)
    while index >= 0:
        node["swept"], leader, is_open = node["end"], index, False
        while index >= 0 and are_alike(work, level, leader, index):
            is_open |= work.intervals[level, index]["bound"] < node["target"]
            _subdivide(problem, work, level, index)
            node["n_read"] += 1
            index = next_interval(work, level)
        if work.is_full[0]:
            return
        if is_open:
            _tighten_parts(problem, work, level, halt)
