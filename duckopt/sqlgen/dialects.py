"""Where SQL dialects differ."""

from dataclasses import dataclass
from functools import cache
from inspect import Parameter, Signature
from typing import Any, Literal

import ibis
from ibis.backends.sql import compilers

from duckopt.errors import unknown
from duckopt.sqlgen.expressions import cast


@dataclass(frozen=True)
class Dialect:
    """What an engine needs that Ibis does not supply."""

    name: str
    # Whether a double can be NaN, which most of these engines sort above every number.
    has_nan: bool = True
    # The function that stops a query with a message. Without one, a refused row scores NULL.
    raises: str | None = None
    # Calls that remove a column's collation, innermost first: a name, then any further arguments.
    uncollate: tuple[tuple[str | int, ...], ...] = ()
    # How a query hides its working columns: `* EXCEPT`, a lateral join or a scalar subquery.
    select_except: Literal["except", "lateral", "subquery"] = "except"
    # Whether a number with an exponent is a double, so that it needs no cast.
    has_exponents: bool = False
    # The most nodes of a tree that a fit puts in one query, if planning more takes too much memory.
    max_query_nodes: int | None = None
    # Whether an expression may hold only Ibis's own operations, and no `Template`.
    is_portable: bool = False

    @property
    def compiler(self) -> Any:
        """Ibis's own compiler."""
        return getattr(compilers, self.name).compiler

    @property
    def syntax(self) -> Any:
        """sqlglot's dialect."""
        return self.compiler.dialect


DUCKDB = Dialect("duckdb", raises="error", uncollate=(("encode",), ("decode",)), has_exponents=True)
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        DUCKDB,
        Dialect("postgres", uncollate=(("textout",), ("textin",)), select_except="lateral"),
        Dialect(
            "pyspark",
            raises="raise_error",
            uncollate=(("string",),),
            has_exponents=True,
            max_query_nodes=4096,
        ),
        Dialect("sqlite", has_nan=False, uncollate=(("substr", 1),), select_except="subquery"),
        Dialect("mysql", has_nan=False, uncollate=(("hex",), ("unhex",)), select_except="lateral"),
        Dialect("bigquery", raises="error", uncollate=(("collate", ""),)),
        Dialect("snowflake", uncollate=(("collate", ""),)),
        Dialect("trino", raises="fail", select_except="lateral"),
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
    # An enum or a padded CHAR is already a string to Ibis, but not to Postgres.
    text = cast(column, "string") if dialect.name == "postgres" else column
    for name, *constants in dialect.uncollate:
        arguments = [text, *map(ibis.literal, constants)]
        takes = tuple(str(argument.type()) for argument in arguments)
        text = builtin(name, takes, "string")(*arguments)
    return text
