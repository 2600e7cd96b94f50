"""Scoring one table on every path, and requiring one answer."""

import pickle

import duckdb
import ibis
import numpy as np
import pytest

import duckopt


def on_all_paths(learner, con, table):
    """The output columns for a table in `con`, as lists, once all paths have agreed on them."""
    relation = con.table(table)
    scored = con.sql(learner.to_sql(table)).to_arrow_table()
    expected = scored.drop_columns(relation.columns).to_pydict()
    first = next(iter(expected.values()))
    reloaded = duckopt.from_json(learner.to_json())
    for one in (learner, reloaded, pickle.loads(pickle.dumps(learner))):
        assert_same(one.predict_table(relation).drop_columns(relation.columns), expected)
    for data in (relation, relation.to_arrow_table()):
        predicted = np.asarray(getattr(reloaded, "predict_hazard", reloaded.predict)(data))
        assert_same_values((predicted[:, 0] if predicted.ndim > 1 else predicted).tolist(), first)
        if "leaf_id" in expected:
            assert reloaded.apply(data).tolist() == expected["leaf_id"]

    with duckdb.connect() as other:
        other.register("rows", relation.to_arrow_table())
        other.execute("CREATE TABLE copied AS FROM rows")
        lazy = ibis.duckdb.from_connection(other).table("copied")
        result = other.sql(ibis.to_sql(learner.predict_table(lazy))).to_arrow_table()
        assert_same(result.drop_columns(relation.columns), expected)
    return expected


def assert_same(table, expected):
    assert table.column_names == list(expected)
    for name, values in table.to_pydict().items():
        assert_same_values(values, expected[name])


def assert_same_values(values, expected):
    is_float = bool(expected) and isinstance(expected[0], float)
    if is_float:
        expected = [
            None if one is None else pytest.approx(one, rel=1e-12, abs=1e-300) for one in expected
        ]
    assert values == expected


def assert_rules_select_their_leaves(learner, con, table):
    scored = f"({learner.to_sql(table)})"
    for leaf, rule in zip(
        *learner.rules().select(["leaf_id", "rule"]).to_pydict().values(), strict=True
    ):
        wrong = f"SELECT count(*) FROM {scored} WHERE coalesce({rule}, false) <> (leaf_id = {leaf})"
        assert con.sql(wrong).fetchall() == [(0,)], rule


def splits_of(learner):
    return [node.split for node in learner.model_.trees[0].nodes]
