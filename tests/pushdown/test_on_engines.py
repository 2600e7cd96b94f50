"""The aggregates behind optimal trees, and lazy scoring, on Postgres and Spark."""

import ibis
import numpy as np
import pyarrow as pa
import pytest

import duckopt
from duckopt import OptimalTreeClassifier, OptimalTreeRegressor
from duckopt.io.sources import Source
from engine_tables import QUICK, generate, mixed
from paths import assert_same, assert_same_values, splits_of

pytest_plugins = ["engine_tables"]


def queries_of(monkeypatch):
    """The results of the queries that run from now on."""
    results, fetch = [], Source.fetch
    monkeypatch.setattr(Source, "fetch", lambda *a: results.append(fetch(*a)) or results[-1])
    return results


@pytest.mark.parametrize(
    ("learner", "target", "other"),
    [(OptimalTreeClassifier, "y", "amount"), (OptimalTreeRegressor, "amount", "y")],
)
def test_a_table_within_the_budget_gives_duckdbs_tree(engine, learner, target, other):
    rows = mixed(1_000).drop_columns(other)
    table = engine.table(rows)
    here, there = (learner(max_depth=5, **QUICK).fit(data, target, "w") for data in (rows, table))
    assert splits_of(there) == splits_of(here)
    assert there.model_.summary.identifiers == ("name",)
    assert there.objective_ == pytest.approx(here.objective_, rel=1e-12)
    assert there.score(table) == pytest.approx(here.score(rows), rel=1e-12)

    predicted = there.predict(table)
    assert ibis.get_backend(predicted) is engine.backend
    actual = table.select("name", predicted=predicted).to_pyarrow().sort_by("name")
    expected = here.predict(rows.sort_by("name")).tolist()
    assert_same_values(actual["predicted"].to_pylist(), expected)


def test_an_identifier_of_whole_doubles_is_left_out(engine):
    rows = generate(200, "if(i > 2, i, 'nan'::DOUBLE) AS shop_id, u0 AS other_id, i > 99 AS y")
    tree = OptimalTreeClassifier(max_depth=1, **QUICK).fit(engine.table(rows), "y")
    assert tree.model_.summary.identifiers == ("shop_id",)


def test_many_rows_in_few_cells_give_duckdbs_tuned_tree(engine):
    rows = generate(20_000, "i % 11 AS a, 'v' || i % 7 AS b, (a > 4)::INT * (i % 7) + 9 * u0 AS y")
    here, there = (
        OptimalTreeRegressor(max_cells=1_000, ls_num_tree_restarts=5).fit(data, "y")
        for data in (rows, engine.table(rows))
    )
    assert not there.model_.summary.sampled
    assert splits_of(there) == splits_of(here)


def test_a_sampled_fit_fetches_only_aggregates_and_reports_all_rows(engine, monkeypatch):
    rows = mixed(30_000).drop_columns("amount")
    table, results = engine.table(rows), queries_of(monkeypatch)
    tree = OptimalTreeClassifier(
        max_depth=3, max_cells=1_500, criterion="misclassification", **QUICK
    ).fit(table, "y", "w")
    # Histograms take at most two passes per level, and two more.
    assert len(results) <= 9 + 2 * (3 + 1)
    assert max(len(result) for result in results if "x0" in result.column_names) <= 1_501
    single_leaf = OptimalTreeClassifier(max_depth=0, cp=0).fit(rows, "y", "w")
    wrong, baseline = (1 - one.score(rows, sample_weight="w") for one in (tree, single_leaf))
    assert tree.objective_ == pytest.approx(wrong / baseline, rel=1e-9)
    assert tree.objective_ < 0.7


@pytest.mark.parametrize(
    "x",
    [
        "DATE '1900-01-01' + i::INTEGER",
        "TIMESTAMP '2024-03-30 23:00' + to_milliseconds(i * 700)",
        "TIMESTAMPTZ '2024-03-30 23:00' + to_milliseconds(i * 700)",
    ],
)
def test_refinement_finds_an_exact_boundary_in_time(engine, x):
    rows = generate(20_000, f"{x} AS x, i > 12345 AS y")
    tree = OptimalTreeClassifier(max_depth=1, max_cells=300, **QUICK).fit(engine.table(rows), "y")
    assert tree.score(rows) == 1


def test_rare_and_heavy_rows_survive_sampling(engine):
    x = "CASE WHEN i % 3 = 0 THEN 0.5 ELSE u0 END"
    rows = generate(60_000, f"{x} AS x, if(i % 3000 = 1, 'r', 'v') AS level, level = 'r' AS y")
    tree = OptimalTreeClassifier(max_depth=1, max_cells=500, **QUICK).fit(engine.table(rows), "y")
    assert tree.score(rows) == 1


@pytest.mark.parametrize("max_cells", [None, 500])
@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("OptimalTreeMultiClassifier", [["arm", "died"]], {}),
        ("OptimalTreeMultiRegressor", [["time", "gain"]], {}),
        ("OptimalTreeSurvivalLearner", ["died", "time"], {}),
        ("OptimalTreeSurvivalLearner", ["died", "time"], {"criterion": "integratedbrier"}),
        ("OptimalTreePrescriptionMaximizer", ["arm", "gain"], {}),
        ("OptimalTreePolicyMaximizer", [["time", "gain"]], {}),
    ],
)
def test_every_task_trains_in_the_engine(engine, name, targets, options, max_cells):
    rows = generate(
        3_000,
        """u0 AS x, 'v' || i % 3 AS level, if(u1 < 0.5, 'call', 'mail') AS arm,
        u2 < 0.2 + u0 AS died, 0.1 + u3 * if(u0 < 0.4, 1, 5) AS time,
        u4 + 3 * ((arm = 'call') = (u0 < 0.4))::INT AS gain""",
    )
    table = engine.table(rows)
    here, there = (
        getattr(duckopt, name)(max_depth=1, max_cells=size, cp=0, **options).fit(
            data, *targets, features=["x", "level"]
        )
        for data, size in ((rows, None), (table, max_cells))
    )
    if max_cells:
        assert there.objective_ == pytest.approx(here.objective_, abs=0.02)
    else:
        assert splits_of(there) == splits_of(here)
        assert there.objective_ == pytest.approx(here.objective_, rel=1e-9)
        assert there.score(table) == pytest.approx(here.score(rows), rel=1e-9)
        lazy, local = (there.predict_table(data) for data in (table, rows))
        assert_same(lazy.to_pyarrow().sort_by("x"), local.sort_by("x").to_pydict())


def test_sampled_hyperplanes_and_linear_leaves_report_the_loss_of_all_rows(engine):
    a, b, c = np.random.default_rng(0).normal(size=(3, 3000))
    amount = np.where(a + b > 0, 2, -3) * c
    features = {"a": a, "b": b, "c": np.where(np.arange(3000) % 97, c, np.nan)}
    rows = pa.table(features | {"amount": amount, "y": amount > 0})
    table = engine.table(rows)
    shared = {"max_depth": 1, "cp": 0, "max_cells": 800, "ls_num_tree_restarts": 20}
    shared |= {"hyperplane_config": {"sparsity": 2}, "regression_features": ["c"]}

    tree = duckopt.OptimalTreeRegressor(regression_lambda=0, **shared)
    tree.fit(table, "amount", features=list(features))
    assert tree.objective_ == pytest.approx(1 - tree.score(rows, "amount"))
    assert tree.objective_ < 0.05

    tree = duckopt.OptimalTreeClassifier(**shared).fit(table, "y", features=list(features))
    share, errors = np.mean(amount > 0), tree.predict_proba(rows)[:, 1] - (amount > 0)
    assert tree.objective_ == pytest.approx(np.mean(errors**2) / (share * (1 - share)))
    assert tree.objective_ < 0.3
