"""Rows of one group stay together."""

import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt import DuckoptError, GridSearch, OptimalTreeClassifier
from duckopt.io.inputs import open_inputs
from duckopt.pushdown.holdouts import divide
from duckopt.pushdown.training_data import profile


def visits(n_patients=150, seed=0):
    """Five nearly equal rows per patient, whose label is pure noise."""
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(n_patients), 5)
    values = random.normal(size=(n_patients, 3))[patient] + random.normal(
        0, 0.01, (len(patient), 3)
    )
    rows = pd.DataFrame(values, columns=["a", "b", "c"])
    return rows.assign(patient_id=patient, y=random.integers(0, 2, n_patients)[patient])


@pytest.mark.parametrize(
    ("n_groups", "n_folds"), [(2, 5), (3, 3), (7, None), (150, 5), (900, None)]
)
def test_no_group_lies_on_both_sides_of_a_fold(n_groups, n_folds):
    with open_inputs(visits(n_groups), {"y": "y", "groups": "patient_id"}) as inputs:
        folds = divide(profile(inputs, None), n_folds, None, True, 0)
        sides = [
            [set(one.rows.fetch(one.rows.table)["patient_id"].to_pylist()) for one in fold]
            for fold in folds
        ]
    assert len(sides) == min(n_folds or 1, n_groups)
    assert all(fitted and held and not fitted & held for fitted, held in sides)
    share = sum(len(held) for _, held in sides) / n_groups
    assert share == (1 if n_folds else pytest.approx(0.3, abs=0.02))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_repeated_identifier_gives_the_groups_and_noise_gives_one_leaf(as_text):
    rows = visits()
    rows = rows.assign(patient_id=rows.patient_id.map("p{}".format)) if as_text else rows
    tree = OptimalTreeClassifier(ls_num_tree_restarts=10).fit(rows, "y")
    assert tree.get_n_leaves() == 1
    assert tree.model_.summary.group_column == "patient_id"
    assert tree.feature_names_in_.tolist() == ["a", "b", "c", "patient_id"]


def test_groups_may_be_an_array_and_may_be_switched_off():
    rows, tree = visits(), OptimalTreeClassifier(ls_num_tree_restarts=10, max_depth=4)
    x = rows[["a", "b", "c"]].to_numpy()
    assert tree.fit(x, rows.y, groups=rows.patient_id.to_numpy()).get_n_leaves() == 1
    assert tree.fit(rows, "y", groups=False).get_n_leaves() > 5
    assert tree.model_.summary.group_column is None


def test_an_identifier_is_a_feature_if_it_is_named_as_one_or_has_few_values():
    rows, tree = visits(), duckopt.DecisionTreeClassifier(max_depth=1)
    assert tree.fit(rows, "y", features=["a"]).model_.summary.group_column == "patient_id"
    assert tree.fit(rows, "y", features=["a", "patient_id"]).model_.summary.group_column is None
    assert len(tree.fit(rows.assign(patient_id=rows.patient_id % 8), "y").model_.features) == 4


def test_a_grid_and_a_comparison_hold_out_whole_groups():
    rows = visits().rename(columns={"patient_id": "who"})
    grid = GridSearch(duckopt.DecisionTreeClassifier(), max_depth=[20])
    assert grid.fit(rows, "y", groups="who").results_["validation_loss"][0].as_py() > 0.35
    assert grid.fit(rows, "y").results_["validation_loss"][0].as_py() < 0.15
    assert max(duckopt.compare(rows, "y", groups="who", max_depth=2)["score"].to_pylist()) < 0.7


def test_rewards_come_from_models_that_never_saw_the_group():
    rows = visits().assign(arm=lambda rows: rows.patient_id % 2)
    estimator = duckopt.RewardEstimator(outcome_estimator=duckopt.DecisionTreeRegressor())
    estimator.fit_predict(rows, "arm", "y")
    own = estimator.predicted_outcomes_[np.arange(len(rows)), rows.arm]
    assert np.abs(own - rows.y).mean() > 0.35


def test_one_group_cannot_be_validated():
    with pytest.raises(DuckoptError, match="two or more groups"):
        OptimalTreeClassifier().fit(visits().assign(site=1), "y", groups="site")
