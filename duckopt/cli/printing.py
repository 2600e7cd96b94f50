"""Rows as text for a terminal or a pipe."""

import csv
import io
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any


def as_csv(rows: Sequence[Sequence[Any]]) -> str:
    """The rows as lines of CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().removesuffix("\n")


def as_table(rows: Sequence[Sequence[Any]]) -> str:
    """A header and rows in columns. Every value is whole, so that rules and trees can be read."""
    cells = [[("NULL" if one is None else str(one)).split("\n") for one in row] for row in rows]
    widths = [
        max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)
    ]
    cells.insert(1, [["-" * width] for width in widths])
    return "\n".join(
        "  ".join(map(str.ljust, parts, widths)).rstrip()
        for row in cells
        for parts in zip_longest(*row, fillvalue="")
    )
