"""Ibis tables as sources, on the DuckDB, Postgres and PySpark backends."""

import ibis
import numpy as np
import pytest

from duckopt import DuckoptError, OptimalTreeClassifier
from duckopt.io import sources
from duckopt.io.sources import Source, open_source
from engine_tables import QUICK, generate

pytest_plugins = ["engine_tables"]


def test_the_table_may_be_a_join_with_an_aggregate_and_a_frame(engine):
    customers = engine.table(generate(300, "i AS key, i % 3 AS region, i % 100 > 41 AS y"))
    orders = engine.table(generate(3_000, "i % 300 AS key, (i % 100) / 7 AS paid"))
    regions = ibis.memtable({"region": [0, 1, 2], "region_name": ["n", "s", "w"]})
    spent = orders.group_by("key").aggregate(spent=orders.paid.sum())
    joined = customers.join(spent, "key").join(regions, "region").drop("key")
    tree = OptimalTreeClassifier(max_depth=1, **QUICK).fit(joined, "y")
    assert tree.objective_ == 0
    assert tree.model_.summary.n_rows == 300


def test_rows_stream_in_batches_up_to_a_limit(engine, monkeypatch):
    table = engine.table(generate(70_000, "i, 'v' || i % 3 AS level"))
    with open_source(table) as source:
        batches = list(source.batches(source.table, 70_000))
        assert len(batches) > 1
        assert np.sort(np.concatenate([one["i"] for one in batches])).tolist() == [*range(70_000)]
        monkeypatch.setattr(sources, "MAX_PULLED_VALUES", 100_000)
        with pytest.raises(DuckoptError, match="70,000 rows of 2 columns"):
            next(source.batches(source.table, 70_000))


def test_an_engines_error_is_one_plain_message(engine):
    table = engine.table(generate(10, "'v' || i AS x, i % 2 AS y"))
    with pytest.raises(DuckoptError, match=r"^(Postgres|Spark): [^\n]*v\d[^\n]*$"):
        OptimalTreeClassifier().fit(table.mutate(x=table.x.cast("int32")), "y")
    assert table.count().execute() == 10


@pytest.mark.parametrize(
    "vary",
    [
        lambda table: table.mutate(x=ibis.random()),
        lambda table: table.mutate(x=(ibis.random() < 0.5).ifelse("a", "b")),
        lambda table: table.filter(ibis.random() < 0.5),
    ],
)
def test_a_source_that_changes_between_passes_stops_the_fit(transactional, vary):
    table = transactional.table(generate(2_000, "u0 AS x, u1 < 0.5 AS y"))
    with pytest.raises(DuckoptError, match="Two passes over the data disagree"):
        OptimalTreeClassifier(max_depth=1, cp=0).fit(vary(table), "y")


def test_writes_during_a_fit_are_not_seen(transactional, monkeypatch):
    name = transactional.load(generate(2_000, "u0 AS x, u0 < 0.5 AS y"))
    backend, fetch = transactional.backend, Source.fetch
    writer = backend.con.cursor() if backend.name == "duckdb" else transactional.connect().con

    def fetch_and_write(*arguments):
        result = fetch(*arguments)
        writer.execute(f"INSERT INTO {name} VALUES (0.1, false)")
        return result

    monkeypatch.setattr(Source, "fetch", fetch_and_write)
    tree = OptimalTreeClassifier(max_depth=1, max_cells=500, cp=0).fit(backend.table(name), "y")
    assert (tree.model_.summary.n_rows, tree.objective_) == (2_000, 0)
    assert transactional.rows(f"SELECT count(*) AS n FROM {name}")[0]["n"] > 2_000


def test_a_fit_inside_the_users_transaction_sees_it_and_leaves_it_open(transactional):
    name = transactional.load(generate(10, "u0 AS x, u0 < 0.5 AS y"))
    table, con = transactional.backend.table(name), transactional.backend.con
    con.execute("BEGIN")
    con.execute(f"INSERT INTO {name} VALUES (0.1, false)")
    assert OptimalTreeClassifier(max_depth=1, cp=0).fit(table, "y").model_.summary.n_rows == 11
    count = f"SELECT count(*) AS n FROM {name}"
    assert transactional.rows(count) == [{"n": 11}]
    con.execute("ROLLBACK")
    assert transactional.rows(count) == [{"n": 10}]


def test_another_backend_is_refused_by_name():
    table = ibis.sqlite.connect().create_table("t", schema={"x": "int64", "y": "int64"})
    with pytest.raises(DuckoptError, match="not on sqlite"):
        OptimalTreeClassifier().fit(table, "y")
