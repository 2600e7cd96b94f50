"""Choosing rows by their values, so that their order and the engine's threads change nothing."""

from collections.abc import Sequence

import ibis

from duckopt.predict.formulas import Vector
from duckopt.sqlgen.dialects import Dialect, builtin
from duckopt.sqlgen.expressions import cast, coalesce
from duckopt.sqlgen.literals import double

_RANGE = 2**46
# Per engine: what makes one value of several, and the function that hashes it with a seed.
_HASHES = {
    "duckdb": ("hash", "hash"),
    "postgres": ("row", "hash_record_extended"),
    "pyspark": ("xxhash64", "xxhash64"),
}


def digest(values: Sequence[Vector], dialect: Dialect, salt: int = 0) -> Vector:
    """A whole number that looks random, and is the same wherever the values are."""
    combine, finish = _HASHES[dialect.name]
    canonical = [_canonical(value, dialect) for value in values]
    types = tuple(str(value.type()) for value in canonical)
    combined = builtin(combine, types, "int64")(*canonical)
    mixed = builtin(finish, ("int64", "int64"), "int64")(combined, ibis.literal(salt))
    if dialect.name == "postgres":
        # Its hash of a record is linear in the hashes of the fields.
        mixed = builtin("hashint8extended", ("int64", "int64"), "int64")(mixed, ibis.literal(0))
    return cast(mixed & (_RANGE - 1), "int64")


def fraction(digested: Vector) -> Vector:
    """A digest as a number in [0, 1)."""
    return digested.cast("float64") * double(1 / _RANGE)


def chance(values: Sequence[Vector], dialect: Dialect, salt: int = 0) -> Vector:
    """A number in [0, 1) that looks random, and is the same wherever the values are."""
    return fraction(digest(values, dialect, salt))


def _canonical(value: Vector, dialect: Dialect) -> Vector:
    """One form for values that kinds of input store differently, such as 1 and 1.0."""
    dtype = value.type()
    if dtype.is_boolean() or dtype.is_numeric():
        number = (value.cast("int32") if dtype.is_boolean() else value).cast("float64")
        return coalesce(number, double(float("nan")))
    if dialect.name == "duckdb" and (dtype.is_date() or dtype.is_timestamp()):
        return builtin("epoch", (str(dtype),), "float64")(value)
    return value
