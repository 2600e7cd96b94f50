"""Each row's rule and reasons as columns of an Ibis table, and so as plain SQL."""

import json
from collections.abc import Mapping
from typing import Any

import ibis
import ibis.expr.operations as ops

from duckopt.model.heads import LabelledHead
from duckopt.model.model import LEAF_ID, Model
from duckopt.predict.arrays.rows import Array
from duckopt.predict.formulas import Vector
from duckopt.predict.reasons.ranking import Reasons, Request, Sheet
from duckopt.predict.sql.cases import case_expression
from duckopt.predict.sql.columns import TableRows
from duckopt.predict.sql.compiler import (
    SUMS,
    extend,
    label_place,
    refuse_clashes,
    score_table,
)
from duckopt.predict.sql.statements import placeholder_table, widened_sql
from duckopt.sqlgen.dialects import Dialect, builtin
from duckopt.sqlgen.literals import double, integer, literal
from duckopt.sqlgen.types import Table

_STAGED = "__duckopt_reason_"


class _TableSheet(Sheet):
    """A scored table, with a projection for each `put`."""

    def __init__(self, model: Model, table: Table, dialect: Dialect, prefix: str) -> None:
        self._model, self._dialect, self._prefix = model, dialect, prefix
        self._move_to(table)

    def _move_to(self, table: Table) -> None:
        self.table = table
        self.rows = self._rows = TableRows(table, self._model.features, self._dialect)

    def __getitem__(self, name: str) -> Vector:
        return ops.Field(self.table.op(), _STAGED + name).to_expr()

    def put(self, columns: Mapping[str, Vector]) -> None:
        added = {_STAGED + name: value for name, value in columns.items()}
        self._move_to(extend(self.table, self.table.columns, added))

    def by_leaf(self, tree: int, values: Array) -> Vector:
        return case_expression(self._rows, self._model.trees[tree], values.item, double)

    def by_position(self, position: Vector, values: Mapping[int, Any]) -> Vector:
        """Text or doubles. A position that has none, or -1, gives NULL."""
        is_text = not any(isinstance(value, float) for value in values.values())
        dtype = "string" if is_text else "float64"
        present = {key: value for key, value in values.items() if value is not None}
        if not present:
            return ibis.null(dtype)
        if self._dialect.name != "duckdb":
            keys, results = tuple(map(integer, present)), tuple(map(literal, present.values()))
            return ops.SimpleCase(position, keys, results, ibis.null(dtype)).to_expr()
        # A list is read in one step, where a CASE would test the positions one by one. As one
        # string it also compiles at once, where a literal for each item would not.
        items = [present.get(key) for key in range(max(present) + 1)]
        listed = literal(json.dumps(items, ensure_ascii=False)).cast("json")
        array = f"array<{dtype}>"
        extract = builtin("list_extract", (array, "int64"), dtype)
        return extract(listed.cast(array), position.cast("int64") + 1)

    def choice(self, head: int) -> Vector:
        kind = self._model.heads[head]
        assert isinstance(kind, LabelledHead)
        name = next(column.name for column in self._model.columns() if column.head == head)
        return label_place(kind, self.table[self._prefix + name])


def explain_table(model: Model, table: Table, dialect: Dialect, request: Request) -> Table:
    """The table with the model's output columns, and then each row's rule and reasons."""
    reasons, prefix = Reasons(model, request), request.prefix
    refuse_clashes(reasons.added_names(), table.columns)
    scored = score_table(model, table, dialect, prefix)
    sheet = _TableSheet(model, scored, dialect, prefix)
    places = range(model.starts()[-1], model.starts()[-1] + len(model.used_features()))
    known = [scored[SUMS][place] for place in places] if SUMS in table.columns else None
    computed, columns = reasons.compute(sheet, known), {}
    for name, by_leaf in reasons.constants().items():
        first, *rest = by_leaf.values()
        if first is not None and all(value == first for value in rest):
            columns[name] = literal(first)
        else:
            columns[name] = sheet.by_position(sheet.table[prefix + LEAF_ID], by_leaf)
    added = {prefix + name: value for name, value in (columns | computed).items()}
    return extend(sheet.table, scored.columns, added)


def explaining_sql(
    model: Model, source: Any, dialect: Dialect, request: Request, **more: str
) -> str:
    """The SELECT that gives `explain_table` of a table that is not at hand, with `more` columns."""
    table = placeholder_table(model, **more)
    explained = explain_table(model, table, dialect, request)
    return widened_sql(table, explained, source, dialect, pretty=not model.is_ensemble)
