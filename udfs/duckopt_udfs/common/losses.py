"""Losses: from the sums of many candidate leaves to their costs.

The kind of loss is chosen once per batch of lanes, outside the loops. So the loops vectorise, and
one compiled search serves every loss. A cost may omit any part that is linear in the cells, such
as the sum of squared targets, since no tree can change it.
"""

import math

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, kernel, vectorised
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import TINY, Floats, Lanes, Loss

MISCLASSIFICATION = 0  # sums: weight per class
GINI = 1  # sums: weight per class
ENTROPY = 2  # sums: weight per class
SQUARED = 3  # sums: weight, then the weighted target of each output; parameter: an L2 penalty
TWEEDIE = 4  # sums: weight or exposure, weighted target or events; parameter: the variance power
CHEAPEST = 5  # sums: cost per action
COST_MATRIX = 6  # sums: any, times `count` rows of the matrix (0: all) from row `parameter`
PRESCRIPTION = 7  # parameter: the prescription factor; count: the rows needed to prescribe

# Subtracting sums leaves up to this much weight where there is none.
_PRESENT = 1e-7
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@inline
def _positive(value: float) -> float:
    return value if value > TINY else TINY


@inline
def _log(value: float) -> float:
    """The natural logarithm to the last digit or two, in arithmetic that vectorises."""
    bits = np.float64(value if value > 1e-300 else 1e-300).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = 1 / 13 + square * (1 / 15 + square * (1 / 17 + square * (1 / 19)))
    series = 1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11 + square * series)))
    series = 1.0 + square * (1 / 3 + square * series)
    return np.float64(2.0 * ratio * series + np.int32(exponent) * math.log(2.0))


@vectorised
def _add_class_costs(kind: int, sums: Floats, scale: float, lanes: Lanes, count: int) -> None:
    costs, weight, purity = lanes.costs, lanes.spare[0], lanes.spare[1]
    for lane in range(count):
        weight[lane] = 0.0
        purity[lane] = 0.0
    for label in range(len(sums)):
        share = sums[label]
        if kind == MISCLASSIFICATION:
            for lane in range(count):
                weight[lane] += share[lane]
                purity[lane] = share[lane] if share[lane] > purity[lane] else purity[lane]
        elif kind == GINI:
            for lane in range(count):
                weight[lane] += share[lane]
                purity[lane] += share[lane] * share[lane]
        else:
            for lane in range(count):
                weight[lane] += share[lane]
                purity[lane] += share[lane] * _log(share[lane])
    if kind == MISCLASSIFICATION:
        for lane in range(count):
            costs[lane] += scale * (weight[lane] - purity[lane])
    elif kind == GINI:
        for lane in range(count):
            costs[lane] += scale * (weight[lane] - purity[lane] / _positive(weight[lane]))
    else:
        for lane in range(count):
            costs[lane] += scale * (weight[lane] * _log(weight[lane]) - purity[lane])


@vectorised
def _add_squared_costs(
    sums: Floats, penalty: float, scale: float, lanes: Lanes, count: int
) -> None:
    costs, weight = lanes.costs, sums[0]
    for output in range(1, len(sums)):
        target = sums[output]
        for lane in range(count):
            costs[lane] -= scale * target[lane] * target[lane] / _positive(weight[lane] + penalty)


@vectorised
def _add_tweedie_costs(sums: Floats, power: float, scale: float, lanes: Lanes, count: int) -> None:
    """Half the deviance at the leaf's mean, for a power from 1 (Poisson) to 2 (gamma)."""
    costs, weight, target = lanes.costs, sums[0], sums[1]
    if power == 1.0:
        for lane in range(count):
            costs[lane] -= scale * target[lane] * _log(target[lane] / _positive(weight[lane]))
    elif power == 2.0:
        for lane in range(count):
            costs[lane] += scale * weight[lane] * _log(target[lane] / _positive(weight[lane]))
    else:
        scale /= (power - 1.0) * (2.0 - power)
        for lane in range(count):
            mean = max(target[lane], 0.0) / _positive(weight[lane])
            root = math.sqrt(mean) if power == 1.5 else mean ** (2.0 - power)
            costs[lane] += scale * weight[lane] * root


@vectorised
def _add_cheapest_costs(
    sums: Floats, matrix: Floats, scale: float, lanes: Lanes, count: int
) -> None:
    """The least cost of any action. An empty matrix stands for the identity."""
    costs, least, combined = lanes.costs, lanes.spare[0], lanes.spare[1]
    for lane in range(count):
        least[lane] = np.inf
    for action in range(len(matrix) if len(matrix) else len(sums)):
        if len(matrix):
            combine(sums, matrix[action], combined, count)
        cost = combined if len(matrix) else sums[action]
        for lane in range(count):
            least[lane] = cost[lane] if cost[lane] < least[lane] else least[lane]
    for lane in range(count):
        costs[lane] += scale * least[lane]


@vectorised
def _add_prescription_costs(
    sums: Floats, factor: float, least_rows: float, scale: float, lanes: Lanes, count: int
) -> None:
    """`sums` holds each treatment's weight, then its weighted outcome, then its rows.

    Outcomes are to be minimised. A treatment needs `least_rows` to be prescribed; where none has
    that many, the leaf takes the mean outcome of its rows. An absent treatment's outcome adds
    nothing to the fit, which keeps its gradient finite.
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
            eligible = mean if rows[lane] >= least_rows else np.inf
            whole[lane] += weight[lane]
            outcomes[lane] += outcome[lane]
            least[lane] = eligible if eligible < least[lane] else least[lane]
            costs[lane] -= scale * (1.0 - factor) * outcome[lane] * mean
    for lane in range(count):
        prescribed = whole[lane] * least[lane] if least[lane] < np.inf else outcomes[lane]
        costs[lane] += scale * factor * prescribed


@vectorised
def combine(sums: Floats, factors: Floats, out: Floats, count: int) -> None:
    """Write each lane's sums, weighted by `factors` and added up."""
    for lane in range(count):
        out[lane] = 0.0
    for index in range(len(sums)):
        factor, row = factors[index], sums[index]
        if factor != 0.0:
            for lane in range(count):
                out[lane] += factor * row[lane]


@vectorised
def fill_costs(loss: Loss, lanes: Lanes, count: int) -> None:
    """Write the costs of the first `count` lanes, ignoring the leaf minimums."""
    for lane in range(count):
        lanes.costs[lane] = 0.0
    for index in range(len(loss.terms)):
        term = loss.terms[index]
        sums = lanes.sums[term["start"] : term["stop"]]
        if term["kind"] <= ENTROPY:
            _add_class_costs(term["kind"], sums, term["scale"], lanes, count)
        elif term["kind"] == SQUARED:
            _add_squared_costs(sums, term["parameter"], term["scale"], lanes, count)
        elif term["kind"] == TWEEDIE:
            _add_tweedie_costs(sums, term["parameter"], term["scale"], lanes, count)
        elif term["kind"] == PRESCRIPTION:
            factor, least_rows = term["parameter"], term["count"]
            _add_prescription_costs(sums, factor, least_rows, term["scale"], lanes, count)
        else:
            first = int(term["parameter"])
            n_actions = int(term["count"]) if term["count"] else len(loss.matrix)
            matrix = loss.matrix[first : first + n_actions * (term["kind"] == COST_MATRIX)]
            _add_cheapest_costs(sums, matrix, term["scale"], lanes, count)


@vectorised
def apply_limits(loss: Loss, lanes: Lanes, count: int) -> None:
    """Make the cost infinite in each lane that is too small to be a leaf."""
    costs, amount = lanes.costs, lanes.spare[0]
    for limit in range(len(loss.minimums)):
        combine(lanes.sums, loss.coefficients[limit], amount, count)
        minimum = loss.minimums[limit]
        for lane in range(count):
            costs[lane] = np.inf if amount[lane] < minimum else costs[lane]


@kernel
def fill_gradients(loss: Loss, lanes: Lanes, sums: Floats, gradients: Floats) -> None:
    """Write the gradient of a leaf's cost: a cell's cost under the leaf's prediction is linear.

    Costs are concave in the sums, so moving cells by these gradients and then refitting the leaves
    gains at least the linear estimate. Rounding gives equal predictions equal gradients.
    """
    size = len(sums)
    step = TINY
    for index in range(size):
        step += 1e-7 * abs(sums[index])
    for index in range(size):
        for lane in range(size + 1):
            lanes.sums[index, lane] = sums[index]
        lanes.sums[index, index] += step
    fill_costs(loss, lanes, size + 1)
    for index in range(size):
        slope = (lanes.costs[index] - lanes.costs[size]) / step
        gradients[index] = np.rint(slope * 2.0**20) * 2.0**-20


@entry
def leaf_costs(loss: Loss, lanes: Lanes, count: int) -> None:
    """`fill_costs`, sharing the code that the search compiles."""
    fill_costs(by_reference(loss), by_reference(lanes), count)


@entry
def leaf_gradients(loss: Loss, lanes: Lanes, sums: Floats, gradients: Floats) -> None:
    """`fill_gradients` for each row of `sums`."""
    for leaf in range(len(sums)):
        fill_gradients(by_reference(loss), by_reference(lanes), sums[leaf], gradients[leaf])
