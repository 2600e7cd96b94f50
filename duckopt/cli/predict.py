"""`duckopt predict`."""

from typing import TYPE_CHECKING

import click

from duckopt.cli.shared import (
    check_output,
    is_text_output,
    opened,
    output_option,
    prefix_option,
    source_options,
    write_rows,
)
from duckopt.learners.storage import read_json

if TYPE_CHECKING:
    from duckopt.pushdown.sources import Source


@click.command()
@click.argument("model")
@click.argument("source")
@source_options
@prefix_option
@output_option("A .parquet or .csv file. Default: CSV on standard output.")
def predict(model: str, source: str, database: str | None, prefix: str, output: str | None) -> None:
    """Write the rows of SOURCE with the predictions of MODEL added."""
    from duckopt.learners.outputs import feature_types
    from duckopt.pushdown.sources import open_source
    from duckopt.scoring.compiler import score_table

    check_output(output, model, source, database)
    learner = read_json(model)
    fitted = learner.model_
    with opened(source, database, feature_types(fitted), verbatim=is_text_output(output)) as found:
        if fitted.is_ensemble and _fits_in_memory(found):
            with open_source(learner.predict_table(found, prefix=prefix)) as scored:
                write_rows(scored, scored.table, output)
        else:
            write_rows(found, score_table(fitted, found.table, found.dialect, prefix), output)


def _fits_in_memory(found: "Source") -> bool:
    """A forest can take minutes to write as SQL, which pays only for rows that must stream."""
    from duckopt.explain.metrics import MAX_SCORED_VALUES

    n_rows = found.fetch(found.table.aggregate(n=found.table.count()))["n"][0].as_py()
    return bool(n_rows * len(found.table.columns) <= MAX_SCORED_VALUES)
