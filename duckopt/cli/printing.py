"""Rows as text for a terminal or a pipe."""

import csv
from collections.abc import Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from duckopt.io.csv.escaping import escape_text


def as_csv(rows: Sequence[Sequence[Any]]) -> str:
    """The rows as lines of CSV, in which text stays text in a spreadsheet."""
    lines: list[str] = []
    # The writer quotes only the line breaks in its terminator, so that keeps both kinds.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(
        [escape_text(one) if isinstance(one, str) else one for one in row] for row in rows
    )
    return "\n".join(line.removesuffix("\r\n") for line in lines)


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
