"""`evaluate` and `score` against scikit-learn's metrics."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import duckopt
from duckopt.tasks.statistics import auc, weighted_median


def evaluated(learner, *arguments, **named):
    return dict(zip(*learner.evaluate(*arguments, **named).to_pydict().values(), strict=True))


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.random(400), "b": rng.random(400), "w": rng.random(400) + 0.1})
    return frame.assign(amount=np.maximum(3 * frame.a + frame.b + rng.normal(size=400), 0))


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("weight", [None, "w"])
def test_classification_metrics_equal_scikit_learns(rows, n_classes, weight):
    rows = rows.assign(y=pd.qcut(rows.amount, n_classes, labels=False).map("c{}".format))
    tree = duckopt.OptimalTreeClassifier(max_depth=2, cp=0, minbucket=60)
    tree.fit(rows, "y", features=["a", "b"])
    w = {"sample_weight": rows[weight] if weight else None}
    predicted, shares = tree.predict(rows), tree.predict_proba(rows)
    average = {"pos_label": "c1"} if n_classes == 2 else {"average": "macro"}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        rows.y, predicted, **{"average": "binary"} | average, zero_division=0, **w
    )
    ranked = shares[:, 1] if n_classes == 2 else shares
    expected = {
        "n_rows": 400,
        "accuracy": metrics.accuracy_score(rows.y, predicted, **w),
        "balanced_accuracy": metrics.balanced_accuracy_score(rows.y, predicted, **w),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "auc": metrics.roc_auc_score(rows.y, ranked, multi_class="ovr", **w),
        "log_loss": metrics.log_loss(rows.y, shares, **w),
        "brier": metrics.brier_score_loss(rows.y, shares, **w),
    }
    if n_classes == 2:
        false, true, _ = metrics.roc_curve(rows.y, ranked, pos_label="c1", **w)
        expected["ks"] = np.abs(true - false).max()
    assert evaluated(tree, rows, sample_weight=weight) == pytest.approx(expected)
    assert tree.score(rows, "y", weight, criterion="auc") == pytest.approx(expected["auc"])


def test_regression_metrics_equal_scikit_learns(rows):
    tree = duckopt.OptimalTreeRegressor(max_depth=2, cp=0, minbucket=40)
    tree.fit(rows, "amount", features=["a", "b"])
    y, predicted, w = rows.amount, tree.predict(rows), {"sample_weight": rows.w}
    assert evaluated(tree, rows, sample_weight="w") == pytest.approx(
        {
            "n_rows": 400,
            "r2": metrics.r2_score(y, predicted, **w),
            "rmse": metrics.root_mean_squared_error(y, predicted, **w),
            "mae": metrics.mean_absolute_error(y, predicted, **w),
            "mean_error": np.average(predicted - y, weights=rows.w),
        }
    )
    tweedie = metrics.d2_tweedie_score(y, predicted, power=1.5, **w)
    assert tree.score(rows, None, "w", criterion="tweedie") == pytest.approx(tweedie)

    def hinge(value):
        epsilon = tree.get_params().get("hinge_epsilon") or 0
        return np.average(np.maximum(np.abs(y - value) - epsilon, 0), weights=rows.w)

    saved = 1 - hinge(predicted) / hinge(weighted_median(y.to_numpy(), rows.w.to_numpy()))
    assert tree.score(rows, None, "w", criterion="hinge") == pytest.approx(saved, rel=1e-12)


def test_an_unseen_class_is_an_error_and_one_class_has_no_auc():
    tree = duckopt.OptimalTreeClassifier(max_depth=1, cp=0, costs={"a": {"b": 5}})
    tree.fit({"x": [1, 2, 3, 4], "y": list("aabb")}, "y")
    values = evaluated(tree, {"x": [1, 4, 4, 1, 1], "y": ["a", "a", "new", "a", None]})
    assert (values["n_rows"], values["accuracy"], values["mean_cost"]) == (4, 0.5, 1.5)
    assert values["auc"] is None


def test_a_single_leaf_has_metrics():
    rows = {"x": [1, 2, 3, 4], "y": [True, True, True, False]}
    values = evaluated(duckopt.OptimalTreeClassifier(max_depth=0, cp=0).fit(rows, "y"), rows)
    assert (values["accuracy"], values["auc"], values["ks"]) == (0.75, 0.5, 0)


@pytest.mark.parametrize("name", ["RandomForestRegressor", "GradientBoostingClassifier"])
def test_an_ensemble_has_the_same_metrics_from_arrays_as_from_sql(rows, name, monkeypatch):
    matrix, y = rows[["a", "b"]].to_numpy(), rows.amount.to_numpy().round().clip(0, 2).astype(int)
    fitted = getattr(duckopt, name)(n_estimators=4, max_depth=2).fit(matrix, y)
    from_arrays = evaluated(fitted, matrix, y, rows.w)
    # As on another engine, which scores a small ensemble itself.
    monkeypatch.setattr("duckopt.metrics.base.DUCKDB", None)
    assert evaluated(fitted, matrix, y, rows.w) == pytest.approx(from_arrays)


def test_the_auc_in_sql_equals_the_auc_in_numpy(rows):
    rows = rows.assign(y=rows.amount > 2)
    tree = duckopt.DecisionTreeClassifier(max_depth=4).fit(rows, "y", features=["a", "b"])
    expected = auc(tree.predict_proba(rows)[:, 1], rows.w * rows.y, rows.w * ~rows.y)
    assert tree.score(rows, "y", "w", criterion="auc") == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "targets", "metric"),
    [("Policy", [["a", "b"]], "value"), ("Prescription", ["dose", "cost"], "mean_outcome")],
)
def test_a_minimizer_scores_higher_for_a_lower_outcome(rows, name, targets, metric):
    rows = rows.assign(x=rows.a < rows.b, dose=rows.w > 0.6)
    rows = rows.assign(cost=rows.a.where(rows.dose, rows.b))
    learner = getattr(duckopt, f"OptimalTree{name}Minimizer")(cp=0, ls_num_tree_restarts=1)
    leaf, stump = (
        learner.with_params(max_depth=depth).fit(rows, *targets, features=["x"]) for depth in (0, 1)
    )
    assert stump.score(rows) > leaf.score(rows) + 0.1
    assert stump.score(rows) == pytest.approx(-evaluated(stump, rows)[metric], rel=1e-12)


def test_a_collation_does_not_merge_classes(con):
    con.execute("SET default_collation = 'nocase'")
    rows = con.sql("FROM (VALUES (0, 'a'), (0, 'a'), (0, 'A'), (1, 'A')) t(x, y)")
    tree = duckopt.DecisionTreeClassifier().fit(rows, "y")
    assert tree.score(rows) == 0.75
    assert tree.rules(rows)["holdout_proba_A"].to_pylist() == pytest.approx([1 / 3, 1])
