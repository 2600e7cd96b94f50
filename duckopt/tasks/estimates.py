"""Weighted means with their standard errors, by group and in one query."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows
from duckopt_udfs.common.layout import Floats


class Estimates(NamedTuple):
    """Per value. An error is NaN if the group has one row."""

    n_rows: int
    means: Floats
    errors: Floats


def estimate(
    rows: Rows, values: Sequence[Expression], centres: Sequence[float], group: Expression = None
) -> dict[int, Estimates]:
    """By a whole-number key, which is 0 if there is none.

    `centres` are near the means, which keeps the squares from cancelling. Unequal weights count as
    fewer rows, by Kish's formula, so their scale does not matter.
    """
    weight, keys = rows.weight, [] if group is None or not group.op().relations else ["part"]
    metrics = {"n": rows.table.count(), "weight": rows.total(), "squared": rows.total(weight)}
    for index, (value, centre) in enumerate(zip(values, centres, strict=True)):
        offset = value - double(centre)
        metrics |= {
            f"sum{index}": rows.total(offset),
            f"square{index}": rows.total(offset * offset),
        }
    result = rows.fetch(rows.table.aggregate(by=[group.name(key) for key in keys], **metrics))
    estimates = {}
    for found in result.to_pylist():
        means, squares = (
            np.array([found[f"{name}{index}"] for index in range(len(values))]) / found["weight"]
            for name in ("sum", "square")
        )
        freedom = found["weight"] ** 2 / found["squared"] - 1
        errors = np.sqrt(
            np.maximum(squares - means**2, 0) / (freedom if freedom > 1e-9 else np.nan)
        )
        estimates[found.get("part", 0)] = Estimates(found["n"], means + centres, errors)
    return estimates
