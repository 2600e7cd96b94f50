"""Signs that the lines or fields of a CSV file were misread, each with the option that helps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import duckdb
from duckdb import DuckDBPyRelation as Relation

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import message_of
from duckopt.io.csv.checks import least
from duckopt.io.csv.options import CsvFile
from duckopt.sqlgen.quoting import quoted, string

# Among this many rows, the last may be the sum of the others by chance.
_FEW_ROWS = 10
# So many columns show a row of sums, and DuckDB plans thousands of aggregates slowly.
_MAX_SUMMED = 200
# DuckDB's name for a column that the header leaves blank.
_UNNAMED = re.compile(r"column\d+|C\d+")
_READER_ERRORS = (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.BinderException)
_TOTAL = r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b.{0,20}"


@contextmanager
def reader_errors(path: str) -> Iterator[None]:
    """Restate the errors of DuckDB's reader in terms of duckopt's CSV options."""
    try:
        yield
    except _READER_ERRORS as error:
        raise DuckoptError(f"Cannot read {path}. {_advice(message_of(error))}") from None


def _advice(error: str) -> str:
    text = re.split(r"\n\s*(?:Possible|The search space|file ?=)", error)[0]
    text = " ".join(text.partition("Error: ")[2].split()).rstrip(".") + "."
    if "not latin-1" in text:
        return "It has characters beyond Latin-1, such as €. Save it as CSV in UTF-8."
    if "DELIMITER must not appear in the NULL" in text:
        return "The CSV option nullstr holds the separator. List its texts apart."
    if re.search("unicode|utf-?(8|16)|encod", text, re.IGNORECASE):
        return (
            "It is not in the expected encoding: set the CSV option encoding to latin-1 or "
            "utf-16, or save it in UTF-8."
        )
    if "Sniffed: false" in text:
        return "It is empty."
    return (
        f"{text} Check the CSV options delim, quote, skip (for a title) and footer. "
        "If the file mixes line ends, set strict_mode to false."
    )


def is_blank_column(rows: Relation, name: str) -> bool:
    """Whether a column has no name and no values, as a separator at each line's end gives."""
    return bool(_UNNAMED.fullmatch(name)) and least(rows, name, "true") is None


def check_layout(rows: Relation, file: CsvFile) -> None:
    """Refuse a file whose fields, header or last row were probably taken for something else."""
    names, options = rows.columns, file.options
    if len(names) == 1 and "delim" not in options:
        _check_single_column(rows, file)
    split = next((name for name in names if ";" in name or "\t" in name), None)
    if split and "delim" not in options:
        raise DuckoptError(
            f"{file.path} seems split at the wrong character: a column is named {split!r}. "
            "Set the CSV options delim and, for numbers such as 1,5, decimal_separator."
        )
    unnamed = [n for n in names[1:] if n.startswith("column") and _UNNAMED.fullmatch(n)]
    is_text = all(str(kind) == "VARCHAR" for kind in rows.types)
    if is_text and "skip" not in options and not all(is_blank_column(rows, n) for n in unnamed):
        raise DuckoptError(
            f"The first line of {file.path}, which starts with {names[0]!r}, does not name every "
            "column. Set the CSV option skip to the number of lines above the header."
        )
    if "footer" not in options and (size := len(rows)) > 2:
        [values] = rows.project("COLUMNS(*)::VARCHAR").limit(1, size - 1).fetchall()
        last = dict(zip(names, values, strict=True))
        _check_last_row(rows, last, file)
        if size > _FEW_ROWS:
            _check_sums(rows, last, file)


def _check_single_column(rows: Relation, file: CsvFile) -> None:
    """DuckDB falls back on one column if the lines differ in their numbers of fields."""
    [name] = rows.columns
    for separator in ",;\t":
        fields = f"len(string_split(value, {string(separator)}))"
        expected = name.count(separator) + 1
        line = least(rows, name, f"{fields} <> {expected}")
        if line is not None and (expected > 1 or least(rows, name, f"{fields} > 2")):
            raise DuckoptError(
                f"In {file.path}, the lines {name[:60]!r} and {line[:60]!r} differ in their "
                "numbers of fields. Set the CSV option skip for lines above the header, footer for "
                "rows below the data, or delim. Any other such line needs correcting."
            )


def _check_last_row(rows: Relation, last: dict[str, str | None], file: CsvFile) -> None:
    filled = [(name, value) for name, value in last.items() if value is not None]
    if not filled:
        return
    name, value = filled[0]
    is_alone = len(filled) == 1 and len(last) > 2 and name == rows.columns[0]
    if (is_alone and " " in value.strip()) or re.fullmatch(_TOTAL, value.strip()):
        equal = rows.filter(f"{quoted(name)}::VARCHAR = {string(value)}")
        if len(equal) == 1:
            raise _footer(file, f"starts with {value!r}")


def _check_sums(rows: Relation, last: dict[str, str | None], file: CsvFile) -> None:
    """Refuse a last row in which most numbers are the sums of those above."""
    kinds = dict(zip(rows.columns, map(str, rows.types), strict=True))
    numbers = {n: float(v) for n, v in last.items() if v and kinds[n] in ("BIGINT", "DOUBLE")}
    numbers = dict(islice(numbers.items(), _MAX_SUMMED))
    metrics = [f"[sum({c}::DOUBLE), count_if({c} <> 0)]" for c in map(quoted, numbers)]
    totals = rows.aggregate(", ".join(metrics)).fetchall()[0] if metrics else ()
    sums = [
        name
        for (name, value), (total, count) in zip(numbers.items(), totals, strict=True)
        if count > _FEW_ROWS / 2 and value and abs(total / value - 2) < 1e-6
    ]
    if sums and 2 * len(sums) >= len(numbers):
        raise _footer(file, f"holds the sum of column {sums[0]!r}")


def _footer(file: CsvFile, sign: str) -> DuckoptError:
    return DuckoptError(
        f"The last row of {file.path} {sign}, and looks like a footer. "
        "Set the CSV option footer to the number of such rows, or to 0 if it is data."
    )
