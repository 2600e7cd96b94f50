"""Ibis's types as the types of features."""

from typing import Any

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


def is_missing(column: Any, dialect: Dialect) -> Any:
    """Whether a column is NULL or NaN."""
    if dialect.has_nan and column.type().is_floating():
        return column.isnull() | column.isnan()
    return column.isnull()
