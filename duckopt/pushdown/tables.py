"""Reading and writing CSV and Parquet files."""

import os
from collections.abc import Mapping
from typing import Any

import duckdb
from sqlglot import exp

from duckopt.errors import DuckoptError
from duckopt.files import PathLike
from duckopt.model.schema import FeatureType, find_column

_PARQUET = (".parquet", ".pq")
_CSV_TYPES: dict[FeatureType, str] = {
    "float": "DOUBLE",
    "float32": "FLOAT",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMPTZ",
    "text": "VARCHAR",
    "boolean": "BOOLEAN",
}
# Not BOOLEAN, which would turn the labels Yes and No into true and false.
_DETECTED = ["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "TIMESTAMPTZ", "VARCHAR"]
# A text column counts as numbers with stray text in them from this share of numbers on.
_MOSTLY = 0.8


def read_file(
    cursor: duckdb.DuckDBPyConnection, path: PathLike, types: Mapping[str, FeatureType]
) -> duckdb.DuckDBPyRelation:
    """A relation over a file or a glob. In a CSV file, the columns in `types` take those types."""
    name = os.fspath(path)
    if name.lower().endswith(_PARQUET):
        return cursor.read_parquet(name)
    header = cursor.read_csv(name, header=True, all_varchar=True).columns
    found = {find_column(header, column): kind for column, kind in types.items()}
    # A column of whole numbers may hold a fraction by now, so those are still detected.
    fixed = {
        column: _CSV_TYPES[kind] for column, kind in found.items() if column and kind != "integer"
    }
    options: dict[str, Any] = {"dtype": fixed} if fixed else {}
    parsed = cursor.read_csv(
        name, header=True, sample_size=-1, auto_type_candidates=_DETECTED, **options
    )
    # Parse the text once, and not in every pass.
    parsed.query("parsed", "CREATE TEMP TABLE csv_rows AS FROM parsed")
    return cursor.table("csv_rows")


def write_file(relation: duckdb.DuckDBPyRelation, path: PathLike) -> None:
    """Write rows as Parquet if the name says so, and else as CSV."""
    name = os.fspath(path)
    if name.lower().endswith(_PARQUET):
        relation.write_parquet(name, use_tmp_file=False)
    else:
        relation.write_csv(name, sep="\t" if name.endswith(".tsv") else ",", use_tmp_file=False)


def refuse_stray_text(relation: duckdb.DuckDBPyRelation, columns: list[str]) -> None:
    """Refuse a CSV column of numbers that a few other values have turned into text."""
    for column in columns:
        name = exp.to_identifier(column, quoted=True).sql("duckdb")
        is_number = f"try_cast({name} AS DOUBLE) IS NOT NULL"
        [(numbers, values, stray, padded)] = relation.aggregate(
            f"count(DISTINCT {name}) FILTER ({is_number}), count(DISTINCT {name}), "
            f"min({name}) FILTER (NOT {is_number}), bool_or(regexp_matches({name}, '^0[0-9]'))"
        ).fetchall()
        if stray is not None and not padded and numbers >= _MOSTLY * values:
            raise DuckoptError(
                f"Column {column!r} holds numbers, but also the text {stray!r}. "
                "Correct that value, or leave it empty if it is missing."
            )
