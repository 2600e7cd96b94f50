"""Each leaf's outputs on held-out rows, with confidence intervals."""

from typing import NamedTuple

import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Metrics
from duckopt.metrics.intervals import Interval
from duckopt.model.model import LEAF_ID, Model
from duckopt.report.rules import rules_table


class Holdout(NamedTuple):
    """By leaf: its held-out rows, and an interval for each numeric output column."""

    n_rows: dict[int, int]
    intervals: dict[str, dict[int, Interval]]

    def beside(self, rules: pa.Table) -> pa.Table:
        """A tree's rules, with the held-out columns after each training one."""
        leaves, columns = rules[LEAF_ID].to_pylist(), {}
        for name in rules.column_names:
            columns[name] = rules[name]
            if name == "n_rows":
                columns["holdout_n_rows"] = pa.array([self.n_rows.get(one, 0) for one in leaves])
            by_leaf = [self.intervals.get(name, {}).get(one, Interval()) for one in leaves]
            for part, suffix in enumerate(("", "_low", "_high") if name in self.intervals else ()):
                values = pa.array([one[part] for one in by_leaf], pa.float64(), from_pandas=True)
                columns[f"holdout_{name}{suffix}"] = values
        return pa.table(columns)


def rules_schema(model: Model) -> pa.Schema:
    """The columns of a single tree's rules with a holdout."""
    names = [column.name for column in model.columns() if column.score is not None]
    return Holdout({}, {name: {} for name in names}).beside(rules_table(model)).schema


def confidence_level(confidence: float) -> float:
    """The upper quantile of a two-sided interval that a user asked for."""
    if not isinstance(confidence, float) or not 0 < confidence < 1:
        raise DuckoptError(f"confidence must be between 0 and 1, but is {confidence!r}.")
    return (1 + confidence) / 2


def measure_holdout(model: Model, metrics: Metrics, confidence: float) -> Holdout:
    """Group labelled rows by the leaves of a single tree."""
    leaves = metrics.by_leaf(confidence_level(confidence))
    names = [column.name for column in model.columns() if column.score is not None]
    intervals = {
        name: {leaf: own.intervals[index] for leaf, own in leaves.items()}
        for index, name in enumerate(names)
    }
    return Holdout({leaf: own.n_rows for leaf, own in leaves.items()}, intervals)
