"""`duckopt_rules` and `duckopt_importance`."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from duckopt.io.backends.duckdb import private_cursor
from duckopt.learners.base.learner import Learner
from duckopt.predict.sql.groups import GROUP
from duckopt.report.importance import importances
from duckopt.sql_functions.calls import Call, TableFunction
from duckopt.sql_functions.models import read_models
from duckopt.sql_functions.results import encode_rows, rows_sql
from duckopt.sqlgen.quoting import string


def _plan(describe: Callable[[Learner], pa.Table], call: Call) -> str:
    """A small table about each model, as a literal in the query."""
    models = read_models(call)
    tables = [
        table.append_column(GROUP, pa.repeat(index, len(table)))
        for index, table in enumerate(map(describe, models.learners))
    ]
    table = pa.concat_tables(tables, promote_options="permissive")
    with private_cursor() as cursor:
        types = cursor.from_arrow(table).types
    columns = dict(zip(table.column_names, map(str, types), strict=True))
    rows = rows_sql(string(encode_rows(table.to_pylist(), columns)), columns)
    return models.guard(models.labelled(rows))


def _importance(fitted: Learner) -> pa.Table:
    names = [feature.name for feature in fitted.model_.features]
    table = pa.table({"feature": names, "importance": importances(fitted.model_)})
    return table.sort_by([("importance", "descending")])


FUNCTIONS = [
    TableFunction("duckopt_rules", ("model",), (), partial(_plan, lambda fitted: fitted.rules())),
    TableFunction("duckopt_importance", ("model",), (), partial(_plan, _importance)),
]
