"""The arguments of the SQL functions."""

import json

import duckdb
import pytest

import duckopt
from duckopt.catalog.recipe import all_parameters
from sql_calls import QUICK, trained, value


def test_arguments_take_sql_values_or_json(con):
    assert set(all_parameters()) < set(
        value(
            con, "SELECT parameters FROM duckdb_functions() WHERE function_name = 'duckopt_train'"
        )
    )
    costs = {"true": {"false": 5}}
    for given in ("{'true': {'false': 5}}", "MAP {true: MAP {false: 5}}", f"'{json.dumps(costs)}'"):
        options = f"{QUICK}, costs := {given}, features := ['X'], minbucket := 0.1"
        model = duckopt.from_json(trained(con, "t", options=options))
        assert (model.costs, model.minbucket, list(model.feature_names_in_)) == (costs, 0.1, ["x"])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("duckopt_train('nope', 'y')", "nope"),
        ("duckopt_train('nope.csv', 'y')", "nope.csv"),
        ("duckopt_train('t; DROP TABLE t', 'y')", "t; DROP TABLE t"),
        ("duckopt_train(NULL, 'y')", "source of duckopt_train must be text"),
        ("duckopt_train('t', NULL)", "target must be"),
        ("duckopt_train('t', 'why')", "Unknown column 'why'"),
        ("duckopt_train('t', 'x')", "Set task"),
        ("duckopt_train('t', 'y', task := 'guess')", "task must be one of"),
        ("duckopt_train('t', 'y', max_depth := 'deep')", "max_depth must be .* 'deep'"),
        ("duckopt_train('t', 'y', costs := '{oops')", "costs is not valid JSON"),
        ("duckopt_train('t', 'y', maximize := true)", "maximize does not apply"),
        ("duckopt_train('t', 'y', task := 'classification', times := 'x')", "times does not"),
        ("duckopt_train('t', 'y', group_by := 'region')", "region"),
        ("duckopt_train('t', 'y', group_by := 'c', minbucket := 31)", "In the group c = .*minbuc"),
        ("duckopt_train('empty', 'y')", "no rows"),
        ("duckopt_predict('nope', 't')", "No committed table of models is named nope"),
        ("duckopt_predict('t', 't')", "t has no column 'model'"),
        ("duckopt_predict('twice', 't')", "twice has 2 models"),
        ("duckopt_predict('{}', 't')", "not a valid duckopt model"),
        ("duckopt_predict('m', 'nope')", "nope"),
        ("duckopt_predict('m', 'm')", '"(x|c)"'),
        ("duckopt_predict('m', 'scored')", "already has a column 'Leaf_ID'.*prefix"),
        ("duckopt_predict('m', 'retyped')", "'c' has type BOOLEAN"),
        ("duckopt_predict('m', 't', prefix := 1)", "prefix must be text"),
        ("duckopt_evaluate('m', 't', sample_weight := 'w')", "Unknown column 'w'"),
    ],
)
def test_a_mistake_is_named_and_the_connection_stays_usable(con, query, message):
    con.execute("""CREATE TEMP VIEW empty AS FROM t LIMIT 0; CREATE TABLE twice AS FROM m, range(2);
        CREATE VIEW scored AS SELECT *, 1 AS Leaf_ID FROM t;
        CREATE VIEW retyped AS SELECT x, y AS c FROM t""")
    with pytest.raises(duckdb.Error, match=message) as raised:
        con.execute(f"FROM {query}").fetchall()
    assert "Python exception" not in str(raised.value)
    assert value(con, "SELECT count(*) FROM duckopt_predict('m', 't')") == 90


def test_odd_names_and_levels_stay_literal(con):
    levels = ["don't", "a\\b", "", "NULL", "{{ x }}", "<b>"]
    con.execute(
        """CREATE TEMP TABLE "o'dd" AS SELECT level AS "a""b", 1 AS "debt, %", 2 AS "order",
        3 AS âge, if(place % 2 = 0, 'Yes', 'yes') AS "y'"
        FROM unnest(?) WITH ORDINALITY l(level, place)""",
        [levels],
    )
    con.execute(f"CREATE TABLE odd AS FROM duckopt_train('o''dd', 'y''', {QUICK})")
    scored = con.sql("FROM duckopt_predict('odd', 'o''dd')").to_arrow_table().to_pydict()
    assert (scored['a"b'], scored["predicted_y'"]) == (levels, scored["y'"])
    assert list(scored)[-3:] == ["proba_Yes", "proba_yes_2", "leaf_id"]
    for rule, n_rows in con.sql("SELECT rule, n_rows FROM duckopt_rules('odd')").fetchall():
        assert value(con, f"""SELECT count(*) FROM "o'dd" WHERE {rule}""") == n_rows == 3
