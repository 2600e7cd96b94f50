"""Confidence intervals. `level` is the upper quantile: 0.975 for a 95% interval."""

import math
from statistics import NormalDist
from typing import NamedTuple


class Interval(NamedTuple):
    """An estimate and its confidence limits. What is undefined is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


class LeafIntervals(NamedTuple):
    """A leaf's rows, and an interval for each output column that holds a score."""

    n_rows: int
    intervals: list[Interval]


def normal_interval(mean: float, error: float, level: float) -> Interval:
    """The normal approximation."""
    margin = NormalDist().inv_cdf(level) * error
    return Interval(mean, mean - margin, mean + margin)


def student_interval(mean: float, error: float, size: float, level: float) -> Interval:
    """Student's interval for a mean, given the effective sample size."""
    from scipy.special import stdtrit

    margin = float(stdtrit(size - 1, level)) * error if size > 2 - 1e-9 else math.nan
    return Interval(mean, mean - margin, mean + margin)


def wilson_interval(share: float, size: float, level: float) -> Interval:
    """Wilson's interval for a proportion, given the effective sample size."""
    ratio = NormalDist().inv_cdf(level) ** 2 / size
    centre = (share + ratio / 2) / (1 + ratio)
    margin = math.sqrt(ratio * max(share * (1 - share), 0) + ratio**2 / 4) / (1 + ratio)
    low, high = min(centre - margin, share), max(centre + margin, share)
    return Interval(share, max(low, 0), min(high, 1))
