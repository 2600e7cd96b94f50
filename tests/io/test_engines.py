"""Training and lazy scoring on the DuckDB, Postgres and PySpark backends of Ibis."""

from dataclasses import replace

import duckdb
import ibis
import numpy as np
import pytest

import duckopt
from duckopt import DuckoptError, OptimalTreeClassifier, OptimalTreeRegressor
from duckopt.io import sources
from duckopt.io.sources import Source, open_source
from duckopt.predict import batches
from duckopt.pushdown import aggregation
from duckopt.sqlgen.dialects import DIALECTS
from paths import assert_same, assert_same_values, splits_of

pytest_plugins = ["servers"]

QUICK = {"cp": 0, "ls_num_tree_restarts": 5}


@pytest.fixture(params=["postgres", "spark"])
def engine(request):
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture(params=["duckdb", "postgres"])
def transactional(request):
    return request.getfixturevalue(f"{request.param}_engine")


def generate(n_rows, columns):
    draws = ", ".join(f"hash(hash(i, {n}) + {n}) / 2.0 ** 64 AS u{n}" for n in range(8))
    with duckdb.connect() as con:
        query = f"SELECT {columns} FROM (SELECT i, {draws} FROM range({n_rows}) r(i))"
        return con.sql(query).to_arrow_table()


def mixed(n_rows):
    """A feature of every type, each of which matters to `amount` and so to `y`."""
    return generate(
        n_rows,
        """CASE WHEN i % 13 = 0 THEN 'nan'::DOUBLE WHEN i % 17 > 0 THEN u0 END AS "debt, %",
        (u1 * 100)::DECIMAL(5, 2) AS price, u2::FLOAT AS single, (u3 < 0.5) AS flag,
        ['a', 'A', 'don''t', NULL][1 + i % 4] AS level, (u4 * 9)::SMALLINT AS "order",
        DATE '2024-01-01' + (u5 * 300)::INTEGER AS day,
        TIMESTAMP '2024-01-01' + to_seconds(u6 * 1e7) AS seen,
        TIMESTAMPTZ '2024-01-01' + to_seconds(u7 * 1e7) AS paid,
        'customer' || i AS name, (1 + i % 3)::INTEGER AS w,
        list_sum([u0 > .3, u1 > .4, u2 > .5, flag, i % 4 = 1, u4 > .6, u5 > .5, u6 > .4, u7 > .5]
            ::INTEGER[]) + u1 * u2 AS amount,
        CASE WHEN i % 50 > 0 THEN if(amount > 4.5, 'Yes', 'yes') END AS y""",
    )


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
    found = table.select("name", predicted=predicted).to_pyarrow().sort_by("name")
    expected = here.predict(rows.sort_by("name")).tolist()
    assert_same_values(found["predicted"].to_pylist(), expected)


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
    assert len(results) <= 9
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


def test_the_table_may_be_a_join_with_an_aggregate_and_a_frame(engine):
    customers = engine.table(generate(300, "i AS key, i % 3 AS region, i % 100 > 41 AS y"))
    orders = engine.table(generate(3_000, "i % 300 AS key, (i % 100) / 7 AS paid"))
    regions = ibis.memtable({"region": [0, 1, 2], "region_name": ["n", "s", "w"]})
    spent = orders.group_by("key").aggregate(spent=orders.paid.sum())
    joined = customers.join(spent, "key").join(regions, "region").drop("key")
    tree = OptimalTreeClassifier(max_depth=1, **QUICK).fit(joined, "y")
    assert tree.objective_ == 0
    assert tree.model_.summary.n_rows == 300


def test_rows_stream_in_batches_up_to_a_limit(engine, monkeypatch):
    table = engine.table(generate(70_000, "i, 'v' || i % 3 AS level"))
    with open_source(table) as source:
        batches = list(source.batches(source.table, 70_000))
        assert len(batches) > 1
        assert np.sort(np.concatenate([one["i"] for one in batches])).tolist() == [*range(70_000)]
        monkeypatch.setattr(sources, "MAX_PULLED_VALUES", 100_000)
        with pytest.raises(DuckoptError, match="70,000 rows of 2 columns"):
            next(source.batches(source.table, 70_000))


def test_an_engines_error_is_one_plain_message(engine):
    table = engine.table(generate(10, "'v' || i AS x, i % 2 AS y"))
    with pytest.raises(DuckoptError, match=r"^(Postgres|Spark): [^\n]*v\d[^\n]*$"):
        OptimalTreeClassifier().fit(table.mutate(x=table.x.cast("int32")), "y")
    assert table.count().execute() == 10


@pytest.mark.parametrize(
    "vary",
    [
        lambda table: table.mutate(x=ibis.random()),
        lambda table: table.mutate(x=(ibis.random() < 0.5).ifelse("a", "b")),
        lambda table: table.filter(ibis.random() < 0.5),
    ],
)
def test_a_source_that_changes_between_passes_stops_the_fit(transactional, vary):
    table = transactional.table(generate(2_000, "u0 AS x, u1 < 0.5 AS y"))
    with pytest.raises(DuckoptError, match="Two passes over the data disagree"):
        OptimalTreeClassifier(max_depth=1, cp=0).fit(vary(table), "y")


def test_writes_during_a_fit_are_not_seen(transactional, monkeypatch):
    name = transactional.load(generate(2_000, "u0 AS x, u0 < 0.5 AS y"))
    backend, fetch = transactional.backend, Source.fetch
    writer = backend.con.cursor() if backend.name == "duckdb" else transactional.connect().con

    def fetch_and_write(*arguments):
        result = fetch(*arguments)
        writer.execute(f"INSERT INTO {name} VALUES (0.1, false)")
        return result

    monkeypatch.setattr(Source, "fetch", fetch_and_write)
    tree = OptimalTreeClassifier(max_depth=1, max_cells=500, cp=0).fit(backend.table(name), "y")
    assert (tree.model_.summary.n_rows, tree.objective_) == (2_000, 0)
    assert transactional.rows(f"SELECT count(*) AS n FROM {name}")[0]["n"] > 2_000


def test_a_fit_inside_the_users_transaction_sees_it_and_leaves_it_open(transactional):
    name = transactional.load(generate(10, "u0 AS x, u0 < 0.5 AS y"))
    table, con = transactional.backend.table(name), transactional.backend.con
    con.execute("BEGIN")
    con.execute(f"INSERT INTO {name} VALUES (0.1, false)")
    assert OptimalTreeClassifier(max_depth=1, cp=0).fit(table, "y").model_.summary.n_rows == 11
    count = f"SELECT count(*) AS n FROM {name}"
    assert transactional.rows(count) == [{"n": 11}]
    con.execute("ROLLBACK")
    assert transactional.rows(count) == [{"n": 10}]


def test_postgres_needs_only_read_rights_and_keeps_its_settings(postgres_engine):
    postgres_engine.backend.con.execute("""
        CREATE TYPE size AS ENUM ('small', 'large');
        CREATE TABLE guarded AS SELECT (ARRAY['small', 'large'])[1 + i % 2]::size AS size,
            (i % 3)::TEXT::CHAR(4) AS padded, i / 7.0 AS ratio, md5((i % 5)::TEXT)::UUID AS shop,
            i % 2 = 0 AND i % 3 = 0 AS y FROM generate_series(1, 3000) i;
        CREATE ROLE reader LOGIN; GRANT SELECT ON guarded TO reader;
        REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC;
        ALTER ROLE reader SET default_transaction_read_only = on""")
    reader = postgres_engine.connect("reader")
    settings, table = reader.con.execute("SHOW ALL").fetchall(), reader.table("guarded")
    tree = OptimalTreeClassifier(max_depth=2, max_cells=500, **QUICK).fit(table, "y")
    assert tree.objective_ == 0
    assert (tree.predict(table) == table.y).all().execute()
    assert all(
        r["y"] == r["predicted_y"] for r in postgres_engine.rows(tree.to_sql("guarded", "postgres"))
    )
    assert reader.con.execute("SHOW ALL").fetchall() == settings
    assert reader.con.info.transaction_status.name == "IDLE"


def test_spark_persists_the_rows_once_and_keeps_only_the_users_own_cache(spark_engine):
    session = spark_engine.session
    name = spark_engine.load(generate(2_000, "u0 AS x"))
    session.table(name).cache().count()
    settings = session.conf.getAll
    views, table = session.catalog.listTables(), spark_engine.backend.table(name)
    drawn = table.mutate(x=ibis.random()).mutate(y=ibis._.x < 0.3)
    for rows in (drawn, table.mutate(y=table.x < 0.3)):
        assert (
            OptimalTreeClassifier(max_depth=1, max_cells=500, cp=0).fit(rows, "y").objective_ == 0
        )
    assert session.catalog.listTables() == views
    assert session.conf.getAll == settings
    assert session.catalog.isCached(name)
    assert session.sparkContext._jsc.getPersistentRDDs().size() == 1


def test_another_backend_is_refused_by_name():
    table = ibis.sqlite.connect().create_table("t", schema={"x": "int64", "y": "int64"})
    with pytest.raises(DuckoptError, match="not on sqlite"):
        OptimalTreeClassifier().fit(table, "y")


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
    monkeypatch.setitem(DIALECTS, "postgres", replace(DIALECTS["postgres"], most_nodes=37))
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
