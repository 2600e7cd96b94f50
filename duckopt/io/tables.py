"""Reading and writing CSV and Parquet files."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import duckdb

from duckopt.errors import DuckoptError
from duckopt.files import PathLike, has_table_ending
from duckopt.io.csv.escaping import escape_rows
from duckopt.io.csv.options import CsvFile
from duckopt.io.csv.reader import CsvReader
from duckopt.model.schema import Feature
from duckopt.sqlgen.quoting import string

_PATH = re.compile(r'[^"]*[/\\*][^"]*')
_SPREADSHEETS = (".xls", ".xlsx", ".ods")


class OpenFile(NamedTuple):
    """`query` gives the same rows on any connection. `rows` are quicker to read again."""

    rows: duckdb.DuckDBPyRelation
    query: str
    # Raises if a text column that is about to be used was probably misread.
    check_text: Callable[[list[str]], None] = lambda columns: None


def is_parquet(name: str) -> bool:
    """Whether a file's name says that it is Parquet."""
    return name.lower().endswith((".parquet", ".pq"))


def is_file_name(name: str) -> bool:
    """Whether a source in SQL is a path, and not the name of a table."""
    is_path = bool(_PATH.fullmatch(name)) or has_table_ending(name)
    return is_path and not name.lower().endswith(".json")


def open_file(
    cursor: duckdb.DuckDBPyConnection, path: PathLike, types: Mapping[str, Feature]
) -> OpenFile:
    """A file, a glob, or a folder of Parquet files. A CSV file takes a model's `types`."""
    file = path if isinstance(path, CsvFile) else CsvFile(path)
    name = os.path.join(file, "**", "*.parquet") if os.path.isdir(file) else file.path
    if name.lower().endswith(_SPREADSHEETS):
        raise DuckoptError(f"Cannot read the spreadsheet {name}. Save it as CSV.")
    if os.path.exists(name) and not os.path.isfile(name):
        raise DuckoptError(f"Cannot read {name}: it is read more than once, so save it as a file.")
    if not is_parquet(name):
        reader = CsvReader(cursor, file, types)
        return OpenFile(reader.rows, reader.query, reader.check_text)
    if file.options:
        raise DuckoptError(f"{next(iter(file.options))} is for CSV files, and {name} is Parquet.")
    query = f"FROM read_parquet({string(name)})"
    return OpenFile(cursor.sql(query), query)


def write_file(relation: duckdb.DuckDBPyRelation, path: PathLike) -> None:
    """Write rows as Parquet if the name says so, and else as CSV."""
    name = os.fspath(path)
    if name.lower().endswith(_SPREADSHEETS):
        raise DuckoptError("Cannot write a spreadsheet. Name a .csv, .tsv or .parquet file.")
    if is_parquet(name):
        relation.write_parquet(name, use_tmp_file=False)
    else:
        separator = "\t" if name.lower().endswith(".tsv") else ","
        escape_rows(relation).write_csv(name, sep=separator, use_tmp_file=False)
