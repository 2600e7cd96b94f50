"""SQL text that scores a table which is not at hand."""

import re
from collections.abc import Sequence
from typing import Any

import ibis
from sqlglot import exp

from duckopt.files import has_table_ending
from duckopt.model.model import Model
from duckopt.model.schema import NUMBERS, Feature
from duckopt.model.spellings import flag_spellings, respelt_numbers
from duckopt.predict.sql.compiler import CLASH, output_names, score_table
from duckopt.sqlgen.compiler import compile_over
from duckopt.sqlgen.dialects import DUCKDB, Dialect, dialect_named
from duckopt.sqlgen.quoting import is_plain, string, table_sql
from duckopt.sqlgen.types import IBIS_TYPES, Table

_PART = r'("(?:[^"]|"")+"|[^".]+)'
_PARTS = re.compile(rf"(?:{_PART}\.)?(?:{_PART}\.)?{_PART}")
# By a feature's type, the DuckDB types that would be cast to something else without a word.
_NO_NUMBERS = "^(BOOLEAN|VARCHAR|ENUM|DATE|TIME)"
_MISREAD_TYPES = {
    "text": "^(FLOAT|DOUBLE|DECIMAL|DATE|TIME)",
    "boolean": "^(VARCHAR|ENUM|FLOAT|DOUBLE|DECIMAL)",
    "date": "^(VARCHAR|ENUM)|ZONE$",
    "timestamp": "^(VARCHAR|ENUM)|ZONE$",
    "timestamptz": "^(VARCHAR|ENUM|DATE|TIMESTAMP(_.*)?$)",
}


def select_sql(model: Model, source: str, dialect: str, prefix: str = "") -> str:
    """The SELECT that adds the model's output columns to those of the table named `source`."""
    return scoring_sql(model, table_sql(source, dialect), dialect_named(dialect), prefix)


def table_named(name: str) -> exp.Table:
    """A table from its name, with dots between catalog, schema and table. It never becomes code.

    Plain words stay unquoted, so that each engine folds their case in its own way.
    """
    if has_table_ending(name) or name.lower().endswith(".json"):
        return exp.Table(this=exp.to_identifier(name, quoted=True))
    found = _PARTS.fullmatch(name)
    parts = [part for part in found.groups() if part] if found else [f'"{name}"']
    identifiers = [
        exp.to_identifier(part[1:-1].replace('""', '"') if found else name, quoted=True)
        if part.startswith('"')
        else exp.to_identifier(part, quoted=not is_plain(part))
        for part in parts
    ]
    return exp.Table(**dict(zip(("this", "db", "catalog"), reversed(identifiers), strict=False)))


def placeholder_table(*models: Model, **more: str) -> Table:
    """A table of the features that some models read, for when the real one is not at hand.

    Whole numbers count as doubles, so that NaN is missing even if the column's type has changed.
    """
    schema = {
        feature.name: "float64" if feature.type in NUMBERS else IBIS_TYPES[feature.type]
        for feature in features_read(*models)
    }
    return ibis.table(schema | more or {"__duckopt_unused": "int64"}, name="source")


def features_read(*models: Model) -> list[Feature]:
    """The features that any of some models needs."""
    used = [model.features[index] for model in models for index in model.used_features()]
    return list({feature.name: feature for feature in used}.values())


def scoring_sql(model: Model, source: Any, dialect: Dialect, prefix: str = "", **more: str) -> str:
    """The SELECT that adds the model's outputs to the columns of `source`, which has `more`."""
    table = placeholder_table(model, **more)
    scored = score_table(model, table, dialect, prefix)
    return widened_sql(table, scored, source, dialect, pretty=not model.is_ensemble)


def widened_sql(
    table: Table, scored: Table, source: Any, dialect: Dialect, *, pretty: bool = False
) -> str:
    """A stack of projections over the placeholder `table`, as SQL over `source`."""
    if not isinstance(source, str):
        source = source.sql("spark" if dialect.name == "pyspark" else dialect.name)
    return compile_over(table, scored, source, dialect, pretty)


def verbatim(query: str) -> exp.Expression:
    """A query of duckopt's own making, as a source."""
    return exp.Subquery(this=exp.Var(this=query))


def checked_source(source: str, features: Sequence[Feature], outputs: Sequence[str]) -> str:
    """DuckDB's rows of `source`, or an error if its columns would be misread or shadowed.

    Each condition is on `typeof`, a constant, so the optimizer removes it and reads no column.
    """
    # COLUMNS must match something, so it also matches a column of our own, known by its type.
    taken = "|".join(map(re.escape, ("__duckopt_own", *outputs)))
    clashing = f"COLUMNS({string(f'(?i)^(?:{taken})$')})"
    faults = [(f"typeof({clashing}) <> 'BIT[]'", f"printf({string(CLASH)}, alias({clashing}))")]
    alike: dict[tuple[str, str], list[str]] = {}
    for feature in features:
        alike.setdefault((feature.type, _misread_types(feature)), []).append(string(feature.name))
    for (kind, pattern), names in alike.items():
        column, wrong = f"COLUMNS([{', '.join(names)}])", string(pattern)
        text = string(f"Column '%s' has type %s, but the model was trained on {kind} values.")
        message = f"printf({text}, alias({column}), typeof({column}))"
        faults.append((f"regexp_matches(typeof({column}), {wrong})", message))
    checks = [f"CASE WHEN {fault} THEN error({text}) ELSE true END" for fault, text in faults]
    return f"""SELECT * EXCLUDE (__duckopt_own)
FROM (SELECT *, NULL::BIT[] AS __duckopt_own FROM {source}) AS __duckopt_row
WHERE {" AND ".join(checks)}"""


def _misread_types(feature: Feature) -> str:
    pattern = _MISREAD_TYPES.get(feature.type, _NO_NUMBERS)
    if feature.type != "text" or flag_spellings(feature.levels):
        return pattern
    return f"{pattern}|^BOOLEAN" + ("|^U?[A-Z]*INT" if respelt_numbers(feature.levels) else "")


def macro_sql(model: Model, name: str, prefix: str = "") -> str:
    """The statement that stores a model as a DuckDB table macro of a table's name."""
    features, outputs = features_read(model), output_names(model, prefix)
    rows = checked_source("query_table(__duckopt_table)", features, outputs)
    query = scoring_sql(model, f"({rows})", DUCKDB, prefix)
    macro = table_sql(name)
    return f"CREATE OR REPLACE MACRO {macro}(__duckopt_table) AS TABLE\n{query}"
