"""Tables with more rows than the budget of cells. A small `max_cells` makes small tables such."""

import ibis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from duckopt import OptimalTreeClassifier, OptimalTreeRegressor
from duckopt.io.inputs import open_inputs
from duckopt.pushdown.aggregation import aggregate
from duckopt.pushdown.training_data import WEIGHT_ROLE, profile
from paths import splits_of

QUICK = {"cp": 0, "ls_num_tree_restarts": 5}


def uniform(seed, of="i"):
    return f"(hash(hash({of}, {seed}) + {seed}) / 2.0 ** 64)"


def create(con, n_rows, **columns):
    listed = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {listed} FROM range({n_rows}) r(i)")
    return con.table("t")


def cells_of(data, max_cells, weight=None, learner=OptimalTreeClassifier):
    with open_inputs(data, {"y": "y", WEIGHT_ROLE: weight}) as inputs:
        training = profile(inputs, None)
        return aggregate(training, learner()._task(training.rows), max_cells)


def errors(tree, con):
    return con.sql(f"SELECT count_if(y <> predicted_y) FROM ({tree.to_sql('t')})").fetchall()[0][0]


def noisy(con, n_rows, **more):
    rule = f"((a < 0.4) <> (b < 0.7)) <> ({uniform(3)} < 0.1)"
    return create(con, n_rows, a=uniform(1), b=uniform(2), **more, y=rule)


def test_threads_and_row_order_change_no_split(con):
    noisy(con, 500_000, twin="a")
    con.execute("CREATE TABLE shuffled AS FROM t ORDER BY hash(b)")
    found = []
    for threads, table in ((1, "t"), (2, "t"), (2, "shuffled")):
        con.execute(f"SET threads = {threads}")
        tree = OptimalTreeClassifier(max_depth=2, n_jobs=threads, **QUICK)
        found.append(splits_of(tree.fit(con.table(table), "y")))
        assert tree.model_.summary.sampled
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("rare", ["'r'", "NULL"])
def test_every_row_of_a_rare_level_is_sampled(con, rare):
    level = f"CASE WHEN i % 20000 = 7 THEN {rare} ELSE 'v' || i % 3 END"
    cells = cells_of(create(con, 200_000, x=uniform(1), level=level, y="i % 2"), 2_000)
    assert np.bincount(cells.ranks[1])[0 if rare == "NULL" else 1] == 10


@pytest.mark.parametrize("learner", [OptimalTreeClassifier, OptimalTreeRegressor])
def test_forty_positive_rows_in_a_million_are_isolated(con, learner):
    level = "CASE WHEN i % 25000 = 7 THEN 'r' ELSE 'v' || i % 9 END"
    rows = create(con, 1_000_000, x=uniform(1), level=level, y="(level = 'r')::INTEGER")
    tree = learner(max_depth=1, max_cells=5_000, **QUICK).fit(rows, "y")
    assert tree.model_.summary.sampled
    assert errors(tree, con) == 0
    assert min(node.n_rows for node in tree.model_.trees[0].nodes) == 40


def test_few_cells_in_many_rows_lose_nothing(con):
    rows = create(con, 200_000, a="i % 30", b="i % 7", y=f"{uniform(1)} < (a + b) / 40")
    cells = cells_of(rows, 500)
    assert cells.is_exact
    assert cells.n_rows.sum() == 200_000
    small, whole = (
        OptimalTreeClassifier(max_depth=3, max_cells=size, **QUICK).fit(rows, "y")
        for size in (500, 200_000)
    )
    assert small.model_.trees == whole.model_.trees


@pytest.mark.parametrize("max_cells", [300, 3_000, 9_000])
def test_a_continuous_target_over_few_cells_is_summed_and_not_sampled(con, max_cells):
    rows = create(con, 30_000, a="i % 30", b="i % 7", y=f"1e9 + a * b + 40 * {uniform(1)}")
    small, whole = (
        OptimalTreeRegressor(max_depth=2, max_cells=size, **QUICK).fit(rows, "y")
        for size in (max_cells, 30_000)
    )
    assert not small.model_.summary.sampled
    assert splits_of(small) == splits_of(whole)
    assert small.objective_ == pytest.approx(whole.objective_, rel=1e-9)


@pytest.mark.parametrize("one_in", [2, 100])
def test_heavy_rows_among_unique_ones_keep_their_counts(con, one_in):
    key = f"CASE WHEN i % {one_in} = 0 THEN -1 - i // {one_in} % 5 ELSE i END"
    rows = create(con, 200_000, a=uniform(1, key), b=uniform(2, key), y="a < b")
    cells = cells_of(rows, 2_000)
    heavy = cells.n_rows > 1
    assert cells.is_sampled
    assert 1_500 < len(cells) <= 2_000
    assert cells.counts[heavy].tolist() == [200_000 / one_in / 5] * 5
    assert cells.counts.sum() == pytest.approx(200_000, rel=0.08)


@pytest.mark.parametrize("copies", [3, 40])
def test_evenly_repeated_rows_fill_the_budget(con, copies):
    cells = cells_of(create(con, 200_000, a=uniform(1, f"i // {copies}"), y="a < 0.5"), 2_000)
    assert 1_500 < len(cells) <= 2_000
    assert cells.counts.sum() == pytest.approx(200_000, rel=0.08)


def test_the_few_rows_that_carry_most_weight_are_all_kept(con):
    weight = "CASE WHEN i % 2000 = 0 THEN 1e7 ELSE 10 END"
    rows = create(
        con, 100_000, a=uniform(1), w=weight, y="CASE w WHEN 10 THEN a < .8 ELSE a > .3 END"
    )
    cells = cells_of(rows, 1_000, "w")
    assert (cells.weights > cells.weights.max() / 2).sum() == 50
    assert len(cells) <= 1_000
    tree = OptimalTreeClassifier(max_depth=1, max_cells=1_000, **QUICK).fit(rows, "y", "w")
    assert tree.score(rows, sample_weight="w") > 0.995


def test_a_rare_level_with_common_labels_is_in_the_sample(con):
    level = "CASE WHEN i % 10000 = 0 THEN 'rare' ELSE 'v' || i % 3 END"
    cells = cells_of(create(con, 100_000, x=uniform(1), level=level, y="x < 0.5"), 1_000)
    assert cells.features[1].levels == ("rare", "v0", "v1", "v2")
    assert cells.counts[cells.ranks[1] == 1].tolist() == [1] * 10


@pytest.mark.parametrize(
    ("value", "cut"),
    [
        ("i / 1000", "61.2345"),
        ("(i / 1000)::FLOAT", "61.2345"),
        ("i - 70000", "-8766"),
        ("DATE '1900-01-01' + (i // 3)::INTEGER", "DATE '1955-11-05'"),
        ("TIMESTAMP '2024-01-01' + to_minutes(i)", "TIMESTAMP '2024-02-12 12:34:00'"),
        ("TIMESTAMP '2024-01-01' + to_milliseconds(i)", "TIMESTAMP '2024-01-01 00:01:01.234'"),
        (
            "TIMESTAMPTZ '2024-01-01 00:00:00+00' + to_minutes(i)",
            "TIMESTAMPTZ '2024-02-12 12:34:00+00'",
        ),
    ],
)
def test_refinement_finds_the_exact_boundary_that_the_sample_misses(con, value, cut):
    con.execute("SET TimeZone = 'Asia/Kolkata'")
    x = f"CASE WHEN i % 11 > 0 THEN {value} END"
    rows = create(con, 100_000, x=x, other=uniform(1), y=f"coalesce(x > {cut}, true)")
    tree = OptimalTreeClassifier(max_depth=1, max_cells=500, **QUICK).fit(rows, "y")
    assert errors(tree, con) == 0


def test_refinement_keeps_special_codes_on_their_side(con):
    x = "CASE i % 10 WHEN 0 THEN -9 WHEN 1 THEN 30000 ELSE i // 2 END"
    rows = create(con, 100_000, x=x, other=uniform(1), y="x = -9 OR (x > 29990 AND x <> 30000)")
    tree = OptimalTreeClassifier(
        max_depth=1, max_cells=500, special_codes={"x": [-9, 30000]}, **QUICK
    )
    assert errors(tree.fit(rows, "y"), con) == 0


def test_refinement_settles_every_level(con):
    rule = "CASE WHEN a < 0.4 THEN b < 0.7 ELSE b > 0.2 END"
    rows = create(con, 100_000, a=uniform(1), b=uniform(2), y=rule)
    tree = OptimalTreeClassifier(max_depth=2, max_cells=1_000, **QUICK).fit(rows, "y")
    assert errors(tree, con) <= 3


@pytest.mark.parametrize("minbucket", [300, 3_000, 9_000])
def test_minbucket_holds_and_the_objective_is_a_rescoring_of_all_rows(con, minbucket):
    rows = noisy(con, 50_000)
    tree = OptimalTreeClassifier(
        max_depth=4, max_cells=400, minbucket=minbucket, criterion="misclassification", **QUICK
    ).fit(rows, "y")
    sizes = np.bincount(tree.apply(rows))
    assert sizes[sizes > 0].min() >= minbucket
    assert sizes[sizes > 0].tolist() == tree.rules()["n_rows"].to_pylist()
    [(rarer,)] = con.sql("SELECT least(count_if(y), count_if(NOT y)) FROM t").fetchall()
    assert tree.objective_ == pytest.approx(errors(tree, con) / rarer, rel=1e-12)
    assert tree.objective_ < 0.6


def test_a_sampled_regression_reports_the_loss_of_all_rows(con):
    y = f"exp(3 * a) * (1 + {uniform(3)})"
    rows = create(con, 50_000, a=uniform(1), b=uniform(2), w=f"{uniform(4)} ** 4", y=y)
    tree = OptimalTreeRegressor(max_depth=3, max_cells=1_000, **QUICK).fit(rows, "y", "w")
    assert tree.objective_ == pytest.approx(1 - tree.score(rows, sample_weight="w"), rel=1e-9)


def test_tuning_on_a_sample_finds_the_planted_tree(con):
    tree = OptimalTreeClassifier(max_cells=3_000, ls_num_tree_restarts=10)
    assert tree.fit(noisy(con, 50_000), "y").get_n_leaves() == 4


def test_every_kind_of_input_gives_the_same_tree(con, tmp_path):
    rows = noisy(
        con,
        20_000,
        count="nullif(i % 50, 7)::SMALLINT",
        gap=f"CASE WHEN i % 5 > 0 THEN {uniform(5)} END",
        level="'v' || i % 4",
        day="DATE '2024-01-01' + (i % 300)::INTEGER",
    )
    table = rows.to_arrow_table()
    pq.write_table(table, tmp_path / "t.parquet")
    rows.write_csv(str(tmp_path / "t.csv"))
    with_nan = table.set_column(3, "gap", pa.array(table["gap"].to_numpy()))
    lazy = ibis.duckdb.connect().read_parquet(tmp_path / "t.parquet")
    inputs = [rows, table, with_nan, rows.df(), rows.pl(), lazy, tmp_path / "t.parquet"]
    leaves = [
        OptimalTreeClassifier(max_depth=3, max_cells=500, **QUICK).fit(data, "y").apply(data)
        for data in inputs
        if data is not lazy
    ]
    tree = OptimalTreeClassifier(max_depth=3, max_cells=500, **QUICK).fit(lazy, "y")
    assert all(np.array_equal(one, tree.apply(table)) for one in leaves)


def test_an_array_gives_the_tree_of_its_table(con):
    rows = noisy(con, 20_000, count="i % 50")
    frame = rows.df()
    tree = OptimalTreeClassifier(max_depth=3, max_cells=500, **QUICK)
    expected = tree.fit(rows, "y").apply(rows)
    y, matrix = frame.pop("y").to_numpy(), frame.to_numpy()
    assert np.array_equal(tree.fit(matrix, y).apply(matrix), expected)


@pytest.mark.parametrize("hashed", [uniform(0), "i % 2"])
def test_a_sample_fills_its_budget_whichever_columns_tell_rows_apart(con, hashed):
    columns = {f"x{n}": uniform(n) if n % 2 else hashed for n in range(8)}
    cells = cells_of(create(con, 100_000, **columns, y="i % 3 = 0"), 5_000)
    assert 4_700 < len(cells) <= 5_000
    assert cells.total[-1] == pytest.approx(100_000, rel=0.05)
