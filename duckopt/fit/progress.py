"""Showing a fit's passes over the data in its progress bar."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from duckopt.io.sources import Source

_POLL_SECONDS = 0.2


def with_progress(source: Source, note: Callable[[str], None]) -> Source:
    """The same source, which calls `note` with each query's number and progress while it runs."""
    numbers = itertools.count(1)

    @contextmanager
    def reporting() -> Iterator[None]:
        name, done = f"pass {next(numbers)}", threading.Event()

        def report() -> None:
            while not done.wait(_POLL_SECONDS):
                percent = source.progress()
                note(name if percent < 0 else f"{name}: {percent:.0f}%")

        thread = threading.Thread(target=report, name="duckopt-progress")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            note("")

    def run(sql: str) -> pa.Table:
        with reporting():
            return source.run(sql)

    def stream(sql: str) -> Iterator[pa.RecordBatch]:
        with reporting():
            yield from source.stream(sql)

    return replace(source, run=run, stream=stream)
