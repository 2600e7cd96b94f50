"""`duckopt evaluate`."""

import json

import click

from duckopt.catalog.storage import read_json
from duckopt.cli.common import check_output, emit, opened, output_option, source_options
from duckopt.cli.printing import as_csv, as_table
from duckopt.model.schema import find_column


@click.command()
@click.argument("model")
@click.argument("source")
@click.option(
    "--sample-weight",
    metavar="COLUMN",
    help="How much each row counts. Default: as in training. '' for no weights.",
)
@click.option("--format", "kind", type=click.Choice(["text", "csv", "json"]), default="text")
@output_option("Default: standard output.")
@source_options
def evaluate(
    model: str,
    source: str,
    sample_weight: str | None,
    kind: str,
    database: str | None,
    output: str | None,
) -> None:
    """Measure MODEL on the rows of SOURCE, which has the columns that it was trained to predict."""
    check_output(output, model, source, database)
    fitted = read_json(model)
    with opened(source, database, fitted.model_) as rows:
        stored = fitted.model_.summary.weight_column
        if sample_weight is None and stored:
            sample_weight = find_column(rows.table.columns, stored)
        table = fitted.evaluate(rows, sample_weight=sample_weight or False)
    metrics = dict(zip(*table.to_pydict().values(), strict=True))
    if kind == "json":
        emit(json.dumps(metrics, indent=1), output)
    elif kind == "csv":
        emit(as_csv([table.column_names, *metrics.items()]), output)
    else:
        rounded = [(name, None if v is None else _round(v)) for name, v in metrics.items()]
        text = as_table([table.column_names, *rounded])
        if sample_weight or stored:
            text += (
                f"\n\nWeighted by {sample_weight}."
                if sample_weight
                else f"\n\nNot weighted by {stored}."
            )
        emit(text, output, is_for_people=True)


def _round(value: float) -> str:
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
