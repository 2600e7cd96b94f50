"""Running a long UDF on the thread that made the call, and not on one of DuckDB's workers.

A worker blocked in the UDF cannot serve the queries that the UDF runs, and never gets Ctrl-C.
DuckDB gives a task to whichever thread is free, so the query offers as many tasks as there are
threads. The workers wait in theirs for a moment, which leaves one for the caller. If it takes none,
any thread may do the work, but in a later pipeline, which an interrupted query never starts.
"""

import threading
from functools import lru_cache

# After this, a worker gives up: the caller is busy, or is not the thread that bound the query.
_WORKER_WAIT_SECONDS = 0.25
_MAX_TASKS = 128
_ANY_THREAD = 0
_lock = threading.Lock()


def on_calling_thread(value: str, table: str, n_threads: int) -> str:
    """SQL that computes `value` once from a CTE of one row, whose column `token` is unique."""
    # Bare scans of one CTE would run one after the other.
    task = f"SELECT {table}.* FROM range(1), {table}"
    tasks = " UNION ALL ".join([task] * min(n_threads, _MAX_TASKS))
    by_caller, by_any = (
        f"CASE WHEN __duckopt_claim(token || '{table}', {thread}) THEN {value} END"
        for thread in (threading.get_ident(), _ANY_THREAD)
    )
    # Under a collation, `max` of text evaluates it twice. `any_value` would run the tasks in turn.
    return f"""(SELECT coalesce(result, {by_any})
        FROM (SELECT decode(max(encode({by_caller}))) AS result FROM ({tasks})), {table})"""


def claim(token: str, caller: int) -> bool:
    """True at most once for a token, and only on the thread `caller`."""
    with _lock:
        claimed = _event(token)
    if caller not in (threading.get_ident(), _ANY_THREAD):
        claimed.wait(_WORKER_WAIT_SECONDS)
        return False
    with _lock:
        is_first = not claimed.is_set()
        claimed.set()
    return is_first


@lru_cache(maxsize=4096)
def _event(token: str) -> threading.Event:
    return threading.Event()
