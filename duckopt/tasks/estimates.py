"""Weighted means with their standard errors, by group and in one query."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.sqlgen.expressions import is_constant
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows
from duckopt_udfs.common.layout import Floats


class Estimates(NamedTuple):
    """Per value. An error is NaN if the group has one row."""

    n_rows: int
    means: Floats
    errors: Floats
    # Kish's effective sample size.
    size: float


def estimate(
    rows: Rows, values: Sequence[Expression], centres: Sequence[float], group: Expression = None
) -> dict[int, Estimates]:
    """By a whole-number key, which is 0 if there is none.

    `centres` are near the means, which keeps the squares from cancelling. Unequal weights count as
    fewer rows, by Kish's formula, so their scale does not matter.
    """
    weight, keys = rows.weight, [] if group is None or is_constant(group) else ["part"]
    metrics = {"n": rows.table.count(), "weight": rows.total(), "squared": rows.total(weight)}
    for index, (value, centre) in enumerate(zip(values, centres, strict=True)):
        offset = value - double(centre)
        metrics |= {
            f"sum{index}": rows.total(offset),
            f"square{index}": rows.total(offset * offset),
        }
    result = rows.fetch(rows.table.aggregate(by=[group.name(key) for key in keys], **metrics))
    estimates = {}
    for sums in result.to_pylist():
        means, squares = (
            np.array([sums[f"{name}{index}"] for index in range(len(values))]) / sums["weight"]
            for name in ("sum", "square")
        )
        freedom = sums["weight"] ** 2 / sums["squared"] - 1
        errors = np.sqrt(
            np.maximum(squares - means**2, 0) / (freedom if freedom > 1e-9 else np.nan)
        )
        estimates[sums.get("part", 0)] = Estimates(sums["n"], means + centres, errors, freedom + 1)
    return estimates
