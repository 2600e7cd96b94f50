"""A small table from Python as rows in SQL. It travels as one JSON value, so it stays data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from duckopt.io.backends.duckdb import private_cursor
from duckopt.sqlgen.quoting import quoted, string

# DuckDB's types, by column.
Columns = Mapping[str, str]


def encode_rows(rows: Iterable[Mapping[str, Any]], columns: Iterable[str]) -> str:
    """The JSON that `rows_sql` reads."""
    places = list(enumerate(columns))
    listed = [{f"c{place}": row.get(name) for place, name in places} for row in rows]
    return json.dumps(listed, default=str)


def rows_sql(value: str, columns: Columns) -> str:
    """The SELECT that turns an expression for such JSON into rows."""
    # A JSON column arrives as text, which `from_json` would keep in its quotes.
    types = {f"c{i}": "VARCHAR" if t == "JSON" else t for i, t in enumerate(columns.values())}
    fields = ", ".join(
        f"CAST(item.c{place} AS {kind}) AS {quoted(name)}"
        for place, (name, kind) in enumerate(columns.items())
    )
    items = f"unnest(from_json({value}, {string(json.dumps([types]))}))"
    return f"SELECT {fields} FROM (SELECT {items} AS item)"


def table_sql(table: pa.Table) -> str:
    """A SELECT that gives an Arrow table."""
    with private_cursor() as cursor:
        types = cursor.from_arrow(table).types
    columns = dict(zip(table.column_names, map(str, types), strict=True))
    return rows_sql(string(encode_rows(table.to_pylist(), columns)), columns)
