"""Passing to Python exactly the rows that the calling statement sees, once, when it runs.

A cursor misses TEMP tables, CTEs and uncommitted rows. So the statement computes a fingerprint of
its rows. If a cursor finds the same one, the work is pushed down on that cursor's snapshot.
Otherwise the statement sends the rows themselves, batch by batch.
"""

import json
import threading
import time

import duckdb
import msgspec
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.io.backends.duckdb import setting
from duckopt.io.sources import Source, source_on
from duckopt.io.spool import Spool
from duckopt.sql_functions.calls import Call
from duckopt.sql_functions.results import Columns, rows_sql
from duckopt.sql_functions.sources import file_of, is_stored_table, source_sql
from duckopt.sql_functions.thread_affinity import on_calling_thread
from duckopt.sqlgen.quoting import string

# A UDF is not told when its statement fails or is interrupted, so such rows expire by age.
_ABANDONED_SECONDS = 3600
_FINGERPRINT = (
    "concat_ws(' ', count(*), sum(hash(__duckopt_row)), typeof(any_value(__duckopt_row)))"
)
_spools: dict[str, Spool] = {}
_spools_lock = threading.Lock()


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
    # A reply is a JSON list, or else an error message after `!`.
    reply = f"""WITH
        __duckopt_start AS MATERIALIZED (SELECT uuid()::VARCHAR AS token, {fingerprint} AS digest),
        __duckopt_attempt AS MATERIALIZED (SELECT token, {attempt} AS reply FROM __duckopt_start),
        __duckopt_open AS MATERIALIZED (
            SELECT token AS __duckopt_token FROM __duckopt_attempt WHERE reply IS NULL
        ),
        __duckopt_sent AS MATERIALIZED (
            SELECT __duckopt_token AS token, n_rows FROM __duckopt_open, (
                SELECT count(__duckopt_send(__duckopt_token, __duckopt_row)) AS n_rows
                FROM {rows} AS __duckopt_row, __duckopt_open
            )
        ),
        __duckopt_reply AS MATERIALIZED (
            SELECT coalesce(reply, {finish}) AS reply FROM __duckopt_attempt
        )
        SELECT CASE WHEN starts_with(reply, '!') THEN error(reply[2:]) ELSE reply END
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
    """The UDF that takes a batch of the caller's rows."""
    batch, key = pa.RecordBatch.from_struct_array(rows.combine_chunks()), tokens[0].as_py()
    with _spools_lock:
        if key not in _spools:
            oldest = time.monotonic() - _ABANDONED_SECONDS
            for stale in [name for name, spool in _spools.items() if spool.last_used < oldest]:
                _spools.pop(stale).discard()
            _spools[key] = Spool(batch.schema)
        spool = _spools[key]
    spool.add(batch)
    return pa.repeat(True, len(batch))


def sent_source(cursor: duckdb.DuckDBPyConnection, key: str, n_rows: int) -> Source:
    """The rows that a statement has sent."""
    with _spools_lock:
        spool = _spools.pop(key, None)
    if not n_rows:
        raise DuckoptError("The data is empty: it has no rows.")
    if spool is None or len(table := spool.table()) != n_rows:
        raise DuckoptError("The source gave no rows for an hour, so its first ones were dropped.")
    return source_on(cursor, table, {}, {})
