"""`max_leaf_nodes`: the search against brute force, best-first CART and pruning."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import naive
from duckopt import OptimalTreeClassifier, OptimalTreeRegressor
from duckopt.fit.finalize.pruning import objective, prune

CRITERIA = ["gini", "misclassification", "entropy", "mse"]


def learner(criterion="mse", **parameters):
    kind = OptimalTreeRegressor if criterion == "mse" else OptimalTreeClassifier
    defaults = {"cp": 0, "max_depth": 8, "ls_num_tree_restarts": 10}
    return kind(criterion=criterion, **defaults | parameters)


@pytest.fixture(scope="module")
def smooth():
    random = np.random.default_rng(0)
    x = random.random((600, 4), np.float32)
    return x, np.exp(3 * x[:, 0] * x[:, 1]) + 3 * x[:, 2] + random.normal(size=600)


@pytest.mark.parametrize("seed", range(32))
def test_tiny_tables_reach_the_brute_force_optimum(seed):
    random = np.random.default_rng(seed)
    criterion, cp, minbucket = CRITERIA[seed % 4], 0.03 * (seed % 3 == 0), 1 + 2 * (seed % 5 == 0)
    depth, budget = int(random.integers(3, 5)), int(random.integers(2, 8))
    columns = {
        "a": random.integers(0, 4, 24).tolist(),
        "b": random.choice([0, 1, np.nan], 24).tolist(),
        "c": random.choice(list("pqr"), 24).tolist(),
    }
    y, weights = random.integers(0, 3, 24), random.choice([1.0, 2.5], 24)
    limits = {"max_depth": depth, "max_leaf_nodes": budget, "minbucket": minbucket}
    tree = learner(criterion, cp=cp, ls_num_tree_restarts=300, **limits)
    tree.fit(pa.table(columns), y, weights)
    best = naive.best_objective(
        columns.values(), y, weights, criterion, depth, cp, minbucket, max_leaves=budget
    )
    assert tree.get_n_leaves() <= budget
    assert tree.objective_ == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("budget", [2, 3, 7, 40])
def test_the_greedy_tree_is_that_of_best_first_cart(smooth, budget):
    x, y = smooth
    ours = learner(max_leaf_nodes=budget, localsearch=False).fit(x, y)
    cart = DecisionTreeRegressor(max_depth=8, max_leaf_nodes=budget).fit(x, y)
    assert ours.predict(x) == pytest.approx(cart.predict(x))


@pytest.mark.parametrize("budget", [6, 12])
def test_the_search_beats_cart_and_pruning_a_larger_optimal_tree(smooth, budget):
    x, y = smooth
    tree = learner(max_leaf_nodes=budget).fit(x, y)
    larger = learner(max_depth=5).fit(x, y).model_.trees[0]
    assert tree.get_n_leaves() == budget
    assert tree.objective_ < objective(prune(larger, 0, max_leaves=budget), 0)
    assert tree.score(x, y) > DecisionTreeRegressor(max_leaf_nodes=budget).fit(x, y).score(x, y)


def test_splits_go_to_an_interaction_that_no_single_split_shows():
    x = np.random.default_rng(0).random((800, 4))
    y = np.where(x[:, 0] < 0.5, 2, (x[:, 1] > 0.5) ^ (x[:, 2] > 0.5))
    assert learner("gini", max_leaf_nodes=5).fit(x, y).score(x, y) == 1
    assert DecisionTreeClassifier(max_leaf_nodes=5, random_state=0).fit(x, y).score(x, y) < 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"minbucket": 60},
        {"root_feature": 3},
        {"monotonic_cst": {0: 1, 1: 1, 3: -1}},
        {"hyperplane_config": {"sparsity": 2}},
        {"regression_features": [2]},
        {"criterion": "hinge"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_budget_holds_with_each_option_and_any_threads(smooth, options):
    # A fit raises if its tree breaks a constraint.
    def fit(**more):
        parameters = {"cp": 0, "max_depth": 6, "max_leaf_nodes": 6, "ls_num_tree_restarts": 10}
        return OptimalTreeRegressor(**parameters | options | more).fit(*smooth)

    tree = fit(n_jobs=1)
    assert tree.get_n_leaves() == 6
    assert tree.to_json() == fit(n_jobs=3).to_json()
    assert tree.objective_ < fit(localsearch=False).objective_
    assert tree.objective_ < fit(max_depth=2).objective_


def test_a_budget_that_the_depth_already_keeps_changes_nothing(smooth):
    trees = [learner(max_depth=3, max_leaf_nodes=n).fit(*smooth).model_.trees for n in (None, 8)]
    assert trees[0] == trees[1]


def test_a_warm_start_from_a_larger_tree_keeps_to_the_budget(smooth):
    larger = learner(max_depth=4).fit(*smooth)
    assert learner(max_leaf_nodes=5, warm_start=larger).fit(*smooth).get_n_leaves() == 5
