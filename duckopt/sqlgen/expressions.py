"""Ibis expressions built from its operations, where its public methods are slow or rewrite them.

Methods such as `Table.select` walk every node of each argument, which takes seconds for a tree.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import ibis.expr.operations as ops

# Ibis has no annotations that mypy can use.
Table = Any
Value = Any


def cast(value: Value | str, dtype: Any) -> Value:
    """A CAST that is always written. Ibis drops one to the type that it believes a value has."""
    return ops.Cast(value, dtype).to_expr()


def coalesce(*values: Value) -> Value:
    """The first value that is not NULL."""
    return ops.Coalesce(values).to_expr()


def cases(branches: Sequence[tuple[Value, Value]], default: Value) -> Value:
    """The result of the first true condition."""
    if not branches:
        return default
    conditions, results = zip(*branches, strict=True)
    return ops.SearchedCase(conditions, results, default).to_expr()


def switch(value: Value, branches: Sequence[tuple[Value, Value]], default: Value) -> Value:
    """The result whose key equals `value`."""
    keys, results = zip(*branches, strict=True)
    return ops.SimpleCase(value, keys, results, default).to_expr()


def compare(value: Value, bound: Value, is_above: bool, has_nan: bool) -> Value:
    """`value > bound` or `value <= bound`. Never true of NaN, which engines sort last."""
    test = (ops.Greater if is_above else ops.LessEqual)(value, bound)
    if is_above and has_nan and value.type().is_floating():
        test = ops.And(test, ops.Not(ops.IsNan(value)))
    return test.to_expr()


def is_constant(value: Value) -> bool:
    """Whether a value reads no table."""
    return not value.op().relations


def literal_value(value: Value) -> Any:
    """The Python value of a literal."""
    return value.op().value


def expression_key(value: Value | None) -> Hashable:
    """A key that equal expressions share. Their own `==` builds a comparison."""
    return None if value is None else value.op()


def rebind(value: Value, table: Table, other: Table) -> Value:
    """An expression over `table`, as one over another table that has the same columns."""
    return value.op().replace({table.op(): other.op()}).to_expr()


def read_from(value: Value, table: Table) -> Value:
    """A value with each of its columns read from `table`, which passes them all on."""
    node = value.op()
    if node.relations <= {table.op()}:
        return value
    moved = {old: ops.Field(table, old.name) for old in node.find(ops.Field, filter=ops.Value)}
    return node.replace(moved, filter=ops.Value).to_expr()


def column(table: Table, name: str) -> Value:
    """`table[name]`."""
    return ops.Field(table.op(), name).to_expr()


def project(table: Table, columns: Mapping[str, Value], where: Value | None = None) -> Table:
    """`Table.select` and `filter`."""
    if where is None:
        return ops.Project(table.op(), _operations(columns)).to_expr()
    selected = project(table, {**columns, "where": where})
    return ops.Filter(selected.op(), (selected["where"].op(),)).to_expr()


def extend(table: Table, kept: Sequence[str], added: Mapping[str, Value]) -> Table:
    """Some of a table's columns, and new ones."""
    return project(table, {name: column(table, name) for name in kept} | dict(added))


def aggregate(table: Table, keys: Mapping[str, Value], metrics: Mapping[str, Value]) -> Table:
    """`Table.aggregate`."""
    return ops.Aggregate(table.op(), _operations(keys), _operations(metrics)).to_expr()


def _operations(values: Mapping[str, Value]) -> dict[str, Any]:
    return {name: value.op() for name, value in values.items()}
