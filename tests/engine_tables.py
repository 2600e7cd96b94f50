"""Seeded tables, and fixtures that run a test on several engines. PYTEST_DONT_REWRITE"""

import duckdb
import pytest

pytest_plugins = ["servers"]


QUICK = {"cp": 0, "ls_num_tree_restarts": 5}


@pytest.fixture(params=["postgres", "spark"])
def engine(request):
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture(params=["duckdb", "postgres"])
def transactional(request):
    return request.getfixturevalue(f"{request.param}_engine")


def generate(n_rows, columns):
    draws = ", ".join(f"hash(hash(i, {n}) + {n}) / 2.0 ** 64 AS u{n}" for n in range(8))
    with duckdb.connect() as con:
        query = f"SELECT {columns} FROM (SELECT i, {draws} FROM range({n_rows}) r(i))"
        return con.sql(query).to_arrow_table()


def mixed(n_rows):
    """A feature of every type, each of which matters to `amount` and so to `y`."""
    return generate(
        n_rows,
        """CASE WHEN i % 13 = 0 THEN 'nan'::DOUBLE WHEN i % 17 > 0 THEN u0 END AS "debt, %",
        (u1 * 100)::DECIMAL(5, 2) AS price, u2::FLOAT AS single, (u3 < 0.5) AS flag,
        ['a', 'A', 'don''t', NULL][1 + i % 4] AS level, (u4 * 9)::SMALLINT AS "order",
        DATE '2024-01-01' + (u5 * 300)::INTEGER AS day,
        TIMESTAMP '2024-01-01' + to_seconds(u6 * 1e7) AS seen,
        TIMESTAMPTZ '2024-01-01' + to_seconds(u7 * 1e7) AS paid,
        'customer' || i AS name, (1 + i % 3)::INTEGER AS w,
        list_sum([u0 > .3, u1 > .4, u2 > .5, flag, i % 4 = 1, u4 > .6, u5 > .5, u6 > .4, u7 > .5]
            ::INTEGER[]) + u1 * u2 AS amount,
        CASE WHEN i % 50 > 0 THEN if(amount > 4.5, 'Yes', 'yes') END AS y""",
    )
