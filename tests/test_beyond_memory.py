"""Tables that DuckDB streams from disk: many files, partitions and database files."""

import time

import duckdb
import ibis
import pytest

from duckopt import DuckoptError, OptimalTreeClassifier
from duckopt.pushdown.sources import Source, open_source
from duckopt.training.passes import shown
from paths import splits_of

ROWS = """SELECT hash(i) / 2.0 ** 64 AS x, ['north', 'south', 'west'][1 + i % 3] AS region,
    (x < 0.3) <> (region = 'south') AS y FROM range({}) r(i)"""


def fit(data):
    tree = OptimalTreeClassifier(max_depth=2, cp=0, max_cells=2_000, ls_num_tree_restarts=5)
    return tree.fit(data, "y")


@pytest.fixture
def folder(con, tmp_path):
    options = "FORMAT parquet, PARTITION_BY region"
    con.execute(f"COPY ({ROWS.format(30_000)}) TO '{tmp_path / 'sales'}' ({options})")
    return tmp_path / "sales"


def test_a_glob_and_a_folder_of_hive_partitions_give_the_tables_tree(con, folder):
    expected = fit(con.sql(ROWS.format(30_000)))
    assert expected.objective_ == 0
    for data in (folder, str(folder / "**" / "*.parquet")):
        assert splits_of(fit(data)) == splits_of(expected)


def test_files_that_change_during_a_fit_stop_it(con, folder, monkeypatch):
    fetch = Source.fetch

    def fetch_and_write(*arguments):
        result = fetch(*arguments)
        con.sql("SELECT 0.5::DOUBLE x, true y").write_parquet(str(next(folder.rglob("*.parquet"))))
        return result

    monkeypatch.setattr(Source, "fetch", fetch_and_write)
    with pytest.raises(DuckoptError, match="one counted 30,000 rows, and the other 20,001"):
        fit(folder)


def test_a_read_only_database_larger_than_the_memory_limit(con, tmp_path):
    others = ", ".join(f"hash(x, {n}) / 2.0 ** 64 AS x{n}" for n in range(7))
    con.execute(f"ATTACH '{tmp_path / 'shop.duckdb'}' AS shop")
    con.execute("SET disabled_compression_methods = 'alp,alprd'")
    con.execute(
        f"CREATE TABLE shop.t AS SELECT *, {others} FROM ({ROWS.format(10**6)}); DETACH shop"
    )
    assert (tmp_path / "shop.duckdb").stat().st_size > 60e6
    limits = {"memory_limit": "30MB", "threads": 1, "temp_directory": ""}
    with duckdb.connect(tmp_path / "shop.duckdb", read_only=True, config=limits) as shop:
        lazy = ibis.duckdb.from_connection(shop).table("t")
        state = """SELECT name, value FROM duckdb_settings()
            UNION ALL SELECT view_name, sql FROM duckdb_views()"""
        before = shop.sql(state).fetchall()
        for data in (shop.table("t"), lazy):
            tree = fit(data)
            assert tree.model_.summary.n_rows == 10**6
            assert tree.objective_ < 1e-4
        assert shop.sql(state).fetchall() == before


def test_a_slow_pass_reports_its_number_and_progress(folder):
    notes = []

    def run_until_noted(sql):
        while not notes:
            time.sleep(0.01)

    with open_source(folder) as source:
        slow = Source(source.table, run_until_noted, source.stream, progress=lambda: 41.7)
        shown(slow, notes.append).fetch(source.table)
    assert (notes[0], notes[-1]) == ("pass 1: 42%", "")
