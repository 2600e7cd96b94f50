"""Reading a CSV file with DuckDB, which detects the dialect and types, and checking the result."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import duckdb
from duckdb import DuckDBPyRelation as Relation

from duckopt.errors import DuckoptError, unknown
from duckopt.io.csv import checks, layout
from duckopt.io.csv.options import CSV_OPTIONS, CsvFile, VerbatimCsvFile
from duckopt.model.schema import NUMBERS, TIMES, Feature, FeatureType, find_column
from duckopt.model.spellings import warn_of_respelling
from duckopt.sqlgen.quoting import quoted, string

# Not BOOLEAN, which would turn the labels Yes and No into true and false.
_DETECTED = ["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "TIMESTAMPTZ", "VARCHAR"]
_SQL_TYPES: dict[FeatureType, str] = {
    "integer": "DOUBLE",
    "float": "DOUBLE",
    "float32": "FLOAT",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMPTZ",
    "text": "VARCHAR",
    "boolean": "BOOLEAN",
}
_TABLE = "__duckopt_csv"
_HEAD_ROWS = 2000
_Check = Callable[[Relation, str], None]


class CsvReader:
    """Parses the text once, into a TEMP table. `types` are those of a model's features."""

    def __init__(
        self, cursor: duckdb.DuckDBPyConnection, file: CsvFile, types: Mapping[str, Feature]
    ) -> None:
        self._cursor, self._file, self._options = cursor, file, file.options
        header, delimiter, self._formats = self._read_header()
        known = {find_column(header, name) or "": feature for name, feature in types.items()}
        self._features = {name: feature.type for name, feature in known.items()}
        self._unused = [name for name in header if types and name not in self._features]
        self._verbatim = set(self._unused if isinstance(file, VerbatimCsvFile) else ())
        self._text = {name for name in header if self._features.get(name) == "text"}
        self._text |= self._verbatim | set(_columns_named(header, self._options.get("text", ())))
        self._padded: dict[str, str] = {}
        reader, rows = self._load()
        if lossy := {name for name in self._unused if self._is_lossy(rows, name)}:
            self._text |= lossy
            reader, rows = self._load()
        layout.check_layout(rows, file)
        kept = [name for name in rows.columns if not layout.is_blank_column(rows, name)]
        columns = ", ".join(f"{self._column(rows, name)} AS {quoted(name)}" for name in kept)
        self.query = f"SELECT {columns} FROM ({reader})"
        self.rows = rows.project(columns)
        if delimiter == ";" and "decimal_separator" not in self._options:
            self._check_raw_text(("DOUBLE",), checks.check_decimal_points)
        if "thousands" in self._options:
            check = partial(checks.check_thousands, separator=self._options["thousands"])
            self._check_raw_text(("BIGINT", "DOUBLE"), check)
        self._warn_of_spaces(self._features)
        for name in header:
            if self._features.get(name) == "text":
                warn_of_respelling(known[name], checks.sample_levels(self.rows, name))

    def check_text(self, columns: list[str]) -> None:
        """Raise if one of these text columns is really numbers or dates."""
        for name in columns:
            if name not in self._text:
                checks.check_levels(self.rows, name, self._options)
        self._warn_of_spaces(columns)

    def _call(self, function: str, path: str, **more: Any) -> str:
        given = {k: value for k, value in self._options.items() if CSV_OPTIONS[k].is_native}
        options = {"header": True, "comment": "", "auto_type_candidates": _DETECTED} | given | more
        # A space may follow each separator.
        pads = [""] if given.get("delim") == " " else ["", " "]
        options["nullstr"] = [pad + one for one in ("", *given.get("nullstr", ())) for pad in pads]
        if self._options.get("footer"):
            options |= {"null_padding": True, "parallel": False}
        arguments = "".join(f", {name} = {_literal(value)}" for name, value in options.items())
        return f"{function}({string(path)}{arguments})"

    def _read_header(self) -> tuple[list[str], str, dict[str, str | None]]:
        """The columns, the separator, and by type the format that DuckDB took dates to have."""
        path = self._file.path
        [(first,)] = self._cursor.sql(f"SELECT min(file) FROM glob({string(path)})").fetchall()
        if first is None:
            raise DuckoptError(f"Cannot read {path}: there is no such file.")
        call = self._call("sniff_csv", first)
        query = f"SELECT Columns, Delimiter, DateFormat, TimestampFormat FROM {call}"
        with layout.reader_errors(path):
            [(columns, delimiter, dates, times)] = self._cursor.sql(query).fetchall()
        formats = {"DATE": dates, "TIMESTAMP": times}
        return [column["name"] for column in columns], delimiter, formats

    def _load(self) -> tuple[str, Relation]:
        """The query for the rows, without blank ones and the footer, and its stored result."""
        fixed = {"types": dict.fromkeys(sorted(self._text), "VARCHAR")} if self._text else {}
        call = self._call("read_csv", self._file.path, sample_size=-1, **fixed)
        query = f"FROM {call}"
        with layout.reader_errors(self._file.path):
            self._cursor.execute(f"CREATE OR REPLACE TEMP TABLE {_TABLE} AS {query}").fetchall()
        rows = self._cursor.table(_TABLE)
        self._types = dict(zip(rows.columns, map(str, rows.types), strict=True))
        is_filled = " OR ".join(f"{quoted(name)} IS NOT NULL" for name in rows.columns)
        if len(rows.filter(f"NOT ({is_filled})")):
            query, rows = f"{query} WHERE {is_filled}", rows.filter(is_filled)
        if footer := self._options.get("footer"):
            size = max(len(rows) - footer, 0)
            return f"{query} LIMIT {size}", rows.limit(size)
        return query, rows

    def _check_raw_text(self, kinds: Iterable[str], check: _Check) -> None:
        """Check how the first values of the columns of some types were written."""
        if names := [name for name, kind in self._types.items() if kind in kinds]:
            call = self._call("read_csv", self._file.path, all_varchar=True)
            head = self._cursor.sql(f"FROM {call} LIMIT {_HEAD_ROWS}").to_arrow_table()
            for name in names:
                check(self._cursor.from_arrow(head), name)

    def _is_lossy(self, rows: Relation, name: str) -> bool:
        """Whether a column that scoring only passes on would change by being given a type."""
        if self._types[name] == "DOUBLE":
            return bool(checks.least(rows, name, "isfinite(value) AND abs(value) >= 2 ** 53"))
        return self._ambiguous_format(rows, name) is not None

    def _ambiguous_format(self, rows: Relation, name: str) -> str | None:
        """The format that DuckDB guessed for a column's dates, if another would fit as well."""
        kind = self._types[name]
        guess = self._formats.get(kind)
        if guess is None or f"{kind.lower()}format" in self._options or guess.startswith("%Y"):
            return None
        return None if "%Y" in guess and checks.least(rows, name, "day(value) > 12") else guess

    def _column(self, rows: Relation, name: str) -> str:
        """A column's values: in the feature's type if a model reads it."""
        column, kind, wanted = quoted(name), self._types[name], self._features.get(name)
        if guess := self._ambiguous_format(rows, name):
            raise checks.ambiguous_dates(name, kind, guess)
        checks.check_years(rows, name, self._options.get(f"{kind.lower()}format", ""))
        if name in self._verbatim:
            return column
        if kind == "VARCHAR":
            return self._text_column(rows, name)
        if wanted is None or (wanted, kind) == ("integer", "BIGINT"):
            return column
        family = TIMES if kind.startswith(("DATE", "TIME")) else (*NUMBERS, "boolean")
        if wanted not in family:
            raise checks.wrong_type(name, str(checks.least(rows, name, "true")), wanted)
        return f"CAST({column} AS {_SQL_TYPES[wanted]})"

    def _text_column(self, rows: Relation, name: str) -> str:
        column, wanted = quoted(name), self._features.get(name)
        is_changed = "value <> nfc_normalize(trim(value))"
        if self._options.get("trim", True) and (odd := checks.least(rows, name, is_changed)):
            column = f"nullif(nfc_normalize(trim({column})), '')"
            self._padded |= {name: odd} if odd != odd.strip() else {}
        if name in self._text:
            return column
        values = rows.project(f"{column} AS {quoted(name)}")
        if wanted is None:
            # A footer, an infinity or a cell of spaces makes DuckDB read a column as text.
            kind = checks.plain_type(values, name)
            return column if kind is None else f"CAST({column} AS {kind})"
        kind = _SQL_TYPES[wanted]
        checks.check_type(values, name, kind, wanted, self._options)
        return f"CAST({column} AS {kind})"

    def _warn_of_spaces(self, columns: Iterable[str]) -> None:
        padded = [name for name in columns if name in self._padded]
        if padded and "trim" not in self._options:
            warnings.warn(
                f"Spaces were removed around text such as {self._padded[padded[0]]!r} in column "
                f"{padded[0]!r}. Set the CSV option trim to say whether that is right.",
                stacklevel=2,
            )


def _columns_named(header: list[str], names: Iterable[str]) -> Iterable[str]:
    for name in names:
        if (column := find_column(header, name)) is None:
            raise unknown("column", name, header)
        yield column


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{string(k)}: {string(item)}' for k, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(string, dict.fromkeys(value)))}]"
    return string(value) if isinstance(value, str) else str(value)
