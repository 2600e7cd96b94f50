"""Choosing among candidate splits of one leaf, given the sums on each one's lower side."""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, vectorised
from duckopt_udfs.common.layout import LANES, TINY, Bytes, Floats, Ints, Lanes, Loss, Scratch
from duckopt_udfs.common.losses import apply_limits, fill_costs, fill_gradients
from duckopt_udfs.common.random import uniform
from duckopt_udfs.search.monotone import apply_monotonicity

# A candidate takes two lanes, one for each child.
CANDIDATES = LANES // 2
MAX_LEVELS_ENUMERATED = 8


@vectorised
def cost_children(loss: Loss, lanes: Lanes, total: Floats, count: int) -> None:
    """Cost `count` candidates: lane i is a lower child, and lane count + i becomes its upper."""
    for index in range(len(total)):
        lower, upper, whole = lanes.sums[index], lanes.sums[index][count:], total[index]
        for lane in range(count):
            upper[lane] = whole - lower[lane]
    fill_costs(loss, lanes, 2 * count)


@kernel
def cheapest(loss: Loss, lanes: Lanes, total: Floats, count: int) -> tuple[int, float]:
    """The first of the best valid candidates, and its cost."""
    cost_children(loss, lanes, total, count)
    apply_limits(loss, lanes, 2 * count)
    apply_monotonicity(loss, lanes, count)
    lower, upper = lanes.costs, lanes.costs[count:]
    best, least = 0, np.inf
    for lane in range(count):
        if lower[lane] + upper[lane] < least:
            best, least = lane, lower[lane] + upper[lane]
    return best, least


@kernel
def sort_by_key(keys: Floats, order: Ints, count: int) -> None:
    """Write the indices 0 to count - 1 by rising key (Shell sort)."""
    for index in range(count):
        order[index] = index
    gap = count
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for index in range(gap, count):
            item, place = order[index], index
            while place >= gap and keys[order[place - gap]] > keys[item]:
                order[place] = order[place - gap]
                place -= gap
            order[place] = item


@kernel
def order_levels(scratch: Scratch, direction: Floats, count: int) -> None:
    """Sort the levels in `scratch.groups` by their mean along a direction, into `tags[1]`."""
    groups = scratch.groups
    for level in range(count):
        key = 0.0
        for index in range(len(direction)):
            key += direction[index] * groups[index, level]
        scratch.keys[level] = key / max(groups[len(direction), level], TINY)
    sort_by_key(scratch.keys, scratch.tags[1], count)


@kernel
def draw_direction(loss: Loss, scratch: Scratch, direction: Floats) -> None:
    """A random direction among the sums that the loss reads."""
    for index in range(len(direction)):
        is_read = index < loss.terms[len(loss.terms) - 1]["stop"]
        direction[index] = uniform(scratch.random) - 0.5 if is_read else 0.0


@inline
def _enumerate_subsets(
    loss: Loss, scratch: Scratch, total: Floats, count: int
) -> tuple[int, float]:
    """Try every subset without the last level. Returns the best as a bit mask, and its cost."""
    n_subsets = (1 << (count - 1)) - 1
    for index in range(len(total)):
        sums = scratch.lanes.sums[index]
        for level in range(count - 1):
            first, own = (1 << level) - 1, scratch.groups[index, level]
            sums[first] = own
            for lane in range(first):
                sums[first + 1 + lane] = sums[lane] + own
    lane, cost = cheapest(loss, scratch.lanes, total, n_subsets)
    return lane + 1, cost


@inline
def _scan_levels(loss: Loss, scratch: Scratch, total: Floats, count: int) -> tuple[int, float]:
    """Try every prefix of the ordered levels. Leaves the best one's sums in `vectors[2]`."""
    order, running, kept = scratch.tags[1], scratch.vectors[1], scratch.vectors[2]
    for index in range(len(total)):
        running[index] = 0.0
    best, least = 0, np.inf
    for start in range(0, count - 1, CANDIDATES):
        size = min(CANDIDATES, count - 1 - start)
        for index in range(len(total)):
            for lane in range(size):
                running[index] += scratch.groups[index, order[start + lane]]
                scratch.lanes.sums[index, lane] = running[index]
        lane, cost = cheapest(loss, scratch.lanes, total, size)
        if cost < least:
            best, least = start + lane + 1, cost
            for index in range(len(total)):
                kept[index] = scratch.lanes.sums[index, lane]
    return best, least


@inline
def _direction_from_children(loss: Loss, scratch: Scratch, total: Floats) -> None:
    """Point `vectors[0]` along the difference of the last scan's two gradients."""
    direction, upper_gradients, sums = scratch.vectors[0], scratch.vectors[1], scratch.vectors[2]
    fill_gradients(loss, scratch.lanes, sums, direction)
    for index in range(len(total)):
        sums[index] = total[index] - sums[index]
    fill_gradients(loss, scratch.lanes, sums, upper_gradients)
    for index in range(len(total)):
        direction[index] -= upper_gradients[index]


@kernel
def best_subset(
    loss: Loss,
    scratch: Scratch,
    total: Floats,
    sides: Bytes,
    count: int,
    restarts: int,
    bound: float,
) -> float:
    """Split `count` levels in two. If that costs under `bound`, write `sides`. Returns the cost.

    `scratch.groups` holds each level's sums and then its weight, and `tags[0]` its code. Few levels
    are enumerated. Otherwise each restart sorts them along a random direction, cuts that order, and
    sorts again by which child each level prefers. Where a leaf predicts one number, any direction
    gives the order that holds the best subset, so one restart is enough.
    """
    codes = scratch.tags[0]
    if count < 2:
        return bound
    if count <= MAX_LEVELS_ENUMERATED:
        mask, cost = _enumerate_subsets(loss, scratch, total, count)
        if cost < bound:
            for level in range(count):
                sides[codes[level]] = 1 - (mask >> level & 1)
        return min(cost, bound)
    for _ in range(1 if loss.terms[len(loss.terms) - 1]["stop"] <= 2 else restarts):
        draw_direction(loss, scratch, scratch.vectors[0])
        previous = np.inf
        while True:
            order_levels(scratch, scratch.vectors[0], count)
            n_lower, cost = _scan_levels(loss, scratch, total, count)
            if not cost < previous - TINY:
                break
            previous = cost
            if cost < bound:
                bound = cost
                for rank in range(count):
                    sides[codes[scratch.tags[1, rank]]] = rank >= n_lower
            _direction_from_children(loss, scratch, total)
    return bound
