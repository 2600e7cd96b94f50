"""`duckopt_explain`: each row's rule and reasons, compiled into the calling statement."""

from functools import partial
from typing import Any

from sqlglot import exp

from duckopt.database.ensembles import scored_sql
from duckopt.database.functions import Options, over_rows
from duckopt.learners.base import Learner
from duckopt.scoring.compiler import output_names
from duckopt.scoring.dialects import DUCKDB
from duckopt.scoring.reason_tables import explaining_sql
from duckopt.scoring.reasons import Reasons, Request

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
