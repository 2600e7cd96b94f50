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
    "--sample-weight", metavar="COLUMN", help="How much each row counts. Default: as in training."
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
        table = fitted.evaluate(rows, sample_weight=sample_weight)
        stored = fitted.model_.summary.weight_column
        weight = sample_weight or (stored and find_column(rows.table.columns, stored))
    metrics = dict(zip(*table.to_pydict().values(), strict=True))
    if kind == "json":
        emit(json.dumps(metrics, indent=1), output)
    elif kind == "csv":
        emit(as_csv([table.column_names, *metrics.items()]), output)
    else:
        rounded = [(name, None if v is None else _round(v)) for name, v in metrics.items()]
        note = f"\n\nWeighted by {weight}." if weight else f"\n\nNot weighted: no column {stored}."
        emit(
            as_table([table.column_names, *rounded]) + note * bool(weight or stored),
            output,
            is_for_people=True,
        )


def _round(value: float) -> str:
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
