"""A small table from Python as rows in SQL. It is passed as one JSON value, so it stays data."""

import json
from collections.abc import Iterable, Mapping

from duckopt.sql_functions.calls import Row
from duckopt.sqlgen.quoting import quoted, string

# DuckDB's types, by column.
Columns = Mapping[str, str]


def encode_rows(rows: Iterable[Row], columns: Iterable[str]) -> str:
    """The JSON that `rows_sql` reads. Its keys are positions, since names may differ by case."""
    numbered = list(enumerate(columns))
    listed = [{f"c{index}": row.get(name) for index, name in numbered} for row in rows]
    return json.dumps(listed, default=str)


def rows_sql(value: str, columns: Columns) -> str:
    """The SELECT that turns an expression for such JSON into rows."""
    # A JSON column arrives as text, which `from_json` would keep in its quotes.
    types = {f"c{i}": "VARCHAR" if t == "JSON" else t for i, t in enumerate(columns.values())}
    fields = ", ".join(
        f"CAST(item.c{index} AS {kind}) AS {quoted(name)}"
        for index, (name, kind) in enumerate(columns.items())
    )
    items = f"unnest(from_json({value}, {string(json.dumps([types]))}))"
    return f"SELECT {fields} FROM (SELECT {items} AS item)"
