"""A greedy node's best split on one feature, from that feature's runs.

The runs of free codes come first. A split is a side for each of those codes, in `scan.sides[0]`,
and a *place*: the first run of an ordered code that goes up.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.layout import Floats, Loss
from duckopt_udfs.common.losses import fill_costs
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.greedy.layout import (
    ABSENT,
    COUNT,
    NO_CODE_ABOVE,
    NO_CODE_BELOW,
    VALUE,
    WEIGHT,
    GrowerInputs,
    GrowingTree,
    Scan,
)
from duckopt_udfs.search.split_selection import CANDIDATES, best_subset, cheapest

# Gains that differ by less than this share of a node's cost and weight are ties.
_NOISE = 1e-13
_SUBSET_RESTARTS = 10


@kernel
def leaf_cost(loss: Loss, scan: Scan, sums: Floats) -> float:
    """The cost of one leaf."""
    lanes = scan.scratch.lanes
    for index in range(len(sums)):
        lanes.sums[index, 0] = sums[index]
    fill_costs(loss, lanes, 1)
    return np.float64(lanes.costs[0])


@inline
def _code(inputs: GrowerInputs, scan: Scan, run: int) -> int:
    return np.int64(scan.keys[np.uint64(run)]) >> inputs.shift  # type: ignore[return-value]


@inline
def _add_run(inputs: GrowerInputs, scan: Scan, run: int, sign: float, sums: Floats) -> None:
    place = np.uint64(run)
    slot = np.uint64(scan.keys[place] & (1 << inputs.shift) - 1)
    sums[slot] += sign * scan.runs[place, WEIGHT]
    sums[VALUE] += sign * scan.runs[place, VALUE]
    sums[np.uint64(len(sums) - 1)] += sign * scan.runs[place, COUNT]


@kernel
def _sum_levels(inputs: GrowerInputs, scan: Scan, start: int, stop: int) -> int:
    """Lay out the runs of free codes as `best_subset` reads them. Returns the number of codes."""
    groups, codes, sums = scan.scratch.groups, scan.scratch.tags[0], scan.scratch.vectors[1]
    count, run = 0, start
    while run < stop:
        codes[count], weight = _code(inputs, scan, run), 0.0
        for index in range(len(sums)):
            sums[index] = 0.0
        while run < stop and _code(inputs, scan, run) == codes[count]:
            _add_run(inputs, scan, run, 1.0, sums)
            weight += scan.runs[run, WEIGHT]
            run += 1
        for index in range(len(sums)):
            groups[index, count] = sums[index]
        groups[len(sums), count] = weight
        count += 1
    return count


@kernel
def _best_place(
    inputs: GrowerInputs, scan: Scan, start: int, stop: int, bound: float
) -> tuple[int, float]:
    """The best place, with the sums in `vectors[3]` on the lower side. -1 if none beats `bound`."""
    lanes, running, places = scan.scratch.lanes, scan.scratch.vectors[3], scan.scratch.tags[1]
    keys, runs, sums = scan.keys, scan.runs, lanes.sums
    n_slots, last = inputs.n_slots, len(running) - 1
    shift, mask = np.uint32(inputs.shift), np.uint32((1 << inputs.shift) - 1)
    weight, value, rows = running[WEIGHT], running[VALUE], running[last]
    best = -1
    for first in range(start, stop, CANDIDATES):
        count = np.uint64(0)
        for step in range(first, min(first + CANDIDATES, stop)):
            run = np.uint64(step)
            if n_slots <= 2:
                # Sums that stay in registers. With one slot, sum 1 is the value.
                is_second = np.float64(keys[run] & mask)
                weight += runs[run, WEIGHT] * (1.0 - is_second)
                value += runs[run, WEIGHT] * is_second + runs[run, VALUE]
                sums[WEIGHT, count], sums[VALUE, count] = weight, value
            else:
                running[keys[run] & mask] += runs[run, WEIGHT]
                for slot in range(n_slots):
                    sums[slot, count] = running[slot]
            rows += runs[run, COUNT]
            sums[np.uint64(last), count], places[count] = rows, step + 1
            is_last = step + 1 == stop
            count += np.uint64(is_last | (keys[run] >> shift != keys[run + np.uint64(1)] >> shift))
        lane, cost = cheapest(inputs.loss, lanes, scan.total, np.int64(count))  # type: ignore[arg-type]
        if cost < bound:
            best, bound = places[lane], cost
    return best, bound


@kernel
def _best_threshold(
    inputs: GrowerInputs, scan: Scan, n_levels: int, start: int, stop: int, bound: float
) -> tuple[int, float]:
    """Try every place with every assignment of the few free codes."""
    scratch, best = scan.scratch, -1
    for uppers in range(1 << n_levels):
        for index in range(len(scan.total)):
            base = 0.0
            for level in range(n_levels):
                base += 0.0 if uppers >> level & 1 else scratch.groups[index, level]
            scratch.vectors[3, index] = base
        place, bound = _best_place(inputs, scan, start, stop, bound)
        if place >= 0:
            best = place
            for level in range(n_levels):
                scan.sides[0, scratch.tags[0, level]] = uppers >> level & 1
    return best, bound


@kernel
def _random_split(
    inputs: GrowerInputs, scan: Scan, feature: int, n_levels: int, start: int, stop: int
) -> tuple[int, float]:
    """Draw a side for each free code, and a threshold between the least and greatest value."""
    scratch, sides, place = scan.scratch, scan.sides[0], stop
    codes, sums, state = scratch.tags[0], scratch.vectors[3], scratch.random
    for level in range(n_levels):
        sides[codes[level]] = below(state, 2)
    if start < stop and _code(inputs, scan, start) < _code(inputs, scan, stop - 1):
        positions = inputs.table.positions[inputs.table.offsets[feature] :]
        least, greatest = _code(inputs, scan, start), _code(inputs, scan, stop - 1)
        share = uniform(state)
        drawn = (1 - share) * positions[least] + share * positions[greatest]
        for run in range(stop - 1, start, -1):
            code = _code(inputs, scan, run)
            if code == greatest or (code > least and positions[code] > drawn):
                place = run
    elif n_levels:
        upper = below(state, n_levels)
        if start == stop:
            sides[codes[(upper + 1 + below(state, n_levels - 1)) % n_levels]] = 0
        sides[codes[upper]] = 1
    for index in range(len(sums)):
        sums[index] = 0.0
        for level in range(n_levels):
            sums[index] += 0.0 if sides[codes[level]] else scratch.groups[index, level]
    for run in range(start, place):
        _add_run(inputs, scan, run, 1.0, sums)
    for index in range(len(sums)):
        scratch.lanes.sums[index, 0] = sums[index]
    return place, cheapest(inputs.loss, scratch.lanes, scan.total, 1)[1]


@kernel
def _record(
    inputs: GrowerInputs, scan: Scan, tree: GrowingTree, node: int, marks: tuple[int, int, int, int]
) -> None:
    """Store the candidate. `marks` are the first run, the first ordered, the place and the end."""
    first, ordered, place, stop = marks
    record, child_sums, sides = tree.nodes[node], tree.child_sums[node], scan.sides[1]
    n_free, n_codes = (
        inputs.table.n_free[record["feature"]],
        inputs.table.n_codes[record["feature"]],
    )
    for side in range(2):
        weight = value = count = 0.0
        for run in range(place if side else ordered, stop if side else place):
            weight += scan.runs[np.uint64(run), WEIGHT]
            value += scan.runs[np.uint64(run), VALUE]
            count += scan.runs[np.uint64(run), COUNT]
        child_sums[side, WEIGHT], child_sums[side, VALUE], child_sums[side, COUNT] = (
            weight,
            value,
            count,
        )
    for code in range(n_free):
        sides[code] = ABSENT
    for run in range(first, ordered):
        code = _code(inputs, scan, run)
        sides[code] = scan.sides[0, code]
        for column in range(3):
            child_sums[sides[code], column] += scan.runs[run, column]
    mass = WEIGHT if inputs.growth.weighs_rows else COUNT
    record["upper_is_heavier"] = child_sums[1, mass] > child_sums[0, mass] * (1 + 1e-9)

    # Codes that the node never saw go where missing values do.
    forced = inputs.table.forced[record["feature"]]
    default = forced if forced >= 0 else np.int64(record["upper_is_heavier"])
    if forced < 0 or n_free == n_codes:
        default = default if sides[0] == ABSENT else np.int64(sides[0])
    for code in range(n_free):
        sides[code] += default if sides[code] == ABSENT else 0
    record["low"] = _code(inputs, scan, place - 1) if place > ordered else NO_CODE_BELOW
    record["high"] = _code(inputs, scan, place) if place < stop else NO_CODE_ABOVE
    if ordered < place < stop:
        record["cut"] = (record["low"] + record["high"] - 1) // 2
    else:
        record["cut"] = n_free - 1 if ordered == stop and default else n_codes


@kernel
def try_feature(
    inputs: GrowerInputs, scan: Scan, tree: GrowingTree, node: int, feature: int, n_runs: int
) -> None:
    """Give the node its best split on the runs in `scan`, if that beats the one that it has."""
    record, total, n_free = tree.nodes[node], scan.total, inputs.table.n_free[feature]
    for index in range(len(total)):
        total[index] = tree.sums[node, index]
    first = 0
    while inputs.growth.skips_missing and first < n_runs and _code(inputs, scan, first) == 0:
        _add_run(inputs, scan, first, -1.0, total)
        first += 1
    if first == n_runs or _code(inputs, scan, first) == _code(inputs, scan, n_runs - 1):
        return
    ordered = first
    while ordered < n_runs and _code(inputs, scan, ordered) < n_free:
        ordered += 1
    n_levels = _sum_levels(inputs, scan, first, ordered)
    whole = leaf_cost(inputs.loss, scan, total)
    noise = _NOISE * abs(whole)
    for slot in range(inputs.n_slots if inputs.n_slots > 1 else 0):
        noise += _NOISE * total[slot]
    # A first split need only reach the least gain. A later one must beat the first.
    bound = whole - record["gain"] + (noise if record["feature"] < 0 else -noise)
    if inputs.growth.is_random:
        place, cost = _random_split(inputs, scan, feature, n_levels, ordered, n_runs)
    elif ordered < n_runs:
        place, cost = _best_threshold(inputs, scan, n_levels, ordered, n_runs, bound)
    else:
        place = n_runs
        cost = best_subset(
            inputs.loss, scan.scratch, total, scan.sides[0], n_levels, _SUBSET_RESTARTS, bound
        )
    if place >= 0 and cost < bound:
        record["feature"], record["gain"] = feature, whole - cost
        _record(inputs, scan, tree, node, (first, ordered, place, n_runs))
