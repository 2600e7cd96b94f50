"""The pass that plans a sample: which levels are rare, and whether rows repeat.

Rows are counted by level, and by a few bits of their hash. Without repeats, those buckets' counts
have a variance equal to their mean. Repeats raise it by the typical number of copies of a row, and
a heavily repeated row makes its bucket stand out.

Rows that differ in a few columns differ in all, so the hash first reads only a few.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import sqlglot.expressions as sge

from duckopt.literals import double, is_among
from duckopt.model.limits import MAX_LEVELS
from duckopt.pushdown.hashing import digest
from duckopt.pushdown.profile import Profile, too_many_levels
from duckopt.pushdown.stability import check_count
from duckopt.pushdown.sums import floats, level_keys
from duckopt.scoring.compiler import project
from duckopt.scoring.formulas import Vector
from duckopt.tasks.rows import power_of_two
from duckopt.tasks.task import Task
from duckopt_udfs.layout import Flags, Floats

_BUCKETS = 2**14
# A bucket is heavy from this many standard deviations above the median on.
_HEAVY_DEVIATIONS = 6
_MAX_HEAVY = 1024
# A level is rare if a plain sample would hold fewer of its rows than this.
_ROWS_PER_LEVEL = 400
# Spark takes at most 64 grouping sets, and its work grows with the square of their number.
_SETS_PER_QUERY = 32
# The first hash reads a quarter of the numeric features, within these bounds.
_FEWEST_HASHED, _MOST_HASHED = 4, 12
# Chance alone puts the estimate of a row's copies within this of 1.
_NO_COPIES = 1.05


class Census(NamedTuple):
    """What a sample needs to know about all rows."""

    # With the levels of every categoric feature listed.
    found: Profile
    # Per row, a whole number that looks random and is the same throughout a cell.
    digest: Vector
    # Whether next to no two rows share a cell.
    is_distinct: bool
    # Per row, a whole number: how many times likelier than a plain row it should be drawn.
    importance: Vector
    # No more than the number of cells.
    least_cells: float
    # Whether a row may be one of many copies. None if no row is.
    is_heavy: Vector | None
    # The share of the other cells that would fill the budget.
    rate: float


def take_census(found: Profile, task: Task, cell_keys: Sequence[Vector], budget: int) -> Census:
    """Count the rows, given the columns that tell cells apart."""
    features = list(found.features)
    categoric = [index for index, one in enumerate(features) if one.scale != "numeric"]
    keys = list({key.op(): key for key in level_keys(task).values()}.values())
    columns = [*map(found.columns.column, categoric), *keys]
    few = _few_numbers(found)
    digested = digest([*few, *columns] if few else cell_keys, found.source.dialect)
    buckets, *tallies = _count_each(found, [_bucket(digested), *columns])
    if few and not _are_distinct(_counts(buckets)):
        digested = digest(cell_keys, found.source.dialect)
        [buckets] = _count_each(found, [_bucket(digested)])
    for index, tally in zip(categoric, tallies, strict=False):
        if len(tally) > MAX_LEVELS:
            raise too_many_levels(features[index])
        if features[index].scale == "categoric":
            levels = tuple(tally["level"].to_pylist())
            features[index] = msgspec.structs.replace(features[index], levels=levels)

    # The rare levels of all features together may claim half the budget, and classes a quarter.
    quotas = [
        min(budget / 2 / len(categoric) / max(len(tally), 1), _ROWS_PER_LEVEL)
        if place < len(categoric)
        else budget / 4 / len(keys) / max(len(tally), 1)
        for place, tally in enumerate(tallies)
    ]
    factors = [
        _rarity(found, column, tally, quota * found.rows.n_rows / budget)
        for column, tally, quota in zip(columns, tallies, quotas, strict=True)
    ]
    if found.rows.weight is not None:
        unit = power_of_two(floats(buckets["weight"]).sum() / found.rows.n_rows)
        factors.append(found.rows.weight * double(1 / unit))
    factors.append(task.emphasis())
    greatest = found.columns.greatest([double(1), *(one for one in factors if one is not None)])

    counts = _counts(buckets)
    check_count(counts.sum(), found.rows.n_rows)
    heavy, rate = _plan(counts, budget)
    return Census(
        found=replace(found, features=tuple(features)),
        digest=digested,
        is_distinct=_are_distinct(counts),
        importance=(greatest + double(0.5)).floor().cast("int64"),
        least_cells=_least_cells(counts),
        is_heavy=is_among(_bucket(digested), heavy) if heavy else None,
        rate=rate,
    )


def _few_numbers(found: Profile) -> list[Vector]:
    """Numeric features from across the table, or none if they would be much of it."""
    numeric = [index for index, one in enumerate(found.features) if one.scale == "numeric"]
    count = min(max(len(numeric) // 4, _FEWEST_HASHED), _MOST_HASHED)
    if len(numeric) < 2 * count:
        return []
    return [found.columns.column(numeric[i * len(numeric) // count]) for i in range(count)]


def _bucket(digested: Vector) -> Vector:
    return digested & (_BUCKETS - 1)


def _counts(buckets: pa.Table) -> Floats:
    counts = np.bincount(buckets["level"].to_numpy(), floats(buckets["n"]), _BUCKETS)
    return counts.astype(np.float64)


def _count_each(found: Profile, columns: Sequence[Vector]) -> list[pa.Table]:
    """Per column, its sorted values (`level`) and their rows (`n`) and weights, in one scan."""
    rows, tallies = found.rows, []
    for start in range(0, len(columns), _SETS_PER_QUERY):
        keys = {f"c{i}": one for i, one in enumerate(columns[start : start + _SETS_PER_QUERY])}
        table = project(rows.table, keys if rows.weight is None else keys | {"w": rows.weight})
        metrics = {"n": table.count()} | ({} if rows.weight is None else {"weight": table.w.sum()})
        result = found.source.fetch(table.aggregate(by=list(keys), **metrics), _group_by_each)
        for name in keys:
            tally = result.select([name, *metrics]).rename_columns(["level", *metrics])
            tallies.append(tally.drop_null().sort_by("level"))
    return tallies


def _group_by_each(query: Any) -> None:
    """Ibis cannot write GROUPING SETS. A result row has NULL in all keys but its own."""
    keys = query.expressions[: len(query.args["group"].expressions)]
    sets = [sge.Tuple(expressions=[key.unalias().copy()]) for key in keys]
    query.set("group", sge.Group(grouping_sets=[sge.GroupingSets(expressions=sets)]))


def _rarity(found: Profile, column: Vector, tally: pa.Table, wanted: float) -> Vector | None:
    """The power of two that brings each level up to about `wanted` rows, if any falls short."""
    levels = tally["level"].to_pylist()
    tiers = np.ceil(np.log2(wanted / floats(tally["n"]))).astype(int)
    branches = [
        (is_among(column, [levels[i] for i in np.flatnonzero(tiers == tier)]), double(2.0**tier))
        for tier in np.unique(tiers[tiers > 0]).tolist()
    ]
    if 0 < (n_missing := found.rows.n_rows - floats(tally["n"]).sum()) < wanted:
        branches.append((column.isnull(), double(2.0 ** math.ceil(math.log2(wanted / n_missing)))))
    return found.columns.cases(branches, double(1)) if branches else None


def _plan(counts: Floats, budget: int) -> tuple[list[int], float]:
    """The heavy buckets, and the rate at which to sample the others."""
    is_heavy = _are_heavy(counts)
    if is_heavy.sum() > _MAX_HEAVY:
        return [], math.inf
    return np.flatnonzero(is_heavy).tolist(), budget / _least_cells(counts[~is_heavy])


def _are_heavy(counts: Floats) -> Flags:
    median = float(np.median(counts))
    return counts > median + _HEAVY_DEVIATIONS * math.sqrt(median + 2)


def _are_distinct(counts: Floats) -> bool:
    return bool(counts.sum() < _NO_COPIES * _least_cells(counts) and not _are_heavy(counts).any())


def _least_cells(counts: Floats) -> float:
    """The rows in some buckets, divided by the number of copies that a typical one has."""
    return max(float(counts.sum() / max(counts.var() / max(counts.mean(), 1e-9), 1.0)), 1.0)
