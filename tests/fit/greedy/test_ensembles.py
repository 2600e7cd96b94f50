"""Forests, AdaBoost and gradient boosting."""

import json

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from sklearn import ensemble as peer
from sklearn import metrics
from sklearn.utils.estimator_checks import check_estimator

import duckopt
from duckopt import (
    AdaBoostClassifier,
    DecisionTreeClassifier,
    DuckoptError,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from duckopt.cli import main
from duckopt.fit.greedy import gradient_trees
from paths import on_all_paths


def regression_data():
    """Features with few enough values for each to have a bin, two targets and weights."""
    random = np.random.default_rng(0)
    x = random.integers(-60, 60, size=(1_200, 4)) / 32
    signal = x[:, 0] * x[:, 1] + 2 * x[:, 2] + random.normal(size=len(x))
    return x, signal, random.poisson(30 * np.exp(signal / 8)), random.uniform(0.5, 2, len(x))


X, SIGNAL, COUNTS, WEIGHTS = regression_data()
SMALL = {"n_estimators": 3, "max_depth": 3}
LEARNERS = [
    (RandomForestClassifier(**SMALL), "label"),
    (RandomForestRegressor(**SMALL, splitter="random"), "amount"),
    (AdaBoostClassifier(**SMALL), "label"),
    (GradientBoostingClassifier(**SMALL), "label"),
    (GradientBoostingClassifier(**SMALL, subsample=0.5), "flag"),
    (GradientBoostingRegressor(**SMALL, loss="poisson"), "amount"),
    (GradientBoostingRegressor(**SMALL, loss="absolute_error"), "amount"),
]
FEATURES = ["x", "code", "level", "day"]


def mixed(n_rows):
    """Numbers, special codes, levels and dates, each with missing values."""
    random = np.random.default_rng(1)
    x, level = random.normal(size=n_rows), random.integers(12, size=n_rows)
    code, day = random.choice([-9, -8, 1, 2, 3, 4], n_rows), random.integers(400, size=n_rows)
    score = x + level % 3 + (code == -8) * 2 + day / 200 + random.normal(size=n_rows) / 2
    columns = [x, code, np.char.add("l", level.astype(str)), day.astype("datetime64[D]")]
    holed = [pa.array(one, mask=random.random(n_rows) < 0.1) for one in columns]
    targets = {"amount": np.exp(score / 3), "flag": score > 2, "label": np.digitize(score, [1, 3])}
    return pa.table(dict(zip(FEATURES, holed, strict=True)) | targets)


def structure(learner):
    return [[(node.split, node.n_rows) for node in tree.nodes] for tree in learner.model_.trees]


@pytest.mark.parametrize(("learner", "target"), LEARNERS, ids=repr)
def test_sql_equals_python(con, learner, target):
    rows = mixed(300)
    con.from_arrow(rows).create("t")
    fitted = learner.with_params(special_codes={"code": [-9, -8]})
    fitted.fit(con.table("t"), target, features=FEATURES)
    predicted = on_all_paths(fitted, con, "t")[f"predicted_{target}"]
    alone = [fitted.predict(rows[i : i + 1])[0] for i in range(20)]
    assert alone == pytest.approx(predicted[:20], rel=1e-12)


@pytest.mark.parametrize(("learner", "target"), LEARNERS[::2], ids=repr)
def test_threads_and_row_order_change_nothing(learner, target):
    rows = mixed(36_000)
    one = learner.with_params(n_jobs=1).fit(rows, target, features=FEATURES)
    shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
    other = learner.with_params(n_jobs=3).fit(shuffled, target, features=FEATURES)
    assert structure(one) == structure(other)


@pytest.mark.parametrize(
    "options", [{}, {"max_depth": 1}, {"max_features": 2, "ccp_alpha": 1e-4}], ids=str
)
def test_a_tree_that_threads_grow_in_parts_is_the_same_tree(options):
    rows = mixed(60_000)
    learner = duckopt.DecisionTreeRegressor(special_codes={"code": [-9, -8]}, **options)
    one, several = (
        learner.with_params(n_jobs=n_jobs).fit(rows, "amount", features=FEATURES).model_.trees
        for n_jobs in (1, 3)
    )
    assert one == several


@pytest.mark.parametrize(
    "rules",
    [
        {"special_codes": {"code": [-9, -8]}},
        {"missingdatamode": "always_left", "special_codes": {"code": [-9, -8]}},
        {"missingdatamode": "always_right", "max_bins": 7},
        {"cut_points": {"x": [-1, 0, 0.5], "code": [1.5, 3]}, "split_features": ["x", "code"]},
        {"cut_points": {"code": [-8, 2, 3]}, "special_codes": {"code": [-8, 2]}},
    ],
    ids=str,
)
def test_the_model_sends_rows_where_training_did(rules):
    rows = mixed(500)
    options = {"n_estimators": 4, "max_depth": 7, "subsample": 0.4, "learning_rate": 0.5}
    fitted = GradientBoostingRegressor(**options, **rules).fit(rows, "amount", features=FEATURES)
    error = metrics.mean_squared_error(rows["amount"], fitted.predict(rows))
    assert fitted.train_score_[-1] == pytest.approx(error, rel=1e-9)


@pytest.mark.parametrize(
    "options", [{"max_depth": 4}, {"max_depth": None, "max_leaf_nodes": 9, "subsample": 0.7}]
)
def test_subtracting_histograms_gives_the_trees_of_a_plain_search(monkeypatch, options):
    rows, trees = mixed(70_000), []
    for rows_per_leaf in (1, 10**9):
        monkeypatch.setattr(gradient_trees, "_ROWS_PER_LEAF", rows_per_leaf)
        learner = GradientBoostingClassifier(n_estimators=3, min_samples_leaf=300, **options)
        trees.append(learner.fit(rows, "flag", features=FEATURES).model_.trees)
    assert trees[0] == trees[1]


def test_boosting_on_squared_error_is_scikit_learns():
    options = {"n_estimators": 15, "min_samples_leaf": 10}
    ours = GradientBoostingRegressor(**options).fit(X, SIGNAL, WEIGHTS)
    theirs = peer.GradientBoostingRegressor(**options, random_state=0).fit(X, SIGNAL, WEIGHTS)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)


def test_logistic_boosting_with_a_penalty_is_scikit_learns():
    options = {
        "max_depth": None,
        "max_leaf_nodes": 6,
        "min_samples_leaf": 30,
        "l2_regularization": 9,
    }
    ours = GradientBoostingClassifier(n_estimators=10, **options).fit(X, SIGNAL > 0)
    theirs = peer.HistGradientBoostingClassifier(max_iter=10, **options).fit(X, SIGNAL > 0)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "target", "measure"),
    [
        ("absolute_error", SIGNAL, metrics.mean_absolute_error),
        ("poisson", COUNTS, metrics.mean_poisson_deviance),
        ("log_loss", np.digitize(SIGNAL, [-1, 1]), metrics.log_loss),
    ],
)
def test_each_loss_falls_as_far_as_scikit_learns(loss, target, measure):
    kind = "Classifier" if loss == "log_loss" else "Regressor"
    options = {"loss": loss, "max_depth": 3, "min_samples_leaf": 10}
    # The histogram learner leaves out Friedman's factor (K - 1) / K of a multinomial step.
    rate = 0.1 * 2 / 3 if loss == "log_loss" else 0.1
    ours = getattr(duckopt, f"GradientBoosting{kind}")(n_estimators=40, **options)
    theirs = getattr(peer, f"HistGradientBoosting{kind}")(
        max_iter=40, learning_rate=rate, **options
    )
    own, other = (
        measure(target, getattr(one, "predict_proba", one.predict)(X), sample_weight=WEIGHTS)
        for one in (ours.fit(X, target, WEIGHTS), theirs.fit(X, target, WEIGHTS))
    )
    assert ours.train_score_[-1] == pytest.approx(own, rel=1e-4)
    # Upward Poisson steps are damped, so that loss falls a little more slowly.
    assert own < other * (1.025 if loss == "poisson" else 1.01)


def test_a_weight_of_two_is_a_repeated_row():
    weights = np.random.default_rng(3).integers(0, 3, len(X))
    learner = GradientBoostingRegressor(n_estimators=5, l2_regularization=20)
    weighted = learner.fit(X, SIGNAL, 4.0 * weights).predict(X)
    repeated = learner.fit(X.repeat(4 * weights, axis=0), SIGNAL.repeat(4 * weights)).predict(X)
    np.testing.assert_allclose(weighted, repeated, atol=1e-6)


def test_early_stopping_keeps_the_best_round():
    learner = GradientBoostingClassifier(
        n_estimators=500, learning_rate=0.5, early_stopping_rounds=5
    )
    curve = learner.fit(X, SIGNAL > 0).validation_score_
    assert learner.n_estimators_ == curve.argmin() + 1 == len(curve) - 5
    assert learner.model_.trees[0].nodes[0].n_rows == 1_080


@pytest.mark.parametrize("edges", [[0], [-1, 1]])
def test_adaboost_is_scikit_learns(edges):
    target, options = np.digitize(SIGNAL, edges), {"n_estimators": 12, "learning_rate": 0.7}
    ours = AdaBoostClassifier(**options).fit(X, target, WEIGHTS)
    theirs = peer.AdaBoostClassifier(**options, random_state=0).fit(X, target, WEIGHTS)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-9)


def test_a_forest_with_nothing_random_is_cart():
    options = {"max_depth": 5, "ccp_alpha": 0.003}
    forest = RandomForestClassifier(n_estimators=2, bootstrap=False, max_features=None, **options)
    tree = DecisionTreeClassifier(**options).fit(X, SIGNAL > 0)
    assert (forest.fit(X, SIGNAL > 0).predict_proba(X) == tree.predict_proba(X)).all()


@pytest.mark.parametrize(("kind", "target"), [("Classifier", SIGNAL > 0), ("Regressor", SIGNAL)])
def test_out_of_bag_figures_are_honest(kind, target):
    name, options = f"RandomForest{kind}", {"n_estimators": 40, "oob_score": True}
    ours = getattr(duckopt, name)(oob_importance=True, **options).fit(X, target)
    theirs = getattr(peer, name)(random_state=0, **options).fit(X, target)
    assert ours.oob_score_ == pytest.approx(theirs.oob_score_, abs=0.02)
    importances = duckopt.from_json(ours.to_json()).oob_importances_
    assert importances.argmax() == 2
    assert abs(importances[3]) < importances[:3].min() / 5
    root = ours.model_.trees[0].nodes[0]
    assert (root.weight, root.n_rows) == (len(X), pytest.approx(0.632 * len(X), rel=0.05))


def test_a_pruned_forests_objective_is_a_rescoring():
    forest = RandomForestRegressor(n_estimators=4, ccp_alpha=0.02, max_samples=0.5).fit(X, SIGNAL)
    assert forest.objective_ == pytest.approx(1 - forest.score(X, SIGNAL))


@pytest.mark.parametrize("learner", [learner for learner, _ in LEARNERS], ids=repr)
def test_a_constant_target_and_a_time_limit_give_a_model(learner):
    assert learner.with_params().fit(X, np.full(len(X), 2)).predict(X[:3]) == pytest.approx([2] * 3)
    target = SIGNAL > 0 if learner.task == "classification" else COUNTS
    hurried = learner.with_params(n_estimators=9_999, time_limit=1e-6).fit(X, target)
    assert (hurried.status_, len(hurried.model_.trees)) == ("time_limit", 1)
    assert hurried.get_n_leaves() > 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "learner",
    [
        DecisionTreeClassifier(),
        RandomForestRegressor(n_estimators=2, bootstrap=False),
        GradientBoostingClassifier(n_estimators=3, learning_rate=0.5),
    ],
    ids=repr,
)
def test_scikit_learns_checks_pass(learner):
    failed = [one for one in check_estimator(learner, on_fail=None) if one["status"] == "failed"]
    assert {one["check_name"]: repr(one["exception"])[:400] for one in failed} == {}


def test_a_grid_chooses_among_forests():
    grid = duckopt.GridSearch(RandomForestRegressor(n_estimators=3), max_depth=[1, 5])
    assert grid.fit(X, SIGNAL).best_params_["max_depth"] == 5


def test_ensembles_train_from_sql(penguins_path):
    with duckopt.connect() as con:
        con.execute(
            f"""CREATE TABLE m AS FROM duckopt_train('{penguins_path}', 'species',
                learner := 'forest', n_estimators := 3, max_features := 'log2', max_depth := 3)"""
        )
        scored = f"duckopt_predict('m', '{penguins_path}')"
        query = f"SELECT avg((species = predicted_species)::INT) FROM {scored}"
        assert con.sql(query).fetchall()[0][0] > 0.9


def test_compare_is_the_same_from_python_sql_and_the_command(penguins, penguins_path):
    table = duckopt.compare(penguins, "species", max_depth=2)
    assert table["learner"].to_pylist() == ["cart", "optimal", "forest", "boosting"]
    scores, leaves = table["score"].to_pylist(), table["leaves"].to_pylist()
    assert min(scores) > 0.85
    assert leaves[0] <= leaves[1] <= 4 < leaves[2]
    with duckopt.connect() as con:
        query = f"SELECT score FROM duckopt_compare('{penguins_path}', 'species', max_depth := 2)"
        assert [score for (score,) in con.sql(query).fetchall()] == scores
    arguments = ["compare", str(penguins_path), "--target", "species", "--max-depth", "2"]
    printed = CliRunner().invoke(main, [*arguments, "--format", "json"]).stdout
    assert [row["score"] for row in json.loads(printed)] == scores


def test_compare_scores_on_rows_that_no_learner_saw():
    table = duckopt.compare(
        X[:400], np.random.default_rng(3).normal(size=400), sample_weight=WEIGHTS[:400], max_depth=1
    )
    assert set(table["metric"].to_pylist()) == {"r2"}
    assert max(table["score"].to_pylist()) < 0.05


def test_compare_divides_repeated_rows():
    rows = pa.table({"x": ["a", "b"] * 200, "y": ([0, 1] * 4 + [1, 0]) * 40})
    assert duckopt.compare(rows, "y", max_depth=1)["score"].to_pylist() == pytest.approx([0.8] * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: RandomForestRegressor(bootstrap=False, oob_score=True).fit(X, SIGNAL),
            "bootstrap",
        ),
        (lambda: RandomForestRegressor(max_samples=5_000).fit(X, SIGNAL), "max_samples"),
        (lambda: GradientBoostingRegressor(loss="poisson").fit(X, SIGNAL), "no negative"),
        (lambda: GradientBoostingRegressor(learning_rate=1e9).fit(X, SIGNAL), "diverged"),
        (lambda: GradientBoostingRegressor(early_stopping_rounds=1).fit(X[:5], SIGNAL[:5]), "none"),
        (lambda: RandomForestRegressor(oob_importance=True).fit([[1]], [1]), "left a row out"),
        (lambda: AdaBoostClassifier().fit([[1], [1]], [0, 1]), "chance"),
        (lambda: duckopt.compare(X[:2], [0, 1]), "too few"),
        (lambda: duckopt.compare(X, COUNTS), "Set task"),
        (lambda: duckopt.compare(X, SIGNAL, holdout=1), "holdout must"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(DuckoptError, match=message):
        call()
