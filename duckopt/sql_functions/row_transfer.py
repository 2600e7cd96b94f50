"""Passing to Python exactly the rows that the calling statement sees, once, when it runs.

A cursor misses TEMP tables, CTEs and uncommitted rows. So the statement computes a fingerprint of
its rows. If a cursor finds the same one, the work is pushed down on that cursor's snapshot.
Otherwise the statement sends the rows themselves, batch by batch.
"""

import json

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import setting
from duckopt.io.sources import Source, source_on
from duckopt.io.spool import Spool
from duckopt.sql_functions.calls import Call
from duckopt.sql_functions.models import exact_hash
from duckopt.sql_functions.results import Columns, rows_sql
from duckopt.sql_functions.sources import file_of, is_stored_table, source_sql
from duckopt.sql_functions.thread_affinity import on_calling_thread
from duckopt.sqlgen.quoting import string

_ROW_HASH = exact_hash("__duckopt_row")
_FINGERPRINT = f"concat_ws(' ', count(*), sum({_ROW_HASH}), typeof(any_value(__duckopt_row)))"
# By token, which starts with the key of the connection.
_spools: dict[str, Spool] = {}


def result_sql(call: Call, columns: Columns, rows: str | None = None) -> str:
    """The query for what the function's `run` returns for the source, or for the query `rows`."""
    job = string(json.dumps(msgspec.to_builtins((call, list(columns)))))
    is_file = rows is None and file_of(call) is not None
    with call.cursor() as cursor:
        n_threads = setting(cursor.sql, "threads")
    read, finish = f"__duckopt_read({job}, digest)", f"__duckopt_finish({job}, token, n_rows)"
    fingerprint, attempt = "''", "NULL::VARCHAR"
    if is_file or (rows is None and is_stored_table(call)):
        attempt = on_calling_thread(read, "__duckopt_start", n_threads)
        if not is_file:
            fingerprint = f"(SELECT {_FINGERPRINT} FROM {source_sql(call)} AS __duckopt_row)"
    rows = "(SELECT 1 LIMIT 0)" if is_file else rows or source_sql(call)
    finish = on_calling_thread(finish, "__duckopt_sent", n_threads)
    send = "__duckopt_send(__duckopt_token, __duckopt_row)"
    # A reply is a JSON list, or else an error message after `!`.
    reply = f"""WITH
        __duckopt_start AS MATERIALIZED (
            SELECT '{call.connection}' || uuid() AS token, {fingerprint} AS digest
        ),
        __duckopt_attempt AS MATERIALIZED (SELECT token, {attempt} AS reply FROM __duckopt_start),
        __duckopt_open AS MATERIALIZED (
            SELECT token AS __duckopt_token FROM __duckopt_attempt WHERE reply IS NULL
        ),
        __duckopt_sent AS MATERIALIZED (
            SELECT __duckopt_token AS token, n_rows FROM __duckopt_open, (
                SELECT count(*) - count(error({send})) AS n_rows
                FROM {rows} AS __duckopt_row, __duckopt_open
            )
        ),
        __duckopt_reply AS MATERIALIZED (
            SELECT coalesce(reply, {finish}) AS reply FROM __duckopt_attempt
        )
        SELECT CASE WHEN ascii(reply) = ascii('!') THEN error(reply[2:]) ELSE reply END
        FROM __duckopt_reply"""
    return rows_sql(f"({reply})", columns)


def committed_source(
    call: Call, cursor: duckdb.DuckDBPyConnection, fingerprint: str
) -> Source | None:
    """The committed rows, if they are those that the caller sees. A file's always are."""
    if (file := file_of(call)) is not None:
        return source_on(cursor, file, {}, call.types or {})
    table = source_sql(call)
    [(own,)] = cursor.sql(f"SELECT {_FINGERPRINT} FROM {table} AS __duckopt_row").fetchall()
    return source_on(cursor, cursor.sql(f"FROM {table}"), {}, {}) if own == fingerprint else None


def send(tokens: pa.ChunkedArray, rows: pa.ChunkedArray) -> pa.Array:
    """The UDF that takes a batch of the caller's rows. It returns NULL, or an error message."""
    batch, distinct = pa.RecordBatch.from_struct_array(rows.combine_chunks()), tokens.unique()
    try:
        # Under LATERAL, a batch mixes the rows of several calls.
        for token in distinct.to_pylist():
            spool = _spools.setdefault(token, Spool())
            is_own = None if len(distinct) == 1 else pc.equal(tokens, token).combine_chunks()
            spool.add(batch if is_own is None else batch.filter(is_own))
    except DuckoptError as error:
        return pa.repeat(str(error), len(batch))
    return pa.nulls(len(batch), pa.string())


def sent_source(cursor: duckdb.DuckDBPyConnection, token: str, n_rows: int) -> Source:
    """The rows that a statement has sent."""
    spool = _spools.pop(token, None)
    if not n_rows:
        raise DuckoptError("The data is empty: it has no rows.")
    # DuckDB 1.5 gives all the calls under LATERAL one token.
    if spool is None or len(table := spool.table()) != n_rows:
        raise DuckoptError(
            "The source depends on another table's row, as under LATERAL, which needs DuckDB 2. "
            "Call the function once for each such row, or train with group_by."
        )
    return source_on(cursor, table, {}, {})


def release(connection: str) -> None:
    """Drop the rows that a connection has sent. No UDF is told when its statement fails."""
    for token in list(_spools):
        if token.startswith(connection) and (spool := _spools.pop(token, None)):
            spool.close()
