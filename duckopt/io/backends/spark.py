"""Running queries in Spark, on the session of an Ibis backend."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ibis
import pyarrow as pa
from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]
from pyspark.errors import PySparkException
from pyspark.sql.functions import lit

from duckopt.errors import DuckoptError

_METHOD_LIMIT = "spark.sql.codegen.hugeMethodLimit"


class Cluster(NamedTuple):
    """A session in which the temporary view `view` holds the persisted rows."""

    session: Any
    view: str

    def table(self, schema: Any) -> Any:
        """The view in Ibis, whose own schema does not tell instants from wall-clock times."""
        kinds = dict(self.session.table(self.view).dtypes)
        instants = {name: "timestamp('UTC')" for name in schema if kinds[name] == "timestamp"}
        return ibis.table(dict(schema) | instants, name=self.view)

    def run(self, sql: str) -> pa.Table:
        """The result of a query."""
        return self.session.sql(sql).toArrow()

    def stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        """The result of a query, a partition at a time. Only whole rows stream, so pack batches."""

        # A local function travels by value, so the workers do not need duckopt.
        def pack(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                parts = {"schema": batch.schema.serialize(), "rows": batch.serialize()}
                yield pa.record_batch({name: [one.to_pybytes()] for name, one in parts.items()})

        packed = self.session.sql(sql).mapInArrow(pack, "schema binary, rows binary")
        for schema, rows in packed.toLocalIterator():
            yield pa.ipc.read_record_batch(rows, pa.ipc.read_schema(pa.py_buffer(schema)))


@contextmanager
def snapshot(session: Any, sql: str) -> Iterator[Cluster]:
    """Persist the rows of a query for the length of the block."""
    view = f"duckopt_{uuid.uuid4().hex}"
    try:
        # Spark caches by plan. The constant keeps this one apart from any that the user cached.
        session.sql(sql).withColumn(view, lit(True)).persist().createTempView(view)
        try:
            with _short_methods(session):
                yield Cluster(session, view)
        finally:
            # This unpersists it too.
            session.catalog.dropTempView(view)
    except (PySparkException, Py4JJavaError) as error:
        raise DuckoptError(f"Spark: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """One line: the message of the innermost Java exception, or a Python worker's last line."""
    java = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    while java is not None and java.getCause() is not None:
        java = java.getCause()
    text = str(error if java is None else java.getMessage() or java.toString())
    lines = text.strip().splitlines()
    return lines[-1] if "Traceback (most recent call last)" in text else lines[0]


@contextmanager
def _short_methods(session: Any) -> Iterator[None]:
    """Java interprets a method of over 8,000 bytes, which makes a tree's CASE five times slower.

    Under this limit Spark splits such a method up. A limit that the user has set stays.
    """
    if session.conf.get(_METHOD_LIMIT, None) is not None:
        yield
        return
    session.conf.set(_METHOD_LIMIT, 8000)
    try:
        yield
    finally:
        session.conf.unset(_METHOD_LIMIT)
