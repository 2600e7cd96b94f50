"""What linear leaves ask of the database: where their inputs lie, and each leaf's moments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.literals import double
from duckopt.model.schema import Input
from duckopt.pushdown.profile import Profile
from duckopt.pushdown.sums import floats, group, level_keys, project, read_slots
from duckopt.scoring.formulas import Vector, input_value
from duckopt.tasks.linear import MAX_FORMULA_LEVELS, shortest_within
from duckopt.tasks.rows import Rows, steady
from duckopt.tasks.task import Task
from duckopt_udfs.layout import Floats

# Postgres allows 1,664 columns in a result.
_METRICS_PER_QUERY = 1500
# A fill value is within this many standard deviations of the mean.
_FILL_ERROR = 1e-6


def describe_inputs(found: Profile, features: Sequence[int]) -> tuple[tuple[Input, ...], Floats]:
    """The inputs of these features that vary, each with its mean, and their deviations."""
    terms = [term for index in features for term in _inputs_of(found, index)]
    values = [input_value(found.columns, term) for term in terms]
    gaps = [found.columns.is_missing(one.feature) if one.level is None else None for one in terms]
    names = [found.features[term.feature].name for term in terms]
    means, deviations = spread_of(found, values, gaps, names)
    inputs = tuple(
        Input(term.feature, term.level, shortest_within(mean, _FILL_ERROR * deviation))
        for term, mean, deviation in zip(terms, means.tolist(), deviations.tolist(), strict=True)
        if deviation
    )
    return inputs, deviations[deviations > 0]


def _inputs_of(found: Profile, index: int) -> list[Input]:
    if found.features[index].scale == "numeric":
        return [Input(index)]
    rows = found.rows
    counts = group(rows, {"level": found.columns.column(index)}, {"n": rows.table.count()})
    common = counts.order_by([counts.n.desc(), counts.level]).limit(MAX_FORMULA_LEVELS + 1)
    seen = rows.fetch(common)["level"].to_pylist()
    levels = sorted([level for level in seen if level is not None][:MAX_FORMULA_LEVELS])
    # Of two levels, one says all.
    return [Input(index, level) for level in levels[len(seen) == len(levels) == 2 :]]


def spread_of(
    found: Profile, values: Sequence[Vector], gaps: Sequence[Vector | None], names: Sequence[str]
) -> tuple[Floats, Floats]:
    """Weighted means, and standard deviations once the rows in `gaps` are filled with those."""
    rows, cases = found.rows, found.columns.cases

    def filled(value: Vector, gap: Vector | None, filler: float = 0.0) -> Vector:
        return value if gap is None else cases([(gap, double(filler))], value)

    def totals(columns: Sequence[Vector]) -> Floats:
        metrics = {f"m{index}": one for index, one in enumerate(columns)}
        found = [floats(one)[0] for part in _fetch(rows, {}, metrics) for one in part.columns]
        return np.array(found)

    pairs, whole = list(zip(values, gaps, strict=True)), rows.total()
    firsts = [
        metric
        for value, gap in pairs
        for metric in (
            filled(value, gap).abs().max(),
            rows.total(filled(value, gap)),
            whole if gap is None else rows.total(filled(double(1), gap)),
        )
    ]
    sizes, sums, weights = totals(firsts).reshape(-1, 3).T
    for name, size in zip(names, sizes, strict=True):
        if not size < 1e150:
            raise DuckoptError(
                f"Column {name!r} contains infinity or a number over 1e150, "
                "so a leaf's formula cannot use it."
            )
    means = sums / np.maximum(weights, 1e-300)
    offsets = [
        filled(v - double(m), gap) for (v, gap), m in zip(pairs, means.tolist(), strict=True)
    ]
    weight, *squares = totals([whole, *(rows.total(one * one) for one in offsets)])
    deviations = np.sqrt(np.array(squares) / weight)
    return means, np.where(deviations > 1e-13 * sizes, steady(deviations), 0.0)


def _fetch(rows: Rows, keys: dict[str, Vector], metrics: dict[str, Vector]) -> Iterator[pa.Table]:
    names = list(metrics)
    for part in np.array_split(names, math.ceil(len(names) / _METRICS_PER_QUERY)) if names else ():
        yield rows.fetch(group(rows, keys, {str(name): metrics[name] for name in part}))


def staged(rows: Rows, task: Task, columns: dict[str, Vector]) -> Rows:
    """The rows as these columns, with each statistic's key and value and the weight beside them."""
    statistics = enumerate(task.all_statistics)
    values = {f"value{index}": one.value for index, one in statistics if one.value is not None}
    weight = {} if rows.weight is None else {"weight": rows.weight}
    table = project(rows.table, columns | level_keys(task) | values | weight)
    return replace(rows, table=table, weight=table.weight if weight else None)


def sum_moments(
    rows: Rows, task: Task, place: Vector, regressors: Sequence[Vector], moments: Floats
) -> None:
    """Add each row to the moments of its place, laid out as `duckopt_udfs.leaf_models` says."""
    rows = staged(rows, task, {"place": place} | {f"x{i}": x for i, x in enumerate(regressors, 1)})
    table, n_sums, width = rows.table, len(task.searched), moments.shape[2]
    factors = [[], *([table[f"x{index}"]] for index in range(1, width))]
    n_grams = (moments.shape[1] - n_sums - 1) // width

    def total(*terms: Vector) -> Vector:
        return rows.total(math.prod(terms[1:], start=terms[0]) if terms else None)

    metrics = {}
    for index, one in enumerate(task.all_statistics):
        own = [] if one.value is None else [table[f"value{index}"]]
        for column in range(width if one.is_searched and one.is_weighted else 0):
            metrics[f"first_{index}_{column}"] = total(*own, *factors[column])
    for row in range(width):
        for column in range(0 if n_grams else row, row + 1):
            metrics[f"second_{row}_{column}"] = total(*factors[row], *factors[column])
    keys = {name: table[name] for name in ("place", *level_keys(task))}
    for result in _fetch(rows, keys, metrics):
        places, slots = (
            result["place"].to_numpy(),
            np.searchsorted(task.searched, read_slots(task, result)),
        )
        grams = n_sums + 1 + (width * slots[0] if n_grams > 1 else 0)
        for name in metrics.keys() & set(result.column_names):
            (kind, *position), values = name.split("_"), floats(result[name])
            row, column = map(int, position)
            if kind == "first":
                np.add.at(moments, (places, slots[row], column), values)
            if kind == "second" and row == column:
                np.add.at(moments, (places, n_sums, column), values)
            if kind == "second" and n_grams:
                np.add.at(moments, (places, grams + row, column), values)
