"""Saving and opening models: old ones, damaged ones, and writes that fail."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duckopt
from duckopt import DuckoptError, OptimalTreeClassifier
from duckopt.catalog.storage import learner_classes
from paths import assert_same

SAVED = Path(__file__).parents[1] / "saved"
MODELS = sorted(SAVED.glob("v*/*.json"))


def test_every_learner_has_a_saved_model():
    assert {json.loads(path.read_text())["learner"] for path in MODELS} == set(learner_classes())


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_model_saved_by_a_release_opens_and_scores_as_it_did(path, penguins):
    learner, rows = duckopt.read_json(path), penguins[::43]
    scored = learner.predict_table(rows).drop_columns(rows.column_names)
    assert_same(scored, json.loads(path.with_suffix(".scores").read_text()))
    assert duckopt.from_json(learner.to_json()).model_ == learner.model_
    unpickled = pickle.loads(path.with_suffix(".pickle").read_bytes())
    assert (unpickled.model_, unpickled.get_params()) == (learner.model_, learner.get_params())


def test_a_pickled_search_and_reward_estimator_of_a_release_open_and_fit_again(penguins):
    saved = pickle.loads((SAVED / "v1" / "others.pickle").read_bytes())
    grid = saved["grid"]
    assert grid.best_params_["minbucket"] == grid.minbucket
    assert grid.score(penguins) > 0.9
    assert (
        grid.fit(penguins, "species", features=["island", "bill_length_mm"]).score(penguins) > 0.9
    )
    assert saved["rewards"].fit_predict(penguins, "island", "year").shape == (344, 3)


JUNK = [None, True, -1, 0, 1, 7, 2**70, 0.5, -1e308, "", "x", "'); DROP TABLE t; --", [], [[]], {}]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 5)):
            yield from places(value[key], (*path, key))


@settings(max_examples=400)
@given(st.sampled_from(MODELS), st.data())
def test_a_damaged_model_is_refused_or_still_works(penguins, path, data):
    model = parent = json.loads(path.read_text())
    *steps, last = data.draw(
        st.sampled_from([p for p in places(model) if p and p[0] != "parameters"])
    )
    for step in steps:
        parent = parent[step]
    parent[last] = data.draw(st.sampled_from(JUNK))
    if data.draw(st.integers(0, 4)) == 0:
        del parent[last]
    try:
        learner = duckopt.from_json(json.dumps(model))
        assert learner.model_.learner in str(learner)
        assert len(learner.predict_table(penguins[:5])) == len(learner.predict(penguins[:5])) == 5
    except DuckoptError:
        pass


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "truncated"),
        ("species,island", "malformed"),
        ('{"format_version": 3}', "format_version is 3"),
        ('{"format_version": 1}', "missing required field"),
        ("[" * 100_000, "not a valid duckopt model"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(DuckoptError, match=f"model.json.*{message}"):
        duckopt.read_json(tmp_path / "model.json")


FAILING_WRITE = """
import resource, signal, sys, duckopt
model = duckopt.read_json(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
model.write_json(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["disk is full", "killed"])
def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, handler):
    path = tmp_path / "model.json"
    path.write_text(before := MODELS[0].read_text() + "\n\n")
    command = [sys.executable, "-B", "-c", FAILING_WRITE, path, handler]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Cannot write" in done.stderr if handler == "SIG_IGN" else done.returncode < 0
    assert path.read_text() == before


def test_scoring_a_saved_model_imports_neither_numba_nor_scikit_learn(tmp_path, penguins_path):
    OptimalTreeClassifier(max_depth=2, cp=0).fit(penguins_path, "species").write_json(
        tmp_path / "m"
    )
    code = (
        "import sys, duckopt; model = duckopt.read_json(sys.argv[1]); print(model);"
        "model.predict(sys.argv[2]); model.to_sql('t');"
        "print({'numba', 'sklearn'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "m", penguins_path], capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == "set()"
