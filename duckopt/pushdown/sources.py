"""Every kind of input as one thing: an Ibis table, and a way to run queries on it."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import duckdb
import ibis
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.model.schema import FeatureType
from duckopt.pushdown import frames
from duckopt.pushdown.engine import check_names, plain_errors, private_cursor, unbound_table
from duckopt.pushdown.frames import Categories
from duckopt.pushdown.tables import read_file, refuse_stray_text, write_file
from duckopt.scoring.columns import IBIS_TYPES, Table
from duckopt.scoring.dialects import DIALECTS, DUCKDB, Dialect, compile_sql

Types = Mapping[str, FeatureType]
Relate = Callable[[str], duckdb.DuckDBPyRelation]


@dataclass(frozen=True)
class Source:
    """Rows in an engine. Queries are Ibis expressions over `table`."""

    table: Table
    run: Callable[[str], pa.Table]
    dialect: Dialect = DUCKDB
    categories: Mapping[str, Categories] = field(default_factory=dict)
    # Raises if a text column that is about to be used was probably misread.
    check_text: Callable[[list[str]], None] = lambda columns: None
    relate: Relate | None = None

    def fetch(self, expression: Table) -> pa.Table:
        """The result of a query."""
        with plain_errors():
            return self.run(compile_sql(expression, self.dialect))

    def copy(self, expression: Table, path: Path) -> None:
        """Stream the result of a query in DuckDB to a file, in the format of its extension."""
        assert self.relate is not None
        with plain_errors():
            write_file(self.relate(compile_sql(expression, self.dialect)), path)

    @classmethod
    def in_duckdb(cls, table: Table, relate: Relate, **more: Any) -> "Source":
        """A source whose queries `relate` turns into DuckDB relations."""
        return cls(table, lambda sql: relate(sql).to_arrow_table(), relate=relate, **more)


def is_lazy(data: object) -> bool:
    """Whether the data is an Ibis table."""
    return isinstance(data, ibis.Table)


def is_path(data: object) -> bool:
    """Whether the data is a file."""
    return isinstance(data, str | os.PathLike)


def is_in_memory(data: object) -> bool:
    """Whether the data is an array or a frame."""
    return not (
        is_lazy(data) or is_path(data) or isinstance(data, duckdb.DuckDBPyRelation | Source)
    )


def dialect_of(table: Table) -> Dialect:
    """The dialect of the backend that an Ibis table would run on."""
    backends, _ = table._find_backends()
    name = backends[0].name if backends else "duckdb"
    return DIALECTS.get(name, Dialect(name))


@contextmanager
def open_source(
    data: Any, arrays: Mapping[str, pa.Array] | None = None, types: Types | None = None
) -> Iterator[Source]:
    """Open any input, with `arrays` as further columns. It leaves nothing in the user's database.

    `types` are those of a model's features, for inputs that have none of their own.
    """
    if arrays and is_lazy(data):
        raise DuckoptError("An Ibis table has no row order, so pass column names and not arrays.")
    with plain_errors():
        if isinstance(data, Source):
            yield data
        elif is_lazy(data):
            yield _lazy_source(data)
        elif isinstance(data, duckdb.DuckDBPyRelation) and not arrays:
            yield from _relation_source(data)
        else:
            with private_cursor() as cursor:
                yield _private_source(cursor, data, arrays or {}, types or {})


def _lazy_source(table: Table) -> Source:
    if table._find_backends()[1]:
        raise DuckoptError("This Ibis table is unbound: it has a schema, but no rows.")
    backend = ibis.get_backend(table)
    if backend.name != "duckdb":
        raise DuckoptError(f"duckopt cannot run queries on the {backend.name} backend of Ibis.")
    # Registers the frames and functions in the expression, as executing it through Ibis would.
    backend._run_pre_execute_hooks(table)
    return Source.in_duckdb(table, backend.con.sql)


def _relation_source(relation: duckdb.DuckDBPyRelation) -> Iterator[Source]:
    name = f"duckopt_{uuid.uuid4().hex}"
    table = unbound_table(relation, name)
    try:
        yield Source.in_duckdb(table, cast(Relate, partial(relation.query, name)))
    finally:
        # Some versions of DuckDB keep the temporary view that `query` makes.
        with suppress(duckdb.Error):
            relation.query(name, f"DROP VIEW IF EXISTS {name}")


def _private_source(
    cursor: duckdb.DuckDBPyConnection, data: Any, arrays: Mapping[str, pa.Array], types: Types
) -> Source:
    extras: dict[str, Any] = {}
    if is_path(data):
        data = read_file(cursor, data, types)
        if data.type == "TABLE_RELATION":
            extras["check_text"] = partial(refuse_stray_text, data)
    if isinstance(data, duckdb.DuckDBPyRelation) and not arrays:
        cursor.register("source", data)
    else:
        is_relation = isinstance(data, duckdb.DuckDBPyRelation)
        table = data.to_arrow_table() if is_relation else frames.to_arrow(data)
        for name, column in arrays.items():
            if len(column) != len(table):
                raise DuckoptError(
                    f"The data has {len(table):,} rows, but an array passed with it has "
                    f"{len(column):,}: inconsistent numbers of samples."
                )
            table = table.append_column(name, column)
        if not table.num_columns:
            raise DuckoptError("The data has no columns.")
        check_names(table.column_names)
        empties = {name: ibis.dtype(IBIS_TYPES[kind]).to_pyarrow() for name, kind in types.items()}
        table, extras["categories"] = frames.simplify(table, empties)
        cursor.register("source", table)
    return Source.in_duckdb(unbound_table(cursor.table("source"), "source"), cursor.sql, **extras)
