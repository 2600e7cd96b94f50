"""Thresholds placed on all rows, within a window around the sample's."""

import numpy as np
import pandas as pd
import pytest

from duckopt import OptimalTreeClassifier
from duckopt.fit.all_rows import windows
from duckopt.fit.runner import Runner
from duckopt.fit.settings import FeatureRule, Settings
from duckopt.io.inputs import open_inputs
from duckopt.model.splits import Threshold
from duckopt.model.tree import Node, Tree
from duckopt.pushdown.aggregation import aggregate
from duckopt.pushdown.training_data import profile
from paths import splits_of


def step(at, noise):
    x, draws = np.random.default_rng(0).random((2, 300_000))
    return pd.DataFrame({"x": x, "y": (x < at) != (draws < noise)})


@pytest.mark.parametrize(("noise", "n_passes"), [(0.0, 2), (0.2, 1)])
def test_thresholds_get_a_second_pass_only_if_it_can_matter(monkeypatch, noise, n_passes):
    passes, count = [], windows._count
    monkeypatch.setattr(windows, "_count", lambda *a: passes.append(a) or count(*a))
    tree = OptimalTreeClassifier(max_depth=1, max_cells=20_000, cp=0)
    tree.fit(step(0.4321987, noise), "y")
    assert len(passes) == n_passes
    assert splits_of(tree)[0].value == pytest.approx(0.4321987, abs=1e-4)


@pytest.mark.parametrize("start", [0.48, 0.52])
def test_a_threshold_is_followed_past_the_end_of_its_window(start):
    tree = Tree((Node(Threshold(0, start, False), 2), Node(), Node()))
    with open_inputs(step(0.5, 0.2), {"y": "y"}) as inputs, Runner() as runner:
        training = profile(inputs, None)
        task = OptimalTreeClassifier()._task(training.rows)
        cells = aggregate(training, task, 50_000)
        refiner = windows.ThresholdRefiner(training, task, cells, Settings((FeatureRule(),)))
        moved = refiner.refine(tree, runner)
    assert moved.nodes[0].split.value == pytest.approx(0.5, abs=2e-4)
