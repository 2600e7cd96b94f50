"""Time limits, Ctrl-C, progress and threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from duckopt import OptimalTreeClassifier

# Far more work than any test could wait for.
ENDLESS = {"max_depth": 6, "ls_num_tree_restarts": 20_000}


@pytest.fixture(scope="module")
def random_labels():
    OptimalTreeClassifier(max_depth=2).fit(np.eye(9), np.arange(9) % 2)
    random = np.random.default_rng(0)
    columns = {f"x{index}": random.random(5000) for index in range(30)}
    return pa.table(columns | {"y": random.integers(0, 2, 5000)})


@pytest.mark.parametrize(("cp", "seconds"), [(0, 0.5), (0, 1e-6), (None, 0.5)])
def test_a_time_limit_ends_the_fit_with_a_usable_tree(random_labels, cp, seconds):
    tree = OptimalTreeClassifier(**ENDLESS, cp=cp, time_limit=seconds).fit(random_labels, "y")
    assert tree.status_ == "time_limit"
    assert tree.score(random_labels) > (0.55 if cp == 0 else 0.5)


def test_a_time_limit_that_is_not_reached_changes_nothing(penguins):
    trees = [
        OptimalTreeClassifier(max_depth=2, time_limit=t).fit(penguins, "sex") for t in (None, 600)
    ]
    assert trees[0].model_.trees == trees[1].model_.trees
    assert trees[1].status_ == "local_optimum"


def test_ctrl_c_stops_the_fit_and_leaves_nothing_behind(con, random_labels):
    con.from_arrow(random_labels).create("t")
    # A process that a shell started in the background inherits SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        OptimalTreeClassifier(**ENDLESS, cp=0).fit(con.table("t"), "y")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("duckopt")]
    assert con.sql("SELECT name FROM (SHOW ALL TABLES)").fetchall() == [("t",)]


@pytest.mark.parametrize("show_progress", [True, False, None])
def test_a_progress_bar_shows_when_asked_for(penguins, capsys, show_progress):
    OptimalTreeClassifier(max_depth=2, show_progress=show_progress).fit(penguins, "sex")
    assert ("trees" in capsys.readouterr().err) == bool(show_progress)


def test_fits_from_several_threads_are_those_of_one(penguins):
    def fit(target):
        tree = OptimalTreeClassifier(max_depth=3, ls_num_tree_restarts=10).fit(penguins, target)
        return tree.to_json(), tree.predict(penguins).tolist()

    targets = ["species", "sex", "island", "year"] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit, targets)) == [fit(target) for target in targets]
