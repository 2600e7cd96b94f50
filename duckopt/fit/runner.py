"""Running batches of work on all cores, with a time limit, a progress bar and Ctrl-C."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from duckopt.fit.progress import with_progress
from duckopt.io.sources import Source
from duckopt.predict.arrays.traversal import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
# What a batch of essential work may take past the deadline.
_GRACE_SECONDS = 0.2


class Runner:
    """The threads and the clock of one fit. Results never depend on which thread ran what."""

    def __init__(
        self,
        n_jobs: int | None = None,
        time_limit: float | None = None,
        show_progress: bool | None = None,
    ) -> None:
        self.n_threads = thread_count(n_jobs)
        self._takes_all_cores = n_jobs is None
        self.has_time_limit = time_limit is not None
        self._deadline = np.inf if time_limit is None else time.monotonic() + time_limit
        # Kernels poll these. `halt` ends optional work at the deadline, `overdue` ends the work
        # that a usable result needs a moment later, and `abort` ends everything.
        self.halt, self.overdue, self.abort = np.zeros((3, 1), np.int64)
        self.was_cut_short = False
        self.local = threading.local()
        self._pool = ThreadPoolExecutor(self.n_threads, "duckopt")
        self._bar = _progress_bar(show_progress)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        self.halt[0] = self.overdue[0] = self.abort[0] = 1
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def monitor(self, source: Source) -> Source:
        """Keep within the threads of the user's connection, and show the source's passes."""
        if self._takes_all_cores and source.threads:
            self.n_threads = min(self.n_threads, source.threads)
        return source if self._bar is None else with_progress(source, self.note)

    def note(self, text: str) -> None:
        """Show a few words beside the progress bar."""
        if self._bar is None:
            return
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(0)

    def seconds_left(self) -> float:
        """The time until the deadline, which is infinite without a time limit."""
        return self._deadline - time.monotonic()

    def is_out_of_time(self) -> bool:
        """Whether optional work should stop. Asking when it should marks the fit as cut short."""
        if time.monotonic() >= self._deadline:
            self.halt[0], self.was_cut_short = 1, True
        return bool(self.halt[0])

    @contextmanager
    def time_share(self, share: float) -> Iterator[None]:
        """Let the block use only a share of the time that is left."""
        deadline, now = self._deadline, time.monotonic()
        self._deadline = now + share * (deadline - now)
        try:
            yield
        finally:
            self._deadline, self.halt[0] = deadline, self.abort[0]

    def stage(self, name: str, total: int | None = None) -> None:
        """Say what the fit is doing, and how many items that takes."""
        if self._bar is not None:
            self._bar.set_description_str(name, refresh=False)
            self._bar.total, self._bar.n = total, 0
            self._bar.update(0)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply a function to every item. The calling thread only waits, so Ctrl-C reaches it."""
        results: dict[int, Result] = {}
        queue = iter(range(len(items)))

        def work() -> None:
            for index in queue:
                if not self.abort[0]:
                    results[index] = function(items[index])

        self.is_out_of_time()
        self.overdue[0] = self.abort[0]
        latest = max(self._deadline, time.monotonic()) + _GRACE_SECONDS
        pending = {self._pool.submit(work) for _ in range(min(self.n_threads, len(items)))}
        shown = 0
        while pending:
            left = (latest if self.halt[0] else self._deadline) - time.monotonic()
            timeout = min(_POLL_SECONDS, max(left, 0.002))
            done, pending = wait(pending, timeout, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if pending:
                self.is_out_of_time()
                self.overdue[0] |= time.monotonic() >= latest
            if self._bar is not None:
                self._bar.update((count := len(results)) - shown)
                shown = count
        return [results[index] for index in range(len(items))]


def _progress_bar(is_wanted: bool | None) -> Any:
    """By default, a bar shows on a terminal and in a notebook once a fit has taken a moment."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if is_wanted is None else is_wanted):
        return None
    from tqdm import tqdm

    delay = 0.5 if is_wanted is None else 0.0
    return tqdm(desc="Reading", unit=" trees", leave=False, delay=delay, miniters=0)
