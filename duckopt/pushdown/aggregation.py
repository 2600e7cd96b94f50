"""The second pass: group the rows into cells, and sample those if they are too many.

A sample takes each cell with a probability that rises with its weight and with the rarity of its
class and levels, and divides its statistics by that probability, so that sums stay unbiased.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import ibis
import msgspec
import numpy as np
import pyarrow as pa
from ibis.expr.operations import Filter

from duckopt.literals import double, is_among
from duckopt.model.limits import MAX_LEVELS
from duckopt.pushdown.cells import CellTable, RawCells, arrange
from duckopt.pushdown.hashing import chance
from duckopt.pushdown.profile import Profile, too_many_levels
from duckopt.pushdown.sums import floats, group, level_keys, read_slots, read_totals, totals
from duckopt.scoring.formulas import Vector
from duckopt.tasks.task import Task
from duckopt_udfs.layout import Floats

_BUDGET_BYTES = 32 * 2**20
_MIN_CELLS, _MAX_CELLS = 20_000, 250_000
# A level is rare if a plain sample would hold fewer of its rows than this.
_ROWS_PER_LEVEL = 400
# Equal features with different targets stay in this many cells, for validation to divide.
_PARTS = 10


def cell_budget(found: Profile, task: Task) -> int:
    """How many cells fit the default budget."""
    size = 8 * (len(found.features) + len(task.all_statistics))
    return min(max(_BUDGET_BYTES // size, _MIN_CELLS), _MAX_CELLS)


def aggregate(found: Profile, task: Task, max_cells: int | None = None) -> CellTable:
    """All cells if there are at most `max_cells`, and otherwise a sample of about that many."""
    budget, n_rows = max_cells or cell_budget(found, task), found.rows.n_rows
    if n_rows <= budget:
        return _Query(found, task).distinct_rows()
    found, boost = _favour_rare(found, task, budget)
    query = _Query(found, task, boost)
    sample = query.distinct_rows(budget / n_rows)
    # Hashing takes or leaves a repeated row whole. If many rows repeat, the sample shows repeats
    # or its estimate of the row count is off, and cells must be sampled by their counts instead.
    estimate, chances = sample.counts.sum(), sample.n_rows / sample.counts
    tolerance = 4 * math.sqrt((1 / chances**2).sum())
    if abs(estimate - n_rows) <= tolerance and sample.n_rows.sum() <= 1.05 * len(sample):
        return sample
    return query.summed_cells(budget, n_distinct=(1 / chances).sum())


class _Query:
    """The two ways to fetch cells."""

    def __init__(self, found: Profile, task: Task, boost: Vector | None = None) -> None:
        self._found, self._task, self._boost = found, task, boost
        columns = {f"x{index}": found.columns.column(index) for index in range(len(found.features))}
        self._columns = list(columns)
        self._keys = columns | level_keys(task)
        if found.fold is not None:
            self._keys["fold"] = found.fold
        statistics = enumerate(task.all_statistics)
        self._values = {f"sum{i}": one.value for i, one in statistics if one.value is not None}

    def distinct_rows(self, rate: float | None = None) -> CellTable:
        """A cell per distinct row, so that nothing is added up and no digit depends on threads."""
        rows, keys = self._found.rows, self._keys | self._values
        if rows.weight is not None:
            keys["weight"] = rows.weight
        if rate is None:
            cells = group(rows, keys, {"n": rows.table.count()})
        else:
            emphases = [self._boost, rows.weight, self._task.emphasis()]
            factors = [one for one in emphases if one is not None]
            keys["chance"] = double(rate) * ibis.greatest(double(1), *factors)
            taken = self._chance(keys[name] for name in keys if name != "chance") < keys["chance"]
            drawn = Filter(rows.table.op(), (taken.op(),)).to_expr().select(**keys)
            cells = drawn.aggregate(by=list(keys), n=drawn.count())
        result = rows.fetch(cells)
        counts = floats(result["n"])
        weights = counts if rows.weight is None else counts * floats(result["weight"])
        values = [
            (weights if statistic.is_weighted else counts)
            * (1.0 if statistic.value is None else floats(result[f"sum{index}"]))
            for index, statistic in enumerate(self._task.all_statistics)
        ]
        chances = None if rate is None else np.minimum(floats(result["chance"]), 1)
        return self._arrange(result, np.array(values), self._values, chances, exact=rate is None)

    def summed_cells(self, budget: int, n_distinct: float) -> CellTable:
        """A cell per distinct vector of features, sampled by its weight if there are too many."""
        rows, keys = self._found.rows, dict(self._keys)
        if self._values:
            keys["part"] = (self._chance(self._values.values()) * _PARTS).floor()
        metrics = totals(rows, self._task)
        metrics["mass"] = rows.total(self._boost)
        cells = group(rows, keys, metrics)
        variants = ["part"] if self._values else []
        chances = None
        # The estimate counts distinct rows, of which a cell may hold many.
        result = (
            rows.fetch(cells.limit(budget + 1)) if n_distinct < 2 * budget or variants else None
        )
        if result is None or len(result) > budget:
            rate = budget / rows.n_rows * max(1.0, min(rows.n_rows / max(n_distinct, 1.0) / 2, 1e3))
            mass = cells.mass.cast("float32").cast("float64")
            cells = cells.mutate(chance=mass * double(rate))
            result = rows.fetch(cells.filter(self._chance(cells[k] for k in keys) < cells.chance))
            chances = np.minimum(floats(result["chance"]), 1)
        # Threads change the last digits of a sum.
        values = read_totals(self._task, result)
        values[:-1] = values[:-1].astype(np.float32)
        return self._arrange(result, values, variants, chances, exact=False)

    def _chance(self, values: Iterable[Vector]) -> Vector:
        return chance(list(values), self._found.source.dialect)

    def _arrange(
        self,
        result: pa.Table,
        values: Floats,
        variants: Iterable[str],
        chances: Floats | None,
        exact: bool,
    ) -> CellTable:
        raw = RawCells(
            features=[result[name] for name in self._columns],
            slots=read_slots(self._task, result),
            values=values,
            variants=[floats(result[name]) for name in variants],
            folds=result["fold"] if "fold" in self._keys else None,
        )
        return arrange(self._found.features, raw, self._task.offsets[-1], chances, exact)


def _favour_rare(found: Profile, task: Task, budget: int) -> tuple[Profile, Vector | None]:
    """List each feature's levels, and give the factor by which a row's rarity raises its chance."""
    features, boosts = list(found.features), []
    categoric = [index for index, one in enumerate(features) if one.scale != "numeric"]
    keys = list({key.op(): key for key in level_keys(task).values()}.values())
    columns = [*map(found.columns.column, categoric), *keys]
    for place, column in enumerate(columns):
        counted = group(found.rows, {"level": column}, {"n": found.rows.table.count()})
        counts = found.rows.fetch(counted.limit(MAX_LEVELS + 2)).drop_null().sort_by("level")
        levels = counts["level"].to_pylist()
        if place < len(categoric) and (feature := features[categoric[place]]).scale == "categoric":
            if len(levels) > MAX_LEVELS:
                raise too_many_levels(feature)
            features[categoric[place]] = msgspec.structs.replace(feature, levels=tuple(levels))
        # The rare levels of all features together may add half as many cells again. So may classes.
        room = budget / 2 / (len(categoric) if place < len(categoric) else len(keys))
        wanted = room / max(len(levels), 1)
        wanted = min(wanted, _ROWS_PER_LEVEL) if place < len(categoric) else wanted / 2
        expected = floats(counts["n"]) * budget / found.rows.n_rows
        tiers = np.floor(np.log2(wanted / expected)).astype(int)
        branches = [
            (
                is_among(column, [levels[i] for i in np.flatnonzero(tiers == tier)]),
                double(2.0**tier),
            )
            for tier in np.unique(tiers[tiers > 0]).tolist()
        ]
        if branches:
            boosts.append(found.columns.cases(branches, double(1)))
    boost = found.columns.greatest(boosts) if boosts else None
    return replace(found, features=tuple(features)), boost
