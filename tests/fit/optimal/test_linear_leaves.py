"""Lasso and LDA leaves, and refitted ones, against scikit-learn and against their definitions."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import d2_tweedie_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import duckopt
from paths import on_all_paths

COLUMNS = list("abcd")
QUICK = {"max_depth": 1, "cp": 0, "ls_num_tree_restarts": 10, "regression_features": duckopt.All()}


def regressor(**parameters):
    return duckopt.OptimalTreeRegressor(**QUICK | parameters)


def classifier(**parameters):
    return duckopt.OptimalTreeClassifier(**QUICK | parameters)


def table(n_rows=500, noise=0.0, seed=0):
    """The slope of `b` turns at a = 0, where the mean does not change: no constant leaf sees it."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n_rows, 4)) * [1, 1, 10, 1], columns=COLUMNS)
    frame["d"] += frame.b
    frame["y"] = np.where(frame.a > 0, 2, -3) * frame.b + 0.5 * frame.c + 7
    return frame.assign(y=frame.y + noise * random.normal(size=n_rows))


def classes(n_rows=600, seed=0):
    frame = table(n_rows, 1.0, seed)
    score = frame.y - 0.5 * frame.c - 7
    return frame.assign(y=np.select([score < -1, score > 1], ["low", "high"], "mid"))


def leaves_of(learner):
    tree = learner.model_.trees[0]
    return {index: tree.nodes[index] for index in tree.leaves()}


def slopes_of(node, score=0):
    return np.array(node.slopes[score]) if node.slopes else np.zeros(4)


def scored_on_all_paths(learner, frame):
    with duckdb.connect() as con:
        con.register("frame", frame)
        con.execute("CREATE TABLE rows AS FROM frame")
        return on_all_paths(learner, con, "rows")


@pytest.mark.parametrize("algorithm", ["covariance", "naive"])
def test_splits_are_chosen_for_the_formulas_which_print_short(algorithm):
    learner = regressor(regression_lambda=0, regression_cd_algorithm=algorithm).fit(table(), "y")
    found = [(node.scores, node.slopes) for node in leaves_of(learner).values()]
    assert found == [((7,), ((0, -3, 0.5, 0),)), ((7,), ((0, 2, 0.5, 0),))]
    assert learner.objective_ == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("max_cells", [None, 200])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"regression_cd_algorithm": "naive"},
        {"regression_weighted_betas": True},
        {"normalize_X": False},
        {"normalize_y": False},
        {"regression_intercept": False, "normalize_X": False, "normalize_y": False},
    ],
)
def test_each_leaf_is_the_lasso_of_its_rows_and_the_objective_their_sum(parameters, max_cells):
    frame, strength = table(noise=1.0), 0.005
    weights = np.random.default_rng(1).integers(1, 4, len(frame))
    learner = regressor(regression_lambda=strength, max_cells=max_cells, **parameters)
    learner.fit(frame.assign(w=weights), "y", "w")
    deviations = frame.loc[frame.index.repeat(weights)].std(ddof=0)
    units = deviations[COLUMNS].to_numpy() if learner.normalize_X else np.ones(4)
    unit, baseline = deviations.y if learner.normalize_y else 1, weights.sum() * deviations.y**2
    total = weights @ (frame.y - learner.predict(frame)) ** 2 / baseline
    assert learner.get_n_leaves() == 2
    for index, node in leaves_of(learner).items():
        picks = learner.apply(frame) == index
        share = weights[picks].sum() / weights.sum() if learner.regression_weighted_betas else 1
        alpha = strength * share * baseline / unit / (2 * weights[picks].sum())
        lasso = linear_model.Lasso(alpha, fit_intercept=learner.regression_intercept, tol=1e-12)
        lasso.fit(frame[COLUMNS][picks] / units, frame.y[picks], weights[picks])
        assert slopes_of(node) * units == pytest.approx(lasso.coef_, abs=5e-3)
        assert node.scores[0] == pytest.approx(lasso.intercept_, abs=5e-3)
        total += strength * share * np.abs(slopes_of(node) * units).sum() / unit
    assert learner.objective_ == pytest.approx(total, rel=1e-8)


def test_missing_values_are_filled_and_levels_are_one_hot_on_all_paths():
    frame = table(noise=0.1).assign(kind=np.resize(["x", "y'", "z", None], 500), flag=False)
    frame.loc[::3, "flag"] = True
    frame["y"] += 4 * (frame.kind == "y'") + 2 * frame.flag
    frame.loc[::50, "c"] = np.nan
    learner = regressor(regression_lambda=1e-4).fit(frame, "y")
    inputs = learner.model_.inputs
    assert [term.level for term in inputs] == [None] * 4 + ["x", "y'", "z", True]
    assert inputs[2].fill == pytest.approx(frame.c.mean(), abs=1e-4)
    scored = scored_on_all_paths(learner, frame)["predicted_y"]
    assert scored == pytest.approx(learner.predict(frame.fillna({"c": inputs[2].fill})))
    assert learner.score(frame.dropna(subset="c"), "y") > 0.995


def test_only_the_regression_features_have_slopes_even_at_a_large_offset():
    frame = table().assign(b=lambda frame: frame.b + 1e9, y=lambda frame: frame.y + 1e9)
    learner = regressor(regression_features=["b", "c"], regression_lambda=0).fit(frame, "y")
    assert [term.feature for term in learner.model_.inputs] == [1, 2]
    assert learner.predict(frame) == pytest.approx(frame.y, abs=1e-4)


def test_planes_and_linear_leaves_work_together():
    frame = table(800)
    frame["y"] = np.where(frame.a + frame.d > 0, 2, -3) * frame.c
    learner = regressor(hyperplane_config={"sparsity": 2}, regression_lambda=1e-5).fit(frame, "y")
    assert scored_on_all_paths(learner, frame)["predicted_y"] == pytest.approx(frame.y, abs=0.01)


def test_tuning_finds_the_one_split_whatever_the_threads():
    frame = table(noise=0.5)
    tuned = {"max_depth": None, "cp": None, "regression_lambda": 1e-4}
    learner = regressor(n_jobs=1, **tuned).fit(frame, "y")
    assert learner.get_n_leaves() == 2
    assert learner.score(table(seed=1), "y") > 0.99
    other = regressor(n_jobs=3, **tuned).fit(frame[::-1], "y")
    assert other.predict(frame).tolist() == learner.predict(frame).tolist()


def test_a_leaf_is_lda_with_independent_features():
    frame = classes().assign(c=lambda frame: frame.c + 8 * (frame.y == "mid"))
    learner, rows = classifier(max_depth=0).fit(frame, "y"), frame[COLUMNS]
    means, priors = rows.groupby(frame.y).mean(), frame.y.value_counts(normalize=True).sort_index()
    variances = ((rows - means.loc[frame.y].to_numpy()) ** 2).mean()
    distances = [((rows - mean) ** 2 / variances).sum(axis=1) for _, mean in means.iterrows()]
    odds = priors.to_numpy() * np.exp(-0.5 * np.array(distances).T)
    assert learner.predict_proba(frame) == pytest.approx(odds / odds.sum(axis=1)[:, None], abs=2e-3)


@pytest.mark.parametrize("max_cells", [None, 300])
@pytest.mark.parametrize("criterion", ["gini", "entropy", "misclassification", "costs"])
def test_lda_leaves_split_where_the_rule_turns_and_report_their_loss(criterion, max_cells):
    frame, costs = classes(), {"mid": {"low": 3}} if criterion == "costs" else None
    named = criterion.replace("costs", "misclassification")
    learner = classifier(criterion=named, costs=costs, max_cells=max_cells).fit(frame, "y")
    split = learner.model_.trees[0].nodes[0].split
    assert (split.feature, split.value) == (0, pytest.approx(0, abs=0.2))
    truth = frame.y.to_numpy()[:, None] == learner.classes_

    def loss(shares):
        table = 1 - np.eye(3)
        table[2, 1] = 3 if costs else 1
        chosen = (shares @ table).argmin(axis=1)
        losses = {"gini": (shares - truth) ** 2, "entropy": -np.log(shares[truth])}
        return losses.get(criterion, table[truth.argmax(axis=1), chosen]).sum()

    baseline = loss(np.tile(truth.mean(axis=0), (len(frame), 1)))
    assert learner.objective_ == pytest.approx(loss(learner.predict_proba(frame)) / baseline)
    assert learner.objective_ < 0.6


@pytest.mark.parametrize("criterion", ["gini", "auc"])
def test_lda_leaves_are_tuned_and_agree_on_all_paths(criterion):
    frame, learner = classes(), classifier(cp=None, max_depth=None)
    search = duckopt.GridSearch(learner, max_depth=[1, 2])
    learner = search.fit(frame, "y", validation_criterion=criterion).best_estimator_
    fresh = classes(seed=1)
    assert np.mean(scored_on_all_paths(learner, fresh)["predicted_y"] == fresh.y) > 0.7


@pytest.mark.parametrize("max_cells", [None, 300])
def test_each_target_of_a_multi_task_tree_has_its_own_formula(max_cells):
    frame = table().assign(z=lambda frame: 100 * frame.d - 5)
    parameters = QUICK | {"max_cells": max_cells}
    learner = duckopt.OptimalTreeMultiRegressor(**parameters, regression_lambda=0)
    errors = learner.fit(frame, ["y", "z"]).predict(frame) - frame[["y", "z"]].to_numpy()
    assert np.median(np.abs(errors), axis=0) == pytest.approx([0, 0], abs=0.05)
    frame = classes().assign(z=lambda frame: frame.c > 0)
    learner = duckopt.OptimalTreeMultiClassifier(**parameters).fit(frame, ["y", "z"])
    assert np.mean(scored_on_all_paths(learner, frame)["predicted_z"] == frame.z) > 0.95


@pytest.mark.parametrize("max_cells", [None, 300])
def test_a_prescription_leaf_fits_each_treatment_and_chooses_by_row(max_cells):
    frame = table(900).assign(given=np.resize(["x", "y", "z"], 900))
    effects = np.c_[frame.y, frame.y + frame.d, frame.y - 1]
    frame["y"] = effects[np.arange(900), np.arange(900) % 3]
    learner = duckopt.OptimalTreePrescriptionMaximizer(
        **QUICK, regression_lambda=0, prescription_factor=0.1, max_cells=max_cells
    ).fit(frame, "given", "y")
    chosen = scored_on_all_paths(learner, frame)["prescribed_treatment"]
    assert np.mean(chosen == np.where(frame.d > 0, "y", "x")) > 0.95
    outcomes, given = learner.predict_outcomes(frame), np.arange(900) % 3
    gained = np.where(chosen == frame.given, frame.y, outcomes.max(axis=1)) - frame.y.mean()
    errors = (outcomes[np.arange(900), given] - frame.y) / frame.y.std(ddof=0)
    expected = 0.9 * np.mean(errors**2) - 0.1 * gained.mean() / frame.y.std(ddof=0)
    assert learner.objective_ == pytest.approx(expected, rel=1e-6)


def test_refit_leaves_fits_new_formulas_and_an_empty_leaf_takes_its_parents():
    learner, frame = regressor(regression_lambda=0).fit(table(), "y"), table(seed=1)
    frame = frame[frame.a > 0.1].assign(y=lambda frame: 3 * frame.d + 1)
    learner.refit_leaves(frame)
    found = {(node.scores, node.slopes) for node in leaves_of(learner).values()}
    assert found == {((1,), ((0, 0, 0, 3),))}
    assert learner.refit_leaves(frame, regression_features=None).model_.is_lookup


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.Ridge(30.0),
        linear_model.PoissonRegressor(solver="newton-cholesky", tol=1e-10),
        make_pipeline(StandardScaler(), linear_model.ElasticNet(0.1, tol=1e-12)),
    ],
)
def test_a_refitted_regressor_predicts_as_scikit_learn_does(estimator):
    frame = table(noise=1.0).assign(y=lambda frame: frame.y.abs())
    learner = regressor(regression_features=None, refit_learner=estimator).fit(frame, "y")
    scored = pd.DataFrame(scored_on_all_paths(learner, frame))
    for _, rows in frame.groupby(scored.leaf_id):
        expected = estimator.fit(rows[COLUMNS], rows.y).predict(rows[COLUMNS])
        assert scored.predicted_y[rows.index].tolist() == pytest.approx(expected, abs=1e-4)
    assert learner.objective_ == pytest.approx(1 - learner.score(frame, "y"))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_refitted_classifier_predicts_as_scikit_learn_does(n_classes):
    frame = classes().replace({"mid": "mid" if n_classes == 3 else "low"}).assign(w=[1, 3] * 300)
    estimator = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10)
    learner = classifier().fit(frame, "y", "w")
    learner.refit_leaves(frame, sample_weight="w", refit_learner=estimator)
    scored = pd.DataFrame(scored_on_all_paths(learner, frame))
    for _, rows in frame.groupby(scored.leaf_id):
        expected = estimator.fit(rows[COLUMNS], rows.y, rows.w).predict_proba(rows[COLUMNS])
        assert learner.predict_proba(rows) == pytest.approx(expected, abs=1e-5)


def test_refitting_by_name_serves_samples_pure_leaves_and_tiny_ones():
    frame = table(noise=0.1)
    learner = regressor(refit_learner="lasso", max_cells=200).fit(frame, "y")
    assert learner.objective_ == pytest.approx(1 - learner.score(frame, "y"))
    assert learner.objective_ < 0.02
    tiny = regressor(refit_learner="lasso", regression_features=None, max_depth=0).fit(
        frame[:3], "y"
    )
    assert tiny.predict(frame[:1]) == pytest.approx([frame.y[:3].mean()])
    frame["y"] = np.where(frame.a > 0, "pure", np.where(frame.b + frame.c / 10 > 0, "up", "down"))
    learner = classifier(regression_features=None, refit_learner="logistic").fit(frame, "y")
    assert duckopt.from_json(learner.to_json()).score(frame, "y") > 0.98


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_a_refitted_glm_is_judged_by_its_deviance(power):
    frame = table(noise=1.0).assign(y=lambda frame: np.exp(frame.y / 10))
    learner = regressor(
        criterion="tweedie",
        tweedie_variance_power=power,
        regression_features=None,
        refit_learner=linear_model.TweedieRegressor(
            power=power, alpha=0.01, solver="newton-cholesky"
        ),
    ).fit(frame, "y")
    explained = d2_tweedie_score(frame.y, learner.predict(frame), power=power)
    assert learner.objective_ == pytest.approx(1 - explained)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"refit_learner": RandomForestRegressor(3)}, "not linear in the features"),
        (
            {"refit_learner": make_pipeline(PolynomialFeatures(), linear_model.Ridge())},
            "not linear in the features",
        ),
        ({"refit_learner": "logistic"}, "must be a regressor here"),
        ({"refit_learner": "ridge"}, "'lasso', 'logistic' or an estimator"),
        ({"refit_learner": linear_model.Ridge(-1)}, "cannot be fitted"),
        ({"regression_intercept": False}, "needs normalize_X=False and normalize_y=False"),
        ({"monotonic_cst": {"a": 1}}, "needs constant leaves"),
        ({"criterion": "hinge"}, "fits squared error"),
        ({"regression_features": ["a"], "special_codes": {"a": [-9]}}, "cannot use 'a'"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(parameters, message):
    with pytest.raises(duckopt.DuckoptError, match=message):
        regressor(**parameters).fit(table(60), "y")


def test_other_tasks_refuse_refitting_and_formulas_refuse_infinity():
    frame = table(60)
    with pytest.raises(duckopt.DuckoptError, match="cannot serve survival"):
        duckopt.OptimalTreeSurvivalLearner(refit_learner="lasso").fit(
            frame, frame.a.to_numpy() > 0, frame.y.to_numpy() ** 2
        )
    frame.loc[0, "c"] = np.inf
    with pytest.raises(duckopt.DuckoptError, match="'c' contains infinity"):
        regressor().fit(frame, "y")
