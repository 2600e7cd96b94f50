"""Outliers, large offsets, and rows that come in groups."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import r2_score

from duckopt import DecisionTreeRegressor, GradientBoostingRegressor, RandomForestRegressor


@pytest.fixture
def steps():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 3))
    return x, (x[:, 0] > 0) + 0.5 * (x[:, 1] > 0.5) + 0.05 * random.normal(size=2000)


@pytest.mark.parametrize(
    "learner",
    [
        DecisionTreeRegressor(max_depth=3),
        DecisionTreeRegressor(max_depth=3, criterion="absolute_error"),
        RandomForestRegressor(n_estimators=5, max_depth=3),
        GradientBoostingRegressor(n_estimators=8, learning_rate=1.0),
        GradientBoostingRegressor(n_estimators=20, learning_rate=0.5, loss="absolute_error"),
    ],
    ids=repr,
)
def test_one_huge_target_hides_nothing(steps, learner):
    x, y = steps
    x[:, 2], y[0] = np.arange(len(y)) == 0, 1e11
    assert r2_score(y[1:], learner.fit(x, y).predict(x)[1:]) > 0.98


@pytest.mark.parametrize("offset", [1e3, 1e6, 1e9])
@pytest.mark.parametrize(
    "learner",
    [
        DecisionTreeRegressor(max_depth=2, criterion="poisson"),
        RandomForestRegressor(n_estimators=3, max_depth=2, criterion="poisson"),
        GradientBoostingRegressor(n_estimators=10, learning_rate=0.5, loss="poisson"),
    ],
    ids=repr,
)
def test_the_poisson_loss_sees_past_an_offset(steps, learner, offset):
    x, y = steps
    assert r2_score(y, learner.fit(x, y + offset).predict(x) - offset) > 0.98


@pytest.fixture
def visits():
    """Each patient's five rows share their features and a target that is pure noise."""
    x, y = np.random.default_rng(0).normal(size=(2, 300)).repeat(5, axis=1)
    return pa.table({"patient_id": np.arange(300).repeat(5), "x": x, "y": y})


def test_a_forest_leaves_whole_groups_out(visits):
    forest = RandomForestRegressor(n_estimators=20, oob_score=True)
    assert forest.fit(visits, "y").oob_score_ < 0
    assert forest.fit(visits, "y", features=["x"], groups=False).oob_score_ > 0.9


def test_early_stopping_holds_whole_groups_out(visits):
    boosting = GradientBoostingRegressor(max_depth=6, early_stopping_rounds=5)
    assert boosting.fit(visits, "y").n_estimators_ < 10
    assert boosting.fit(visits, "y", features=["x"], groups=False).n_estimators_ > 50
