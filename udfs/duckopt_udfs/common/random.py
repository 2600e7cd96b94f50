"""Random numbers from explicit state, so that each job has a stream of its own (SplitMix64)."""

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import inline, kernel


@inline
def scramble(value: np.uint64) -> np.uint64:
    """Mix the bits of a number."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def uniform(state: NDArray[np.uint64]) -> float:
    """Draw from [0, 1)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    return np.float64(scramble(state[0]) >> np.uint64(11)) * 2.0**-53


@inline
def below(state: NDArray[np.uint64], bound: int) -> int:
    """Draw an integer from [0, bound)."""
    return int(uniform(state) * bound)
