"""Checking that every pass reads the same rows.

A snapshot rules out other writers, but not `random()` or a sample in the user's own query.
"""

import math
from collections.abc import Sequence
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.io.sources import Source
from duckopt.predict.formulas import Vector
from duckopt.pushdown.hashing import digest
from duckopt.sqlgen.literals import double
from duckopt.sqlgen.types import feature_type

# The user's query may sum doubles, and threads change the last digits of such sums.
_TOLERANCE = 1e-9
# Leaves out NaN and infinity, and keeps sums from overflowing.
_LARGEST = 1e200


def disagreement(how: str) -> DuckoptError:
    """The error for rows that change during a fit."""
    return DuckoptError(
        f"Two passes over the data disagree: {how}. This happens if the query behind it uses "
        "random(), a sample or a LIMIT without an order, or if its files are being written. "
        "Store the rows in a table, and fit on that."
    )


def check_count(counted: float, n_rows: int) -> None:
    """Refuse a pass that counted other rows than the first did."""
    if counted != n_rows:
        raise disagreement(f"one counted {n_rows:,} rows, and the other {int(counted):,}")


def aggregate_twice(
    source: Source, metrics: dict[str, Vector], columns: Sequence[str]
) -> dict[str, Any]:
    """Some aggregates of the source, once two passes have agreed on checksums of the columns."""
    table, sums, hashed = source.table, {}, []
    for name in dict.fromkeys(columns):
        column = table[name]
        if column.type().is_floating():
            # The shift makes a change of sign count.
            distance = (column.cast("float64") - double(1 / 3)).abs()
            sums[f"column {name!r}"] = distance.sum(where=distance < double(_LARGEST))
        elif feature_type(column.type()):
            hashed.append(column)
    if hashed:
        sums["a column"] = (digest(hashed, source.dialect) & 0xFFFF).sum()
    query = table.aggregate(**metrics, **{f"check{i}": one for i, one in enumerate(sums.values())})
    first, second = (source.fetch(query).to_pylist()[0] for _ in range(2))
    check_count(second["n_rows"], first["n_rows"])
    for index, (what, checksum) in enumerate(sums.items()):
        one, other = (result[f"check{index}"] or 0 for result in (first, second))
        tolerance = _TOLERANCE if checksum.type().is_floating() else 0.0
        if not math.isclose(one, other, rel_tol=tolerance):
            raise disagreement(f"{what} has other values in the second")
    return dict(first)
