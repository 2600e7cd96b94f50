"""A function gets exactly the rows that its statement sees, once."""

from threading import get_ident

import pytest

import duckopt
from duckopt.catalog.recipe import Recipe
from duckopt.sql_functions import row_transfer, thread_affinity
from sql_calls import QUICK, ROWS, trained, value


@pytest.fixture
def fits(monkeypatch):
    """The number of rows in each fit."""
    sizes, fit = [], Recipe.fit

    def counted(*arguments, **named):
        fitted = fit(*arguments, **named)
        sizes.append(fitted.model_.summary.n_rows)
        return fitted

    monkeypatch.setattr(Recipe, "fit", counted)
    return sizes


@pytest.mark.parametrize(
    ("setup", "source"),
    [
        ("", "t"),
        ("CREATE VIEW v AS FROM t", "v"),
        ("CREATE TEMP TABLE s AS FROM t", "s"),
        ("CREATE TEMP TABLE t AS FROM t; DELETE FROM memory.t WHERE x = 1", "t"),
        ("ATTACH ':memory:' AS o; CREATE TABLE o.\"a b\" AS FROM t; DROP TABLE t", 'o."a b"'),
        ("CREATE SCHEMA s; CREATE TABLE s.t AS FROM t; DELETE FROM t WHERE x = 1; USE s", "t"),
        ("COPY t TO 't.parquet'", "t.parquet"),
        ("ALTER TABLE t ALTER c TYPE ENUM('c', 'b', 'a'); CREATE TEMP TABLE s AS FROM t", "s"),
    ],
)
def test_every_source_gives_pythons_model(con, expected, setup, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    con.execute(setup or "SELECT 1").fetchall()
    assert trained(con, source) == expected.to_json()


def test_a_cte_and_a_registered_frame_are_sources(con, expected):
    con.register("frame", con.table("t").df())
    con.execute("DELETE FROM t WHERE x = 1")
    assert trained(con, "frame") == expected.to_json()
    query = f"WITH t AS ({ROWS}) SELECT model FROM duckopt_train('t', 'y', {QUICK})"
    assert value(con, query) == expected.to_json()


def test_a_committed_table_is_not_copied(con, monkeypatch):
    monkeypatch.setattr(row_transfer, "Spool", None)
    con.execute("CREATE SCHEMA s; CREATE TABLE s.u AS FROM t; USE s")
    assert value(con, f"SELECT n_rows FROM duckopt_train('u', 'y', {QUICK})") == 90


def test_training_sees_uncommitted_rows(con):
    con.execute("BEGIN; INSERT INTO t SELECT * FROM t LIMIT 10")
    duckopt.register(con)
    assert value(con, f"SELECT n_rows FROM duckopt_train('t', 'y', {QUICK})") == 100
    con.execute("ROLLBACK; BEGIN; UPDATE t SET y = x > 7")
    [split] = [one for _, one in duckopt.from_json(trained(con, "t")).model_.trees[0].splits()]
    assert split.value == 7
    assert value(con, "SELECT value FROM duckopt_evaluate('m', 't') WHERE metric = 'recall'") == 1


@pytest.mark.parametrize("source", ["t", "v"])
def test_it_trains_once_per_statement_and_not_to_explain(con, fits, source):
    con.execute("CREATE TEMP VIEW v AS FROM t")
    call = f"FROM duckopt_train('{source}', 'y', {QUICK})"
    for query in (f"EXPLAIN {call}", f"DESCRIBE {call}", f"PREPARE p AS {call}"):
        con.execute(query).fetchall()
    assert fits == []
    con.sql(f"SELECT model, model, n_rows {call}, range(3) WHERE depth > 0").fetchall()
    con.execute("EXECUTE p").fetchall()
    con.execute("DELETE FROM t WHERE x = 1; EXECUTE p").fetchall()
    assert fits == [90, 90, 81]
    assert not row_transfer._spools


def test_a_fit_runs_on_the_calling_thread_which_receives_ctrl_c(con, monkeypatch):
    threads, fit = [], Recipe.fit
    monkeypatch.setattr(thread_affinity, "_WORKER_WAIT_SECONDS", 10)
    monkeypatch.setattr(Recipe, "fit", lambda *a: threads.append(get_ident()) or fit(*a))
    con.execute("SET threads = 4; CREATE VIEW v AS FROM t")
    for source in "tvtv":
        trained(con, source)
    assert threads == [get_ident()] * 4


def test_many_batches_arrive_whole(con):
    con.execute("CREATE TEMP TABLE big AS SELECT t.* FROM t, range(3000)")
    assert value(con, f"SELECT n_rows FROM duckopt_train('big', 'y', {QUICK})") == 270_000
