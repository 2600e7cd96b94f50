"""The private members of Ibis's tables and backends that running a query needs."""

from functools import lru_cache
from typing import Any

import ibis
from ibis.backends.sql.datatypes import DuckDBType

from duckopt.sqlgen.types import Table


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


@lru_cache(maxsize=256)
def ibis_type(name: str) -> Any:
    """The Ibis type for the name of a DuckDB type."""
    return ibis.dtype("null") if name == '"NULL"' else DuckDBType.from_string(name)
