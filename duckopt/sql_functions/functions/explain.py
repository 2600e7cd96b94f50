"""`duckopt_explain`: each row's rule and reasons, compiled into the calling statement."""

from functools import partial
from typing import Any

from sqlglot import exp

from duckopt.learners.base.learner import Learner
from duckopt.predict.reasons.ranking import Reasons, Request
from duckopt.predict.reasons.sql import explaining_sql
from duckopt.predict.sql.compiler import output_names
from duckopt.sql_functions.ensembles import scored_sql
from duckopt.sql_functions.table_function import Options, over_rows
from duckopt.sqlgen.dialects import DUCKDB

_OPTIONS: Options = {
    "output": "text",
    "n_reasons": "integer",
    "wording": "json",
    "rank": "text",
    "prefix": "text",
}


def _write(fitted: Learner, source: exp.Expression, **options: Any) -> str:
    model, request = fitted.model_, Request(**options)
    write = partial(explaining_sql, model, dialect=DUCKDB, request=request)
    return scored_sql(model, source, write, Reasons(model, request))


def _outputs(fitted: Learner, **options: Any) -> list[str]:
    model, request = fitted.model_, Request(**options)
    return output_names(model, request.prefix) + Reasons(model, request).added_names()


FUNCTIONS = [over_rows("duckopt_explain", _write, _OPTIONS, _outputs)]
