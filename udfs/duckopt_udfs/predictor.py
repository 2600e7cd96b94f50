"""Sending many rows through a fitted model. `duckopt.predict.arrays.traversal` describes the arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry
from duckopt_udfs.common.layout import Flags, Floats, Indices, Ints

_BLOCK = 128


@entry
def walk(
    tests: tuple[Indices, Floats, Floats, Indices],
    flips: tuple[Indices, Indices, Flags],
    trees: tuple[Indices, Ints],
    rows: tuple[NDArray[Any], Indices],
    leaves: Indices,
) -> None:
    """Write the (tree, row) leaves. A block of rows steps together, so that none waits."""
    columns, signs, bounds, children = tests
    coded, offsets, table = flips
    roots, depths = trees
    values, levels = rows
    for tree in range(len(roots)):
        for start in range(0, len(values), _BLOCK):
            block, block_levels = values[start : start + _BLOCK], levels[start : start + _BLOCK]
            nodes = leaves[tree][start : start + _BLOCK]
            for row in range(len(block)):
                nodes[row] = roots[tree]
            for _ in range(depths[tree]):
                moved = np.uint32(0)
                for row in range(len(block)):
                    node = nodes[row]
                    departs = block[row, columns[node]] * signs[node] >= bounds[node]
                    if len(table) > 1:
                        departs ^= table[offsets[node] + block_levels[row, coded[node]]]
                    child = children[np.uint64(2) * node + np.uint64(departs)]
                    nodes[row] = child
                    moved |= child ^ node
                if not moved:
                    break
