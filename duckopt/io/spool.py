"""Buffering Arrow batches in an anonymous temporary file, so that memory need not hold them."""

import mmap
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO

import pyarrow as pa

from duckopt.errors import DuckoptError


class Spool:
    """Any thread may add to it. The system removes the file once nothing refers to it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._failure: str | None = None

    def add(self, batch: pa.RecordBatch | pa.Table) -> None:
        """Append some rows."""
        with self._writing():
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="duckopt-")  # noqa: SIM115
                self._writer = pa.ipc.new_stream(self._file, batch.schema)
            self._writer.write(batch)

    def table(self) -> pa.Table:
        """All the rows, mapped from the file. Nothing can be added afterwards."""
        with self._writing():
            assert self._file is not None
            self._writer.close()
            self._file.flush()
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            self.close()
        return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()

    def close(self) -> None:
        """Close the file. That frees its space, unless it is mapped."""
        if self._file is not None:
            # On a full disk the last flush fails, but the file is closed all the same.
            with suppress(OSError):
                self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After one write has failed, the file is closed and every later one fails too."""
        with self._lock:
            if self._failure is None:
                try:
                    yield
                    return
                except OSError as error:
                    self._failure = error.strerror or str(error)
                    self.close()
            raise DuckoptError(
                f"Cannot write the rows to a temporary file in {tempfile.tempdir}: "
                f"{self._failure}. Set TMPDIR to a folder with more room."
            )


def spooled(batches: Iterable[pa.RecordBatch | pa.Table]) -> pa.Table:
    """One or more batches as a table that is mapped from a file."""
    with closing(Spool()) as spool:
        for batch in batches:
            spool.add(batch)
        return spool.table()
