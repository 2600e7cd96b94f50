"""Running a long UDF on the thread that made the call, and not on one of DuckDB's workers.

A worker blocked in the UDF cannot serve the queries that the UDF runs, and never gets Ctrl-C.
DuckDB gives a task to whichever thread is free, so the query offers as many tasks as there are
threads. The workers wait in theirs for a moment, which leaves one for the caller.
"""

import threading
from functools import lru_cache

# After this, a worker does the work itself: the caller is busy, or is not the thread that bound.
_WORKER_WAIT_SECONDS = 0.25
_MAX_TASKS = 128
_lock = threading.Lock()


def on_calling_thread(value: str, table: str, n_threads: int) -> str:
    """SQL that computes `value` once from a CTE of one row, whose column `token` is unique."""
    # Bare scans of one CTE would run one after the other.
    task = f"SELECT {table}.* FROM range(1), {table}"
    tasks = " UNION ALL ".join([task] * min(n_threads, _MAX_TASKS))
    is_claimed = f"__duckopt_claim(token || '{table}', {threading.get_ident()})"
    return f"(SELECT max(CASE WHEN {is_claimed} THEN {value} END) FROM ({tasks}))"


def claim(token: str, caller: int) -> bool:
    """True for exactly one of the tasks with a token."""
    with _lock:
        claimed = _event(token)
    if threading.get_ident() != caller:
        claimed.wait(_WORKER_WAIT_SECONDS)
    with _lock:
        is_first = not claimed.is_set()
        claimed.set()
    return is_first


@lru_cache(maxsize=4096)
def _event(token: str) -> threading.Event:
    return threading.Event()
