"""The queries of linear leaves: their inputs' means and deviations, and each leaf's moments."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.model.schema import Input
from duckopt.predict.formulas import Vector, input_value
from duckopt.pushdown.sums import group, level_keys, read_slots, staged
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double
from duckopt.tasks.linear import MAX_FORMULA_LEVELS, MAX_LEAF_INPUTS, LinearLeaves, shortest_within
from duckopt.tasks.rows import Rows, floats, round_off
from duckopt.tasks.task import Task
from duckopt_udfs.common.layout import Floats

# Postgres allows 1,664 columns in a result.
_METRICS_PER_QUERY = 1500
# A fill value is within this many standard deviations of the mean.
_FILL_ERROR = 1e-6


def describe_leaves(
    training: TrainingData, task: Task, features: Sequence[int]
) -> LinearLeaves | None:
    """Leaves on the inputs of these features that vary, if there are any."""
    terms = [term for index in features for term in _inputs_of(training, index)]
    if len(terms) > MAX_LEAF_INPUTS:
        raise DuckoptError(
            f"A leaf's formula can have {MAX_LEAF_INPUTS} terms, and these features give "
            f"{len(terms):,}. Choose fewer with regression_features."
        )
    if not terms:
        return None
    targets = [one.value for one in task.statistics if one.is_searched and one.value is not None]
    means, deviations = _spread(
        training, [*(_nullable(training, term) for term in terms), *targets]
    )
    if bad := [term for term, size in zip(terms, deviations, strict=False) if not size < 1e150]:
        raise DuckoptError(
            f"Column {training.features[bad[0].feature].name!r} contains infinity or numbers too "
            "large to square, so a leaf's formula cannot use it."
        )
    kept = np.flatnonzero(deviations[: len(terms)])
    fills = shortest_within(means, _FILL_ERROR * deviations).tolist()
    inputs = tuple(Input(terms[i].feature, terms[i].level, fills[i]) for i in kept)
    return LinearLeaves(inputs, deviations[kept], deviations[len(terms) :]) if inputs else None


def _nullable(training: TrainingData, term: Input) -> Vector:
    """An input with NULL for NaN too, which aggregates then skip."""
    value, kind = input_value(training.columns, term), training.columns.column(term.feature).type()
    has_nan = term.level is None and kind.is_floating() and training.source.dialect.has_nan
    return value.nullif(double(math.nan)) if has_nan else value


def _inputs_of(training: TrainingData, index: int) -> list[Input]:
    if training.features[index].scale == "numeric":
        return [Input(index)]
    rows = training.rows
    counts = group(rows, {"level": training.columns.column(index)}, {"n": rows.table.count()})
    common = counts.order_by([counts.n.desc(), counts.level]).limit(MAX_FORMULA_LEVELS + 1)
    seen = rows.fetch(common)["level"].to_pylist()
    levels = sorted([level for level in seen if level is not None][:MAX_FORMULA_LEVELS])
    # Binary feature: drop one dummy.
    return [Input(index, level) for level in levels[len(seen) == len(levels) == 2 :]]


def _spread(training: TrainingData, values: Sequence[Vector]) -> tuple[Floats, Floats]:
    """Weighted means, and standard deviations once missing values are filled with those."""
    rows = training.rows

    def totals(columns: Sequence[Vector]) -> Floats:
        metrics = {f"m{index}": one for index, one in enumerate(columns)}
        parts = _fetch(rows, {}, metrics)
        return np.array([one[0].as_py() or 0.0 for part in parts for one in part.columns], float)

    counts = [
        one.count() if rows.weight is None else rows.weight.sum(where=one.notnull())
        for one in values
    ]
    sums, weights = totals([*map(rows.total, values), *counts]).reshape(2, -1)
    is_finite = np.abs(sums) < 1e150 * np.maximum(weights, 1)
    means = np.where(is_finite, sums, 0.0) / np.maximum(weights, 1e-300)
    offsets = [value - double(mean) for value, mean in zip(values, means.tolist(), strict=True)]
    weight, *squares = totals([rows.total(), *(rows.total(one * one) for one in offsets)])
    deviations = np.where(is_finite, np.minimum(np.sqrt(np.array(squares) / weight), 1e150), 1e150)
    is_kept = deviations > 1e-13 * np.abs(means)
    return means, np.where(deviations < 1e150, round_off(deviations) * is_kept, np.inf)


def _fetch(rows: Rows, keys: dict[str, Vector], metrics: dict[str, Vector]) -> Iterator[pa.Table]:
    names = list(metrics)
    for part in np.array_split(names, math.ceil(len(names) / _METRICS_PER_QUERY)) if names else ():
        yield rows.fetch(group(rows, keys, {str(name): metrics[name] for name in part}))


def sum_moments(
    rows: Rows, task: Task, place: Vector, regressors: Sequence[Vector], moments: Floats
) -> None:
    """Add each row to the moments of its place, in the layout of `linear.leaf_models`."""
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
