"""What a table function is, and the three shapes that they come in."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from duckopt.io.sources import Source
from duckopt.learners.base.learner import Learner
from duckopt.learners.parameters.declaration import (
    FLAG,
    TEXT,
    Form,
    Kind,
    check,
    is_number,
    is_whole,
    structure,
)
from duckopt.model.schema import Feature
from duckopt.predict.sql.groups import GROUP
from duckopt.predict.sql.statements import checked_source, features_read, verbatim
from duckopt.sql_functions.calls import Call
from duckopt.sql_functions.models import Models, read_models
from duckopt.sql_functions.results import Columns, encode_rows, rows_sql, table_sql
from duckopt.sql_functions.row_transfer import transfer_sql
from duckopt.sql_functions.sources import SOURCE_OPTIONS, source_sql

Options = Mapping[str, Form]

_KINDS: dict[Form, Kind] = {
    "integer": Kind("integer", "an integer", is_whole),
    "number": Kind("number", "a number", is_number),
    "boolean": FLAG,
    "text": TEXT,
    "json": structure("JSON", lambda value: True),
}


@dataclass(frozen=True)
class TableFunction:
    """`plan` writes a call's query while DuckDB binds it, also for EXPLAIN, so it does no work.

    If that query has `handover_sql` in it, `run` gets the caller's rows and gives `encode_rows`.
    """

    name: str
    positional: tuple[str, ...]
    options: Options
    plan: Callable[[Call], str]
    run: Callable[[Call, Source], str] | None = None


def of_model(name: str, describe: Callable[[Learner], pa.Table]) -> TableFunction:
    """`name(model)`: a small table about each model."""

    def plan(call: Call) -> str:
        models = read_models(call)
        tables = [
            table.append_column(GROUP, pa.repeat(place, len(table)))
            for place, table in enumerate(map(describe, models.learners))
        ]
        together = pa.concat_tables(tables, promote_options="permissive")
        return models.guard(models.labelled(table_sql(together)))

    return TableFunction(name, ("model",), {}, plan)


def from_rows(
    name: str,
    compute: Callable[[Source, Any, dict[str, Any]], pa.Table],
    columns: Columns,
    options: Options,
) -> TableFunction:
    """`name(source, target)`: what `compute(rows, target, options)` gives, once per statement."""

    def plan(call: Call) -> str:
        return rows_sql(f"({transfer_sql(call)})", columns)

    def run(call: Call, source: Source) -> str:
        result = compute(source, call.arguments.get("target"), call.options(options))
        return encode_rows(result.to_pylist(), columns)

    return TableFunction(name, ("source", "target"), {**options, **SOURCE_OPTIONS}, plan, run)


def over_rows(
    name: str,
    write: Callable[..., str],
    options: Options,
    outputs: Callable[..., Iterable[str]] | None = None,
    write_groups: Callable[..., str | None] | None = None,
) -> TableFunction:
    """`name(model, source)`: the SELECT that `write(learner, source, **options)` compiles.

    `outputs(learner, **options)` names the columns that it adds, which the source must not have.
    `write_groups(learners, source, **options)` may do all groups in one pass, by their numbers.
    """

    # DuckDB binds a relation several times, and a nightly job has the same model for each table.
    @lru_cache(maxsize=8)
    def compiled(models: Models, learners: tuple[Learner, ...], source: str, given: str) -> str:
        named = json.loads(given)
        added = [n for one in learners for n in outputs(one, **named)] if outputs else []
        features = features_read(*(one.model_ for one in learners))
        rows = checked_source(source, features, list(dict.fromkeys(added)))
        if not models.keys:
            return write(learners[0], verbatim(rows), **named)
        matched = f"FROM {models.matched(f'({rows})')}"
        query = write_groups and write_groups(learners, verbatim(matched), **named)
        query = query or _group_by_group(learners, matched, lambda *two: write(*two, **named))
        return f"SELECT * EXCLUDE ({GROUP}) FROM ({query})"

    def plan(call: Call) -> str:
        models, given = read_models(call), call.options(options)
        for option, value in given.items():
            check(option, value, _KINDS[options[option]])
        source = source_sql(call, types_of(models.learners))
        return models.guard(compiled(models, models.learners, source, json.dumps(given)))

    return TableFunction(name, ("model", "source"), {**options, **SOURCE_OPTIONS}, plan)


def types_of(learners: Iterable[Learner]) -> dict[str, Feature]:
    """The models' features by name, for reading a CSV file."""
    return {feature.name: feature for one in learners for feature in one.model_.features}


def _group_by_group(learners: Sequence[Learner], matched: str, write: Callable[..., str]) -> str:
    """Each group through its own query. The rows of no group keep NULL in the added columns."""
    rows = f"FROM __duckopt_matched WHERE {GROUP}"
    parts = [write(one, verbatim(f"{rows} = {place}")) for place, one in enumerate(learners)]
    return f"""WITH __duckopt_matched AS MATERIALIZED ({matched})
        {_union([*parts, f"{rows} IS NULL"])}"""


def _union(queries: Sequence[str]) -> str:
    """Balanced, since DuckDB limits how deep a query may nest."""
    if len(queries) == 1:
        return f"SELECT * FROM ({queries[0]})"
    half = len(queries) // 2
    return f"({_union(queries[:half])}) UNION ALL BY NAME ({_union(queries[half:])})"
