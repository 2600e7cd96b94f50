"""`duckopt_predict`: a model compiled into the calling statement."""

from collections.abc import Sequence
from functools import partial

from sqlglot import exp

from duckopt.database.ensembles import scored_sql
from duckopt.database.functions import over_rows
from duckopt.learners.base import Learner
from duckopt.scoring.compiler import output_names
from duckopt.scoring.dialects import DUCKDB
from duckopt.scoring.groups import GROUP, score_groups
from duckopt.scoring.statements import placeholder_table, scoring_sql, widened_sql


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
