"""Where SQL dialects differ, and the one call that turns an Ibis expression into text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import Parameter, Signature
from typing import Any

import ibis
import sqlglot.expressions as sge
from ibis.backends.sql import compilers

from duckopt.errors import unknown


@dataclass(frozen=True)
class Dialect:
    """What an engine needs that Ibis does not supply."""

    name: str
    # Whether a double can be NaN, which these engines sort above every number.
    has_nan: bool = True
    # The function that stops a query with a message. Without one, a refused row scores NULL.
    raises: str | None = None
    # Whether a column's collation can make two different levels equal.
    has_collations: bool = False


DUCKDB = Dialect("duckdb", raises="error", has_collations=True)
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        DUCKDB,
        Dialect("postgres"),
    )
}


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
    if not dialect.has_collations:
        return column
    encode = builtin("encode", ("string",), "binary")
    return builtin("decode", ("binary",), "string")(encode(column.cast("string")))


def compile_sql(
    expression: Any,
    dialect: Dialect,
    *,
    edit: Callable[[Any], None] | None = None,
    pretty: bool = False,
) -> str:
    """The SQL of an Ibis table expression. `edit` may change its sqlglot tree first."""
    compiler = getattr(compilers, dialect.name).compiler
    query = compiler.to_sqlglot(expression)
    if dialect.has_collations:
        query = query.transform(_collate, copy=False)
    if edit:
        edit(query)
    return str(query.sql(dialect=compiler.dialect, pretty=pretty, copy=False))


def _collate(node: Any) -> Any:
    """Ibis cannot write COLLATE, which does the work of `exact_text` at no cost."""
    if isinstance(node, sge.Decode) and isinstance(node.this, sge.Encode):
        text = sge.Cast(this=node.this.this, to=sge.DataType.build("text"))
        return sge.Collate(this=text, expression=sge.to_identifier("binary", quoted=True))
    return node
