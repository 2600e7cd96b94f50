"""Only `sqlgen` depends on the internals of Ibis and sqlglot, and it changes neither."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import duckopt

PACKAGE = Path(duckopt.__file__).parent
PRIVATE_MODULE = re.compile(r"sqlglot\b|ibis\.(expr|backends|common|formats|util)\b")
PRIVATE_MEMBERS = {"op", "to_expr", "_find_backend", "_find_backends", "_run_pre_execute_hooks"}

SCORE_AND_COMPARE = """
import ibis, ibis.backends.duckdb, numpy as np
from ibis.backends.sql import compilers
from ibis.backends.sql.compilers.base import SQLGlotCompiler

def state():
    classes = [SQLGlotCompiler, *(getattr(compilers, name) for name in compilers.__all__)]
    return [dict(vars(one)) for one in classes], ibis.options.pyspark

before = state()
from random_trees import random_learner, random_rows
learner, rows = random_learner(8), random_rows(50)
for dialect in ("duckdb", "pyspark", "bigquery"):
    learner.to_sql("t", dialect)
leaves = learner.apply(ibis.memtable(rows))
assert leaves.to_pyarrow().to_pylist() == learner.apply(rows).tolist()
assert ibis.to_sql(leaves, dialect="duckdb")
assert state() == before
"""


def uses_internals(node):
    if isinstance(node, ast.Import):
        return any(PRIVATE_MODULE.match(alias.name) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return any(PRIVATE_MODULE.match(f"{node.module}.{alias.name}") for alias in node.names)
    return isinstance(node, ast.Attribute) and (
        node.attr in PRIVATE_MEMBERS or PRIVATE_MODULE.match(ast.unparse(node))
    )


def test_no_other_package_uses_the_internals():
    uses = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "sqlgen"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if uses_internals(node)
    ]
    assert uses == []


def test_scoring_a_large_tree_leaves_ibis_as_it_was():
    tests = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", SCORE_AND_COMPARE], cwd=tests, check=True)
