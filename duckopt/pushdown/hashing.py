"""Choosing rows by their values, so that their order and the engine's threads change nothing."""

from collections.abc import Sequence

import ibis

from duckopt.literals import double
from duckopt.scoring.dialects import Dialect, builtin
from duckopt.scoring.formulas import Vector

_RANGE = 2**32


def chance(values: Sequence[Vector], dialect: Dialect, salt: int = 0) -> Vector:
    """A number in [0, 1) that looks random, and is the same wherever the values are."""
    # Widths of integers differ between kinds of input, and must not change the hash.
    widened = [one.cast("int64") if one.type().is_signed_integer() else one for one in values]
    types = tuple(str(value.type()) for value in widened)
    combined = builtin("hash", types, "uint64")(*widened)
    mixed = builtin("hash", ("uint64", "int64"), "uint64")(
        builtin("hash", ("uint64",), "uint64")(combined), ibis.literal(salt)
    )
    return (mixed % _RANGE).cast("float64") * double(1 / _RANGE)
