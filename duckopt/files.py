"""Writing a file so that readers see the old one or the new one, never a part."""

import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from duckopt.errors import DuckoptError

PathLike = str | os.PathLike[str]

_LOCK = "duckopt-lock"


def has_table_ending(name: str) -> bool:
    """Whether a name ends as that of a CSV or Parquet file does."""
    return bool(re.search(r"\.(parquet|pq|(csv|tsv|txt)(\.gz|\.zst)?)\Z", name, re.IGNORECASE))


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` only if the block succeeds."""
    if Path(path).is_char_device() or Path(path).is_fifo():
        yield Path(path)
        return
    target = Path(path).resolve()
    try:
        with _temporary_beside(target) as temporary:
            temporary.touch()
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(target)
    except OSError as error:
        raise DuckoptError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    """A path that is removed after the block or, if the process is killed, by the next write.

    A lock shows that its writer is alive. That is on a second file, since DuckDB locks its output.
    """
    _remove_abandoned(target.parent)
    lock = target.with_name(f".{uuid.uuid4().hex}.{_LOCK}")
    temporary = lock.with_name(f"{lock.stem}.{target.name[-50:]}")
    try:
        with lock.open("xb") as held:
            if _acquire(held):
                # Until it has a size, nobody else tries to lock it.
                held.truncate(1)
            yield temporary
    finally:
        for path in (temporary, lock):
            with suppress(OSError):
                path.unlink()


def _remove_abandoned(folder: Path) -> None:
    for lock in folder.glob(f".{'[0-9a-f]' * 32}.{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as held:
            if lock.stat().st_size and _acquire(held):
                for path in folder.glob(f"{lock.stem}.*"):
                    path.unlink()


def _acquire(file: IO[bytes]) -> bool:
    """Lock a file until it is closed, unless it is locked or the system has no such locks."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def write_text(path: PathLike, text: str) -> None:
    """Replace a file with UTF-8 text."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
