"""CART and the ensembles on Postgres and Spark."""

from dataclasses import replace

import numpy as np
import pytest

import duckopt
from duckopt import DuckoptError
from duckopt.io import sources
from duckopt.io.sources import Source
from duckopt.predict import batches
from duckopt.pushdown import aggregation
from duckopt.sqlgen.dialects import DIALECTS
from engine_tables import generate, mixed
from paths import assert_same, splits_of

pytest_plugins = ["engine_tables"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DecisionTreeClassifier", {}),
        ("RandomForestClassifier", {"n_estimators": 20}),
        ("GradientBoostingClassifier", {"n_estimators": 5}),
    ],
)
def test_greedy_learners_give_duckdbs_model(engine, name, options):
    rows = mixed(600).select(["debt, %", "price", "level", "day", "y"])
    table = engine.table(rows)
    here, there = (
        getattr(duckopt, name)(max_depth=2, **options).fit(data, "y") for data in (rows, table)
    )
    assert there.model_.trees == here.model_.trees
    assert there.score(table) == here.score(rows)


@pytest.fixture
def small_budget(monkeypatch):
    for name in ("_MIN_CELLS", "_MAX_CELLS"):
        monkeypatch.setattr(aggregation, name, 1_000)
    monkeypatch.setattr(sources, "MAX_PULLED_VALUES", 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DecisionTreeClassifier", {"min_samples_leaf": 700, "criterion": "entropy"}),
        ("DecisionTreeClassifier", {"max_leaf_nodes": 7, "min_samples_split": 3_000}),
        ("DecisionTreeRegressor", {"ccp_alpha": 0.01}),
        ("DecisionTreeRegressor", {"max_depth": 2, "criterion": "poisson"}),
    ],
)
def test_cart_on_few_cells_is_exact_without_the_rows(engine, request, name, options):
    rows = generate(
        20_000,
        """nullif((u0 * 9)::INTEGER, 3) AS a, 'v' || (u1 * 4)::INTEGER AS b,
        (3 * u0 * u1 + u2)::INTEGER AS y""",
    )
    here = getattr(duckopt, name)(**options).fit(rows, "y")
    request.getfixturevalue("small_budget")
    there = here.with_params().fit(engine.table(rows), "y")
    assert splits_of(there) == splits_of(here)
    assert (there.objective_, there.cp_) == pytest.approx((here.objective_, here.cp_), rel=1e-6)
    assert_same(there.predict_table(rows), here.predict_table(rows).to_pydict())


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
def test_cart_on_a_sample_has_the_leaves_and_limits_of_all_rows(engine, criterion):
    rows = mixed(20_000).drop_columns("y")
    tree = duckopt.DecisionTreeRegressor(
        criterion=criterion, max_depth=4, min_samples_leaf=900, max_surrogates=1
    ).fit(engine.table(rows), "amount")
    leaves, amounts = tree.apply(rows), rows["amount"].to_numpy()
    middle = np.mean if criterion == "squared_error" else np.median
    assert tree.model_.summary.sampled
    assert tree.get_n_leaves() > 8
    for leaf in tree.rules().to_pylist():
        own = amounts[leaves == leaf["leaf_id"]]
        assert leaf["n_rows"] == len(own) >= 900
        assert leaf["predicted_amount"] == pytest.approx(middle(own))


@pytest.mark.usefixtures("small_budget")
def test_cart_on_a_sample_keeps_its_other_promises_on_all_rows(postgres_engine):
    rows = generate(30_000, "u0 AS a, u1 AS b, (u3 < 0.01 + if(u0 > 0.9, 0.3, 0))::INTEGER AS y")
    table, tree = postgres_engine.table(rows), duckopt.DecisionTreeRegressor

    [grown] = tree(min_impurity_decrease=2e-5).fit(table, "y").model_.trees
    losses = np.array([node.loss for node in grown.nodes]) * np.var(rows["y"])
    assert min(losses[i] - losses[list(grown.children(i))].sum() for i, _ in grown.splits()) >= 2e-5

    [binned] = tree(max_bins=2, max_depth=4).fit(table, "y").model_.trees
    assert len({(split.feature, split.value) for _, split in binned.splits()}) == 2
    assert tree(criterion="poisson", max_depth=8).fit(table, "y").predict(rows).min() > 0


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
def test_a_large_tree_is_summed_in_parts(postgres_engine, monkeypatch, criterion):
    rows = generate(5_000, "u0 AS a, u1 AS b, (100 * (u0 + u1 + u2))::INTEGER AS y")
    table = postgres_engine.table(rows)
    tree = duckopt.DecisionTreeRegressor(criterion=criterion, max_leaf_nodes=150)
    whole = tree.fit(table, "y").rules().to_pydict()
    monkeypatch.setitem(DIALECTS, "postgres", replace(DIALECTS["postgres"], max_query_nodes=37))
    assert_same(tree.fit(table, "y").rules(), whole)


def test_medians_fetch_far_fewer_rows_than_a_large_table_has(postgres_engine, monkeypatch):
    rows, sizes, fetch = generate(300_000, "(u0 * 2)::INTEGER AS a, u0 + u1 AS y"), [], Source.fetch
    monkeypatch.setattr(Source, "fetch", lambda *a: sizes.append(len(r := fetch(*a))) or r)
    tree = duckopt.DecisionTreeRegressor(criterion="absolute_error", max_depth=1)
    is_lower = tree.fit(postgres_engine.table(rows), "y").apply(rows) == 1
    assert max(sizes) < 50_000
    median = np.median(rows["y"].to_numpy()[is_lower])
    assert tree.predict(rows)[is_lower][0] == pytest.approx(median, abs=1e-4)


@pytest.mark.usefixtures("small_budget")
def test_what_needs_every_row_is_refused_past_the_limit(engine):
    table = engine.table(generate(100, "u0 AS x, u1 < 0.5 AS arm, u2 AS y"))
    with pytest.raises(DuckoptError, match="100 rows of"):
        duckopt.RandomForestRegressor().fit(table, "y")
    with pytest.raises(DuckoptError, match="100 rows of"):
        duckopt.OptimalTreePolicyMaximizer().fit(table, "y", treatments="arm")


def test_a_large_ensemble_is_measured_on_streamed_rows(engine, monkeypatch):
    rows = mixed(600).select(["debt, %", "price", "level", "day", "y"])
    forest = duckopt.RandomForestClassifier(n_estimators=5).fit(rows, "y")
    monkeypatch.setattr(batches, "_SQL_NODES", 0)
    there, here = (forest.evaluate(data)["value"] for data in (engine.table(rows), rows))
    assert there.to_pylist() == pytest.approx(here.to_pylist())
