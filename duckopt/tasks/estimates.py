"""Weighted means with their standard errors, by key and in one query."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckopt.sqlgen.expressions import is_constant
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows
from duckopt_udfs.common.layout import Floats


class Estimates(NamedTuple):
    """Per value. An error is NaN if there is one row, or one group."""

    n_rows: int
    means: Floats
    errors: Floats
    # Kish's effective sample size.
    size: float
    weight: float


def estimate(
    rows: Rows, values: Sequence[Expression], centres: Sequence[float], key: Expression = None
) -> dict[int, Estimates]:
    """`estimate_by` one whole-number key, which is 0 if there is none."""
    keys = [] if key is None or is_constant(key) else [key]
    return {(*own, 0)[0]: one for own, one in estimate_by(rows, values, centres, keys).items()}


def estimate_by(
    rows: Rows, values: Sequence[Expression], centres: Sequence[float], keys: Sequence[Expression]
) -> dict[tuple[Any, ...], Estimates]:
    """By the values of some columns.

    `centres` are near the means, which keeps the squares from cancelling. Unequal weights count as
    fewer rows, by Kish's formula, so their scale does not matter. A group of rows counts as one
    row, with the group's mean and total weight.
    """
    names = [f"key{index}" for index in range(len(keys))]
    keys = [key.name(name) for key, name in zip(keys, names, strict=True)]
    metrics = {"n": rows.table.count(), "weight": rows.total(), "squared": rows.total(rows.weight)}
    for index, (value, centre) in enumerate(zip(values, centres, strict=True)):
        offset = value - double(centre)
        metrics |= {
            f"sum{index}": rows.total(offset),
            f"square{index}": rows.total(offset * offset),
        }
    if rows.group is None:
        query = rows.table.aggregate(by=keys, **metrics)
    else:
        groups = rows.table.aggregate(by=[*keys, rows.group.name("unit")], **metrics)
        totals = _sums_over_groups(groups, len(values))
        query = groups.aggregate(by=names, **totals)
    estimates = {}
    for sums in rows.fetch(query).to_pylist():
        means, squares = (
            np.array([sums[f"{name}{index}"] for index in range(len(values))]) / sums["weight"]
            for name in ("sum", "square")
        )
        freedom = sums["weight"] ** 2 / sums["squared"] - 1
        errors = np.sqrt(
            np.maximum(squares - means**2, 0) / (freedom if freedom > 1e-9 else np.nan)
        )
        estimates[tuple(sums[name] for name in names)] = Estimates(
            int(sums["n"]), means + centres, errors, freedom + 1, float(sums["weight"])
        )
    return estimates


def _sums_over_groups(groups: Expression, n_values: int) -> dict[str, Expression]:
    """The sums of `estimate`, from those of each group. Rows with no group stay independent."""
    weight, is_ungrouped = groups.weight.cast("float64"), groups.unit.isnull()
    terms = {"n": groups.n, "weight": weight}
    terms["squared"] = is_ungrouped.ifelse(groups.squared, weight * weight)
    for index in range(n_values):
        total = terms[f"sum{index}"] = groups[f"sum{index}"]
        square = is_ungrouped.ifelse(groups[f"square{index}"], total * total / weight)
        terms[f"square{index}"] = square
    return {name: term.sum() for name, term in terms.items()}
