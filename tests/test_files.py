"""Replacing a file whole."""

import os
import subprocess
import sys

import pytest

from duckopt.files import replacing, write_text

KILLED_WRITER = """
import os, signal, sys
from duckopt.files import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


def test_what_a_killed_writer_left_is_removed_by_the_next_write(tmp_path):
    write_text(tmp_path / "model.json", "old")
    (tmp_path / f".{'0' * 32}.notes").write_text("the user's own")
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "model.json"])
    assert (tmp_path / "model.json").read_text() == "old"
    assert len(os.listdir(tmp_path)) == 4
    write_text(tmp_path / "other.json", "new")
    assert sorted(os.listdir(tmp_path)) == [f".{'0' * 32}.notes", "model.json", "other.json"]


def test_a_write_in_progress_is_left_alone(tmp_path):
    path = tmp_path / ("é" * 120)
    with replacing(path) as temporary:
        temporary.write_text("slow")
        write_text(path, "quick")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "slow")
