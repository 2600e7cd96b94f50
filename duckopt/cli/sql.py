"""`duckopt sql`."""

import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from duckopt.cli.common import emit
from duckopt.cli.printing import as_csv, as_table
from duckopt.errors import DuckoptError, unknown

if TYPE_CHECKING:
    import duckdb

_BATCH_ROWS = 10_000


@click.command()
@click.argument("database", default=":memory:", type=click.Path(dir_okay=False))
@click.option("-c", "--command", "commands", multiple=True, help="SQL to run. Repeat it for more.")
@click.option("-f", "--file", type=click.Path(exists=True, dir_okay=False), help="A file of SQL.")
@click.option("--format", "kind", type=click.Choice(["table", "csv"]), default="table")
@click.option(
    "--max-rows", default=1000, type=click.IntRange(1), help="For a table. Default: 1000."
)
@click.option("--read-only", is_flag=True, help="Open DATABASE without changing it.")
def sql(
    database: str,
    commands: tuple[str, ...],
    file: str | None,
    kind: str,
    max_rows: int,
    read_only: bool,
) -> None:
    """Run SQL on DATABASE (default: in memory), from -f, then -c, or else standard input.

    It stops at the first statement that fails.
    """
    import duckdb

    from duckopt.sql_functions.connection import connect

    scripts = [*([Path(file).read_bytes()] if file else []), *map(str.encode, commands)]
    if not scripts and sys.stdin.isatty():
        raise click.UsageError("Pass SQL with -c or -f, or on standard input.")
    # DuckDB would wait for a fit on one of its threads. What is committed survives being killed.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with connect(database, read_only) as connection:
            for script in scripts or [sys.stdin.buffer.read()]:
                for statement in connection.extract_statements(script.decode("utf-8-sig")):
                    _run(connection, statement, kind, max_rows)
    except UnicodeError:
        raise DuckoptError("The SQL is not UTF-8 text.") from None
    except duckdb.Error as error:
        raise DuckoptError(str(error).removeprefix("Invalid Input Error: ")) from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _run(
    connection: "duckdb.DuckDBPyConnection", statement: "duckdb.Statement", kind: str, limit: int
) -> None:
    import duckdb

    try:
        result = connection.sql(statement.query)
    except duckdb.BinderException as error:
        _name_unknown_argument(statement.query, str(error))
        raise
    if result is None or (result.columns == ["Count"] and statement.type.name != "SELECT"):
        return
    names = result.columns
    if statement.type.name == "EXPLAIN":
        emit("\n".join(str(row[-1]) for row in result.fetchall()), is_for_people=True)
    elif kind == "csv":
        pending = [tuple(names)]
        # The header waits for the first rows, so that a query which fails prints nothing.
        for batch in result.project("COLUMNS(*)::VARCHAR").to_arrow_reader(_BATCH_ROWS):
            emit(as_csv([*pending, *zip(*(one.to_pylist() for one in batch.columns), strict=True)]))
            pending = []
        if pending:
            emit(as_csv(pending))
    else:
        rows = result.project("COLUMNS(*)::VARCHAR").limit(limit + 1).fetchall()
        emit(as_table([names, *map(_shorten, rows[:limit])]), is_for_people=True)
        click.echo(f"Only the first {limit:,} rows are shown.\n" if len(rows) > limit else "")


def _shorten(row: tuple[str | None, ...]) -> list[str | None]:
    """Beside other columns, a model's JSON would push them off the screen."""
    return [
        "{...}" if len(row) > 1 and value and re.match(r'{\s*"format_version"', value) else value
        for value in row
    ]


def _name_unknown_argument(query: str, message: str) -> None:
    """DuckDB lists the arguments that a macro takes, but not the one that it does not."""
    from duckopt.catalog.suggestions import unknown_argument
    from duckopt.sql_functions.udfs import table_functions

    called = re.search(r"Macro (\w+)\(\) does not support", message)
    if called and (function := table_functions().get(called[1])):
        known = [name.lower() for name in (*function.positional, *function.options)]
        arguments = query[query.lower().find(called[1]) :]
        what = f"argument of {function.name}:"
        given = dict(re.findall(r"(learner|task)\s*(?::=|=>)\s*'(\w+)'", arguments))
        for name in re.findall(r"(\w+)\"?\s*(?::=|=>)", arguments):
            if name.lower() in known:
                continue
            if "learner" in known:
                raise unknown_argument(what, name, known, given.get("learner"), given.get("task"))
            raise unknown(what, name, known)
