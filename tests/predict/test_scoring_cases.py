"""Small inputs whose right result is known, scored on every path."""

import math

import numpy as np
import pyarrow as pa
import pytest

import duckopt
from duckopt import OptimalTreeClassifier, OptimalTreeRegressor
from paths import assert_rules_select_their_leaves, on_all_paths


def fit(con, rows, columns="x, y", depth=1, **parameters):
    con.execute(f"CREATE OR REPLACE TABLE t AS FROM (VALUES {rows}) v({columns})")
    return OptimalTreeClassifier(max_depth=depth, cp=0, **parameters).fit(con.table("t"), "y")


def predicted(learner, con, table="t"):
    assert_rules_select_their_leaves(learner, con, table)
    return on_all_paths(learner, con, table)["predicted_y"]


@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE", "DECIMAL(18, 17)"])
@pytest.mark.parametrize("values", [(0.1, 0.2, 0.3, 0.4), (0.05, 0.1, 0.2, 0.3)])
def test_a_threshold_and_its_neighbours_score_alike_everywhere(con, kind, values):
    rows = ", ".join(f"({x}::{kind}, {y})" for x, y in zip(values, (0, 0, 1, 1), strict=True))
    tree = fit(con, rows)
    cut = tree.model_.trees[0].nodes[0].split.value
    assert cut == round((values[1] + values[2]) / 2, 2)
    width = np.float32 if kind == "FLOAT" else np.float64
    near = np.array([np.nextafter(width(cut), width(way)) for way in (0, cut, 1)])
    con.register("near", pa.table({"x": near}))
    con.execute(f"CREATE TABLE s AS SELECT x::{kind} AS x FROM near")
    expected = [int(x > cut) for (x,) in con.sql("SELECT x::DOUBLE FROM s").fetchall()]
    assert on_all_paths(tree, con, "s")["predicted_y"] == expected
    if not kind.startswith("DECIMAL"):
        assert predicted(tree, con, "s") == tree.predict(near[:, None]).tolist() == expected


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (0, 1e-9, "DOUBLE"),
        (20240131, 20240132, "INTEGER"),
        (2**53, 2**53 + 1, "BIGINT"),
        (2**64 - 2, 2**64 - 1, "UBIGINT"),
        (-3, 100, "TINYINT"),
        (1, 3, "UTINYINT"),
        (1.0, math.nextafter(1, 2), "DOUBLE"),
        (-1.7e308, 1.7e308, "DOUBLE"),
        (0, 5e-324, "DOUBLE"),
        ("-inf", 0, "DOUBLE"),
        (0, "inf", "DOUBLE"),
        ("2024-01-31", "2024-02-01", "DATE"),
        ("2024-01-31", "infinity", "DATE"),
        ("2024-01-31 10:00:00", "2024-01-31 10:00:00.000001", "TIMESTAMP"),
        ("2024-01-31 10:00:00", "2024-01-31 10:00:01", "TIMESTAMP_NS"),
        ("2024-01-31 10:00:00+02", "2024-01-31 10:30:00+02", "TIMESTAMPTZ"),
        (False, True, "BOOLEAN"),
    ],
)
def test_two_close_values_are_told_apart(con, low, high, kind):
    con.execute("SET TimeZone = 'America/New_York'")
    tree = fit(con, f"('{low}'::{kind}, 0), ('{high}'::{kind}, 1)")
    assert tree.get_n_leaves() == 2
    assert predicted(tree, con) == [0, 1]


@pytest.mark.parametrize("missing", ["NULL", "'nan'"])
@pytest.mark.parametrize(
    ("xs", "ys"),
    [
        ([1, 2, 8, 9], [0, 0, 1, 1, 0, 0]),
        ([1, 2, 8, 9], [0, 0, 1, 1, 1, 1]),
        ([5, 5], [0, 0, 1, 1]),
    ],
)
def test_missing_goes_low_high_or_alone(con, missing, xs, ys):
    rows = zip([*xs, missing, missing], ys, strict=True)
    assert predicted(fit(con, ", ".join(f"({x}::DOUBLE, {y})" for x, y in rows)), con) == ys


@pytest.mark.parametrize(("boundary", "expected"), [(3, 1), (7, 0)])
def test_missing_that_training_never_saw_goes_to_the_heavier_child(con, boundary, expected):
    tree = fit(con, ", ".join(f"({x}, {int(x > boundary)})" for x in range(1, 11)))
    con.execute("CREATE TABLE s AS SELECT NULL::INTEGER AS x")
    assert predicted(tree, con, "s") == [expected]
    con.execute("CREATE TABLE n AS SELECT 'nan'::DOUBLE AS x")
    assert on_all_paths(tree, con, "n")["predicted_y"] == [expected]


def test_levels_are_matched_by_their_text_and_a_new_one_goes_the_missing_way(con):
    tree = fit(con, "('a', 0), ('b', 0), ('c', 1)")
    con.execute("CREATE TABLE alone AS SELECT 'c' AS x")
    con.execute("CREATE TABLE reversed AS SELECT x::ENUM('c', 'b', 'a') AS x FROM t")
    con.execute("CREATE TABLE fresh AS FROM (VALUES ('z'), (NULL), ('c')) v(x)")
    assert predicted(tree, con, "alone") == [1]
    assert predicted(tree, con, "reversed") == [0, 0, 1]
    assert predicted(tree, con, "fresh") == [0, 0, 1]


@pytest.mark.parametrize("name", ["debt, %", 'a"b', "order", "âge", "{{ x }}"])
def test_names_levels_and_classes_stay_literal(con, name):
    levels = ["don't", "a\\b", "", "NULL", "{{ x }}", "<b>", None]
    for chosen in range(len(levels)):
        labels = ["Yes" if index == chosen else "yes" for index in range(len(levels))]
        con.register("given", pa.table({name: levels, "y": labels}))
        con.execute("CREATE OR REPLACE TABLE t AS FROM given")
        tree = OptimalTreeClassifier(max_depth=1, cp=0).fit(con.table("t"), "y")
        assert predicted(tree, con) == labels
    assert tree.predict_table(con.table("t")).column_names[3:5] == ["proba_Yes", "proba_yes_2"]


def test_a_collation_does_not_merge_levels_or_classes(con):
    con.execute("CREATE TABLE t (x TEXT COLLATE NOCASE, y TEXT COLLATE NOCASE)")
    con.execute("INSERT INTO t VALUES ('a', 'yes'), ('A', 'Yes')")
    tree = OptimalTreeClassifier(max_depth=1, cp=0).fit(con.table("t"), "y")
    assert predicted(tree, con) == ["yes", "Yes"]
    assert tree.score(con.table("t")) == 1


@pytest.mark.parametrize(
    ("learner", "ys"),
    [
        (OptimalTreeRegressor(), (2.5, 2.5)),
        (OptimalTreeClassifier(), (1, 1)),
        (OptimalTreeClassifier(max_depth=0), (0, 1)),
    ],
)
def test_a_tree_of_one_leaf_scores_every_row_and_an_empty_table(con, learner, ys):
    con.execute(f"CREATE TABLE t AS FROM (VALUES (1, {ys[0]}), (2, {ys[1]})) v(x, y)")
    con.execute("CREATE TABLE nothing AS FROM t LIMIT 0")
    learner.fit(con.table("t"), "y")
    assert learner.get_n_leaves() == 1
    assert predicted(learner, con) == [ys[0]] * 2
    assert predicted(learner, con, "nothing") == []


def test_rules_on_tiny_values_select_exactly_their_leaves(con):
    tree = fit(con, "(1e-7, 0), (2e-7, 0), (3e-7, 1), (4e-7, 1)")
    assert predicted(tree, con) == [0, 0, 1, 1]
    assert "x <= 2.5e-07" in str(tree)


def test_a_tie_goes_to_the_first_class(con):
    assert predicted(fit(con, "(1, 'b'), (1, 'a')"), con) == ["a", "a"]


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (1, 2, "TINYINT"),
        (0.5, 1.5, "DECIMAL(3,1)"),
        (0.1, 0.2, "FLOAT"),
        (False, True, "BOOLEAN"),
        ("2024-01-01", "2024-02-01", "DATE"),
    ],
)
def test_predictions_have_the_targets_own_type(con, low, high, kind):
    tree = fit(con, f"(1, '{low}'::{kind}), (2, '{high}'::{kind})")
    assert predicted(tree, con) == con.table("t").to_arrow_table()["y"].to_pylist()
    assert str(con.sql(tree.to_sql("t")).types[2]) == kind
    assert tree.score(con.table("t")) == 1


@pytest.mark.parametrize("name", ["Income\n(USD)", "a\r\n  b"])
def test_a_line_break_in_a_name_stays_as_it_is(name):
    rows = pa.table({name: ["a\nb", "c", "c"], f"{name}?": ["x\ny", "z", "z"]})
    tree, expected = (
        OptimalTreeClassifier(max_depth=1, cp=0).fit(rows, f"{name}?"),
        ["x\ny", "z", "z"],
    )
    with duckopt.connect() as con:
        con.from_arrow(rows).create("t")
        con.execute(f'CREATE VIEW "{name}" AS FROM t')
        con.execute("SET VARIABLE model = ?", [tree.to_json()])
        tree.deploy(con, "score")
        calls = [
            "score('t')",
            *(f"duckopt_{f}(getvariable('model'), 't')" for f in ("predict", "explain")),
        ]
        for query in (tree.to_sql(name), *(f"FROM {call}" for call in calls)):
            assert con.sql(query).to_arrow_table()[f"predicted_{name}?"].to_pylist() == expected
