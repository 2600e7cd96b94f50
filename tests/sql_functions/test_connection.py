"""Registering the SQL functions."""

import gc
from concurrent.futures import ThreadPoolExecutor

import duckdb

import duckopt
from sql_calls import ROWS, trained, value


def test_a_read_only_database_trains_and_keeps_nothing(expected, tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckopt.connect(path) as writer:
        writer.execute(f"CREATE TABLE t AS {ROWS}")
    with duckopt.connect(path, read_only=True) as reader:
        assert trained(reader, "t") == expected.to_json()
    with duckdb.connect(path) as plain:
        assert value(plain, "SELECT count(*) FROM duckdb_functions() WHERE NOT internal") == 0


def test_cursors_come_and_go_and_work_at_once(expected):
    with duckdb.connect() as plain:
        plain.execute(f"CREATE TABLE t AS {ROWS}; CREATE VIEW v AS FROM t")
        duckopt.register(plain.cursor()).close()
        gc.collect()

        def train(source):
            with duckopt.register(plain.cursor()) as cursor:
                return trained(cursor, source)

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(train, "tvtv")) == {expected.to_json()}
