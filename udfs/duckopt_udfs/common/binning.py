"""Binning numbers, and hashing rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry
from duckopt_udfs.common.layout import Indices
from duckopt_udfs.common.random import scramble

Array = NDArray[Any]
_BLOCK = 512


@entry
def find_bins(values: Array, edges: Array, least: Array, bins: Indices) -> None:
    """Write how many `edges` lie below each value, and lower each bin's `least` to its values.

    The edges are padded with the greatest number, to a power of two. NaN falls in bin 0.
    """
    for start in range(0, len(values), _BLOCK):
        block, codes = values[start : start + _BLOCK], bins[start : start + _BLOCK]
        for place in range(len(block)):
            codes[place] = 0
        # One step of a binary search for a whole block, so that the loads overlap.
        step = len(edges) >> 1
        while step:
            probes, stride = edges[step - 1 :], np.uint32(step)
            for place in range(len(block)):
                codes[place] += stride * np.uint32(probes[codes[place]] < block[place])
            step >>= 1
        for place in range(len(block)):
            if block[place] < least[codes[place]]:
                least[codes[place]] = block[place]


@entry
def hash_column(column: Array, hashes: NDArray[np.uint64]) -> None:
    """Fold a column of unsigned integers into each row's hash."""
    for row in range(len(hashes)):
        hashes[row] = scramble(hashes[row] + np.uint64(column[row]) + np.uint64(1))
