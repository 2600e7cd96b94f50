"""Hierarchical shrinkage."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import duckopt
from duckopt import OptimalTreeClassifier, OptimalTreeRegressor


def steps(size=600, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.random((size, 2)).round(2), columns=["a", "b"])
    return frame.assign(y=frame.a + frame.b + random.normal(size=size))


def by_definition(tree, strength):
    """Each node's shrunk first score, from its observed one."""
    observed = [node.details["observed"][0] for node in tree.nodes]
    values = list(observed)
    for index, _ in tree.splits():
        kept = tree.nodes[index].n_rows / (tree.nodes[index].n_rows + strength)
        for child in tree.children(index):
            values[child] = values[index] + kept * (observed[child] - observed[index])
    return values


def test_predictions_follow_the_definition_through_refit_and_prune():
    frame = steps()
    plain = OptimalTreeRegressor(max_depth=3, cp=0).fit(frame, "y")
    learner = OptimalTreeRegressor(max_depth=3, cp=0, shrinkage=50).fit(frame, "y")
    observed = [node.details["observed"] for node in learner.model_.trees[0].nodes]
    assert observed == [node.scores for node in plain.model_.trees[0].nodes]
    assert learner.objective_ == plain.objective_
    assert learner.predict(frame).mean() == pytest.approx(frame.y.mean())
    for edit in (
        lambda: learner,
        lambda: learner.refit_leaves(steps(seed=1)),
        lambda: learner.prune(max_depth=2),
    ):
        tree = edit().model_.trees[0]
        assert [node.scores[0] for node in tree.nodes] == pytest.approx(by_definition(tree, 50))


def test_a_refit_keeps_the_tuned_shrinkage_after_saving():
    fitted = OptimalTreeRegressor(ls_num_tree_restarts=10).fit(steps(), "y")
    refitted = duckopt.from_json(fitted.to_json()).refit_leaves(steps())
    assert refitted.shrinkage_ == fitted.shrinkage_ > 0
    assert refitted.predict(steps()) == pytest.approx(fitted.predict(steps()))


def test_the_predicted_class_follows_the_shrunk_probabilities():
    x, y = np.arange(100)[:, None], np.arange(100) >= 90
    tree = OptimalTreeClassifier(max_depth=1, cp=0, shrinkage=300).fit(x, y)
    assert tree.predict_proba(x)[-1] == pytest.approx([0.675, 0.325])
    assert not tree.predict(x).any()


@pytest.mark.parametrize("criterion", ["gini", "poisson"])
def test_a_tuned_leaf_without_an_event_predicts_some(criterion):
    frame = steps().eval("y = (y > 1.3) * (a > 0.4) * (b > 0.3) * 1")
    learner = OptimalTreeClassifier if criterion == "gini" else OptimalTreeRegressor
    tree = learner(criterion=criterion, ls_num_tree_restarts=10).fit(frame, "y")
    nodes = tree.model_.trees[0].nodes
    assert min(node.details["observed"][-1] for node in nodes) == 0
    assert min(node.scores[-1] for node in nodes) > 0


@pytest.mark.parametrize("seed", range(4))
def test_monotonic_constraints_hold(seed):
    parameters = {"monotonic_cst": {"a": 1, "b": 1}, "ls_num_tree_restarts": 5}
    tree = OptimalTreeRegressor(max_depth=4, cp=0, shrinkage=200, **parameters)
    a, b = np.mgrid[0:1:30j, 0:1:30j]
    grid = tree.fit(steps(seed=seed), "y").predict(pd.DataFrame({"a": a.ravel(), "b": b.ravel()}))
    unshrunk = clone(tree).set_params(shrinkage=0).fit(steps(seed=seed), "y")
    assert tree.get_n_leaves() == unshrunk.get_n_leaves()
    assert min(np.diff(grid.reshape(30, 30), axis=axis).min() for axis in (0, 1)) > -1e-9


def test_survival_curves_are_drawn_together_too():
    frame = steps().eval("y = exp(2 * y)").assign(died=True)
    plain, shrunk = (
        duckopt.OptimalTreeSurvivalLearner(max_depth=1, cp=0, shrinkage=strength)
        .fit(frame, "died", "y")
        .model_.trees[0]
        for strength in (0, 600)
    )
    halfway = (np.array(plain.nodes[0].scores) + plain.nodes[1].scores) / 2
    assert shrunk.nodes[1].scores == pytest.approx(halfway)
