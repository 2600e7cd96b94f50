"""A function gets exactly the rows that its statement sees, once."""

from concurrent.futures import ThreadPoolExecutor
from threading import get_ident

import duckdb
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
    assert is_released()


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


def test_a_worker_claims_the_fit_only_in_the_later_pipeline(monkeypatch):
    monkeypatch.setattr(thread_affinity, "_WORKER_WAIT_SECONDS", 0)
    assert not thread_affinity.claim("token", get_ident() + 1)
    assert [thread_affinity.claim("token", thread_affinity._ANY_THREAD) for _ in "ab"] == [1, 0]


def test_a_relation_that_another_thread_runs_trains_once(con, fits):
    relation = con.sql(f"SELECT n_rows FROM duckopt_train('t', 'y', {QUICK})")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(relation.fetchall).result() == [(90,)]
    assert fits == [90]


def test_each_row_of_a_lateral_join_gets_its_own_rows(con):
    query = """SELECT k, value FROM range(1, 4) AS sizes(k), LATERAL (
        WITH s AS (FROM t WHERE x < 3 * k) FROM duckopt_evaluate('m', 's') WHERE metric = 'n_rows'
    ) ORDER BY k"""
    if duckdb.__version__.startswith("1."):
        with pytest.raises(duckdb.Error, match="LATERAL, which needs DuckDB 2"):
            con.sql(query).fetchall()
    else:
        assert con.sql(query).fetchall() == [(1, 27), (2, 54), (3, 81)]


def is_released():
    return all(spool._file.closed for spool in row_transfer._spools.values())


@pytest.mark.parametrize(("source", "more"), [("v", ""), ("big", ", group_by := 'c'")])
def test_a_full_disk_is_named_and_its_space_is_freed(con, source, more):
    resource = pytest.importorskip("resource")
    con.execute("CREATE TABLE big AS SELECT t.* FROM t, range(1000); CREATE VIEW v AS FROM big")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
    try:
        with pytest.raises(duckdb.Error, match=r"File too large\. Set TMPDIR") as raised:
            trained(con, source, options=QUICK + more)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Python exception" not in str(raised.value)
    assert is_released()
    assert value(con, f"SELECT n_rows FROM duckopt_train('v', 'y', {QUICK})") == 90_000


def test_the_rows_of_a_failed_statement_are_dropped_by_the_next_call(con):
    con.execute("""SET threads = 1; CREATE VIEW v AS
        SELECT if(i < 9000, i, error('late')) AS x, i > 5 AS y FROM range(9999) r(i)""")
    with pytest.raises(duckdb.Error, match="late"):
        trained(con, "v")
    [spool] = [one for one in row_transfer._spools.values() if not one._file.closed]
    con.sql("FROM duckopt_rules('m')").fetchall()
    assert spool._file.closed


def test_an_uncommitted_change_of_case_is_seen_under_a_collation(con):
    con.execute("""CREATE TABLE n AS SELECT x, 'a' COLLATE NOCASE AS y FROM t;
        BEGIN; UPDATE n SET y = 'A' WHERE x > 4""")
    assert list(duckopt.from_json(trained(con, "n")).classes_) == ["A", "a"]
