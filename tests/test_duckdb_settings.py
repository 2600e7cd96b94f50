"""No setting of the user's DuckDB connection changes a model, a score or a metric."""

import random
from contextlib import chdir, suppress

import duckdb
import ibis
import pytest

import duckopt

# Each setting's values other than its default.
SETTINGS = {
    "default_collation": ["nocase", "noaccent", "de", "nocase.noaccent"],
    "preserve_insertion_order": [False],
    "TimeZone": ["Pacific/Chatham", "America/St_Johns"],
    "Calendar": ["japanese", "hebrew"],
    "default_null_order": ["nulls_first", "nulls_first_on_asc_last_on_desc"],
    "default_order": ["desc"],
    "integer_division": [True],
    "ieee_floating_point_ops": [False],
    "old_implicit_casting": [True],
    "disable_timestamptz_casts": [True],
    "preserve_identifier_case": [False],
    "errors_as_json": [True],
    "arrow_large_buffer_size": [True],
    "arrow_lossless_conversion": [True],
    "arrow_output_version": ["1.4"],
    "produce_arrow_string_view": [True],
    "arrow_output_list_view": [True],
    "immediate_transaction_mode": [True],
    "disabled_optimizers": ["filter_pushdown,common_subexpressions,statistics_propagation"],
    "threads": [1, 5],
}
ROWS = """SELECT i AS "Row", ['a', 'A', 'ä', 'b', NULL][1 + i % 5] AS "Level", i % 7 AS n,
    CASE WHEN i % 13 = 0 THEN 'nan'::DOUBLE WHEN i % 17 > 0 THEN i * 37 % 101 / 8 END AS x,
    DATE '2024-01-01' + (i * 11 % 90)::INT AS day,
    TIMESTAMP '2024-03-30' + to_hours(i * 7 % 60) AS seen,
    TIMESTAMPTZ '2024-03-30 00:00:00+00' + to_hours(i * 13 % 60) AS paid, i % 3 = 0 AS flag,
    (i % 5 = 1)::INT + (i * 11 % 90 > 44)::INT + (i * 7 % 60 > 29)::INT + (i * 13 % 60 > 29)::INT
        + flag::INT + i % 2 AS amount,
    if(amount > 2, 'Yes', 'yes') AS y, ['n', 'N', NULL][1 + i // 100] AS region,
    1 + i % 4 AS w, if(i % 11 < 5, 'call', 'Call') AS arm
    FROM range(300) r(i)"""
FEATURES = ["Level", "n", "x", "day", "seen", "paid", "flag"]
SIZE = {"max_depth": 4, "cp": 0.001, "ls_num_tree_restarts": 2}
NAMED = "".join(f"{name} := {value}, " for name, value in SIZE.items()) + f"features := {FEATURES}"
LEARNERS = {
    "classifier": (duckopt.OptimalTreeClassifier(**SIZE), ["y", "w"]),
    "sampled": (duckopt.OptimalTreeRegressor(**SIZE, max_cells=200), ["amount"]),
    "tuned": (duckopt.OptimalTreeClassifier(max_depth=2, ls_num_tree_restarts=2), ["y"]),
    "survival": (duckopt.OptimalTreeSurvivalLearner(**SIZE), ["flag", "w"]),
    "prescription": (duckopt.OptimalTreePrescriptionMaximizer(**SIZE), ["arm", "amount"]),
    "median": (duckopt.DecisionTreeRegressor(criterion="absolute_error", max_depth=3), ["amount"]),
    "boosting": (duckopt.GradientBoostingClassifier(n_estimators=2, max_depth=2), ["y"]),
}


def in_order(rows):
    """Python's values for times and NaN would not compare equal."""
    return f'SELECT * EXCLUDE (day, seen, paid, x) FROM {rows} ORDER BY "Row" ASC'


QUERIES = {
    "train": "SELECT model, features_used, map_values(metrics) FROM m",
    "train on a view": f"SELECT model FROM duckopt_train('v', 'y', {NAMED})",
    "train on a file": f"SELECT model FROM duckopt_train('t.csv', 'y', {NAMED})",
    "train by group": "SELECT region, model FROM g",
    "predict": in_order("duckopt_predict('m', 't')"),
    "predict a file": in_order("duckopt_predict('m', 't.csv')"),
    "predict by group": in_order("duckopt_predict('g', 't')"),
    "explain": in_order("duckopt_explain('m', 't')"),
    "evaluate": "FROM duckopt_evaluate('m', 'v', sample_weight := 'w')",
    "evaluate by group": "FROM duckopt_evaluate('g', 't')",
    "rules": "FROM duckopt_rules('g')",
    "importance": "FROM duckopt_importance('m')",
}


def connect(statements):
    con = duckopt.connect()
    con.execute(f"CREATE TABLE t AS {ROWS}; CREATE VIEW v AS FROM t; COPY t TO 't.csv'")
    lazy = ibis.duckdb.from_connection(con).table("t")
    for statement in statements:
        # DuckDB 1.5 and 2 differ in their settings, and in which ones a session can have.
        with suppress(duckdb.CatalogException):
            con.execute(statement)
    return con, lazy


def python_results(con, lazy, learner, targets):
    features = [one for one in FEATURES if one not in targets]
    fitted = learner.with_params().fit(con.table("t"), *targets, features=features)
    scoring = [fitted.to_sql("t"), ibis.to_sql(fitted.predict_table(lazy))]
    return [
        str(fitted),
        fitted.evaluate(con.table("t"))["value"].to_pylist(),
        fitted.predict_table(con.table("t")).to_pydict()[fitted.model_.columns()[0].name],
        *(con.sql(in_order(f"({query})")).fetchall() for query in scoring),
    ]


def results(statements, folder):
    with chdir(folder):
        con, lazy = connect(statements)
        own = {name: python_results(con, lazy, *case) for name, case in LEARNERS.items()}
        train = f"FROM duckopt_train('t', 'y', {NAMED}"
        con.execute(f"CREATE TABLE m AS {train}, metrics := true)")
        con.execute(f"CREATE TABLE g AS {train}, group_by := 'region')")
        return own | {name: con.sql(query).fetchall() for name, query in QUERIES.items()}


def flat(value):
    is_nested = isinstance(value, list | tuple)
    return [item for part in value for item in flat(part)] if is_nested else [value]


def close_to(value):
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results([], tmp_path_factory.mktemp("default"))


@pytest.mark.parametrize("seed", range(4))
def test_settings_change_no_result(expected, seed, tmp_path):
    """The first two seeds change every setting: for the database, and for the session."""
    draw, statements = random.Random(seed), []
    for name, values in SETTINGS.items():
        scope = ["GLOBAL", "SESSION"][seed] if seed < 2 else draw.choice(["GLOBAL", "SESSION", ""])
        value = values[0] if seed < 2 else draw.choice(values)
        statements += [f"SET {scope} {name} = {value!r}"] if scope else []
    statements += ["SET lock_configuration = true"] * (seed % 2 == 0)
    for name, result in results(statements, tmp_path).items():
        assert flat(result) == list(map(close_to, flat(expected[name]))), (name, statements)


@pytest.fixture
def unordered():
    with duckopt.connect(config={"threads": 4}) as con:
        con.execute("CREATE TABLE t AS SELECT i, hash(i) % 2 AS x FROM range(1_000_000) r(i)")
        x = con.table("t").to_arrow_table()["x"].to_numpy()
        con.execute("SET preserve_insertion_order = false")
        yield con, x


def test_arrays_line_up_with_a_relation_whose_order_duckdb_need_not_keep(unordered):
    con, x = unordered
    tree = duckopt.DecisionTreeClassifier().fit(con.table("t"), x, 1 + x, features=["x"])
    assert tree.objective_ == 0
    assert tree.score(con.table("t"), x) == 1
    assert (tree.predict(con.table("t")) == x).all()
    assert (tree.predict_table(con.table("t"))["x"].to_numpy() == x).all()
