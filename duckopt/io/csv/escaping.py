"""Keeping text in CSV output from being run as a formula by a spreadsheet."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

# Python's and DuckDB's regular expressions read both patterns alike.
_FORMULA = r"(?s)[ \t\r\n]*[-+=@].+"
# Signed numbers in any locale, and runs of signs such as the grade "++", compute nothing.
_HARMLESS = r"(?i) *([-+]+|[-+][0-9.,' ]+(e[-+]?[0-9]+)?%?|[-+](inf|infinity|nan)) *"


def escape_text(text: str) -> str:
    """Text with a leading apostrophe, if a spreadsheet would otherwise read it as a formula."""
    return (
        f"'{text}" if re.fullmatch(_FORMULA, text) and not re.fullmatch(_HARMLESS, text) else text
    )


def escape_rows(rows: "duckdb.DuckDBPyRelation") -> "duckdb.DuckDBPyRelation":
    """`escape_text` for the names of the columns, and for the values of those that hold text."""
    from duckopt.sqlgen.quoting import identifier, string

    columns = []
    # By position, since names may repeat.
    for position, (name, dtype) in enumerate(zip(rows.columns, rows.types, strict=True), 1):
        value = f"#{position}"
        if dtype.id in ("varchar", "enum"):
            value += "::VARCHAR"
            is_formula, is_harmless = (
                f"regexp_full_match({value}, {string(one)})" for one in (_FORMULA, _HARMLESS)
            )
            value = (
                f"CASE WHEN {is_formula} AND NOT {is_harmless} "
                f"THEN '''' || {value} ELSE {value} END"
            )
        columns.append(f"{value} AS {identifier(escape_text(name))}")
    return rows.project(", ".join(columns))
