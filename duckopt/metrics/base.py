"""How well a model predicts labelled rows, computed in the database."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from duckopt.io.sources import MAX_PULLED_VALUES, open_source
from duckopt.io.spool import spooled
from duckopt.model.model import LEAF_ID, Model
from duckopt.predict.batches import feature_columns, is_too_large_for_sql, rows_of, with_outputs
from duckopt.predict.sql.columns import TableRows
from duckopt.predict.sql.compiler import project, score_table
from duckopt.sqlgen.dialects import DUCKDB, Dialect
from duckopt.tasks.rows import Expression, Rows

# Each is computed only when called.
Figures = dict[str, Callable[[], float]]

_OUTPUT = "__duckopt_output_"


class Metrics(ABC):
    """The figures for one head of a model. `unscored` is cheaper to query than `rows`."""

    def __init__(self, model: Model, rows: Rows, dialect: Dialect, head: int = 0) -> None:
        self.model, self.unscored, self.dialect, self.head = model, rows, dialect, head

    @abstractmethod
    def scores(self) -> Figures:
        """By criterion, the default first, a figure where higher is better."""

    @abstractmethod
    def report(self) -> dict[str, float]:
        """The rows of `evaluate` after `n_rows`. NaN is a figure that these rows leave open."""

    @cached_property
    def rows(self) -> Rows:
        """The rows with the outputs as columns, so that a query writes each of them once."""
        given = self.unscored
        columns = {
            f"__duckopt_target_{role}_{index}": target.column
            for role, targets in given.targets.items()
            for index, target in enumerate(targets)
        }
        columns |= {} if given.weight is None else {"__duckopt_weight": given.weight}
        table, fetch = self._score(given.table.mutate(**columns), list(columns))
        moved = iter(table[name] for name in columns)
        targets = {
            role: tuple(target._replace(column=next(moved)) for target in targets)
            for role, targets in given.targets.items()
        }
        return replace(given, table=table, fetch=fetch, targets=targets, weight=next(moved, None))

    def _score(self, table: Expression, kept: list[str]) -> tuple[Expression, Any]:
        """The table with the outputs, and what runs queries on it."""
        model, rows = self.model, self.unscored
        may_pull = rows.n_rows * (len(model.features) + len(kept)) <= MAX_PULLED_VALUES
        is_pulled = self.dialect is DUCKDB or (may_pull and is_too_large_for_sql(model))
        if not (model.is_ensemble and is_pulled):
            return score_table(model, table, self.dialect, _OUTPUT), rows.fetch
        # Each query would walk every tree again, so the rows stream through them once.
        columns = {name: table[name] for name in kept}
        features = feature_columns(model, TableRows(table, model.features, self.dialect))
        batches = rows.batches(project(table, columns | features), rows.n_rows)
        scored = spooled(
            with_outputs(model, batch.select(kept), rows_of(model, batch), _OUTPUT)
            for batch in batches
        )

        def fetch(*query: Any) -> pa.Table:
            with open_source(scored) as source:
                return source.fetch(*query)

        with open_source(scored) as source:
            return source.table, fetch

    @cached_property
    def outputs(self) -> list[Expression]:
        """The head's output columns in `rows`."""
        columns = [column for column in self.model.columns() if column.head == self.head]
        return [self.rows.table[_OUTPUT + column.name] for column in columns]

    @property
    def leaf(self) -> Expression:
        """The leaf of a single tree in `rows`."""
        return self.rows.table[_OUTPUT + LEAF_ID]


def skill(loss: float, baseline: float) -> float:
    """The share of a constant prediction's loss that a model saves."""
    return 1 - loss / baseline if baseline > 0 else float(loss <= 0)
