"""SQL text that scores a table which is not at hand."""

import re

import ibis
from sqlglot import exp

from duckopt.model.model import Model
from duckopt.model.schema import NUMBERS
from duckopt.scoring.columns import IBIS_TYPES, Table
from duckopt.scoring.compiler import score_table
from duckopt.scoring.dialects import Dialect, compile_sql, dialect_named
from duckopt.scoring.names import is_plain

_PART = r'("(?:[^"]|"")+"|[^".]+)'
_PARTS = re.compile(rf"(?:{_PART}\.)?(?:{_PART}\.)?{_PART}")


def select_sql(model: Model, source: str, dialect: str, prefix: str = "") -> str:
    """The SELECT that adds the model's output columns to those of the table named `source`."""
    return scoring_sql(model, table_named(source), dialect_named(dialect), prefix)


def table_named(name: str) -> exp.Table:
    """A table from its name, with dots between catalog, schema and table. It never becomes code.

    Plain words stay unquoted, so that each engine folds their case in its own way.
    """
    if name.lower().endswith((".csv", ".tsv", ".parquet", ".json", ".gz")):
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


def placeholder_table(model: Model, name: str = "source") -> Table:
    """A table of the features that a model reads, for when the real one is not at hand.

    Whole numbers count as doubles, so that NaN is missing even if the column's type has changed.
    """
    features = [model.features[index] for index in model.used_features()]
    schema = {
        feature.name: "float64" if feature.type in NUMBERS else IBIS_TYPES[feature.type]
        for feature in features
    }
    return ibis.table(schema or {"__duckopt_unused": "int64"}, name=name)


def scoring_sql(model: Model, source: exp.Expression, dialect: Dialect, prefix: str = "") -> str:
    """The SELECT that adds the model's output columns to all those of `source`."""
    table = placeholder_table(model)
    scored = score_table(model, table, dialect, prefix)

    def widen(query: exp.Select) -> None:
        """Ibis lists the columns that it knows. The real table may have more."""
        selects = list(query.find_all(exp.Select))
        staged = [name for name in selects[-1].named_selects if name not in table.columns]
        for select in selects:
            added = [one for one in select.expressions if one.output_name not in table.columns]
            hidden = [] if select is selects[-1] else list(map(exp.column, staged))
            select.set("expressions", [exp.Star(except_=hidden or None), *added])
        placeholder = selects[-1].args["from_"].this
        source.set("alias", placeholder.args["alias"])
        placeholder.replace(source)

    return compile_sql(scored, dialect, edit=widen, pretty=not model.is_ensemble)
