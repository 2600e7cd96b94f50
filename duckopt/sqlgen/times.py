"""Dates and times in SQL, where a model counts days or microseconds since 1970."""

import ibis

from duckopt.model.schema import Feature, FeatureType
from duckopt.sqlgen import expressions
from duckopt.sqlgen.dialects import Dialect, builtin
from duckopt.sqlgen.expressions import Value
from duckopt.sqlgen.literals import double
from duckopt.sqlgen.types import IBIS_TYPES

# A timestamp in nanoseconds can hold only this many microseconds.
_NANOSECOND_RANGE = 2**63 // 1000


def read_time(column: Value, kind: FeatureType) -> Value:
    """A column as a feature's date, or as its timestamp in microseconds.

    Nanoseconds round up. A value is then at most a threshold exactly if it was before rounding,
    so SQL that does not know the column's precision can compare it as it is.
    """
    dtype = column.type()
    if dtype.is_date() or kind == "date":
        return column.cast(IBIS_TYPES[kind])
    if dtype.scale in (None, 6):
        return column
    near = column.cast(IBIS_TYPES[kind])
    if dtype.scale < 6:
        return near
    return expressions.cases([(column > near, near + ibis.interval(microseconds=1))], near)


def compare_time(
    column: Value, feature: Feature, count: float, is_above: bool, dialect: Dialect
) -> Value:
    """Whether a date or time is above a threshold, or at most that."""
    dtype = ibis.dtype(IBIS_TYPES[feature.type])
    if dialect.early_years is None:
        if not isinstance(moment := feature.moment(count), str):
            return expressions.compare(column, ibis.literal(moment, dtype), is_above, False)
        # The threshold lies beyond every value that the engine has.
        return column.notnull() & ibis.literal(is_above == (count < 0))
    # Ibis's literals depend on the session's time zone or calendar, or keep only milliseconds.
    text = feature.time_text(count, dialect.early_years)
    if dialect.name == "pyspark" and feature.type == "timestamp":
        bound = builtin("to_timestamp_ntz", ("string",), "timestamp")(text)
    else:
        needs_scale = dialect.name == "trino" and dtype.is_timestamp()
        bound = expressions.cast(text, dtype.copy(scale=6) if needs_scale else dtype)
    if dialect.name == "duckdb" and abs(count) >= _NANOSECOND_RANGE:
        # DuckDB would cast the bound to the column's precision, and overflow.
        column = expressions.cast(column, dtype)
    return expressions.compare(column, bound, is_above, False)


def time_count(column: Value, kind: FeatureType, dialect: Dialect) -> Value:
    """A date in days or a timestamp in microseconds, as in a threshold, but a double."""
    if dialect.name == "pyspark":
        return _spark_time_count(column, kind)
    takes = (str(column.type()),)
    seconds = builtin("date_part", ("string", *takes), "float64")("epoch", column)
    if dialect.name == "duckdb":
        # Its infinities have a NULL epoch.
        is_late = column > expressions.cast("epoch", column.type())
        ends = [(is_late, double(float("inf"))), (~is_late, double(float("-inf")))]
        seconds = expressions.coalesce(seconds, expressions.cases(ends, ibis.null("float64")))
    if kind == "date":
        return seconds / double(86_400)
    return builtin("round", ("float64",), "float64")(seconds * double(1e6))


def _spark_time_count(column: Value, kind: FeatureType) -> Value:
    if kind == "timestamptz":
        return builtin("unix_micros", (str(column.type()),), "int64")(column).cast("float64")
    days = builtin("unix_date", ("date",), "int32")(column.cast("date")).cast("float64")
    if kind == "date":
        return days
    # Spark would count the microseconds of a wall-clock time in the session's time zone.
    part = builtin("date_part", ("string", "timestamp"), "decimal")
    minutes = (days * 24 + column.hour()) * 60 + column.minute()
    return minutes * double(6e7) + (part("second", column) * 10**6).cast("float64")
