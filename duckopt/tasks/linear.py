"""What a task needs to have a formula in each leaf, in place of a constant."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from duckopt.model.schema import Input
from duckopt_udfs.common.layout import Floats

# A formula has an input for each of this many of a feature's commonest levels.
MAX_FORMULA_LEVELS = 50
# A leaf's moments grow with the square of its inputs.
MAX_LEAF_INPUTS = 500


class LinearLeaves(NamedTuple):
    """The inputs of the formulas, and how they are fitted. An input's `fill` is its mean."""

    inputs: tuple[Input, ...]
    # Per input, its standard deviation.
    units: Floats
    # Per numeric target, its standard deviation on the scale of the search.
    deviations: Floats
    strength: float = 0.0
    is_weighted: bool = False
    has_intercept: bool = True
    is_naive: bool = False
    normalises_inputs: bool = True
    normalises_targets: bool = True
    # The rows that a leaf needs of every treatment, since any may be prescribed to one of its rows.
    treatment_rows: int = 0
    # Whether discriminants allow for correlated inputs, with a ridge penalty.
    has_ridge: bool = False


def shortest_within(values: ArrayLike, reaches: ArrayLike) -> Floats:
    """For each value, the decimal with the fewest digits that is at most its reach away."""
    values = np.asarray(values, np.float64)
    leading = np.floor(np.log10(np.maximum(np.abs(values), 1e-280)))
    shortest, is_open = values, np.ones(values.shape, bool)
    for digits in range(-1, 16):
        # Powers of ten are exact, and their reciprocals are not.
        up, down = (
            10.0 ** np.maximum(digits - 1 - leading, 0),
            10.0 ** np.maximum(leading + 1 - digits, 0),
        )
        rounded = np.rint(values * up / down) * down / up + 0.0
        fits = is_open & (np.abs(rounded - values) <= reaches)
        shortest, is_open = np.where(fits, rounded, shortest), is_open & ~fits
        if not is_open.any():
            break
    return shortest
