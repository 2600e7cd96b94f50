"""`duckopt predict`."""

from functools import partial

import click

from duckopt.catalog.storage import read_json
from duckopt.cli.common import (
    check_output,
    opened,
    output_option,
    prefix_option,
    source_options,
    write_batches,
    write_rows,
)


@click.command()
@click.argument("model")
@click.argument("source")
@source_options
@prefix_option
@output_option("A .parquet or .csv file. Default: CSV on standard output.")
def predict(model: str, source: str, database: str | None, prefix: str, output: str | None) -> None:
    """Write the rows of SOURCE with the predictions of MODEL added."""
    from duckopt.io.tables import is_parquet
    from duckopt.predict.batches import is_too_large_for_sql
    from duckopt.predict.sql.compiler import score_table

    check_output(output, model, source, database)
    learner = read_json(model)
    fitted = learner.model_
    with opened(source, database, fitted, verbatim=not is_parquet(output or "")) as rows:
        if is_too_large_for_sql(fitted):
            write_batches(rows, partial(learner.predict_table, prefix=prefix), output)
        else:
            write_rows(rows, score_table(fitted, rows.table, rows.dialect, prefix), output)
