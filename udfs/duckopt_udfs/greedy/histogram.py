"""A node's rows as runs of one feature: through a histogram if they are many, else by sorting."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import kernel
from duckopt_udfs.common.layout import Floats, Indices
from duckopt_udfs.greedy.layout import (
    BINS_PER_ROW,
    COUNT,
    RADIX_BITS,
    VALUE,
    WEIGHT,
    Entries,
    GrowerInputs,
    GrowerWorkspace,
    Scan,
)

_FEW_ROWS = 40
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


@kernel
def gather(entries: Entries, rows: Indices, gathered: Entries, sums: Floats) -> None:
    """Copy the entries of some rows side by side, and write their sums."""
    for index in range(len(sums)):
        sums[index] = 0.0
    if len(entries.slots):
        for place in range(len(rows)):
            slot, weight = entries.slots[rows[place]], entries.weights[rows[place]]
            gathered.slots[place], gathered.weights[place] = slot, weight
            sums[slot] += weight
    else:
        weight = value = 0.0
        for place in range(len(rows)):
            gathered.weights[place] = entries.weights[rows[place]]
            gathered.values[place] = entries.values[rows[place]]
            weight += gathered.weights[place]
            value += gathered.values[place]
        sums[WEIGHT], sums[VALUE] = weight, value
    sums[len(sums) - 1] = 0 if len(entries.counts) else len(rows)
    for place in range(len(rows) if len(entries.counts) else 0):
        gathered.counts[place] = entries.counts[rows[place]]
        sums[len(sums) - 1] += gathered.counts[place]


@kernel
def read_histogram(histogram: Floats, scan: Scan) -> int:
    """Make a run of each bin that holds a row. Returns their number."""
    keys, runs, count = scan.keys, scan.runs, np.uint64(0)
    for key in range(len(histogram)):
        keys[count] = key
        runs[count, WEIGHT] = histogram[key, WEIGHT]
        runs[count, VALUE] = histogram[key, VALUE]
        runs[count, COUNT] = histogram[key, COUNT]
        count += np.uint64(histogram[key, COUNT] > 0)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def read_class_histogram(histogram: Floats, shift: int, scan: Scan) -> int:
    """The same for (code, sum), with a weight per slot. A code's first run gets all its count."""
    keys, runs, count, last = scan.keys, scan.runs, 0, histogram.shape[1] - 1
    for code in range(len(histogram)):
        n_rows = histogram[code, last]
        for slot in range(last if n_rows else 0):
            if histogram[code, slot] > 0:
                keys[count], runs[count, WEIGHT] = code << shift | slot, histogram[code, slot]
                runs[count, VALUE], runs[count, COUNT] = 0.0, n_rows
                count, n_rows = count + 1, 0.0
    return count


@kernel
def _sort_by_code(workspace: GrowerWorkspace, count: int, n_codes: int) -> int:
    """Sort `sorting[0]` by its upper child_sums, stably. Returns the row that holds the result."""
    if count <= _FEW_ROWS:
        # No two items are equal, so counting the smaller ones places each without a branch.
        items = workspace.sorting[0]
        for place in range(count):
            rank = np.uint64(0)
            for other in range(count):
                rank += np.uint64(items[other] < items[place])
            workspace.sorting[1, rank] = items[place]
        return 1
    buckets, done, side = workspace.buckets, 0, 0
    mask = np.uint64(len(buckets) - 1)
    while (n_codes - 1) >> done:
        source, target, bits = (
            workspace.sorting[side],
            workspace.sorting[1 - side],
            np.uint64(32 + done),
        )
        for digit in range(len(buckets)):
            buckets[digit] = 0
        for place in range(count):
            buckets[source[place] >> bits & mask] += 1
        start = 0
        for digit in range(len(buckets)):
            buckets[digit], start = start, start + buckets[digit]
        for place in range(count):
            bucket = source[place] >> bits & mask
            target[buckets[bucket]] = source[place]
            buckets[bucket] += 1
        done, side = done + RADIX_BITS, 1 - side
    return side


@kernel
def _fill_runs(
    codes: NDArray[Any], n_codes: int, shift: int, rows: Indices, workspace: GrowerWorkspace
) -> int:
    slots, weights, values = (
        workspace.gathered.slots,
        workspace.gathered.weights,
        workspace.gathered.values,
    )
    bits, counts = np.uint64(shift), workspace.gathered.counts
    if n_codes << shift <= BINS_PER_ROW * len(rows):
        histogram = workspace.histogram[: n_codes << shift]
        for place in range(len(rows)):
            key = np.uint64(codes[rows[place]]) << bits | np.uint64(slots[place])
            histogram[key, WEIGHT] += weights[place]
            histogram[key, VALUE] += values[place]
            histogram[key, COUNT] += counts[place] if len(counts) else 1.0
        count = read_histogram(histogram, workspace.scan)
        for key in workspace.scan.keys[:count]:
            histogram[key, WEIGHT] = histogram[key, VALUE] = histogram[key, COUNT] = 0.0
        return count
    for place in range(len(rows)):
        workspace.sorting[0, place] = np.uint64(codes[rows[place]]) << _HALF | np.uint64(place)
    items = workspace.sorting[_sort_by_code(workspace, len(rows), n_codes)]
    keys, runs = workspace.scan.keys, workspace.scan.runs
    for run in range(len(rows)):
        origin = items[run] & _LOW_HALF
        keys[run] = items[run] >> _HALF << bits | np.uint64(slots[origin])
        runs[run, WEIGHT], runs[run, VALUE] = weights[origin], values[origin]
        runs[run, COUNT] = counts[origin] if len(counts) else 1.0
    return len(rows)


@kernel
def fill_runs(inputs: GrowerInputs, workspace: GrowerWorkspace, feature: int, rows: Indices) -> int:
    """Write the runs of the rows last gathered into `workspace.scan`. Returns their number."""
    table, shift = inputs.table, inputs.shift
    n_codes = table.n_codes[feature]
    if len(table.narrow):
        return _fill_runs(table.narrow[feature], n_codes, shift, rows, workspace)
    if len(table.wide):
        return _fill_runs(table.wide[feature], n_codes, shift, rows, workspace)
    return _fill_runs(table.exact[feature], n_codes, shift, rows, workspace)
