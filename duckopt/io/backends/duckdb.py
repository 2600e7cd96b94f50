"""Running queries in DuckDB."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import duckdb
import ibis

from duckopt.errors import DuckoptError
from duckopt.sqlgen.ibis_backends import ibis_type

Relate = Callable[[str], duckdb.DuckDBPyRelation]

BATCH_ROWS = 2**16


@contextmanager
def private_cursor() -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection to duckopt's own database. Its TEMP objects end with it."""
    with _private_database(os.getpid()).cursor() as cursor:
        # DuckDB tracks a query's progress, for duckopt's own bar to show.
        cursor.execute(
            "SET enable_progress_bar = true; SET enable_progress_bar_print = false;"
            "SET python_enable_replacements = false"
        )
        yield cursor


@cache
def _private_database(process: int) -> duckdb.DuckDBPyConnection:
    """One per process: opening one takes as long as a small fit, and none survives a fork."""
    spill = os.path.join(tempfile.gettempdir(), f"duckopt-{os.urandom(8).hex()}")
    atexit.register(shutil.rmtree, spill, ignore_errors=True)
    database = duckdb.connect(config={"temp_directory": spill, "enable_external_file_cache": False})
    if not duckdb.__version__.startswith("1."):
        # Reading ahead holds some hundred megabytes of a Parquet file, and saves no time on a disk.
        database.execute("SET read_ahead_depth = 0")
    return database


@contextmanager
def snapshot(relate: Relate) -> Iterator[None]:
    """Run the block's queries in one transaction: the user's, if one is open."""
    # A BEGIN inside the user's transaction would abort it, so compare two statements' ids.
    first, second = (relate("SELECT txid_current()").fetchall() for _ in range(2))
    if first == second:
        yield
        return
    relate("BEGIN")
    try:
        yield
    finally:
        relate("ROLLBACK")


def setting(relate: Relate, name: str) -> Any:
    """The value of one of a connection's settings."""
    return relate(f"SELECT current_setting('{name}')").fetchall()[0][0]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report what DuckDB refuses as duckopt's error, without the generated SQL."""
    try:
        yield
    except (duckdb.Error, RuntimeError) as error:
        if isinstance(error, duckdb.InterruptException) or "Query interrupted" in str(error):
            raise KeyboardInterrupt from None
        if not isinstance(error, duckdb.Error):
            raise
        message = str(error).split("\n\nLINE ")[0].removeprefix("Invalid Input Error: ")
        raise DuckoptError(message) from error


def unbound_table(relation: duckdb.DuckDBPyRelation, name: str) -> Any:
    """An Ibis table with a relation's columns."""
    check_names(relation.columns)
    types = map(ibis_type, map(str, relation.types))
    return ibis.table(dict(zip(relation.columns, types, strict=True)), name=name)


def check_names(names: list[str]) -> None:
    """Refuse columns that SQL could not tell apart."""
    seen: set[bytes] = set()
    for name in names:
        if not name or name.encode().lower() in seen:
            reason = f"two columns named {name!r}, case aside" if name else "a column with no name"
            raise DuckoptError(f"The data has {reason}.")
        seen.add(name.encode().lower())
