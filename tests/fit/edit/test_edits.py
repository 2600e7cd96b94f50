"""`set_split`, `collapse`, `regrow`, `set_grades` and `stability` on data."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest

import duckopt
from duckopt import DuckoptError
from duckopt.model.splits import Subset, Threshold
from paths import on_all_paths, splits_of


def fit(loans, **options):
    parameters = {"max_depth": 3, "cp": 0.002, "ls_num_tree_restarts": 10} | options
    return duckopt.OptimalTreeClassifier(**parameters).fit(loans, "bad")


def assert_figures_are_those_of(tree, loans):
    leaves, bad = tree.apply(loans), loans["bad"].to_numpy()
    rates = np.array([bad[leaves == leaf].mean() for leaf in leaves])
    assert tree.predict_proba(loans)[:, 1] == pytest.approx(rates)
    loss = ((bad - rates) ** 2).mean() / bad.var()
    assert tree.objective_ == pytest.approx(loss + tree.cp_ * (tree.get_n_leaves() - 1))
    return loss


def test_a_rounded_threshold_changes_nothing_else_and_reports_its_loss(loans):
    tree = fit(loans, root_feature="score")
    before, old = splits_of(tree), assert_figures_are_those_of(tree, loans)
    assert tree.set_split(0, loans, threshold=600) is tree
    assert splits_of(tree) == [Threshold(0, 600, before[0].missing_upper), *before[1:]]
    new = assert_figures_are_those_of(tree, loans)
    note = f"Edited: set node 0 to score <= 600; the loss went from {old:.4f} to {new:.4f}"
    assert note in str(tree).replace("\n  ", " ")
    assert duckopt.from_json(tree.to_json()).model_.summary.notes[-1].startswith(note)


def test_a_leaf_is_split_by_levels_a_threshold_or_the_best_of_a_feature(loans):
    tree = fit(loans, max_depth=None, cp=1)
    tree.set_split(0, loans, feature="job", levels=["none"])
    assert splits_of(tree) == [Subset(2, ("none",), True), None, None]
    assert np.array_equal(tree.apply(loans) == 1, loans["job"].to_numpy() == "none")
    tree.set_split(2, loans, feature="score").set_split(1, loans, feature="income", threshold=50)
    assert splits_of(tree)[1].value == 50
    assert splits_of(tree)[4].value == pytest.approx(647, abs=10)
    assert_figures_are_those_of(tree, loans)


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"minbucket": 100}, {"threshold": 505}, "minbucket"),
        ({"cut_points": {"score": [650]}}, {"threshold": 600}, "cut_points"),
        ({"monotonic_cst": {"income": 1}}, {"feature": "income", "threshold": 50}, "monotonic"),
        ({"root_feature": "score"}, {"feature": "job", "levels": ["none"]}, "root_feature"),
        ({"fixed_splits": {"feature": "score", "threshold": 650}}, {"threshold": 1}, "fixed_sp"),
        ({"max_leaf_nodes": 2}, {"node_id": 1, "feature": "job"}, "max_depth|max_leaf"),
        ({}, {"threshold": 900}, "all rows of node 0 to one side"),
        ({}, {"feature": "job", "levels": ["nun"]}, "level of 'job'.*none"),
        ({}, {"feature": "job", "threshold": 3}, "not numeric"),
        ({}, {"levels": [600]}, "needs a threshold"),
        ({}, {"node_id": 1, "threshold": 600}, "needs a feature"),
        ({}, {"node_id": 3, "threshold": 600}, "node_id"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*against monotonic_cst")
def test_a_refused_edit_names_its_cause_and_changes_nothing(loans, options, edit, message):
    tree = fit(loans, max_depth=1, **options)
    before = tree.to_json()
    with pytest.raises(DuckoptError, match=message):
        tree.set_split(data=loans, **{"node_id": 0} | edit)
    assert tree.to_json() == before


def test_collapse_and_regrow_touch_one_subtree(loans):
    tree = fit(loans)
    before, objective, upper = splits_of(tree), tree.objective_, tree.model_.trees[0].nodes[0].upper
    tree.collapse(1)
    assert splits_of(tree) == [before[0], None, *before[upper:]]
    assert_figures_are_those_of(tree, loans)
    tree.regrow(1, loans)
    assert tree.get_n_leaves() == before.count(None)
    assert tree.objective_ == pytest.approx(objective)
    tree.regrow(1, loans, max_depth=5, cp=0.0005)
    assert splits_of(tree)[upper - len(before) :] == before[upper:]
    assert tree.get_depth() == 5
    with pytest.raises(DuckoptError, match="must stay a split"):
        fit(loans, root_feature="job").collapse(0)


@pytest.mark.parametrize(
    "options",
    [
        {"max_leaf_nodes": 5},
        {"monotonic_cst": {"score": -1, "income": -1, "proxy": -1}},
        {"interaction_cst": [["score", "job"], ["score", "income"]], "root_feature": "score"},
        {"hyperplane_config": {"sparsity": 2}, "minbucket": 60},
        {"fixed_splits": {"feature": "job", "lower": {"feature": "score", "threshold": 700}}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_regrowing_keeps_each_constraint(loans, options):
    tree = fit(loans, **options | {"cp": 0.03})
    before = tree.set_params(cp=0.0).refit_leaves(loans).get_n_leaves()
    # The refit raises if the tree breaks a constraint.
    assert tree.regrow(1, loans).refit_leaves(loans).get_n_leaves() > before


def test_every_task_takes_edits_and_keeps_its_outputs(con, loans):
    loans = loans.append_column("time", pa.array(np.arange(len(loans)) % 50 + 1))
    con.from_arrow(loans).create("loans")
    small = {"max_depth": 2, "ls_num_tree_restarts": 2}
    fits = [
        (duckopt.OptimalTreeSurvivalLearner(**small, cp=0.001), "bad", "time"),
        (duckopt.OptimalTreeRegressor(**small, cp=0.001, regression_features=["income"]), "bad"),
        (duckopt.OptimalTreeRegressor(**small, cp=0.001, criterion="hinge"), "proxy"),
        (duckopt.OptimalTreePolicyMaximizer(**small, cp=0.001), ["time", "bad"]),
        (duckopt.OptimalTreeClassifier(**small), "bad"),
    ]
    for tree, *targets in fits:
        tree.fit(loans, *targets, features=["score", "income", "job"])
        names = tree.predict_table(loans[:1]).column_names
        tree.set_split(0, loans, feature="score", threshold=650).regrow(1, loans)
        assert splits_of(tree)[0].value == 650
        assert [*loans.column_names, *on_all_paths(tree, con, "loans")] == names


def test_grades_are_the_best_groups_by_risk_and_score_on_every_path(con, loans):
    con.from_arrow(loans).create("loans")
    tree, bad = fit(loans), loans["bad"].to_numpy()
    rates, plain = tree.predict_proba(loans)[:, 1], tree.model_
    scored = on_all_paths(tree.set_grades(5).set_grades(3), con, "loans")
    grades, pooled = np.array(scored["grade"]), np.array(scored["proba_1"])
    by_grade = [bad[grades == grade].mean() for grade in (1, 2, 3)]
    assert by_grade == sorted(by_grade)
    assert pooled == pytest.approx(np.take(by_grade, grades - 1))
    assert scored["predicted_bad"] == (pooled > 0.5).tolist()

    def error(cuts):
        groups = np.digitize(rates, cuts)
        return sum(bad[groups == one].var() * (groups == one).sum() for one in range(3))

    least = min(map(error, itertools.combinations(np.unique(rates)[1:], 2)))
    assert ((bad - pooled) ** 2).sum() == pytest.approx(least)
    assert tree.score(loans) == pytest.approx(((pooled > 0.5) == bad).mean())
    assert set(tree.rules()["grade"].to_pylist()) == {1, 2, 3}
    assert tree.explain(loans[:9])["grade"].to_pylist() == scored["grade"][:9]
    assert (plain.format_version, json.loads(tree.to_json())["format_version"]) == (1, 2)
    with duckopt.connect() as other:
        other.register("loans", loans)
        other.execute("CREATE TABLE tree AS SELECT ?::JSON AS model", [tree.to_json()])
        in_sql = other.sql("SELECT grade FROM duckopt_predict('tree', 'loans')").fetchall()
        assert [grade for (grade,) in in_sql] == scored["grade"]


def test_grades_follow_the_positive_class(loans):
    one, other = (
        fit(loans, pos_label=label).set_grades(2).predict_table(loans)["grade"].to_numpy()
        for label in (0, 1)
    )
    assert np.array_equal(one, 3 - other)


def test_grades_and_a_threshold_survive_other_edits_or_their_loss_is_stated(loans):
    tree = fit(loans, root_feature="score").set_threshold(0.2).set_grades(3)
    leaves = tree.model_.grades.leaves
    tree.set_split(0, loans, threshold=650).refit_leaves(loans[:1000])
    assert tree.model_.grades.leaves == leaves
    assert len(np.unique(rates := tree.predict_proba(loans)[:, 1])) == 3
    assert np.array_equal(tree.predict(loans), rates >= 0.2)
    for edit in (lambda: tree.collapse(1), lambda: tree.set_grades(2).prune(cp=0.05)):
        with pytest.warns(UserWarning, match="grades are removed"):
            edit()
        assert tree.model_.format_version == 1
        assert_figures_are_those_of(tree, loans[:1000])


def test_listed_grades_are_checked(loans):
    tree = fit(loans, max_depth=2, cp=0, split_features=["score"], monotonic_cst={"score": -1})
    assert tree.set_grades([[5, 6], [2, 3]]).rules()["grade"].to_pylist() == [2, 2, 1, 1]
    refused = {
        "monotonic_cst": [[2, 6], [3], [5]],
        "in one grade": [[2, 3], [3, 5, 6]],
        "has 4": 5,
        "n_or_lists": "three",
    }
    for message, wanted in refused.items():
        with pytest.raises(DuckoptError, match=message):
            tree.set_grades(wanted)
    damaged = json.loads(tree.to_json())
    damaged["grades"]["leaves"][0] = [1]
    with pytest.raises(DuckoptError, match="grades do not fit"):
        duckopt.from_json(json.dumps(damaged))


def test_stability_on_data_offers_different_trees_ranges_and_resamples(loans):
    tree = fit(loans, max_depth=2, ls_num_tree_restarts=20)
    stability = tree.stability(loans, n_resamples=5)
    for row in stability.feature_costs.to_pylist():
        kept = [name for name in loans.column_names[:-1] if name != row["feature"]]
        best = fit(loans, max_depth=2, split_features=kept)
        assert stability.without[row["feature"]].objective_ == pytest.approx(best.objective_)
        assert row["cost"] == pytest.approx(best.objective_ - tree.objective_)
        assert row["feature"] != "score" or "proxy" in row["replaced_by"]
    root, loss = stability.thresholds.to_pylist()[0], assert_figures_are_those_of(tree, loans)
    assert 630 < root["low"] <= splits_of(tree)[0].value <= root["high"] < 665
    assert stability.resampled.to_pylist()[0] == {
        "feature": "score",
        "n_trees": 5,
        "share": 1,
        "root_share": 1,
    }
    assert "fits as well from" in repr(stability)
    for value, is_inside in [(root["low"], True), (root["high"], True), (root["low"] - 9, False)]:
        moved = assert_figures_are_those_of(tree.set_split(0, loans, threshold=value), loans)
        assert (moved - loss <= 0.01 * (1 - loss)) == is_inside
