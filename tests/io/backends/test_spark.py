"""A fit on a real Spark session."""

import ibis
import pytest

from duckopt import DuckoptError, OptimalTreeClassifier
from engine_tables import generate

pytest_plugins = ["engine_tables"]


def test_spark_persists_the_rows_once_and_keeps_only_the_users_own_cache(spark_engine):
    session = spark_engine.session
    name = spark_engine.load(generate(2_000, "u0 AS x"))
    session.table(name).cache().count()
    settings = session.conf.getAll
    views, table = session.catalog.listTables(), spark_engine.backend.table(name)
    drawn = table.mutate(x=ibis.random()).mutate(y=ibis._.x < 0.3)
    for rows in (drawn, table.mutate(y=table.x < 0.3)):
        assert (
            OptimalTreeClassifier(max_depth=1, max_cells=500, cp=0).fit(rows, "y").objective_ == 0
        )
    assert session.catalog.listTables() == views
    assert session.conf.getAll == settings
    assert session.catalog.isCached(name)
    assert session.sparkContext._jsc.getPersistentRDDs().size() == 1


def test_the_error_of_a_python_worker_is_named(spark_engine):
    from pyspark.sql.functions import udf

    rows = spark_engine.session.range(9).select(udf(lambda i: 1 // (i - 3), "int")("id").alias("x"))
    rows.withColumn("y", rows.x > 0).createTempView("failing")
    with pytest.raises(DuckoptError, match=r"^Spark: ZeroDivisionError[^\n]*$"):
        OptimalTreeClassifier().fit(spark_engine.backend.table("failing"), "y")
    assert spark_engine.session.range(9).count() == 9
