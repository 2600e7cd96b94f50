"""`duckopt_evaluate`."""

from typing import Any

from duckopt.errors import DuckoptError
from duckopt.io.inputs import column_named
from duckopt.io.sources import Source
from duckopt.learners.parameters.declaration import TEXT, check
from duckopt.predict.sql.groups import GROUP
from duckopt.sql_functions.calls import Call
from duckopt.sql_functions.groups import Group, for_each, split
from duckopt.sql_functions.models import read_models
from duckopt.sql_functions.results import encode_rows, rows_sql
from duckopt.sql_functions.row_transfer import transfer_sql
from duckopt.sql_functions.sources import SOURCE_OPTIONS, file_of, source_sql
from duckopt.sql_functions.table_function import Options, TableFunction, types_of

_OPTIONS: Options = {"sample_weight": "text"}
_HASHES = "model hashes"
_COLUMNS = {GROUP: "INTEGER", "metric": "VARCHAR", "value": "DOUBLE"}


def _plan(call: Call) -> str:
    models = read_models(call)
    types = types_of(models.learners)
    rows = models.matched(source_sql(call, types)) if models.keys else None
    # The models may be too large to write into the statement, so `_run` reads them again.
    job = call._replace(arguments=call.arguments | {_HASHES: models.hashes})
    if file_of(call) is not None:
        job = job._replace(types=types)
    return models.guard(models.labelled(rows_sql(f"({transfer_sql(job, rows)})", _COLUMNS)))


def _run(call: Call, source: Source) -> str:
    models, options = read_models(call), call.options(_OPTIONS)
    if list(models.hashes) != call.arguments[_HASHES]:
        raise DuckoptError(f"{models.table} has changed since this statement began. Run it again.")
    learners = models.learners
    for name, value in options.items():
        check(name, value, TEXT)

    def measure(place: int, rows: Source) -> list[dict[str, Any]]:
        figures = learners[place].evaluate(rows, **options).to_pylist()
        return [{GROUP: place, **figure} for figure in figures]

    if GROUP not in source.table.columns:
        return encode_rows(measure(0, source), _COLUMNS)

    def measure_group(group: Group, rows: Source) -> list[dict[str, Any]]:
        place = int(str(group.values[0]))
        targets = [name for one in learners[place].model_.summary.targets.values() for name in one]
        columns = [group.rows[column_named(rows, name)] for name in targets]
        if any(column.null_count == len(column) for column in columns):
            return [{GROUP: place, "metric": "n_rows", "value": 0}]
        return measure(place, rows)

    groups = [group for group in split(source, [GROUP]) if group.values != (None,)]
    tables = for_each(
        groups, measure_group, lambda one: f"of model {one.values[0]}", source.threads
    )
    return encode_rows((row for table in tables for row in table), _COLUMNS)


FUNCTIONS = [
    TableFunction(
        "duckopt_evaluate", ("model", "source"), {**_OPTIONS, **SOURCE_OPTIONS}, _plan, _run
    )
]
