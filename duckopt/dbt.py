"""The dbt-duckdb plugin: `plugins: [{module: duckopt.dbt}]` in a profile."""

import duckdb
from dbt.adapters.duckdb.plugins import BasePlugin

from duckopt.sql_functions.connection import register


class Plugin(BasePlugin):  # type: ignore[misc]
    """Registers the SQL functions on each of dbt's cursors."""

    def configure_connection(self, conn: duckdb.DuckDBPyConnection) -> None:
        """Add the UDFs, which all cursors share, before dbt's threads start."""
        register(conn)

    def configure_cursor(self, cursor: duckdb.DuckDBPyConnection) -> None:
        """Add the macros, which belong to one cursor."""
        register(cursor)
