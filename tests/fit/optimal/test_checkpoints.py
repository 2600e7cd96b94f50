"""Checkpoints of other versions, and of fits that were killed while writing one."""

import shutil
from pathlib import Path

import pytest

import duckopt
from duckopt.fit.optimal import checkpoints

RELEASED = Path(__file__).parents[2] / "saved" / "checkpoints"
PARAMETERS = {"max_depth": 2, "cp": 0.01, "ls_num_tree_restarts": 2}


@pytest.mark.parametrize("name", ["unfinished", "finished"])
def test_a_released_checkpoint_resumes(name, penguins_path, tmp_path):
    expected = duckopt.OptimalTreeClassifier(**PARAMETERS).fit(penguins_path, "species")
    folder = shutil.copytree(RELEASED / name, tmp_path / "resumed")
    assert duckopt.resume_from_checkpoint(folder, penguins_path).to_json() == expected.to_json()
    assert checkpoints.read_manifest(folder).is_finished
    folder = shutil.copytree(RELEASED / name, tmp_path / "fitted again")
    learner = duckopt.OptimalTreeClassifier(**PARAMETERS, checkpoint_dir=folder)
    assert learner.fit(penguins_path, "species").to_json() == expected.to_json()


def test_a_released_checkpoint_of_other_parameters_is_kept(penguins_path, tmp_path):
    folder = shutil.copytree(RELEASED / "unfinished", tmp_path / "other")
    learner = duckopt.OptimalTreeClassifier(**PARAMETERS | {"cp": 0.02}, checkpoint_dir=folder)
    with pytest.raises(duckopt.DuckoptError, match="other parameters"):
        learner.fit(penguins_path, "species")


@pytest.mark.parametrize(
    "source",
    ["fit/optimal/multi_start.py", "fit/tuning/tuner.py", "pushdown/cells.py", "search/moves.py"],
)
def test_the_digest_covers_the_sources_in_subfolders(source, monkeypatch):
    before, read = checkpoints._search_version(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(source))
    assert checkpoints._search_version() != before
