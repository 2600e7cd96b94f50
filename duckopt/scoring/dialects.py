"""Where SQL dialects differ, and the one call that turns an Ibis expression into text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from inspect import Parameter, Signature
from typing import Any, Literal

import ibis
import ibis.expr.operations as ops
import sqlglot.expressions as sge
from ibis.backends.sql import compilers

from duckopt.errors import unknown
from duckopt.scoring.hiding import hide_by_joins, hide_by_subqueries


@dataclass(frozen=True)
class Dialect:
    """What an engine needs that Ibis does not supply."""

    name: str
    # Whether a double can be NaN, which most of these engines sort above every number.
    has_nan: bool = True
    # The function that stops a query with a message. Without one, a refused row scores NULL.
    raises: str | None = None
    # Calls that shed a column's collation, innermost first: a name, then any further arguments.
    uncollate: tuple[tuple[str | int, ...], ...] = ()
    # How a query hides its working columns: `* EXCEPT`, a lateral join or a scalar subquery.
    hides_by: Literal["except", "lateral", "subquery"] = "except"


DUCKDB = Dialect("duckdb", raises="error", uncollate=(("encode",), ("decode",)))
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        DUCKDB,
        Dialect("postgres", uncollate=(("textout",), ("textin",)), hides_by="lateral"),
        Dialect("pyspark", raises="raise_error", uncollate=(("string",),)),
        Dialect("sqlite", has_nan=False, uncollate=(("substr", 1),), hides_by="subquery"),
        Dialect("mysql", has_nan=False, uncollate=(("hex",), ("unhex",)), hides_by="lateral"),
        Dialect("bigquery", raises="error", uncollate=(("collate", ""),)),
        Dialect("snowflake", uncollate=(("collate", ""),)),
        Dialect("trino", raises="fail", hides_by="lateral"),
    )
}


class _SparkOptions(ibis.config.Config):  # type: ignore[misc]
    """Ibis's compiler reads these, but only its backend sets them, and that needs pyspark."""

    treat_nan_as_null: bool = False


def dialect_named(name: str) -> Dialect:
    """Look up a dialect."""
    if name not in DIALECTS:
        raise unknown("dialect", name, DIALECTS)
    return DIALECTS[name]


@cache
def builtin(name: str, takes: tuple[str, ...], gives: str) -> Any:
    """An engine's own function, for Ibis to call by name."""

    def function() -> None:
        """Ibis reads only the signature."""

    kind = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(f"argument{index}", kind) for index in range(len(takes))]
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    signature = (tuple(map(ibis.dtype, takes)), ibis.dtype(gives))
    return ibis.udf.scalar.builtin(function, name=name, signature=signature)


def exact_text(column: Any, dialect: Dialect) -> Any:
    """Text that compares byte by byte, whatever the column's collation."""
    # Ibis drops a cast that it thinks idle, but an enum or a padded CHAR is a string to it too.
    text = ops.Cast(column, "string").to_expr() if dialect.name == "postgres" else column
    for name, *constants in dialect.uncollate:
        arguments = [text, *map(ibis.literal, constants)]
        takes = tuple(str(argument.type()) for argument in arguments)
        text = builtin(name, takes, "string")(*arguments)
    return text


def compile_sql(
    expression: Any,
    dialect: Dialect,
    *,
    edit: Callable[[Any], None] | None = None,
    pretty: bool = False,
) -> str:
    """The SQL of an Ibis table expression. `edit` may change its sqlglot tree first."""
    if dialect.name == "pyspark" and ibis.options.pyspark is None:
        ibis.options.pyspark = _SparkOptions()
    compiler = getattr(compilers, dialect.name).compiler
    query = compiler.to_sqlglot(expression)
    query = query.transform(partial(_collate, dialect=dialect), copy=False)
    if edit:
        edit(query)
    if dialect.hides_by == "lateral":
        # Without a fence, Postgres copies each working column to every use of it.
        hide_by_joins(query, is_fenced=dialect.name == "postgres")
    elif dialect.hides_by == "subquery":
        hide_by_subqueries(query)
    return str(query.sql(dialect=compiler.dialect, pretty=pretty, copy=False))


def _collate(node: Any, dialect: Dialect) -> Any:
    """Ibis cannot write COLLATE, which does the work of `exact_text` at no cost."""
    if dialect == DUCKDB and isinstance(node, sge.Decode) and isinstance(node.this, sge.Encode):
        text, name = sge.Cast(this=node.this.this, to=sge.DataType.build("text")), "binary"
    elif isinstance(node, sge.Anonymous) and node.name.lower() == "textin":
        text, name = node.expressions[0].expressions[0], "C"
    elif isinstance(node, sge.Anonymous) and node.name == "`collate`":
        # Ibis quotes this keyword for BigQuery, as if it named a function of the user's.
        return sge.Collate(this=node.expressions[0], expression=node.expressions[1])
    else:
        return node
    return sge.Collate(this=text, expression=sge.to_identifier(name, quoted=True))
