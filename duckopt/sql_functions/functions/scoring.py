"""`duckopt_predict` and `duckopt_explain`: a model compiled into the calling statement."""

import json
from collections.abc import Sequence
from functools import lru_cache, partial

from duckopt.learners.base.learner import Learner
from duckopt.learners.parameters.declaration import TEXT, Kind, is_whole, structure
from duckopt.model.model import Model
from duckopt.predict.reasons.ranking import Reasons, Request
from duckopt.predict.reasons.sql import explaining_sql
from duckopt.predict.sql.compiler import output_names
from duckopt.predict.sql.groups import GROUP, score_groups
from duckopt.predict.sql.statements import (
    checked_source,
    features_read,
    placeholder_table,
    scoring_sql,
)
from duckopt.sql_functions.calls import Call, TableFunction
from duckopt.sql_functions.ensembles import scored_sql
from duckopt.sql_functions.models import Models, read_models
from duckopt.sql_functions.sources import source_sql
from duckopt.sqlgen.compiler import compile_over
from duckopt.sqlgen.dialects import DUCKDB

_EXPLAIN = "duckopt_explain"
_OPTIONS = {
    "duckopt_predict": {"prefix": TEXT},
    _EXPLAIN: {
        "output": TEXT,
        "n_reasons": Kind("integer", "an integer", is_whole),
        "wording": structure("JSON", lambda value: True),
        "rank": TEXT,
        "prefix": TEXT,
    },
}


def _plan(call: Call) -> str:
    models, given = read_models(call), call.checked(_OPTIONS[call.function])
    source, explains = source_sql(call, models.features), call.function == _EXPLAIN
    return models.guard(_compile(models, models.learners, source, explains, json.dumps(given)))


# DuckDB binds a relation several times, and a nightly job scores many tables with one model.
@lru_cache(maxsize=16)
def _compile(
    stored: Models, learners: tuple[Learner, ...], source: str, explains: bool, options: str
) -> str:
    models, request = [one.model_ for one in learners], Request(**json.loads(options))
    added = [name for model in models for name in output_names(model, request.prefix)]
    if explains:
        added += [name for model in models for name in Reasons(model, request).added_names()]
    rows = checked_source(source, features_read(*models), list(dict.fromkeys(added)))

    def write(model: Model, query: str) -> str:
        if explains:
            explain = partial(explaining_sql, model, dialect=DUCKDB, request=request)
            return scored_sql(model, query, explain, Reasons(model, request))
        score = partial(scoring_sql, model, dialect=DUCKDB, prefix=request.prefix)
        return scored_sql(model, query, score)

    if not stored.keys:
        return write(models[0], rows)
    matched = f"FROM {stored.matched(f'({rows})')}"
    if not explains and all(model.is_lookup for model in models):
        table = placeholder_table(*models, **{GROUP: "int64"})
        scored = score_groups(models, table, DUCKDB, request.prefix)
        query = compile_over(table, scored, f"({matched})", DUCKDB, pretty=False)
    else:
        # One query per group. Rows of no group keep NULL in the added columns.
        group = f"FROM __duckopt_matched WHERE {GROUP}"
        parts = [write(model, f"{group} = {index}") for index, model in enumerate(models)]
        union = _union([*parts, f"{group} IS NULL"])
        query = f"WITH __duckopt_matched AS MATERIALIZED ({matched}) {union}"
    return f"SELECT * EXCLUDE ({GROUP}) FROM ({query})"


def _union(queries: Sequence[str]) -> str:
    """Balanced, since DuckDB limits how deep a query may nest."""
    if len(queries) == 1:
        return f"SELECT * FROM ({queries[0]})"
    half = len(queries) // 2
    return f"({_union(queries[:half])}) UNION ALL BY NAME ({_union(queries[half:])})"


FUNCTIONS = [
    TableFunction(name, ("model", "source"), (*options,), _plan)
    for name, options in _OPTIONS.items()
]
