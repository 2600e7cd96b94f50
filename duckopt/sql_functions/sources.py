"""The argument `source`: a table, view, CTE or file, as the calling statement reads it."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import threads_of, unbound_table
from duckopt.io.csv.options import CsvFile
from duckopt.io.sources import Source, Types
from duckopt.io.tables import OpenFile, is_file_name, open_file
from duckopt.learners.parameters.declaration import Form
from duckopt.predict.sql.statements import table_named
from duckopt.sql_functions.calls import Call

SOURCE_OPTIONS: dict[str, Form] = {"csv": "json"}


def file_of(call: Call) -> str | CsvFile | None:
    """The file that a call reads, if it reads one."""
    name, options = call.text("source"), call.options(SOURCE_OPTIONS).get("csv")
    if options is None:
        return name if is_file_name(name) else None
    if not isinstance(options, dict):
        raise DuckoptError("csv must be a struct of options, such as {delim: ';'}.")
    return CsvFile(name, **options)


def source_sql(call: Call, types: Types | None = None) -> str:
    """What stands after FROM."""
    file = file_of(call)
    if file is None:
        return str(table_named(call.text("source")).sql("duckdb"))
    with call.cursor() as cursor:
        return f"({open_file(cursor, file, types or {}).query})"


def is_stored_table(call: Call) -> bool:
    """Whether a committed table has the source's name. The caller may still mean another."""
    with call.cursor() as cursor:
        try:
            # A view has no rowid. It may be costly, or give other rows each time it is read.
            cursor.sql(f"SELECT rowid FROM {source_sql(call)}")
        except (duckdb.CatalogException, duckdb.BinderException):
            return False
    return True


@contextmanager
def committed_source(call: Call) -> Iterator[Source]:
    """The file, or the committed table with the source's name, under the caller's file access."""
    file = file_of(call)
    with call.cursor() as cursor:
        if file is None:
            query = f"FROM {source_sql(call)}"
            found = OpenFile(cursor.sql(query), query)
        else:
            found = open_file(cursor, file, call.types or {})
        cursor.register("__duckopt_source", found.rows)
        table = unbound_table(found.rows, "__duckopt_source")
        threads = threads_of(cursor.sql)
        yield Source.in_duckdb(table, cursor.sql, check_text=found.check_text, threads=threads)
