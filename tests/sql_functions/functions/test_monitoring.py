"""The functions that measure or refit a model on rows."""

import duckdb
import pytest

import duckopt
from sql_calls import QUICK, value


@pytest.mark.parametrize("group_by", ["NULL", "'part'"])
def test_the_weight_column_of_the_fit_is_used_where_the_data_has_it(con, group_by):
    con.execute(f"""CREATE TABLE w AS
            SELECT 1 AS part, x, x > 6 AS y, if(x > 6, 7, 1) AS expo FROM t;
        CREATE TABLE plain AS SELECT part, x, y FROM w;
        CREATE TABLE leaf AS FROM duckopt_train('w', 'y', sample_weight := 'expo', max_depth := 0,
            cp := 0, metrics := true, group_by := {group_by})""")
    query = "SELECT value FROM duckopt_evaluate('leaf', {}) WHERE metric = 'accuracy'"
    assert value(con, query.format("'w'")) == pytest.approx(21 / 28)
    assert value(con, "SELECT metrics['accuracy'] FROM leaf") == pytest.approx(21 / 28)
    for arguments in ("'plain'", "'w', sample_weight := false", "'w', sample_weight := 'part'"):
        assert value(con, query.format(arguments)) == pytest.approx(3 / 10)


@pytest.mark.parametrize("source", ["loans", "view", "loans.csv"])
@pytest.mark.parametrize(
    ("function", "method"),
    [
        ("evaluate", lambda tree, rows, by: tree.evaluate(rows, by=by)),
        ("drift", lambda tree, rows, by: tree.drift(rows, by=by).table),
        ("calibration", lambda tree, rows, by: tree.calibration(rows, by=by)),
    ],
)
def test_a_breakdown_equals_pythons(con, expected, function, method, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    con.execute("""CREATE TABLE loans AS SELECT *, DATE '2024-01-01' + nullif(x % 3, 2)::INT AS day,
        ['n', 'N'][1 + rowid % 2] AS region FROM t;
        CREATE VIEW view AS FROM loans; COPY loans TO 'loans.csv'""")
    for by in (None, ["day", "region"]):
        query = f"FROM duckopt_{function}('m', '{source}', by := {by or 'NULL'})"
        wanted = method(expected, con.table("loans"), by)
        assert con.sql(query).to_arrow_table().to_pydict() == wanted.to_pydict()


@pytest.fixture
def grouped(con):
    """Models by `c`, and new rows in which `b` has no target and `c` no rows."""
    con.execute(f"""CREATE TABLE g AS FROM duckopt_train('t', 'y', {QUICK}, group_by := 'c');
        CREATE TABLE later AS SELECT c, x, if(c = 'a', x > 7, NULL) AS y, x % 2 AS half
        FROM t WHERE c <> 'c'""")
    return con


def test_group_columns_come_before_those_in_by(grouped):
    query = "FROM duckopt_{}('g', 'later', by := ['half', 'c']) WHERE metric = 'n_rows'"
    evaluated = grouped.sql(f"SELECT c, half, value {query.format('evaluate')}").fetchall()
    assert evaluated == [("a", 0, 15), ("a", 1, 15), ("b", None, 0)]
    drift = grouped.sql(query.format("drift"))
    assert drift.columns == ["c", "half", "kind", "name", "metric", "value"]
    assert [(*row[:2], row[-1]) for row in drift.fetchall()] == [
        (c, half, 15) for c in "ab" for half in (0, 1)
    ]


def test_rules_with_a_holdout_equal_pythons(grouped, expected):
    rules = grouped.sql("FROM duckopt_rules('m', holdout := 'later', confidence := 0.8)")
    wanted = expected.rules(grouped.table("later"), confidence=0.8)
    assert rules.to_arrow_table().to_pydict() == wanted.to_pydict()
    by_group = grouped.sql("FROM duckopt_rules('g', holdout := 'later')")
    assert by_group.aggregate("c, sum(holdout_n_rows)").fetchall() == [("a", 30)]


def test_a_refitted_model_is_a_model_and_leaves_the_old_one_alone(grouped, expected):
    grouped.execute("CREATE TABLE r AS FROM duckopt_refit('m', 'later', metrics := true)")
    wanted = duckopt.from_json(expected.to_json()).refit_leaves(grouped.table("later"))
    assert value(grouped, "SELECT model FROM r") == wanted.to_json() != expected.to_json()
    assert value(grouped, "SELECT metrics['n_rows'] FROM r") == 30
    assert (
        value(grouped, "SELECT count(*) FROM duckopt_predict('m', 't') WHERE y = predicted_y") == 90
    )

    grouped.execute("CREATE TABLE rg AS FROM duckopt_refit('g', 'later')")
    assert grouped.table("rg").columns == grouped.table("g").columns
    kept = "SELECT c FROM rg JOIN g USING (c) WHERE rg.model::TEXT = g.model::TEXT ORDER BY c"
    assert grouped.sql(kept).fetchall() == [("b",), ("c",)]
    mean = "SELECT avg(proba_true) FROM duckopt_predict('rg', 'later') WHERE c = 'a'"
    assert value(grouped, mean) == pytest.approx(0.2)


def test_exposure_follows_the_model(con):
    con.execute("""CREATE TABLE claims AS
            SELECT x, 1 + rowid % 4 AS years, years * (1 + x // 5) AS n FROM t;
        CREATE TABLE doubled AS SELECT x, years, 2 * n AS n FROM claims;
        CREATE TABLE rate AS FROM duckopt_train('claims', 'n', exposure := 'years', cp := 0.01,
            criterion := 'poisson', max_depth := 1, ls_num_tree_restarts := 2, metrics := true)""")
    assert value(con, "SELECT metrics['rmse'] FROM rate") == pytest.approx(0, abs=1e-9)
    rates = "SELECT list({} ORDER BY leaf_id) FROM duckopt_rules({})"
    held = rates.format("holdout_predicted_n", "'rate', holdout := 'doubled'")
    assert value(con, held) == pytest.approx([2, 4])
    con.execute("CREATE TABLE again AS FROM duckopt_refit('rate', 'doubled')")
    assert value(con, rates.format("predicted_n", "'again'")) == pytest.approx([2, 4])
    rmse = "SELECT value FROM duckopt_evaluate('again', 'doubled') WHERE metric = 'rmse'"
    assert value(con, rmse) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("evaluate('m', 't', by := 'month')", "month"),
        ("evaluate('m', 't', by := 3)", "by must be a column's name"),
        ("evaluate('m', 't', by := 'Value')", "Rename the column 'Value'"),
        ("rules('m', confidence := 0.9)", "only with a holdout"),
        ("refit('cart', 't')", "Only optimal trees"),
    ],
)
def test_a_mistake_is_named(con, call, message):
    con.execute("CREATE TABLE cart AS FROM duckopt_train('t', 'y', learner := 'cart')")
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM duckopt_{call}").fetchall()
