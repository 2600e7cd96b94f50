"""`evaluate` by segment, calibration and drift."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from scipy import stats

import duckopt
from duckopt.cli import main

pytest_plugins = ["servers"]

FEATURES = ["debt", "job"]


def loans(seed, n_rows=600, risk=0.0):
    rng = np.random.default_rng(seed)
    debt, job = rng.random(n_rows), rng.choice(["clerk", "none"], n_rows)
    chance = 0.1 + 0.3 * (debt > 0.5) + 0.2 * (job == "none") + risk
    return pd.DataFrame(
        {
            "debt": debt,
            "job": job,
            "month": rng.choice([date(2024, 1, 1), date(2024, 2, 1), None], n_rows),
            "region": rng.choice(["a", "A"], n_rows),
            "years": rng.random(n_rows) + 0.5,
            "bad": rng.random(n_rows) < chance,
            "loss": rng.poisson(5 * chance) * 1.0,
        }
    )


TRAINING, NEW = loans(0), loans(1)


@pytest.fixture(scope="module")
def tree():
    return duckopt.DecisionTreeClassifier(max_depth=2, min_samples_leaf=100).fit(
        TRAINING, "bad", features=FEATURES
    )


def as_dict(table):
    return dict(zip(table["metric"].to_pylist(), table["value"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    ("learner", "targets"),
    [
        (duckopt.DecisionTreeClassifier(max_depth=2), ["bad", "years"]),
        (duckopt.RandomForestClassifier(n_estimators=2, max_depth=2), ["loss"]),
        (duckopt.DecisionTreeRegressor(max_depth=2, criterion="poisson"), ["loss", "years"]),
        (duckopt.OptimalTreeMultiRegressor(max_depth=1, cp=0), [["loss", "years"]]),
        (duckopt.OptimalTreeSurvivalLearner(max_depth=1, cp=0), ["bad", "years"]),
        (duckopt.OptimalTreePolicyMaximizer(max_depth=1, cp=0), [["loss", "years"]]),
    ],
)
def test_a_segment_has_the_metrics_of_its_own_rows(learner, targets):
    learner.fit(TRAINING, *targets, features=FEATURES)
    table = learner.evaluate(NEW, by=["month", "region"])
    assert table.column_names == ["month", "region", "metric", "value"]
    segments = list(dict.fromkeys(zip(*table.select([0, 1]).to_pydict().values(), strict=True)))
    assert (len(segments), segments[0], segments[-1]) == (6, (date(2024, 1, 1), "A"), (None, "a"))
    size = len(table) // 6
    for rows, own in (
        (NEW[(NEW.month == date(2024, 1, 1)) & (NEW.region == "A")], table[:size]),
        (NEW[NEW.month.isna() & (NEW.region == "a")], table[-size:]),
    ):
        expected = as_dict(learner.evaluate(rows))
        assert {name: as_dict(own)[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_a_segment_has_the_rate_of_each_prediction(tree):
    table, rows = tree.evaluate(NEW, by="job"), NEW[NEW.job == "none"]
    own = as_dict(table[len(table) // 2 :])
    assert own["predicted_rate_true"] == pytest.approx(tree.predict(rows).mean())
    assert own["actual_rate_true"] == pytest.approx(rows.bad.mean())
    for by, message in (("nope", "nope"), (3, "by must be"), ("value", "has such a column")):
        with pytest.raises(duckopt.DuckoptError, match=message):
            tree.evaluate(NEW.assign(value=1), by=by)


def test_calibration_gives_each_leafs_rates_and_lift(tree):
    table = tree.calibration(NEW).to_pandas()
    leaves = NEW.assign(expected=tree.predict_proba(NEW)[:, 1]).groupby(tree.apply(NEW))
    expected = leaves[["expected", "bad"]].mean().sort_values("expected", ascending=False)
    assert table.leaf_id.tolist() == expected.index.tolist()
    assert table[["expected", "actual"]].to_numpy() == pytest.approx(expected.to_numpy())
    assert table.lift.to_numpy() == pytest.approx(expected.bad / NEW.bad.mean())
    assert table.iloc[-1][["cumulative_share", "cumulative_lift"]].tolist() == pytest.approx([1, 1])
    top = table.iloc[0]
    bounds = stats.binomtest(round(top.actual * top.n_rows), int(top.n_rows)).proportion_ci(
        method="wilson"
    )
    assert [top.actual_low, top.actual_high] == pytest.approx(bounds)
    assert len(tree.calibration(NEW, by="month")) == 3 * len(table)


def test_an_ensembles_calibration_is_by_band():
    boosted = duckopt.GradientBoostingRegressor(n_estimators=10).fit(
        TRAINING, "loss", features=FEATURES
    )
    table, predicted = (
        boosted.calibration(NEW, bands=4).to_pandas(),
        pd.Series(boosted.predict(NEW)),
    )
    expected = NEW.loss.groupby(pd.qcut(predicted, 4, labels=False)).mean()[::-1]
    assert table.band.tolist() == [1, 2, 3, 4]
    assert table.actual.to_numpy() == pytest.approx(expected)
    assert boosted.drift(NEW).summary["expected"].to_pylist() == pytest.approx([predicted.mean()])


def test_the_index_is_divided_among_the_features_that_moved(tree):
    drift = tree.drift(NEW.assign(debt=NEW.debt**3).drop(columns="bad"))
    debt, job = drift.features["psi"].to_pylist()
    assert debt + job == pytest.approx(drift.psi)
    assert debt > 0.25 > 0.02 > job
    assert "actual" not in drift.leaves.column_names


def test_a_recoded_feature_shows_as_unseen(tree):
    recoded = NEW.assign(job=NEW.job.replace("none", "NONE"), debt=NEW.debt.where(NEW.index >= 60))
    drift = tree.drift(recoded)
    assert drift.features["missing_share"].to_pylist() == [0.1, 0]
    assert drift.features["unseen_share"].to_pylist() == [None, (NEW.job == "none").mean()]
    assert "job has levels that training never saw" in repr(drift)


def test_a_change_in_the_outcome_is_not_called_stable(tree):
    assert repr(tree.drift(NEW)).splitlines()[0].endswith(": stable")
    rows = loans(2, risk=0.2)
    drift = tree.drift(rows)
    [summary] = drift.summary.to_pylist()
    assert (summary["actual"], summary["p_value"]) == pytest.approx((rows.bad.mean(), 0), abs=1e-6)
    assert "but the actual rate of true differs from the expected" in repr(drift)
    unripe = tree.drift(
        rows.assign(bad=rows.bad.where(rows.region == "a").astype("boolean")), by="region"
    )
    assert [one is None for one in unripe.summary["actual"].to_pylist()] == [True, False]
    assert unripe.psi == pytest.approx(drift.psi)
    assert "actual" not in tree.drift(rows.assign(bad=None)).summary.column_names


@pytest.mark.parametrize(("name", "target"), [("Classifier", "bad"), ("Regressor", "loss")])
def test_the_outcome_test_keeps_its_level_when_nothing_changed(name, target):
    learner = getattr(duckopt, f"DecisionTree{name}")(max_depth=2, min_samples_leaf=2000)
    learner.fit(loans(3, 20_000), target, features=FEATURES)
    rows = loans(4, 120_000)
    drift = learner.drift(rows.assign(trial=rows.index % 400), by="trial")
    for table in (drift.summary, drift.leaves):
        assert 0.02 < (table["p_value"].to_numpy() < 0.05).mean() < 0.08


def test_rates_are_shown_and_monitored_with_their_exposure():
    rates = duckopt.DecisionTreeRegressor(max_depth=1, criterion="poisson")
    rates.fit(TRAINING, "loss", features=FEATURES, exposure="years")
    first, _, _, header, _, lower, *_ = str(rates).splitlines()
    rows = TRAINING[rates.apply(TRAINING) == 1]
    assert "loss per unit of years" in first
    assert header.split()[:4] == ["rows", "exposure", "total", "loss"]
    assert lower.split()[-4:-2] == [f"{rows.years.sum():.4g}", f"{rows.loss.sum():.4g}"]
    drift = rates.drift(TRAINING)
    assert drift.psi == pytest.approx(0, abs=1e-12)
    assert drift.summary["actual"][0].as_py() == pytest.approx(
        TRAINING.loss.sum() / TRAINING.years.sum()
    )
    assert "not weighted by years" in repr(rates.drift(NEW.drop(columns="years")))


def test_postgres_monitors_as_duckdb_does(tree, postgres_engine):
    table = postgres_engine.backend.table(postgres_engine.load(pa.table(NEW)))
    for measure in (
        lambda rows: tree.evaluate(rows, by=["month", "region"]),
        lambda rows: tree.calibration(rows, by="month", bands=3),
        lambda rows: tree.drift(rows, by="region").table,
    ):
        assert measure(table).to_pylist() == [
            pytest.approx(row) for row in measure(NEW).to_pylist()
        ]


def test_the_command_line_monitors_as_python_does(tree, tmp_path):
    tree.write_json(model := tmp_path / "tree.json")
    NEW.to_csv(rows := tmp_path / "rows.csv", index=False)

    def run(command, *options):
        return (
            CliRunner()
            .invoke(main, [command, str(model), str(rows), *options], catch_exceptions=False)
            .stdout
        )

    assert run("drift") == repr(tree.drift(NEW)) + "\n"
    for command, table in (
        ("evaluate", tree.evaluate(NEW, by="region")),
        ("drift", tree.drift(NEW, by="region").table),
        ("calibration", tree.calibration(NEW, by="region")),
    ):
        printed = json.loads(run(command, "--by", "region", "--format", "json"))
        assert printed == [pytest.approx(row) for row in table.to_pylist()]
