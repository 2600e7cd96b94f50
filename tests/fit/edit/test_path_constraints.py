"""`fixed_splits`, `interaction_cst`, and `cut_points` with a warm start."""

import numpy as np
import pytest

import duckopt
import naive
from duckopt import DuckoptError
from duckopt.model.splits import Subset, features_of
from paths import splits_of

TOP = {
    "feature": "proxy",
    "threshold": 700,
    "lower": {"feature": "income"},
    "upper": {"feature": "job", "levels": ["owner"]},
}
GROUPS = [["score", "income"], ["job", "income"]]
OPTIONS = [
    {},
    {"cp": 0.5},
    {"cp": None, "max_depth": None},
    {"max_leaf_nodes": 5, "max_depth": 6},
    {"localsearch": False},
    {"monotonic_cst": {"score": -1, "proxy": -1}, "minbucket": 20},
    {"hyperplane_config": {"sparsity": 2}},
    {"regression_features": ["score"]},
    {"max_cells": 400, "cp": None},
    {"teacher": True},
    {"ls_scan_reverse_split": True, "criterion": "misclassification"},
]


def fit(loans, **options):
    parameters = {"max_depth": 3, "cp": 0.002, "ls_num_tree_restarts": 5} | options
    return duckopt.OptimalTreeClassifier(**parameters).fit(loans, "bad")


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fixed_splits_are_the_top_of_the_tree(loans, options):
    tree = fit(loans, fixed_splits=TOP, **options)
    nodes = tree.model_.trees[0].nodes
    assert (nodes[0].split.feature, nodes[0].split.value, nodes[1].split.feature) == (3, 700, 1)
    assert nodes[nodes[0].upper].split == Subset(2, ("owner",), True)
    assert tree.prune(cp=1).get_n_leaves() == 4


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_path_keeps_to_one_group(loans, options):
    [tree] = fit(loans, interaction_cst=GROUPS, **options).model_.trees
    for path in tree.paths():
        used = {one for index, _ in path for one in features_of(tree.nodes[index].split)}
        assert any(used <= group for group in ({0, 1}, {1, 2}, {3}))
    assert tree.depth() > 1 or options == {"cp": 0.5}


def small_table(seed):
    random = np.random.default_rng(seed)
    x = random.integers(0, 5, (60, 3)).astype(float)
    x[random.random(60) < 0.2, 0] = np.nan
    return x, random.normal(size=60) + (x[:, 1] > 2) * x[:, 2]


def best_loss(x, y, depth):
    """By brute force."""
    ones = np.ones(len(y))
    return naive.best_objective(x.T.tolist(), y, ones, "mse", depth) * naive.leaf_loss(
        "mse", y, ones
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_search_below_a_fixed_feature_reaches_the_brute_force_optimum(seed):
    x, y = small_table(seed)
    tree = duckopt.OptimalTreeRegressor(max_depth=3, cp=0, fixed_splits={"feature": 1}, n_jobs=1)
    best = min(
        best_loss(x[upper], y[upper], 2) + best_loss(x[~upper], y[~upper], 2)
        for upper in (x[:, 1] > cut for cut in range(4))
    )
    assert ((tree.fit(x, y).predict(x) - y) ** 2).sum() == pytest.approx(best)
    assert tree.to_json() == tree.with_params(n_jobs=3).fit(x, y).to_json()


@pytest.mark.parametrize("seed", range(4))
def test_the_search_within_groups_reaches_the_brute_force_optimum(seed):
    x, y = small_table(seed)
    tree = duckopt.OptimalTreeRegressor(max_depth=3, cp=0, interaction_cst=[[0, 2]]).fit(x, y)
    best = min(best_loss(x[:, group], y, 3) for group in ([0, 2], [1]))
    assert ((tree.predict(x) - y) ** 2).sum() == pytest.approx(best)


@pytest.mark.parametrize("side", [0, 1])
def test_missing_values_go_to_the_better_side_of_a_fixed_threshold(side):
    x, y = np.array([[1], [2], [3], [4], [np.nan]]), np.array([0, 0, 1, 1, side])
    tree = duckopt.OptimalTreeClassifier(
        max_depth=1, cp=0, fixed_splits={"feature": 0, "threshold": 2}
    )
    assert tree.fit(x, y).score(x, y) == 1


def test_a_warm_start_takes_on_new_constraints(loans):
    old = fit(loans)
    assert splits_of(fit(loans, warm_start=old, fixed_splits=TOP))[0].value == 700
    [tree] = fit(loans, warm_start=old, interaction_cst="no_interactions").model_.trees
    assert len({split.feature for _, split in tree.splits()}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed_splits": TOP, "max_depth": 1}, "fixed_splits.*max_depth"),
        ({"fixed_splits": TOP, "max_leaf_nodes": 3}, "fixed_splits.*max_leaf_nodes"),
        ({"fixed_splits": TOP, "minbucket": 400}, "fixed_splits"),
        ({"fixed_splits": TOP, "root_feature": "job"}, "root_feature"),
        ({"fixed_splits": TOP, "monotonic_cst": {"proxy": 1}}, "fixed_splits.*monotonic_cst"),
        ({"fixed_splits": TOP, "interaction_cst": GROUPS}, "interaction_cst"),
        ({"fixed_splits": TOP, "cut_points": {"proxy": [650]}}, "cut_points forbids"),
        ({"fixed_splits": TOP, "split_features": ["job"]}, "left out"),
        ({"fixed_splits": TOP, "prove": True}, "prove cannot"),
        ({"fixed_splits": {"feature": "score", "threshold": 900}}, "rows on both sides"),
        ({"fixed_splits": {"feature": "score", "treshold": 600}}, "threshold"),
        ({"fixed_splits": {"feature": "score", "lower": 3}}, "Each split"),
        ({"interaction_cst": [["scor"]]}, "score"),
    ],
)
def test_constraints_that_cannot_be_met_are_named(loans, options, message):
    with pytest.raises(DuckoptError, match=message):
        fit(loans, **options)


def test_a_warm_start_moves_each_threshold_to_the_nearest_cut_point(loans):
    old = fit(loans, split_features=["score", "income", "job"], minbucket=80)
    cuts = {"score": list(range(500, 800, 10)), "income": list(range(20, 80, 2))}
    new = fit(loans, warm_start=old, cut_points=cuts, warm_start_penalty=0.05)
    for before, after in zip(splits_of(old), splits_of(new), strict=True):
        if hasattr(before, "value"):
            allowed = cuts[loans.column_names[before.feature]]
            assert after.value == min(allowed, key=lambda cut: abs(cut - before.value))
        else:
            assert after == before
