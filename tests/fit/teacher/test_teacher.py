"""Splits chosen on a teacher's predictions, on simulations whose truth is known."""

import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt import DuckoptError, OptimalTreeClassifier, OptimalTreeRegressor
from duckopt.fit.teacher.soft_labels import _sparse

TAUGHT = {"teacher": True, "max_depth": 4, "cp": 0.002, "ls_num_tree_restarts": 10}


def smooth(size=400, seed=0):
    """Features, and an additive score of three of them."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(size, 5)).round(2), columns=list("abcde"))
    frame["kind"] = random.choice(list("pqr"), size)
    return frame, (frame.a - 0.6 * frame.b + 0.8 * (frame.kind == "q")).to_numpy() * 0.7


def labelled(task, size=400):
    """A learner's class, the arguments of its fit, and its error against the truth on new rows."""
    (frame, score), (new, truth), random = smooth(size), smooth(3000, 1), np.random.default_rng(2)
    if task == "classes":
        y = random.logistic(size=size) < score
        return (
            OptimalTreeClassifier,
            (frame, y),
            lambda tree: np.var(tree.predict_proba(new)[:, 1] - 1 / (1 + np.exp(-truth))),
        )
    if task == "survival":
        death, end = random.exponential(np.exp(-score)), random.exponential(2, size)
        return (
            duckopt.OptimalTreeSurvivalLearner,
            (frame, death < end, np.minimum(death, end)),
            lambda tree: -np.corrcoef(tree.predict_hazard(new), np.exp(truth))[0, 1],
        )
    if task == "counts":
        return (
            lambda **own: OptimalTreeRegressor(criterion="poisson", **own),
            (frame, random.poisson(0.3 * np.exp(score))),
            lambda tree: np.var(tree.predict(new) - 0.3 * np.exp(truth)),
        )
    y = score + 2 * random.normal(size=size)
    return OptimalTreeRegressor, (frame, y), lambda tree: np.var(tree.predict(new) - truth)


@pytest.mark.parametrize("task", ["classes", "amounts", "counts", "survival"])
def test_a_taught_tree_is_nearer_the_truth_and_counts_real_rows(task):
    learner, arguments, error = labelled(task)
    shared = TAUGHT | {"max_leaf_nodes": 8, "minbucket": 10}
    taught, plain = (learner(**shared | {"teacher": on}).fit(*arguments) for on in (True, False))
    assert error(taught) < error(plain)
    tree = taught.model_.trees[0]
    counts = np.bincount(taught.apply(arguments[0]), minlength=len(tree.nodes))
    assert [tree.nodes[leaf].n_rows for leaf in tree.leaves()] == counts[tree.leaves()].tolist()
    assert counts[tree.leaves()].min() >= 10
    assert "teacher" in str(taught)
    assert "teacher" not in str(plain)


def test_the_objective_is_that_of_the_real_labels_and_nothing_is_proved():
    _, (frame, y), _ = labelled("amounts")
    tree = OptimalTreeRegressor(**TAUGHT | {"max_depth": 1}).fit(frame, y)
    assert tree.objective_ == pytest.approx(np.var(y - tree.predict(frame)) / np.var(y) + 0.002)
    assert tree.status_ == "local_optimum"


def test_validation_takes_the_teacher_for_a_smooth_target_and_the_labels_for_a_rule():
    learner, (frame, y), _ = labelled("classes")
    assert "teacher" in str(learner(ls_num_tree_restarts=10).fit(frame, y))
    exact = learner(ls_num_tree_restarts=10).fit(frame, (frame.a > 0) ^ (frame.b > 0))
    assert "teacher" not in str(exact)
    assert (exact.get_n_leaves(), exact.shrinkage_) == (4, 0)


def test_with_cp_given_auto_is_off():
    learner, arguments, _ = labelled("classes")
    auto, off = (
        learner(max_depth=2, cp=0.01, **own).fit(*arguments).model_.trees
        for own in ({}, {"teacher": False, "shrinkage": 0})
    )
    assert auto == off


def test_threads_and_the_order_of_rows_change_nothing():
    learner, (frame, y), _ = labelled("classes", 200)
    first = learner(ls_num_tree_restarts=10, n_jobs=1).fit(frame, y)
    second = learner(ls_num_tree_restarts=10, n_jobs=3).fit(frame[::-1], y[::-1])
    assert "teacher" in str(first)
    assert first.model_.trees == second.model_.trees


def test_constraints_hyperplanes_weights_and_samples_hold_under_a_teacher():
    _, (frame, y), _ = labelled("amounts")
    rules = {"monotonic_cst": {"a": 1}, "root_feature": "b", "weighted_minbucket": 40}
    tree = OptimalTreeRegressor(**TAUGHT, **rules, shrinkage=30, max_cells=300)
    tree.fit(frame, y, 1 + np.arange(400) % 3)
    assert tree.model_.trees[0].nodes[0].split.feature == 1
    assert min(node.weight for node in tree.model_.trees[0].nodes) >= 40
    assert (tree.predict(frame.assign(a=frame.a + 0.5)) >= tree.predict(frame)).all()
    oblique = OptimalTreeRegressor(**TAUGHT | {"max_depth": 1}, hyperplane_config={"sparsity": 2})
    assert oblique.fit(frame.drop(columns="kind"), y).model_.used_features() == [0, 1]


def test_several_targets_share_the_teachers_splits():
    frame, score = smooth()
    frame = frame.assign(y=score > 0, z=np.digitize(frame.c, [-1, -0.3, 0.3, 1]))
    tree = duckopt.OptimalTreeMultiClassifier(**TAUGHT, shrinkage=1).fit(frame, ["y", "z"])
    assert {0, 2} <= set(tree.model_.used_features())
    assert tree.score(frame) > 0.8


def test_a_constant_target_leaves_nothing_to_teach():
    frame, _ = smooth(40)
    for learner in (OptimalTreeClassifier, OptimalTreeRegressor):
        assert learner(teacher=True).fit(frame, np.ones(40, int)).get_n_leaves() == 1


def test_dropping_the_least_likely_classes_biases_no_sum():
    sums = np.tile(np.array([[0.4], [0.05], [0.3], [0.1], [0.15]]), 20_000)
    positions, values = _sparse(sums, 0)
    means = np.bincount(positions.ravel(), values.ravel()) / 20_000
    assert means == pytest.approx(sums[:, 0], abs=0.004)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"teacher": True, "criterion": "hinge"}, "teacher=True cannot be used with the criterion"),
        ({"teacher": True, "regression_features": ["a"]}, "with regression_features"),
        ({"teacher": True, "prove": True}, "with prove"),
        ({"shrinkage": 5, "refit_learner": "lasso"}, "with refit_learner"),
        ({"teacher": "yes"}, "true or false, or 'auto'"),
        ({"shrinkage": -1}, "shrinkage must be"),
    ],
)
def test_what_cannot_apply_is_refused(parameters, message):
    with pytest.raises(DuckoptError, match=message):
        OptimalTreeRegressor(**parameters).fit(*smooth(50))
