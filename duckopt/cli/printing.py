"""Rows as text for a terminal or a pipe."""

import csv
import io
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any


def render(names: Sequence[str], rows: Sequence[Sequence[Any]], kind: str) -> str:
    """CSV, or a table that shows every value whole, so that rules and trees can be read."""
    if kind == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([names, *rows])
        return text.getvalue().removesuffix("\n")
    cells = [
        [("NULL" if value is None else str(value)).split("\n") for value in row]
        for row in (names, *rows)
    ]
    widths = [
        max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)
    ]
    cells.insert(1, [["-" * width] for width in widths])
    return "\n".join(
        "  ".join(map(str.ljust, parts, widths)).rstrip()
        for row in cells
        for parts in zip_longest(*row, fillvalue="")
    )
