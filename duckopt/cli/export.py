"""`duckopt export`."""

import click

from duckopt.cli.shared import check_output, emit, output_option, prefix_option
from duckopt.learners.storage import read_json


@click.command()
@click.argument("model")
@click.option("--format", "kind", type=click.Choice(["sql", "text"]), default="sql")
@click.option("--dialect", default="duckdb", show_default=True, help="The SQL dialect.")
@click.option("--source", default="source", show_default=True, help="The table that SQL scores.")
@prefix_option
@output_option("Default: standard output.")
def export(
    model: str, kind: str, dialect: str, source: str, prefix: str, output: str | None
) -> None:
    """Write MODEL as a SQL query or as text."""
    check_output(output, model)
    fitted = read_json(model)
    emit(fitted.to_sql(source, dialect, prefix=prefix) if kind == "sql" else str(fitted), output)
