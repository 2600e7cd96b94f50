"""`duckopt train`."""

from typing import Any

import click

from duckopt.catalog.recipe import all_parameters, choose
from duckopt.cli.common import check_output, opened, output_option, source_options
from duckopt.cli.options import column_names, given_options, option_for


@click.command()
@click.argument("source")
@click.option(
    "--target",
    required=True,
    multiple=True,
    metavar="COLUMNS",
    help="The column to predict. Several, with commas, are tasks or rewards.",
)
@source_options
@output_option("Save the model as JSON.")
def train(
    source: str, target: tuple[str, ...], database: str | None, output: str | None, **options: Any
) -> None:
    """Fit a model to SOURCE, a CSV or Parquet file, and print it."""
    check_output(output, source, database)
    with opened(source, database) as rows:
        columns = rows.table.columns
        given = given_options(options, columns)
        fitted = choose(rows, column_names(target, columns), given).fit(rows)
    if output is not None:
        fitted.write_json(output)
    click.echo(fitted)


train.params += map(option_for, all_parameters().values())
