"""The positive class, and constraints in words."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import duckopt

QUICK = {"max_depth": 2, "cp": 0, "minbucket": 30, "ls_num_tree_restarts": 2}


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(0)
    debt = rng.random(500)
    return pd.DataFrame({"debt": debt, "y": np.where(rng.random(500) < debt, "bad", "good")})


def test_a_constraint_speaks_of_the_positive_class_through_refits_and_pruning(loans):
    tree = duckopt.OptimalTreeClassifier(**QUICK, pos_label="bad", monotonic_cst={"debt": 1})
    tree.fit(loans, "y")
    for edit in (lambda: tree, lambda: tree.refit_leaves(loans), lambda: tree.prune(cp=1e-6)):
        again = duckopt.from_json(edit().to_json())
        risks = again.predict_proba({"debt": np.linspace(0, 1, 50)})[:, 0]
        assert (np.diff(risks).min(), len(set(risks))) == (0, 4)
        assert str(again).count("Constraint: P(y = bad) never falls as debt rises") == 1
        assert "P(bad)" in str(again)
        assert "Warning" not in str(again)


def test_a_constraint_against_the_data_is_pointed_out(loans):
    tree = duckopt.OptimalTreeClassifier(**QUICK, monotonic_cst={"debt": 1})
    with pytest.warns(UserWarning, match=r"P\(y = good\) falls as debt rises.*pos_label"):
        tree.fit(loans, "y")
    assert "Warning: in the training rows" in str(tree)
    noise = loans.assign(y=np.random.default_rng(1).permutation(loans.y))
    assert "Warning" not in str(tree.fit(noise, "y"))


@pytest.mark.parametrize(
    ("name", "parameters", "output"),
    [
        ("DecisionTreeClassifier", {}, "proba_bad"),
        ("GradientBoostingClassifier", {"n_estimators": 3}, "log_odds_bad"),
    ],
)
def test_metrics_reasons_and_the_page_speak_of_the_positive_class(loans, name, parameters, output):
    model = getattr(duckopt, name)(max_depth=2, pos_label="bad", **parameters).fit(loans, "y")
    evaluated = dict(zip(*model.evaluate(loans).to_pydict().values(), strict=True))
    recall = metrics.recall_score(loans.y, model.predict(loans), pos_label="bad")
    assert evaluated["recall"] == pytest.approx(recall)
    reasons = model.explain(loans.nlargest(1, "debt"), rank="raising").to_pylist()[0]
    assert (reasons["explained_output"], reasons["reason_1_feature"]) == (output, "debt")
    assert set(model.roc_curve(loans)["label"].to_pylist()) == {"bad"}
    assert model.drift(loans).summary["actual"][0].as_py() == (loans.y == "bad").mean()
    assert model.model_.is_ensemble or "held-out P(bad)" in model.to_html(loans)
    assert set(model.set_threshold(0).predict(loans)) == {"bad"}


@pytest.mark.parametrize(("y", "message"), [("abab", "none of a, b"), ("abcd", "two classes")])
def test_pos_label_must_be_one_of_two_classes(y, message):
    with pytest.raises(duckopt.DuckoptError, match=message):
        duckopt.DecisionTreeClassifier(pos_label="c").fit({"x": range(4), "y": list(y)}, "y")
