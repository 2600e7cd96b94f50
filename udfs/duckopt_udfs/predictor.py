"""Scoring many rows. `duckopt.predict.arrays` describes the arrays."""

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
    """Write the (tree, row) leaves. A block of rows descends in step, to overlap loads."""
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


@entry
def predict_linear(
    terms: tuple[Indices, Ints, Floats, Floats],
    values: NDArray[Any],
    chosen: Indices,
    parts: Floats,
    out: Floats,
) -> None:
    """Write each row's value under its chosen formula. Terms are summed pairwise, as in SQL."""
    starts, columns, weights, fills = terms
    one = np.uint64(1)
    for row in range(len(out)):
        start, own = np.uint64(starts[chosen[row]]), values[row]
        count = np.uint64(starts[chosen[row] + one]) - start
        for place in range(count):
            term = start + np.uint64(place)
            value = np.float64(own[np.uint64(columns[term])]) if columns[term] >= 0 else 1.0
            parts[place] = weights[term] * (value if value == value else fills[term])
        while count > one:
            for place in range(count >> one):
                pair = np.uint64(place) << one
                parts[place] = parts[pair] + parts[pair + one]
            if count & one:
                parts[count >> one] = parts[count - one]
            count = (count + one) >> one
        out[row] = parts[0]
