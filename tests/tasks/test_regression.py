"""Targets with an outlier or a large offset."""

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance

from duckopt import DecisionTreeRegressor, OptimalTreeMultiRegressor, OptimalTreeRegressor
from duckopt.tasks.statistics import tweedie_deviance

QUICK = {"max_depth": 2, "cp": 0, "ls_num_tree_restarts": 5}


@pytest.fixture
def steps():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 3))
    return x, (x[:, 0] > 0) + 0.5 * (x[:, 1] > 0.5) + 0.05 * random.normal(size=2000)


@pytest.mark.parametrize("outliers", [[99_999], [-1e9], [1e9, 1e5, -1e7], [1e6] * 40])
@pytest.mark.parametrize("kind", [OptimalTreeRegressor, OptimalTreeMultiRegressor])
def test_outliers_do_not_move_a_hinge_tree(steps, kind, outliers):
    x, y = steps
    y[: len(outliers)] = outliers
    tree = kind(**QUICK, criterion="hinge", minbucket=100).fit(x, y)
    assert np.abs(tree.predict(x) - y)[len(outliers) :].mean() < 0.045


def test_cart_splits_the_other_rows_once_it_has_set_an_outlier_apart(steps):
    x, y = steps
    x[:, 2], y[0] = np.arange(2000) == 0, 1e11
    tree = DecisionTreeRegressor(max_depth=3).fit(x, y)
    assert tree.score(x[1:], y[1:]) > 0.99


@pytest.mark.parametrize("power", [1, 1.5, 2])
@pytest.mark.parametrize("offset", [1e3, 1e5, 1e9])
def test_an_offset_hides_nothing_from_the_tweedie_deviance(steps, power, offset):
    x, y = steps
    tree = OptimalTreeRegressor(**QUICK, criterion="tweedie", tweedie_variance_power=power)
    unexplained = 1 - tree.fit(x, y + offset).score(x, y + offset)
    assert unexplained < 0.009
    assert tree.objective_ == pytest.approx(unexplained, rel=1e-3)
    assert 1 - tree.score(x, y + offset, criterion="tweedie") == pytest.approx(
        unexplained, rel=1e-3
    )


@pytest.mark.parametrize("power", [1, 1.3, 2])
@pytest.mark.parametrize("mean", [0.5, 2.0001, 2.001])
def test_the_deviance_is_scikit_learns(power, mean):
    [deviance] = tweedie_deviance(np.array([2.0]), np.array([mean]), power)
    assert deviance == pytest.approx(mean_tweedie_deviance([2.0], [mean], power=power), rel=1e-5)
