"""`duckopt train`."""

import json
from typing import Any

import click

from duckopt.cli.shared import check_output, database_option, opened, output_option
from duckopt.learners import choosing
from duckopt.learners.parameters import Parameter


class _Value(click.ParamType[Any, Any]):
    """JSON, or else plain text."""

    def __init__(self, form: str) -> None:
        self.name = form

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return json.loads(value)
        except ValueError as error:
            if value.lstrip().startswith(("{", "[")):
                self.fail(f"{value} is not valid JSON: {error}.", param, ctx)
            return value


def _option(declarations: list[Parameter]) -> click.Option:
    first = declarations[0]
    flag = "--" + first.name.lower().replace("_", "-")
    if first.kind.form == "boolean":
        return click.Option([first.name, f"{flag}/--no-{flag[2:]}"], default=None, help=first.doc)
    takes = "; ".join(one.kind.description for one in declarations)
    names = dict.fromkeys([flag, "--" + first.name.replace("_", "-")])
    return click.Option(
        [first.name, *names], type=_Value(first.kind.form), help=f"{first.doc} Takes {takes}."
    )


def _names(values: tuple[str, ...], columns: list[str]) -> list[str]:
    """Column names from a repeated option, split at commas unless the comma is part of a name."""
    return [name for one in values for name in ([one] if one in columns else one.split(","))]


@click.command()
@click.argument("source")
@click.option("--target", required=True, help="The column to predict.")
@click.option("--features", multiple=True, help="The columns to use, with commas. Default: all.")
@click.option(
    "--sample-weight", type=_Value("text"), help="A column, autobalance, or JSON by label."
)
@click.option("--task", type=click.Choice(choosing.TASKS), help="Default: by the target's type.")
@click.option("--learner", type=click.Choice(choosing.LEARNERS), default="optimal")
@database_option
@output_option("Save the model as JSON.")
def train(
    source: str,
    target: str,
    features: tuple[str, ...],
    sample_weight: Any,
    task: str | None,
    learner: str,
    database: str | None,
    output: str | None,
    **parameters: Any,
) -> None:
    """Fit a model to SOURCE, a CSV or Parquet file, and print it."""
    check_output(output, source, database)
    with opened(source, database) as found:
        fitted = choosing.train(
            found,
            target,
            {name: value for name, value in parameters.items() if value is not None},
            learner=learner,
            task=task,
            features=_names(features, found.table.columns) or None,
            sample_weight=sample_weight,
        )
    if output is not None:
        fitted.write_json(output)
    click.echo(fitted)


train.params += map(_option, choosing.all_parameters().values())
