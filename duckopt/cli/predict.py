"""`duckopt predict`."""

import shutil
import sys
import tempfile
from pathlib import Path

import click

from duckopt.cli.shared import check_output, database_option, opened, output_option, prefix_option
from duckopt.files import replacing
from duckopt.learners.storage import read_json


@click.command()
@click.argument("model")
@click.argument("source")
@database_option
@prefix_option
@output_option("A .parquet or .csv file. Default: CSV on standard output.")
def predict(model: str, source: str, database: str | None, prefix: str, output: str | None) -> None:
    """Write the rows of SOURCE with the predictions of MODEL added."""
    from duckopt.learners.outputs import feature_types
    from duckopt.scoring.compiler import score_table

    check_output(output, model, source, database)
    fitted = read_json(model).model_
    with opened(source, database, feature_types(fitted)) as found:
        scored = score_table(fitted, found.table, found.dialect, prefix)
        if output is not None:
            with replacing(output) as draft:
                found.copy(scored, draft)
            return
        # Nothing is printed unless every row could be scored.
        with tempfile.TemporaryDirectory() as folder:
            found.copy(scored, draft := Path(folder, "scored.csv"))
            with draft.open("rb") as rows:
                shutil.copyfileobj(rows, sys.stdout.buffer)
