"""A model per group."""

import duckdb
import pytest

import duckopt
from sql_calls import QUICK, quick_tree, trained, value


@pytest.mark.parametrize("kind", ["TABLE", "TEMP TABLE"])
def test_groups_equal_separate_fits(con, kind):
    con.execute(f"""CREATE {kind} g AS SELECT region COLLATE NOCASE AS region, day::DATE AS day, x,
        CASE WHEN cut IS NULL THEN 'low' WHEN x > cut THEN 'high' ELSE 'low' END AS y
        FROM t, (VALUES ('n', '2024-01-01', 2), ('N', '2024-01-01', 4), ('n', '2024-02-01', NULL),
            (NULL, '2024-01-01', 6)) v(region, day, cut)""")
    con.execute(
        f"CREATE TABLE gm AS FROM duckopt_train('g', 'y', {QUICK}, group_by := ['region', 'day'])"
    )
    models = con.sql("SELECT region, day, model FROM gm").fetchall()
    assert [region for region, *_ in models] == ["N", "n", "n", None]
    for region, day, text in models:
        query = (
            'SELECT x, y FROM g WHERE region COLLATE "binary" IS NOT DISTINCT FROM ? AND day = ?'
        )
        rows = con.sql(query, params=[region, day]).to_arrow_table()
        own, separate = duckopt.from_json(text), quick_tree().fit(rows, "y")
        assert list(own.classes_) == ["high", "low"]
        assert text == separate.to_json() or own.get_n_leaves() == separate.get_n_leaves() == 1

    con.execute("INSERT INTO g VALUES ('unseen', '2024-01-01', 1, 'low')")
    scored = "FROM duckopt_predict('gm', 'g')"
    assert con.sql(scored).columns[3:] == ["y", "predicted_y", "proba_high", "proba_low", "leaf_id"]
    assert value(con, f"SELECT count(*) {scored} WHERE predicted_y = y") == 360
    unseen = con.sql(f"{scored} WHERE region = 'unseen'").fetchall()
    assert [row[4:] for row in unseen] == [(None,) * 4]
    accuracy = (
        "SELECT region, day, value FROM duckopt_evaluate('gm', 'g') WHERE metric = 'accuracy'"
    )
    assert con.sql(accuracy).fetchall() == [(region, day, 1) for region, day, _ in models]
    assert value(con, "SELECT count(*) FROM duckopt_rules('gm') WHERE region IS NULL") == 2
    assert value(con, "SELECT sum(importance) FROM duckopt_importance('gm')") == 3


def test_an_empty_table_has_no_groups_to_train(con):
    con.execute("CREATE TABLE empty AS FROM t LIMIT 0")
    with pytest.raises(duckdb.Error, match="no rows"):
        trained(con, "empty", "x", "task := 'regression', group_by := 'c'")
