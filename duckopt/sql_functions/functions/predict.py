"""`duckopt_predict`: a model compiled into the calling statement."""

from collections.abc import Sequence
from functools import partial

from sqlglot import exp

from duckopt.learners.base.learner import Learner
from duckopt.predict.sql.compiler import output_names
from duckopt.predict.sql.groups import GROUP, score_groups
from duckopt.predict.sql.statements import placeholder_table, scoring_sql, widened_sql
from duckopt.sql_functions.ensembles import scored_sql
from duckopt.sql_functions.table_function import over_rows
from duckopt.sqlgen.dialects import DUCKDB


def _write(fitted: Learner, source: exp.Expression, prefix: str = "") -> str:
    write = partial(scoring_sql, fitted.model_, dialect=DUCKDB, prefix=prefix)
    return scored_sql(fitted.model_, source, write)


def _outputs(fitted: Learner, prefix: str = "") -> list[str]:
    return output_names(fitted.model_, prefix)


def _write_groups(
    learners: Sequence[Learner], source: exp.Expression, prefix: str = ""
) -> str | None:
    models = [one.model_ for one in learners]
    if not all(model.is_lookup for model in models):
        return None
    table = placeholder_table(*models, **{GROUP: "int64"})
    return widened_sql(table, score_groups(models, table, DUCKDB, prefix), source, DUCKDB)


FUNCTIONS = [over_rows("duckopt_predict", _write, {"prefix": "text"}, _outputs, _write_groups)]
