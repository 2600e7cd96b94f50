"""Each leaf's figures on rows that the tree never saw, with confidence intervals."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import gammaincinv, ndtri, stdtrit

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Metrics
from duckopt.model.heads import ClassHead, SurvivalHead, TreatmentHead
from duckopt.model.model import LEAF_ID, Column, Model
from duckopt.predict.sql.compiler import TableScorer, label_place
from duckopt.report.nodes import readings
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows, number
from duckopt.tasks.timeline import LifeTable, Timeline


class Estimate(NamedTuple):
    """A figure and its interval. NaN is what the rows leave open."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


class Holdout(NamedTuple):
    """By leaf: its held-out rows, and an estimate for each numeric output column."""

    n_rows: dict[int, int]
    estimates: dict[str, dict[int, Estimate]]

    def beside(self, rules: pa.Table) -> pa.Table:
        """A tree's rules, with the held-out columns after each training one."""
        leaves, columns = rules[LEAF_ID].to_pylist(), {}
        for name in rules.column_names:
            columns[name] = rules[name]
            if name == "n_rows":
                columns["holdout_n_rows"] = pa.array([self.n_rows.get(one, 0) for one in leaves])
            found = [self.estimates.get(name, {}).get(one, Estimate()) for one in leaves]
            for part, suffix in enumerate(("", "_low", "_high") if name in self.estimates else ()):
                values = pa.array([one[part] for one in found], pa.float64(), from_pandas=True)
                columns[f"holdout_{name}{suffix}"] = values
        return pa.table(columns)


def measure_holdout(model: Model, metrics: Metrics, confidence: float) -> Holdout:
    """Group labelled rows by the leaves of a single tree."""
    if not isinstance(confidence, float) or not 0 < confidence < 1:
        raise DuckoptError(f"confidence must be between 0 and 1, but is {confidence!r}.")
    rows, upper = metrics.unscored, (1 + confidence) / 2
    leaf = TableScorer(model, rows.table, metrics.dialect).leaf_id()
    head = model.heads[0]
    columns = [one for one in model.columns() if one.score is not None]
    averaged = [] if isinstance(head, SurvivalHead) else columns
    root = readings(model, model.trees[0].nodes[0])
    sums: dict[str, Expression] = {"n_rows": rows.table.count()}
    # Sums of squares are taken about the training mean, since they cancel at large offsets.
    centres = [0.0 if _is_share(model, c) else root[c.head][0][c.score or 0] for c in averaged]
    for index, column in enumerate(averaged):
        value, counts = _observed(model, rows, column)
        value = value - double(centres[index])
        weight = counts * (double(1) if rows.weight is None else rows.weight)
        parts = (weight, weight * weight, weight * value, weight * value * value)
        sums |= {f"{index}_{place}": part.sum() for place, part in enumerate(parts)}
    keys = [leaf.name(LEAF_ID)] if leaf.op().relations else []
    groups = rows.fetch(rows.table.aggregate(by=keys, **sums)).to_pylist()
    found = {group.get(LEAF_ID, 0): group for group in groups}
    estimates = {
        column.name: {
            one: _mean(
                [group[f"{i}_{p}"] for p in range(4)], centre, upper, _is_share(model, column)
            )
            for one, group in found.items()
        }
        for i, (column, centre) in enumerate(zip(averaged, centres, strict=True))
    }
    n_rows = {one: group["n_rows"] for one, group in found.items()}
    if isinstance(head, SurvivalHead):
        estimates = _survival(head, rows, leaf, n_rows, upper)
    return Holdout(n_rows, estimates)


def _is_share(model: Model, column: Column) -> bool:
    return isinstance(model.heads[column.head], ClassHead)


def _observed(model: Model, rows: Rows, column: Column) -> tuple[Expression, Expression]:
    """What each row shows of an output, and 1 if the row counts towards it or else 0."""
    head, score = model.heads[column.head], column.score or 0
    every = rows.table[rows.table.columns[0]].isnull().ifelse(double(1), double(1))
    if "rewards" in rows.targets:
        return number(rows.targets["rewards"][score]), every
    if isinstance(head, TreatmentHead):
        received = label_place(head, rows.targets["treatments"][0].column) == score
        return number(rows.targets["outcomes"][0]), received.ifelse(double(1), double(0))
    target = rows.targets["y"][column.head]
    if isinstance(head, ClassHead):
        return (label_place(head, target.column) == score).ifelse(double(1), double(0)), every
    return number(target), every


def _mean(sums: list[Any], centre: float, upper: float, is_share: bool) -> Estimate:
    """Wilson's interval for a share, and Student's for a mean, on Kish's effective sample size."""
    weight, squared_weight, first, second = map(float, sums)
    if not weight:
        return Estimate()
    size, mean = weight**2 / squared_weight, first / weight
    if is_share:
        pull = float(ndtri(upper)) ** 2 / size
        middle = (mean + pull / 2) / (1 + pull)
        reach = math.sqrt(pull * max(mean * (1 - mean), 0) + pull**2 / 4) / (1 + pull)
        return Estimate(mean, max(min(middle - reach, mean), 0), min(max(middle + reach, mean), 1))
    if size < 2 - 1e-9:
        return Estimate(centre + mean)
    error = math.sqrt(max(second / weight - mean**2, 0) / (size - 1))
    reach = float(stdtrit(size - 1, upper)) * error
    return Estimate(centre + mean, centre + mean - reach, centre + mean + reach)


def _survival(
    head: SurvivalHead, rows: Rows, leaf: Expression, n_rows: dict[int, int], upper: float
) -> dict[str, dict[int, Estimate]]:
    timeline = Timeline(rows)
    counts, names = timeline.count(leaf), [output.name for output in head.outputs()]
    whole = counts.table()
    estimates: dict[str, dict[int, Estimate]] = {name: {} for name in names}
    for one, size in n_rows.items():
        table = counts.table(one, one)
        # Intervals count rows, so the weights are brought to a mean of 1.
        unit = size / table.exits.sum()
        table = LifeTable(table.times, table.deaths * unit, table.exits * unit)
        expected = float(table.exits @ whole.step(whole.hazard(), table.times, 0.0))
        found = [_hazard_ratio(float(table.deaths.sum()), expected, upper)]
        if head.has_curve:
            found.append(_restricted_mean(table, timeline.last, upper))
            found += [_survival_at(table, horizon, upper) for horizon in head.horizons]
        for name, estimate in zip(names, found, strict=True):
            estimates[name][one] = estimate
    return estimates


def _hazard_ratio(deaths: float, expected: float, upper: float) -> Estimate:
    """Deaths over those expected of all the held-out rows, with the exact Poisson interval."""
    if not expected:
        return Estimate()
    low = float(gammaincinv(deaths, 1 - upper)) if deaths else 0.0
    return Estimate(*(one / expected for one in (deaths, low, gammaincinv(deaths + 1, upper))))


def _greenwood(table: LifeTable) -> Any:
    """What each time adds to the variance of the curve's logarithm."""
    left = table.at_risk - table.deaths
    return np.divide(table.deaths, table.at_risk * left, np.zeros(len(left)), where=left > 1e-9)


def _restricted_mean(table: LifeTable, last: float, upper: float) -> Estimate:
    """The area under the Kaplan-Meier curve up to the longest follow-up."""
    areas = np.diff(np.r_[table.times, last]) * table.survival()
    mean, later = float(table.times[0] + areas.sum()), np.cumsum(areas[::-1])[::-1]
    reach = float(ndtri(upper) * np.sqrt(later**2 @ _greenwood(table)))
    return (
        Estimate(mean, max(mean - reach, 0), min(mean + reach, last)) if reach else Estimate(mean)
    )


def _survival_at(table: LifeTable, time: float, upper: float) -> Estimate:
    """Kaplan and Meier's estimate, with Greenwood's interval on the log-log scale."""
    at = np.array([time], float)
    value = float(table.step(table.survival(), at, 1.0)[0])
    if time > table.times[-1] and value > 0:
        return Estimate()
    if not 0 < value < 1:
        return Estimate(value)
    variance = table.step(np.cumsum(_greenwood(table)), at, 0.0)[0]
    power = math.exp(ndtri(upper) * math.sqrt(variance) / -math.log(value))
    return Estimate(value, value**power, value ** (1 / power))
