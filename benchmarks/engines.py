"""Training in DuckDB, Postgres and Spark, and how a fit grows with rows and columns.

The servers are those of the tests, so this needs duckopt[postgres,spark,test].
"""

import hashlib
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import duckdb
import ibis

from harness import header, isolated, main, planted_parquet, row, timed
from large_tables import DEPTH, fit_duckopt, warm_tree

sys.path.append(str(Path(__file__).parent.parent / "tests"))

SAMPLED_ROWS = 2_000_000
# After one that warms Java up.
ROUNDS = 5


def on_spark(engine, path):
    engine.session.read.parquet(str(path)).createOrReplaceTempView("planted")
    return engine.backend.table("planted")


def on_postgres(engine, path):
    rows = duckdb.read_parquet(str(path))
    name = engine.load(rows.limit(0).to_arrow_table())
    rows.write_csv(str(text := path.with_suffix(".csv")), header=False)
    with text.open("rb") as lines, engine.backend.con.cursor() as cursor:
        with cursor.copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
            while block := lines.read(2**20):
                copy.write(block)
        cursor.execute(f"VACUUM ANALYZE {name}")
    text.unlink()
    return engine.backend.table(name)


@contextmanager
def traffic():
    """A list that gets the size in bytes of each query's result."""
    from duckopt.io.sources import Source

    sizes, fetch = [], Source.fetch

    def counted(*arguments):
        sizes.append((result := fetch(*arguments)).nbytes)
        return result

    with patch.object(Source, "fetch", counted):
        yield sizes


def agreement(options):
    """Target: the same splits within the cell budget, and objectives within 0.2% beyond it."""
    from servers import running_postgres, running_spark

    header("Rows", "Engine", "Seconds", "Passes", "MB returned", "Objective", "DuckDB's splits")
    with running_postgres() as postgres, running_spark(memory="4g") as spark:
        for n_rows in (20_000, SAMPLED_ROWS):
            path, expected = planted_parquet(options, n_rows), None
            tables = {
                "DuckDB": ibis.duckdb.connect().read_parquet(path),
                "Postgres": on_postgres(postgres, path),
                "Spark": on_spark(spark, path),
            }
            for name, table in tables.items():
                tree = warm_tree(path)
                with traffic() as sizes:
                    _, seconds = timed(tree.fit, table, "y")
                splits = [node.split for node in tree.model_.trees[0].nodes]
                expected = expected or splits
                facts = len(sizes), sum(sizes) / 1e6, f"{tree.objective_:.6f}", splits == expected
                row(f"{n_rows:,}", name, seconds, *facts)


def mllib(options):
    """2 million rows, depth 5, on one local Spark. Target: no more errors, twice as fast."""
    from pyspark.ml.classification import DecisionTreeClassifier
    from pyspark.ml.feature import VectorAssembler

    from servers import running_spark

    def fit_mllib(frame):
        vectors = VectorAssembler(inputCols=frame.columns[:-1], outputCol="features")
        rows = vectors.transform(frame)
        return DecisionTreeClassifier(labelCol="y", maxDepth=DEPTH).fit(rows), rows

    def race(spark, tool, path):
        table = on_spark(spark, path)
        if tool == "MLlib":
            (model, rows), seconds = timed(fit_mllib, spark.session.table("planted"))
            return seconds, model.transform(rows).where("y <> prediction").count()
        tree, seconds = timed(warm_tree(path).fit, table, "y")
        return seconds, int((tree.predict(table) != table.y).sum().execute())

    path, tools = planted_parquet(options, SAMPLED_ROWS), ("MLlib", "duckopt")
    header("Session", "MLlib", "duckopt", "Ratio", "MLlib's errors", "duckopt's errors")

    def report(name, theirs, ours):
        row(name, theirs[0], ours[0], theirs[0] / ours[0], f"{theirs[1]:,}", f"{ours[1]:,}")

    firsts = []
    for tool in tools:
        with running_spark(memory="4g") as spark:
            firsts.append(race(spark, tool, path))
    report("a new one each", *firsts)
    with running_spark(memory="4g") as spark:
        rounds = [[race(spark, tool, path) for tool in tools] for _ in range(1 + ROUNDS)][1:]
    for number, pair in enumerate(rounds, 2):
        report(f"shared, round {number}", *pair)
    report("shared, median", *(sorted(own)[ROUNDS // 2] for own in zip(*rounds, strict=True)))


def fit_from(path, is_cached):
    """A fit on a file that the system has just read, or has dropped from its cache."""
    with path.open("rb") as file:
        if is_cached:
            hashlib.file_digest(file, "sha1")
        else:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return isolated(fit_duckopt, path)


def growth(options, shapes):
    header("File", "Rows", "Columns", "Seconds", "Times the first", "Errors", "Peak GB")
    for place, is_cached in (("on disk", False), ("just read", True)):
        first = None
        for n_rows, n_columns in shapes:
            path = planted_parquet(options, n_rows, n_columns)
            (seconds, errors), peak = fit_from(path, is_cached)
            first = first or seconds
            row(place, f"{n_rows:,}", n_columns, seconds, seconds / first, f"{errors:,}", peak)


def long(options):
    """100 million rows, a file of 16 GB. Target: under 1 GB, 11 times the time of 10 million."""
    growth(options, [(10_000_000, 20), (100_000_000, 20)])


def wide(options):
    """1,000 columns. Target: at most 15 times the time of 100 columns."""
    growth(options, [(100_000, 100), (100_000, 1_000)])


if __name__ == "__main__":
    main([agreement, mllib, long, wide])
