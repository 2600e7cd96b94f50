"""Linear formulas on many rows. `duckopt.predict.arrays.linear_forms` describes the arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry
from duckopt_udfs.common.layout import Floats, Indices, Ints


@entry
def weigh(
    terms: tuple[Indices, Ints, Floats, Floats],
    values: NDArray[Any],
    chosen: Indices,
    parts: Floats,
    out: Floats,
) -> None:
    """Write each row's value under its chosen formula. Neighbouring terms are added in pairs."""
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
