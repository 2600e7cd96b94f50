"""`duckopt_evaluate`."""

from duckopt.errors import DuckoptError
from duckopt.io.inputs import column_named
from duckopt.io.sources import Source
from duckopt.learners.parameters.declaration import Kind
from duckopt.predict.sql.groups import GROUP
from duckopt.sql_functions.calls import Call, Row, TableFunction
from duckopt.sql_functions.groups import Group, for_each, split
from duckopt.sql_functions.models import read_models
from duckopt.sql_functions.row_transfer import result_sql
from duckopt.sql_functions.sources import file_of, source_sql

_WEIGHT = Kind("text", "a column's name, or false", lambda v: v is False or isinstance(v, str))
_COLUMNS = {GROUP: "INTEGER", "metric": "VARCHAR", "value": "DOUBLE"}


def _plan(call: Call) -> str:
    models = read_models(call)
    rows = models.matched(source_sql(call, models.features)) if models.keys else None
    # The models may be too large to write into the statement, so `_run` reads them again.
    job = call.with_arguments(model_hashes=models.hashes)
    if file_of(call) is not None:
        job = job._replace(types=models.features)
    return models.guard(models.labelled(result_sql(job, _COLUMNS, rows)))


def _run(call: Call, source: Source) -> list[Row]:
    models, weight = read_models(call), call.option("sample_weight", _WEIGHT)
    if list(models.hashes) != call.arguments["model_hashes"]:
        raise DuckoptError(f"{models.table} has changed since this statement began. Run it again.")
    learners = models.learners

    def evaluate(index: int, rows: Source) -> list[Row]:
        metrics = learners[index].evaluate(rows, sample_weight=weight).to_pylist()
        return [{GROUP: index, **metric} for metric in metrics]

    if GROUP not in source.table.columns:
        return evaluate(0, source)

    def evaluate_group(group: Group, rows: Source) -> list[Row]:
        index = int(str(group.values[0]))
        targets = [name for one in learners[index].model_.summary.targets.values() for name in one]
        columns = [group.rows[column_named(rows, name)] for name in targets]
        if any(column.null_count == len(column) for column in columns):
            return [{GROUP: index, "metric": "n_rows", "value": 0}]
        return evaluate(index, rows)

    groups = [group for group in split(source, [GROUP]) if group.values != (None,)]
    tables = for_each(groups, evaluate_group, lambda g: f"of model {g.values[0]}", source.threads)
    return [row for table in tables for row in table]


FUNCTIONS = [
    TableFunction("duckopt_evaluate", ("model", "source"), ("sample_weight",), _plan, _run)
]
