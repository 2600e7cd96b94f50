"""The prescription loss: outcomes under the prescribed treatment, and the error of their fit."""

import numpy as np

from duckopt_udfs._numba.jit import vectorised
from duckopt_udfs.common.layout import Floats, Lanes

# Less weight than this is what subtraction leaves of none.
_PRESENT = 1e-7


@vectorised
def add_prescription_costs(
    sums: Floats, factor: float, least_rows: float, scale: float, lanes: Lanes, count: int
) -> None:
    """`sums` holds each treatment's weight, then its weighted outcome, then its rows.

    Outcomes are to be minimised. A treatment needs `least_rows` to be prescribed; where none has
    that many, the leaf takes the mean outcome of its rows. An absent treatment's outcome adds
    nothing to the fit, which keeps its price finite.
    """
    n_treatments = len(sums) // 3
    costs, whole, least, outcomes = lanes.costs, lanes.spare[0], lanes.spare[1], lanes.spare[2]
    for lane in range(count):
        whole[lane], least[lane], outcomes[lane] = 0.0, np.inf, 0.0
    for treatment in range(n_treatments):
        weight, outcome = sums[treatment], sums[n_treatments + treatment]
        rows = sums[2 * n_treatments + treatment]
        for lane in range(count):
            mean = outcome[lane] / (weight[lane] if weight[lane] > _PRESENT else np.inf)
            offered = mean if rows[lane] >= least_rows else np.inf
            whole[lane] += weight[lane]
            outcomes[lane] += outcome[lane]
            least[lane] = offered if offered < least[lane] else least[lane]
            costs[lane] -= scale * (1.0 - factor) * outcome[lane] * mean
    for lane in range(count):
        prescribed = whole[lane] * least[lane] if least[lane] < np.inf else outcomes[lane]
        costs[lane] += scale * factor * prescribed
