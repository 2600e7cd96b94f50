"""`duckopt_explain`: each row's rule and reasons, compiled into the calling statement."""

from typing import Any

from sqlglot import exp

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
    return explaining_sql(fitted.model_, source, DUCKDB, Request(**options))


def _outputs(fitted: Learner, **options: Any) -> list[str]:
    model, request = fitted.model_, Request(**options)
    return output_names(model, request.prefix) + Reasons(model, request).added_names()


FUNCTIONS = [over_rows("duckopt_explain", _write, _OPTIONS, _outputs)]
