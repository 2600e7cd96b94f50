"""Writing a file so that readers see the old one or the new one, never a part."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from duckopt.errors import DuckoptError

PathLike = str | os.PathLike[str]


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
    temporary = target.with_name(f".{uuid.uuid4().hex}.{target.name[-100:]}")
    try:
        temporary.touch()
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise DuckoptError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        if temporary.exists():
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Replace a file with UTF-8 text."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
