"""Held-out figures and ROC curves, against SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import duckopt

STUMP = {"max_depth": 1, "cp": 0}


def table(seed, n_rows=300):
    rng = np.random.default_rng(seed)
    x, dose = rng.integers(2, size=n_rows), rng.choice(["high", "low"], n_rows)
    value = rng.normal(size=n_rows) + 3 * x * (dose == "high") + 2 * (1 - x) * (dose == "low")
    return pd.DataFrame(
        {
            "x": x,
            "dose": dose,
            "value": 1e9 + value,
            "other": 1e9 + 1 + rng.normal(size=n_rows) - 3 * x,
            "bad": rng.random(n_rows) < 0.2 + 0.4 * x,
            "time": np.ceil(rng.exponential(20 - 14 * x)),
            "died": rng.random(n_rows) < 0.7,
        }
    )


TRAINING, HELD = table(0), table(1)


def by_leaf(learner, *targets, **options):
    """Each leaf's rule with its held-out rows."""
    learner.fit(TRAINING, *targets, features=["x"])
    rules = learner.rules(HELD, **options).to_pylist()
    assert len(rules) == 2
    return [(rule, HELD[learner.apply(HELD) == rule["leaf_id"]]) for rule in rules]


def interval(rule, name):
    return [rule[f"holdout_{name}{end}"] for end in ("", "_low", "_high")]


def student(values):
    bounds = stats.ttest_1samp(values - 1e9, 0).confidence_interval()
    return pytest.approx([values.mean(), 1e9 + bounds.low, 1e9 + bounds.high], abs=1e-5, rel=0)


def test_shares_have_wilson_intervals():
    for rule, rows in by_leaf(duckopt.OptimalTreeClassifier(**STUMP), "bad", confidence=0.9):
        bounds = stats.binomtest(rows.bad.sum(), len(rows)).proportion_ci(0.9, "wilson")
        assert rule["holdout_n_rows"] == len(rows)
        assert interval(rule, "proba_true") == pytest.approx([rows.bad.mean(), *bounds])


def test_means_have_student_intervals_even_at_a_large_offset():
    for rule, rows in by_leaf(duckopt.OptimalTreeMultiRegressor(**STUMP), ["value", "other"]):
        assert interval(rule, "predicted_other") == student(rows.other)


def test_a_treatment_is_judged_by_the_rows_that_received_it():
    for rule, rows in by_leaf(duckopt.OptimalTreePrescriptionMaximizer(**STUMP), "dose", "value"):
        assert interval(rule, "outcome_low") == student(rows.value[rows.dose == "low"])


def test_a_policy_is_judged_by_its_rewards():
    learner = duckopt.OptimalTreePolicyMaximizer(**STUMP).fit(
        HELD, ["value", "other"], features="x"
    )
    held = HELD.assign(other=HELD.other + 1)
    for rule in learner.rules(held).to_pylist():
        rewards = held.other[learner.apply(held) == rule["leaf_id"]]
        assert interval(rule, "outcome_other") == student(rewards)


def test_survival_has_greenwood_intervals():
    learner = duckopt.OptimalTreeSurvivalLearner(**STUMP)
    for rule, rows in by_leaf(learner, "died", "time"):
        horizon = learner.model_.heads[0].horizons[0]
        curve = stats.ecdf(stats.CensoredData.right_censored(rows.time, ~rows.died)).sf
        with pytest.warns(RuntimeWarning) if curve.probabilities[-1] == 0 else np.errstate():
            bounds = curve.confidence_interval(method="log-log")
        expected = [float(one.evaluate(horizon)) for one in (curve, bounds.low, bounds.high)]
        assert interval(rule, f"survival_at_{horizon}") == pytest.approx(expected)
        for name in ("hazard", "expected_time"):
            value, low, high = interval(rule, name)
            assert low < value < high
            assert value == pytest.approx(rule[name], rel=0.3)


def test_a_leaf_with_no_held_out_rows_has_no_figures():
    tree = duckopt.OptimalTreeClassifier(**STUMP).fit(TRAINING, "bad", features=["x"])
    _, empty = tree.rules(HELD[HELD.x == 0]).to_pylist()
    assert (empty["holdout_n_rows"], interval(empty, "proba_true")) == (0, [None] * 3)


def test_the_size_of_the_weights_does_not_narrow_an_interval():
    tree = duckopt.OptimalTreeClassifier(max_depth=0, cp=0).fit(TRAINING, "bad")
    [plain], [heavy] = (tree.rules(HELD, None, w).to_pylist() for w in (None, [1000] * len(HELD)))
    assert interval(heavy, "proba_true") == pytest.approx(interval(plain, "proba_true"))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("Classifier", ["bad"]),
        ("MultiRegressor", [["value", "other"]]),
        ("SurvivalLearner", ["died", "time"]),
        ("PrescriptionMaximizer", ["dose", "value"]),
        ("PolicyMaximizer", [["value", "other"]]),
    ],
)
def test_copies_of_a_row_in_one_group_do_not_narrow_an_interval(name, targets):
    training, held = (rows.assign(patient=rows.index) for rows in (TRAINING, HELD))
    tree = getattr(duckopt, f"OptimalTree{name}")(**STUMP)
    tree.fit(training, *targets, features=["x"], groups="patient")
    copies = pd.concat([held] * 4)
    single, copied = (
        tree.rules(rows).to_pandas().filter(regex="_low|_high") for rows in (HELD, copies)
    )
    assert copied.notna().to_numpy().mean() > 0.5
    np.testing.assert_allclose(copied, single, rtol=1e-12, atol=1e-9)
    if name == "PolicyMaximizer":
        single, copied = (tree.evaluate(rows)["value"].to_pylist() for rows in (HELD, copies))
        assert copied[1:] == pytest.approx(single[1:], rel=1e-12, abs=1e-9)
    assert "Grouped by patient" in str(tree)


def test_the_roc_curve_is_that_of_scikit_learn():
    tree = duckopt.OptimalTreeClassifier(max_depth=3, cp=0).fit(TRAINING, "bad")
    weights, shares = HELD.time.to_numpy(), tree.predict_proba(HELD)[:, 1]
    expected = metrics.roc_curve(HELD.bad, shares, sample_weight=weights, drop_intermediate=False)
    curve = tree.roc_curve(HELD, sample_weight=weights).to_pydict()
    names = ("false_positive_rate", "true_positive_rate", "threshold")
    assert np.array([curve[name] for name in names]) == pytest.approx(np.array(expected))
    assert f"AUC {metrics.roc_auc_score(HELD.bad, shares):.3f}" in tree.plot_roc(HELD).to_svg()
    with pytest.raises(duckopt.DuckoptError, match="both of the class and of another"):
        tree.roc_curve(HELD[HELD.bad])
