"""Running queries in Postgres, on the psycopg connection of an Ibis backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psycopg
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import BATCH_ROWS

# Arrow infers any other type from the values.
_ARROW_TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "text": pa.string(),
    "varchar": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_BY_OID = {psycopg.postgres.types[name].oid: kind for name, kind in _ARROW_TYPES.items()}


class Server(NamedTuple):
    """A connection inside a transaction. Results travel in binary, so doubles are exact."""

    connection: Any

    def run(self, sql: str) -> pa.Table:
        """The result of a query."""
        with self.connection.cursor(binary=True, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.execute(sql, prepare=False)
            return pa.Table.from_batches([_to_arrow(cursor.description, cursor.fetchall())])

    def stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        """The result of a query in pieces, from a cursor on the server."""
        rows_as = psycopg.rows.tuple_row
        with self.connection.cursor("duckopt", binary=True, row_factory=rows_as) as cursor:
            cursor.execute(sql)
            while rows := cursor.fetchmany(BATCH_ROWS):
                yield _to_arrow(cursor.description, rows)


@contextmanager
def snapshot(connection: Any) -> Iterator[Server]:
    """A read-only transaction that sees one state of the database, or a savepoint in the user's."""
    is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    try:
        with connection.transaction(force_rollback=True):
            if is_idle:
                connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            # Compiling a tree's CASE takes longer than running it. The rollback undoes this.
            connection.execute("SET LOCAL jit = off")
            yield Server(connection)
    except psycopg.Error as error:
        raise DuckoptError(f"Postgres: {error.diag.message_primary or error}") from error


def _to_arrow(columns: Sequence[Any], rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    values = zip(*rows, strict=True) if rows else [()] * len(columns)
    arrays = [
        pa.array(own, _BY_OID.get(column.type_code))
        for column, own in zip(columns, values, strict=True)
    ]
    return pa.record_batch(arrays, names=[column.name for column in columns])
