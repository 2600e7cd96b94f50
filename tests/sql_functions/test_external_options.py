"""Warm starts, checkpoints and file access from SQL."""

import duckdb
import pytest

from sql_calls import value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'rows.csv', 'y'", "disabled"),
        ("'t', 'y', warm_start := 'm.json'", "disabled"),
        ("'t', 'y', checkpoint_dir := 'saved'", "enable_external_access"),
        ("'t', 'y', grid := {checkpoint_dir: ['saved']}", "cannot be in the grid"),
    ],
)
def test_files_stay_closed_if_the_connection_forbids_them(
    con, expected, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    expected.write_json("m.json")
    con.execute("COPY t TO 'rows.csv'; SET enable_external_access = false")
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM duckopt_train({arguments})").fetchall()
    assert not (tmp_path / "saved").exists()


def test_each_group_has_its_own_checkpoints_and_earlier_model(con, tmp_path):
    con.execute("CREATE TABLE g AS SELECT c, x, x > if(c = 'a', 2, 6) AS y FROM t")
    options = f"group_by := 'c', ls_num_tree_restarts := 4, checkpoint_dir := '{tmp_path}'"
    con.execute(
        f"CREATE TABLE gm AS FROM duckopt_train('g', 'y', max_depth := 2, cp := 0.01, {options})"
    )
    assert len(list(tmp_path.iterdir())) == 3
    con.execute("UPDATE gm SET model = replace(model, '0.01', '0.02') WHERE c = 'b'")
    query = "SELECT cp FROM duckopt_train('g', 'y', group_by := 'c', warm_start := 'gm')"
    assert con.sql(query).fetchall() == [(0.01,), (0.02,), (0.01,)]
    with pytest.raises(duckdb.Error, match="grouped by c"):
        con.sql("FROM duckopt_train('g', 'y', warm_start := 'gm')")
    assert value(con, "SELECT cp FROM duckopt_train('t', 'y', warm_start := 'm')") == 0.01
