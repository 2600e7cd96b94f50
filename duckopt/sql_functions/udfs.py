"""The scalar UDFs behind the table functions.

They belong to the whole database and outlive the connection that added them. So they are plain
functions of this module, which are never freed, and they refer to no connection.
"""

import json
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, wraps
from importlib import import_module
from typing import Any

import duckdb
import msgspec
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import plain_errors, setting
from duckopt.io.sources import Source
from duckopt.sql_functions import ensembles, functions, row_transfer, thread_affinity
from duckopt.sql_functions.calls import Call, TableFunction
from duckopt.sql_functions.results import encode_rows
from duckopt.sqlgen.quoting import string


@cache
def table_functions() -> dict[str, TableFunction]:
    """Every table function, by name."""
    names = [module.name for module in pkgutil.iter_modules(functions.__path__)]
    modules = [import_module(f"{functions.__name__}.{name}") for name in names]
    return {one.name: one for module in modules for one in getattr(module, "FUNCTIONS", ())}


def add_udfs(connection: duckdb.DuckDBPyConnection) -> None:
    """Add the UDFs, unless the database has them."""
    # On the connection itself, `create_function` would end the user's transaction.
    with connection.cursor() as cursor:
        create: Any = cursor.create_function
        for name, function, result, has_effects in (
            ("__duckopt_plan", _plan, "VARCHAR", False),
            ("__duckopt_claim", _claim, "BOOLEAN", True),
            ("__duckopt_read", _read, "VARCHAR", True),
            ("__duckopt_send", row_transfer.send, "VARCHAR", True),
            ("__duckopt_traverse", ensembles.traverse, "DOUBLE[]", False),
            ("__duckopt_finish", _finish, "VARCHAR", True),
        ):
            with suppress(duckdb.CatalogException):
                options = {"type": "arrow", "null_handling": "special", "side_effects": has_effects}
                create(name, function, None, result, **options)


def _claim(tokens: pa.ChunkedArray, callers: pa.ChunkedArray) -> pa.Array:
    return pa.array(map(thread_affinity.claim, tokens.to_pylist(), callers.to_pylist()), pa.bool_())


def _scalar(on_error: Callable[[str], str]) -> Callable[[Callable[..., str | None]], Any]:
    """Make a UDF of a function of one row. SQL raises its errors, with no Python trace in them."""

    def decorate(function: Callable[..., str | None]) -> Any:
        def reply(*values: Any) -> str | None:
            try:
                with plain_errors():
                    return function(*values)
            except DuckoptError as error:
                return on_error(str(error).replace("\0", "\\0"))

        @wraps(function)
        def udf(*columns: pa.ChunkedArray) -> pa.Array:
            return pa.array(map(reply, *(column.to_pylist() for column in columns)), pa.string())

        return udf

    return decorate


@_scalar(lambda message: f"FROM query(error({string(message)}))")
def _plan(name: str, connection: str, search_path: str, arguments: str) -> str:
    # A connection runs one statement at a time, so any rows that it has left are abandoned.
    row_transfer.release(connection)
    given = {name: value for name, value in json.loads(arguments).items() if value is not None}
    return table_functions()[name].plan(Call(name, connection, search_path, given))


@_scalar("!{}".format)
def _read(job: str, fingerprint: str) -> str | None:
    return _run(job, lambda call, cursor: row_transfer.committed_source(call, cursor, fingerprint))


@_scalar("!{}".format)
def _finish(job: str, token: str, n_rows: int) -> str | None:
    return _run(job, lambda _, cursor: row_transfer.sent_source(cursor, token, n_rows))


def _run(job: str, read: Callable[[Call, duckdb.DuckDBPyConnection], Source | None]) -> str | None:
    """Run a function on a cursor of the caller's database, and so within that one's limits."""
    call, columns = msgspec.convert(json.loads(job), tuple[Call, list[str]])
    run = table_functions()[call.function].run
    assert run is not None
    with call.cursor() as cursor:
        if (source := read(call, cursor)) is None:
            return None
        source = replace(source, threads=setting(cursor.sql, "threads"))
        return encode_rows(run(call, source), columns)
