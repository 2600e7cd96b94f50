"""Command-line options, derived from declared parameters."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

from duckopt.catalog.recipe import COLUMNS
from duckopt.cli.common import column_names
from duckopt.learners.parameters.declaration import Parameter


class Value(click.ParamType[Any, Any]):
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


def option_for(declarations: list[Parameter]) -> click.Option:
    """The option for a parameter, which learners may declare in different ways."""
    first = declarations[0]
    flag = "--" + first.name.lower().replace("_", "-")
    forms = {one.kind.form for one in declarations}
    if forms == {"boolean"}:
        opposite = "--minimize" if first.name == "maximize" else f"--no-{flag[2:]}"
        return click.Option([first.name, f"{flag}/{opposite}"], default=None, help=first.doc)
    names = [first.name, *dict.fromkeys([flag, "--" + first.name.replace("_", "-")])]
    if first.kind is COLUMNS:
        return click.Option(names, multiple=True, metavar="COLUMNS", help=first.doc)
    takes = "; ".join(one.kind.description for one in declarations)
    kind = click.STRING if forms == {"text"} else Value(first.kind.form)
    return click.Option(names, type=kind, help=f"{first.doc} Takes {takes}.")


def given_options(options: Mapping[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The options that the command line had, as a learner takes them."""
    source_of = click.get_current_context().get_parameter_source
    return {
        name: column_names(value, columns) if isinstance(value, tuple) else value
        for name, value in options.items()
        if source_of(name) is click.core.ParameterSource.COMMANDLINE
    }
