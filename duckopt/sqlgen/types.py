"""Ibis's types as the types of features."""

from typing import Any

import ibis

from duckopt.model.schema import FeatureType
from duckopt.sqlgen.dialects import Dialect
from duckopt.sqlgen.expressions import Table as Table

IBIS_TYPES: dict[FeatureType, str] = {
    "integer": "int64",
    "float": "float64",
    "float32": "float32",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "timestamp('UTC')",
    "text": "string",
    "boolean": "boolean",
}


def feature_type(dtype: Any) -> FeatureType | None:
    """How a column of an Ibis type is read, or None if it cannot be."""
    if dtype.is_boolean():
        return "boolean"
    if dtype.is_integer():
        return "integer"
    if dtype.is_numeric():
        return "float32" if dtype.is_float32() else "float"
    if dtype.is_date():
        return "date"
    if dtype.is_timestamp():
        return "timestamptz" if dtype.timezone else "timestamp"
    return "text" if dtype.is_string() or dtype.is_uuid() else None


def engine_type(dtype: Any, dialect: Dialect) -> Any:
    """The nearest type that an engine has and that holds every value of `dtype`."""
    if dtype.is_unsigned_integer() and dialect.name != "duckdb":
        dtype = ibis.dtype("decimal(20, 0)" if dtype.nbytes == 8 else f"int{16 * dtype.nbytes}")
    if dtype.is_decimal() and dialect.name == "bigquery":
        is_numeric = dtype.scale <= 9 and dtype.precision - dtype.scale <= 29
        return ibis.dtype("decimal(38, 9)" if is_numeric else "decimal(76, 38)")
    return dtype


def is_missing(column: Any, dialect: Dialect) -> Any:
    """Whether a column is NULL or NaN."""
    if dialect.has_nan and column.type().is_floating():
        return column.isnull() | column.isnan()
    if dialect.name == "postgres" and column.type().is_decimal():
        return is_missing(column.cast("float64"), dialect)
    return column.isnull()
