"""Hyperplanes and linear leaves whose moments, histograms and losses another engine sums."""

import numpy as np
import pyarrow as pa
import pytest

import duckopt

pytest_plugins = ["servers"]


@pytest.mark.parametrize("name", ["postgres", "spark"])
def test_a_sampled_fit_reports_the_loss_of_all_rows(request, name):
    a, b, c = np.random.default_rng(0).normal(size=(3, 3000))
    amount = np.where(a + b > 0, 2, -3) * c
    features = {"a": a, "b": b, "c": np.where(np.arange(3000) % 97, c, np.nan)}
    rows = pa.table(features | {"amount": amount, "y": amount > 0})
    table = request.getfixturevalue(f"{name}_engine").table(rows)
    shared = {"max_depth": 1, "cp": 0, "max_cells": 800, "ls_num_tree_restarts": 20}
    shared |= {"hyperplane_config": {"sparsity": 2}, "regression_features": ["c"]}

    tree = duckopt.OptimalTreeRegressor(regression_lambda=0, **shared)
    tree.fit(table, "amount", features=list(features))
    assert tree.objective_ == pytest.approx(1 - tree.score(rows, "amount"))
    assert tree.objective_ < 0.05

    tree = duckopt.OptimalTreeClassifier(**shared).fit(table, "y", features=list(features))
    share, errors = np.mean(amount > 0), tree.predict_proba(rows)[:, 1] - (amount > 0)
    assert tree.objective_ == pytest.approx(np.mean(errors**2) / (share * (1 - share)))
    assert tree.objective_ < 0.3
