"""Options and checks that several commands have."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from duckopt.errors import DuckoptError
from duckopt.files import write_text

if TYPE_CHECKING:
    from duckopt.pushdown.sources import Source, Types

Command = TypeVar("Command", bound=Callable[..., Any])

database_option = click.option(
    "--database",
    type=click.Path(exists=True, dir_okay=False),
    help="A DuckDB file to open read-only. The source is then a table in it.",
)
prefix_option = click.option("--prefix", default="", help="Put this before each output column.")


def output_option(description: str) -> Callable[[Command], Command]:
    """The option for the file to write."""
    return click.option("-o", "--output", type=click.Path(dir_okay=False), help=description)


def check_output(output: str | None, *inputs: str | None) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    if output is None:
        return
    if not os.path.isdir(os.path.dirname(os.path.abspath(output))):
        raise DuckoptError(f"Cannot write {output}: its folder does not exist.")
    for path in inputs:
        if (
            path
            and os.path.exists(path)
            and os.path.exists(output)
            and os.path.samefile(path, output)
        ):
            raise DuckoptError(f"The output would replace the input {path}. Choose another name.")


def emit(text: str, output: str | None) -> None:
    """Print text, or write it to a file."""
    if output is None:
        click.echo(text)
    else:
        write_text(output, text + "\n")


@contextmanager
def opened(source: str, database: str | None, types: "Types | None" = None) -> Iterator["Source"]:
    """A file, or a table in a database."""
    import duckdb

    from duckopt.pushdown.engine import plain_errors
    from duckopt.pushdown.sources import open_source
    from duckopt.scoring.statements import table_named

    if database is None:
        with open_source(source, types=types) as found:
            yield found
        return
    with plain_errors(), duckdb.connect(database, read_only=True) as connection:
        relation = connection.sql(f"FROM {table_named(source).sql('duckdb')}")
        with open_source(relation) as found:
            yield found
