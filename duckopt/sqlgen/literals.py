"""Python values as Ibis literals that every engine reads back exactly."""

import re
from typing import Any

import ibis
import ibis.expr.operations as ops

from duckopt.errors import DuckoptError


def double(value: float) -> Any:
    """A double. A bare literal would be a DECIMAL, which compares and rounds differently."""
    return ops.Cast(ops.Literal(repr(float(value)), "string"), "float64").to_expr()


def integer(value: int) -> Any:
    """A whole number."""
    return ops.Literal(value, "int64" if value < 2**63 else "uint64").to_expr()


def literal(value: object) -> Any:
    """A level, label or threshold. An expression stays as it is."""
    if isinstance(value, ibis.Expr):
        return value
    if isinstance(value, float):
        return double(value)
    if type(value) is int:
        return integer(value)
    if isinstance(value, str) and "\0" in value:
        raise DuckoptError(f"SQL cannot hold the NUL character in {value!r}.")
    if isinstance(value, str) and "${" in value:
        # Spark substitutes ${name} anywhere in a query's text, even inside a string.
        return ops.StringConcat(tuple(re.split(r"(?<=\$)(?=\{)", value))).to_expr()
    return ibis.literal(value)


def is_among(column: Any, values: Any) -> Any:
    """Whether a column has one of these values."""
    return ops.InValues(column.op(), tuple(literal(value).op() for value in values)).to_expr()
