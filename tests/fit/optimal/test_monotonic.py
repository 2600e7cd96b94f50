"""Monotonic constraints."""

import itertools

import numpy as np
import pandas as pd
import pytest

from duckopt import DuckoptError, OptimalTreeClassifier, OptimalTreeRegressor


def test_a_dip_is_levelled():
    x = np.arange(1, 5)[:, None]
    tree = OptimalTreeRegressor(max_depth=2, cp=0, monotonic_cst={"x0": 1}).fit(x, [1, 3, 2, 4])
    assert tree.predict(x).tolist() == [1, 2.5, 2.5, 4]


def test_leaves_that_no_row_can_pass_between_need_no_order():
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    for y in ([0, 2, 1, 3], [0, 1, 2, 3]):
        tree = OptimalTreeRegressor(
            max_depth=2, cp=0, monotonic_cst={"x0": 1, "x1": 1}, root_feature=0
        )
        assert tree.fit(x, y).predict(x).tolist() == y


def noisy_table(seed, size):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        random.integers(0, 12, (size, 3)), columns=["up", "down", "free"], dtype=float
    )
    frame["kind"] = random.choice(list("abc"), size)
    signal = frame.up - frame.down * (frame.kind == "a") + 3 * np.sin(frame.free * frame.up / 8)
    frame.loc[random.random(size) < 0.1 * (seed % 2), ["down"]] = np.nan
    return frame, signal + random.normal(0, 4, size)


def assert_monotonic(predict):
    values = [*np.arange(-0.75, 12, 0.5), np.nan]
    rows = itertools.product(values, values, values, ["a", "b", "c", "new"])
    grid = pd.DataFrame(rows, columns=["up", "down", "free", "kind"])
    surface = predict(grid).reshape(len(values), len(values), -1)
    assert np.diff(surface[:-1], axis=0).min() >= -1e-9
    assert np.diff(surface[:, :-1], axis=1).max() <= 1e-9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"max_cells": 150}, {"localsearch": False}])
def test_no_prediction_moves_the_wrong_way_anywhere(seed, options):
    frame, y = noisy_table(seed, 400)
    shared = {
        "max_depth": 5,
        "cp": 0,
        "monotonic_cst": {"up": 1, "down": -1},
        "ls_num_tree_restarts": 10,
    }
    tree = OptimalTreeRegressor(**shared, **options).fit(frame, y)
    assert tree.get_n_leaves() > (2 if options else 12)
    assert_monotonic(tree.predict)
    classifier = OptimalTreeClassifier(**shared, **options).fit(frame, y > 3)
    assert_monotonic(lambda grid: classifier.predict_proba(grid)[:, 1])


def test_the_constrained_search_beats_constrained_cart():
    from sklearn.tree import DecisionTreeRegressor

    frame, y = noisy_table(0, 2000)
    x = frame[["up", "down", "free"]]
    ours = OptimalTreeRegressor(max_depth=4, cp=0, monotonic_cst={"up": 1, "down": -1}).fit(x, y)
    cart = DecisionTreeRegressor(max_depth=4, monotonic_cst=[1, -1, 0]).fit(x, y)
    assert ours.score(x, y) > cart.score(x, y)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [({"island": 1}, "no order"), ({"year": 1}, "one number"), ({"year": 2}, "1, -1")],
)
def test_a_constraint_that_cannot_apply_is_refused(penguins, constraint, message):
    with pytest.raises(DuckoptError, match=message):
        OptimalTreeClassifier(monotonic_cst=constraint).fit(penguins, "species")
