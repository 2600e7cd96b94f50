"""Each feature's cells in the order of its codes."""

import numpy as np

from duckopt_udfs._numba.jit import entry
from duckopt_udfs.common.layout import Indices, Ints


@entry
def sort_cells(codes: Indices, n_codes: Ints, starts: Indices, order: Indices) -> None:
    """Write a stable argsort of each feature's codes. `starts` is a buffer of over `n_codes`."""
    for feature in range(len(codes)):
        own, listed = codes[feature], order[feature]
        for code in range(n_codes[feature] + 1):
            starts[code] = 0
        for code in own:
            starts[code + 1] += 1
        for code in range(n_codes[feature]):
            starts[code + 1] += starts[code]
        for cell in range(len(own)):
            listed[starts[own[cell]]] = cell
            starts[own[cell]] += 1


@entry
def filter_order(order: Indices, places: Indices, thinned: Indices) -> None:
    """Keep some cells in each feature's order. `places` is 1 + a cell's new number, or 0.

    `thinned` is flat, with one item to spare.
    """
    count = np.uint64(0)
    for feature in range(len(order)):
        for cell in order[feature]:
            thinned[count] = places[cell] - 1
            count += np.uint64(places[cell] > 0)
