"""The private members of Ibis that running a query needs."""

from functools import lru_cache
from typing import Any

import ibis
import ibis.expr.operations as ops
from ibis.backends.sql.datatypes import DuckDBType

from duckopt.sqlgen.types import Table

_UNKNOWN_TO_IBIS = {'"NULL"': "null", "TIMESTAMPTZ_NS": "timestamp('UTC', 9)"}


def backend_name(table: Table) -> str:
    """The name of the backend that a table would run on."""
    backends, _ = table._find_backends()
    return str(backends[0].name) if backends else "duckdb"


def is_unbound(table: Table) -> bool:
    """Whether a table has a schema, but no rows."""
    return bool(table._find_backends()[1])


def prepared_connection(table: Table) -> Any:
    """The raw connection or Spark session, once it has the frames and UDFs that the table uses."""
    backend = ibis.get_backend(table)
    backend._run_pre_execute_hooks(table)
    return backend._session if backend.name == "pyspark" else backend.con


def split_aggregate(query: Table, max_columns: int) -> list[Table]:
    """An aggregation as narrower ones, whose rows line up. Any other query stays whole."""
    op = query.op()
    if not isinstance(op, ops.Aggregate) or not len(op.groups) < max_columns < len(query.columns):
        return [query]
    metrics, step = list(op.metrics.items()), max_columns - len(op.groups)
    chunks = [dict(metrics[start : start + step]) for start in range(0, len(metrics), step)]
    parts = [ops.Aggregate(op.parent, op.groups, chunk).to_expr() for chunk in chunks]
    return [part.order_by(list(op.groups)) if op.groups else part for part in parts]


@lru_cache(maxsize=256)
def ibis_type(name: str) -> Any:
    """The Ibis type for the name of a DuckDB type."""
    return (
        ibis.dtype(_UNKNOWN_TO_IBIS[name])
        if name in _UNKNOWN_TO_IBIS
        else DuckDBType.from_string(name)
    )
