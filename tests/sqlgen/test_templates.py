"""A template compiles wherever Ibis allows a value, in duckopt's compiler and in Ibis's own."""

import ibis
import pytest

from duckopt.sqlgen.compiler import compile_sql
from duckopt.sqlgen.dialects import DUCKDB, exact_text

TABLE = ibis.table({"x": "string"}, "t")
TEXT = exact_text(TABLE.x, DUCKDB)


@pytest.mark.parametrize("write", [lambda query: compile_sql(query, DUCKDB), ibis.to_sql])
@pytest.mark.parametrize(
    "query",
    [
        TABLE.filter(ibis.row_number().over(order_by=TEXT.lower() + TEXT) == 0),
        TABLE.filter(TEXT.min().over(group_by=TEXT.length()) == TEXT),
        TABLE.order_by(TEXT).limit(1),
        TABLE.aggregate(x=TEXT.first(order_by=TEXT)),
    ],
)
def test_every_clause_takes_a_template(con, write, query):
    con.execute("CREATE TABLE t (x TEXT COLLATE NOCASE); INSERT INTO t VALUES ('a'), ('A')")
    assert con.sql(write(query)).fetchall() == [("A",)]
