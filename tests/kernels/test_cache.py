"""The disk cache: whatever is wrong with it, a kernel compiles again and gives the right answer."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import config

import duckopt_udfs
from duckopt_udfs._numba.jit import entry


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Calls a kernel as a new process would, and says whether it came from the cache."""
    source = tmp_path / "source.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    function = runpy.run_path(str(source), run_name=__name__)["double"]
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    def is_cached():
        kernel = entry(function)
        assert kernel(21) == 42
        return bool(kernel.stats.cache_hits)

    return is_cached


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_file_is_replaced(call, tmp_path, damage):
    assert [call(), call()] == [False, True]
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [call(), call()] == [False, True]


def test_an_install_that_cannot_be_written_caches_in_the_home_folder(call, tmp_path):
    # A file in a folder's place stops even root, whom permissions would not.
    (tmp_path / "__pycache__").touch()
    assert [call(), call()] == [False, True]
    assert list((tmp_path / "home").rglob("*.nbc"))


def test_with_no_writable_folder_kernels_compile_in_memory(call, tmp_path):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert [call(), call()] == [False, False]


def test_a_full_disk_leaves_no_partial_file(call, tmp_path, monkeypatch):
    def fail(path, content):
        path.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert not call()
    assert not list(tmp_path.rglob("double-*"))


def test_numba_cache_dir_is_the_only_place_once_it_is_set(call, tmp_path, monkeypatch):
    call()
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "chosen"))
    assert [call(), call()] == [False, True]
    assert list((tmp_path / "chosen").rglob("*.nbc"))


# `assign` reads one item past its source, which is still inside the array that the source views.
PROBE = """
import numpy as np
from duckopt_udfs.common import random
from duckopt_udfs.common.algebra import assign
target = np.zeros(2)
try:
    assign(target, np.ones(2)[:1])
except IndexError:
    print("checked")
print(random.below(np.zeros(1, np.uint64), 1000))
"""


def test_code_is_reused_until_a_source_or_the_bounds_checks_change(tmp_path):
    copy, package = tmp_path / "duckopt_udfs", Path(duckopt_udfs.__file__).parent
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))

    def probe(checks="0"):
        environment = os.environ | {"NUMBA_BOUNDSCHECK": checks, "NUMBA_CACHE_DIR": ""}
        done = subprocess.run(
            [sys.executable, "-c", PROBE],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        return done.stdout.split(), "compiling" in done.stderr

    assert probe() == (["883"], True)
    assert probe() == (["883"], False)
    assert probe(checks="1") == (["checked", "883"], True)
    with (copy / "common" / "layout.py").open("a") as source:
        source.write("# Neither kernel is in this file.\n")
    assert probe() == (["883"], True)
