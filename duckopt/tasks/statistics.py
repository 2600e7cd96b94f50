"""Statistics that tasks, greedy growers and metrics share."""

from typing import Any

import ibis
import numpy as np

from duckopt.sqlgen.literals import double
from duckopt_udfs.common.layout import Floats


def tweedie_loss(target: Any, mean: Any, power: float, weight: Any = 1) -> Any:
    """Half the Tweedie deviance of a positive `mean`, less the part that only the targets decide.

    It is linear in the rows, so `target` may be a weighted sum, with `weight` the sum of the
    weights. Takes NumPy arrays or Ibis expressions.
    """
    number, log = _arithmetic(target, mean)
    if power == 1:
        return weight * mean - target * (log(mean) + 1)
    if power == 2:
        return weight * (log(mean) - 1) + target / mean
    linear = weight * mean / number(2 - power) + target / number(power - 1)
    return mean ** number(1 - power) * linear


def tweedie_saturated(target: Any, power: float) -> Any:
    """The part of half the Tweedie deviance that `tweedie_loss` leaves out, for single rows."""
    number, log = _arithmetic(target)
    if power in (1, 2):
        return target * log(target) if power == 1 else -log(target)
    return target ** number(2 - power) / number((1 - power) * (2 - power))


def tweedie_deviance(target: Any, mean: Any, power: float) -> Any:
    """Each row's Tweedie deviance. The power runs from 1 (Poisson) to 2 (gamma)."""
    number, _ = _arithmetic(target, mean)
    deviance = 2 * (tweedie_loss(target, mean, power) + tweedie_saturated(target, power))
    # Those terms cancel where the two are close. There the Taylor series has more digits.
    error = (target - mean) / mean
    series = mean ** number(2 - power) * error * error * (1 - error * number(power / 3))
    choose = np.where if number is float else ibis.ifelse
    return choose(error * error < number(1e-8), series, deviance)


def _arithmetic(*values: Any) -> tuple[Any, Any]:
    """How to write a number, and a logarithm that is finite at 0, beside these values."""
    if any(isinstance(value, ibis.Expr) for value in values):
        return double, lambda value: ibis.greatest(value, double(1e-300)).ln()
    return float, lambda value: np.log(np.maximum(value, 1e-300))


def weighted_median(values: Floats, weights: Floats) -> float:
    """The middle of the values that minimise the weighted absolute error."""
    if weights.min() == weights.max():
        return float(np.median(values))
    order = np.argsort(values)
    running = np.cumsum(weights[order])
    places = np.searchsorted(running, running[-1] / 2 * np.array([1 - 1e-12, 1 + 1e-12]))
    return float(values[order[places]].mean())


def auc(scores: Floats, positives: Floats, negatives: Floats) -> float:
    """The area under the ROC curve, given each score's weight of either kind. NaN without both."""
    ranks = np.unique(scores, return_inverse=True)[1]
    hits, misses = np.bincount(ranks, positives), np.bincount(ranks, negatives)
    if not (hits.sum() > 0 and misses.sum() > 0):
        return np.nan
    return float(hits @ (np.cumsum(misses) - misses / 2) / (hits.sum() * misses.sum()))
