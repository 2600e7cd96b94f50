"""Adding a block of binned rows to the histograms of the leaves that they reach in a tree."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry, vectorised
from duckopt_udfs.common.layout import Bytes, Floats, Indices, Ints
from duckopt_udfs.greedy.nodes import copy_rows, partition_by_side


class Routing(NamedTuple):
    """A tree on codes, and the histograms that are wanted of its leaves."""

    # (split, 5), parents first: its node, its lower and upper child, the column of the codes that
    # it reads, and where that column's sides start.
    splits: Ints
    sides: Bytes
    # (histogram, 3): its leaf, its column, and its first bin in the result.
    histograms: Ints


class Block(NamedTuple):
    """Some rows and what they add. Rows count from `start`."""

    start: int
    slots: NDArray[np.uint16]  # (statistic, row): the sum that it adds to
    values: Floats  # (statistic, row)


class Buffers(NamedTuple):
    """One thread's workspace."""

    spans: Ints  # (node, 2): where its rows start and stop
    spare: Indices
    row_sides: Bytes
    slots: NDArray[np.uint16]  # of one statistic, in the order of the rows
    values: Floats


def new_buffers(n_nodes: int, n_rows: int) -> Buffers:
    """Allocate for blocks of at most `n_rows` rows."""
    kinds = (np.uint32, np.uint8, np.uint16, np.float64)
    by_row: list[Any] = [np.empty(n_rows + 1, kind) for kind in kinds]
    return Buffers(np.zeros((n_nodes, 2), np.int64), *by_row)


@vectorised
def _add(
    codes: NDArray[Any], rows: Indices, slots: NDArray[np.uint16], values: Floats, sums: Floats
) -> None:
    for place in range(len(rows)):
        sums[codes[rows[place]], slots[place]] += values[place]


@entry
def add_block(
    codes: NDArray[Any],
    routing: Routing,
    block: Block,
    rows: Indices,
    buffers: Buffers,
    sums: Floats,
) -> None:
    """Add `rows` to `sums`, which is (bin, sum). `codes` is (column, row). Reorders `rows`."""
    spans, splits, wanted = buffers.spans, routing.splits, routing.histograms
    spans[0, 0], spans[0, 1] = 0, len(rows)
    for index in range(len(splits)):
        node, lower, upper = splits[index, 0], splits[index, 1], splits[index, 2]
        column, sides = codes[splits[index, 3], block.start :], routing.sides[splits[index, 4] :]
        own = rows[spans[node, 0] : spans[node, 1]]
        for place in range(len(own)):
            buffers.row_sides[place] = sides[column[own[place]]]
        n_lower = partition_by_side(own, buffers.row_sides, own, buffers.spare)
        copy_rows(buffers.spare, own[n_lower:])
        spans[lower, 0], spans[upper, 1] = spans[node, 0], spans[node, 1]
        spans[lower, 1] = spans[upper, 0] = spans[node, 0] + n_lower
    for statistic in range(len(block.values)):
        slots, values = block.slots[statistic], block.values[statistic]
        for place in range(len(rows)):
            buffers.slots[place], buffers.values[place] = slots[rows[place]], values[rows[place]]
        for index in range(len(wanted)):
            start, stop = spans[wanted[index, 0], 0], spans[wanted[index, 0], 1]
            _add(
                codes[wanted[index, 1], block.start :],
                rows[start:stop],
                buffers.slots[start:stop],
                buffers.values[start:stop],
                sums[wanted[index, 2] :],
            )
