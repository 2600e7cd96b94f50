"""The disk cache of compiled kernels.

numba's own cache misses a change to a callee in another file, raises on a damaged file, and raises
on import when no folder is writable. Here each of those only means compiling again.
"""

import hashlib
import inspect
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config, serialize
from numba.core.compiler import CompileResult

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def _checksum(payload: bytes) -> bytes:
    return hashlib.sha256(_SOURCE_DIGEST + payload).digest()


class DiskCache(caching.NullCache):
    """One file per signature: a checksum of the code and of all kernel sources, then the code."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        for path in self._paths(sig, target_context.codegen()):
            with suppress(OSError):
                content = path.read_bytes()
                if content[:32] == _checksum(content[32:]):
                    return CompileResult._rebuild(target_context, *pickle.loads(content[32:]))
        _announce_compiling()
        return None

    def save_overload(self, sig: Any, result: Any) -> None:
        payload = serialize.dumps(result._reduce())
        for path in self._paths(sig, result.codegen):
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(_checksum(payload) + payload)
                partial.replace(path)
                return
            except OSError:
                with suppress(OSError):
                    partial.unlink()

    def _paths(self, sig: Any, codegen: Any) -> list[Path]:
        """In `NUMBA_CACHE_DIR` if that is set; else beside the source, then in the user's cache."""
        function, kinds = self._function, [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        folders = [
            kind(function, inspect.getfile(function)).get_cache_path()
            for kind in ([caching.UserProvidedCacheLocator] if config.CACHE_DIR else kinds)
        ]
        platform = (codegen.magic_tuple(), numba.__version__, sys.implementation.cache_tag)
        key = repr((function.__module__, str(sig), platform, bool(config.BOUNDSCHECK)))
        name = f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"
        # With no home, "~" stays unexpanded and would name a folder in the working directory.
        return [Path(folder, name) for folder in folders if not folder.startswith("~")]


@cache
def _announce_compiling() -> None:
    print("duckopt: compiling its kernels. This happens once per installation.", file=sys.stderr)
