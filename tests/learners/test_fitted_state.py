"""What a fitted learner remembers, and what a grid varies."""

import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt import DuckoptError, GridSearch, OptimalTreeClassifier, OptimalTreePolicyMaximizer
from paths import splits_of
from trials import trial

QUICK = {"max_depth": 2, "cp": 0.001, "ls_num_tree_restarts": 3}


@pytest.fixture
def loans():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.random(600), "expo": random.integers(1, 9, 600) ** 2})
    return rows.assign(bad=random.random(600) < rows.x * (rows.expo > 9) * 0.6)


def test_the_weight_column_is_used_wherever_the_data_has_it(loans):
    fitted = OptimalTreeClassifier(**QUICK).fit(loans, "bad", "expo")
    tree, plain = duckopt.from_json(fitted.to_json()), loans.drop(columns="expo")
    is_right = tree.predict(loans) == loans.bad
    assert tree.score(loans) == pytest.approx(np.average(is_right, weights=loans.expo))
    assert tree.score(plain) == tree.score(loans, sample_weight=False) == is_right.mean()
    assert tree.rules(loans) == tree.rules(loans, sample_weight="expo") != tree.rules(plain)
    assert tree.refit_leaves(loans).predict_proba(loans) == pytest.approx(
        fitted.predict_proba(loans)
    )


def test_a_threshold_survives_refitting_and_pruning(loans):
    tree = OptimalTreeClassifier(**QUICK).fit(loans, "bad").set_threshold(0.2)
    for edit in (lambda: tree.refit_leaves(loans[:300]), lambda: tree.prune(cp=0.03)):
        edit()
        assert (tree.predict(loans) == (tree.predict_proba(loans)[:, 1] >= 0.2)).all()
        assert tree.predict(loans).any()


def test_a_refit_enforces_no_leaf_minimum():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2))
    times = random.exponential(np.exp(x[:, 0]))
    tree = duckopt.OptimalTreeSurvivalLearner(**QUICK, death_minbucket=5, minbucket=50)
    splits = splits_of(tree.fit(x, np.ones(400, bool), times))
    assert splits_of(tree.refit_leaves(x[:40], np.arange(40) < 4, times[:40])) == splits


@pytest.mark.parametrize(
    "point", [{"reward_method": "direct_method"}, {"estimation_share": 0.4}, {"random_state": 3}]
)
def test_a_policys_parameters_act_in_a_grid_as_in_a_plain_fit(point):
    arguments = {"data": trial(200), "rewards": "health", "treatments": "given"}
    grid = GridSearch(OptimalTreePolicyMaximizer(**QUICK), **{k: [v] for k, v in point.items()})
    plain = OptimalTreePolicyMaximizer(**QUICK, **point).fit(**arguments)
    assert grid.fit(**arguments, validation=0.3).to_json() == plain.to_json()


def test_a_grid_validates_the_refitted_leaves():
    x = np.random.default_rng(0).random((300, 1))
    grid = GridSearch(duckopt.OptimalTreeRegressor(**QUICK), refit_learner=[None, "lasso"])
    assert grid.fit(x, 3 * x[:, 0], validation=0.3).best_params_["refit_learner"] == "lasso"


def test_estimating_rewards_keeps_to_the_time_limit():
    policy = OptimalTreePolicyMaximizer(**QUICK, time_limit=1e-3)
    assert policy.fit(trial(300), "health", treatments="given").status_ == "time_limit"


def test_limits_are_reached_and_not_passed():
    random, policy = np.random.default_rng(0), OptimalTreePolicyMaximizer(**QUICK)
    with pytest.raises(DuckoptError, match="1,000 targets or rewards"):
        policy.fit(random.random((20, 2)), random.random((20, 1001)))
    with pytest.raises(DuckoptError, match="10,000 points"):
        GridSearch(OptimalTreeClassifier(), minbucket=range(1, 10**9)).fit([[0], [1]], [0, 1])


def test_frames_made_from_arrays_keep_all_their_features():
    x = np.random.default_rng(0).random((50, 2))
    tree = duckopt.OptimalTreeMultiRegressor(**QUICK).fit(pd.DataFrame(x), pd.DataFrame(2 * x))
    assert tree.n_features_in_ == len(tree.model_.features) == 2


@pytest.mark.parametrize("kind", [OptimalTreeClassifier, duckopt.DecisionTreeClassifier])
def test_a_negative_zero_is_the_label_zero(kind):
    x, y = [[0], [1], [2], [3]] * 5, np.array([-0.0, 0.0, 1.0, 1.0] * 5)
    tree = kind(max_depth=1).fit(x, y)
    assert tree.predict_table(x).column_names[-3:-1] == ["proba_0.0", "proba_1.0"]
    assert tree.score(x, y) == 1
