"""A connection with the SQL functions, the table `t` and its model `m`."""

import duckdb
import pytest

import duckopt
from sql_calls import ROWS, quick_tree


@pytest.fixture(scope="module")
def expected():
    with duckdb.connect() as other:
        return quick_tree().fit(other.sql(ROWS), "y")


@pytest.fixture
def con(expected):
    with duckopt.connect() as connection:
        connection.execute(f"CREATE TABLE t AS {ROWS}")
        connection.execute("CREATE TABLE m AS SELECT ?::JSON AS model", [expected.to_json()])
        yield connection
