"""Buffering Arrow batches in an anonymous temporary file, so that memory need not hold them."""

import mmap
import tempfile
import threading
import time
from collections.abc import Iterable
from itertools import chain

import pyarrow as pa


class Spool:
    """Any thread may add to it. The system removes the file once nothing refers to it."""

    def __init__(self, schema: pa.Schema) -> None:
        self._file = tempfile.TemporaryFile(prefix="duckopt-")  # noqa: SIM115
        self._writer = pa.ipc.new_stream(self._file, schema)
        self._lock = threading.Lock()
        self.last_used = time.monotonic()

    def add(self, batch: pa.RecordBatch | pa.Table) -> None:
        """Append some rows."""
        with self._lock:
            self._writer.write(batch)
            self.last_used = time.monotonic()

    def table(self) -> pa.Table:
        """All the rows, mapped from the file. Nothing can be added afterwards."""
        with self._file:
            self._writer.close()
            self._file.flush()
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()

    def discard(self) -> None:
        """Close the file, which frees its space."""
        self._file.close()


def spooled(batches: Iterable[pa.RecordBatch | pa.Table]) -> pa.Table:
    """One or more batches as a table that is mapped from a file."""
    rest = iter(batches)
    first = next(rest)
    spool = Spool(first.schema)
    for batch in chain([first], rest):
        spool.add(batch)
    return spool.table()
