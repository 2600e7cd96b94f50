"""Each row's rule and reasons as columns of an Ibis table, and so as plain SQL."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import ibis

from duckopt.model.model import Model
from duckopt.predict.arrays.rows import Array
from duckopt.predict.formulas import Vector
from duckopt.predict.reasons.ranking import Lookup, Reasons, Request
from duckopt.predict.sql.cases import case_expression
from duckopt.predict.sql.columns import StagedRows
from duckopt.predict.sql.compiler import (
    SUMS,
    label_index,
    output_names,
    refuse_clashes,
    score_table,
)
from duckopt.predict.sql.statements import placeholder_table
from duckopt.sqlgen.compiler import compile_over
from duckopt.sqlgen.dialects import Dialect, builtin
from duckopt.sqlgen.expressions import switch
from duckopt.sqlgen.literals import double, integer, literal
from duckopt.sqlgen.types import Table


class _TableLookup(Lookup):
    """A scored table."""

    rows: StagedRows

    def __init__(
        self, model: Model, table: Table, dialect: Dialect, outputs: Sequence[str]
    ) -> None:
        self._model, self._outputs = model, outputs
        self.rows = StagedRows(table, model.features, dialect, "reason")

    def by_leaf(self, tree: int, values: Array) -> Vector:
        return case_expression(self.rows, self._model.trees[tree], values.item, double)

    def by_position(self, position: Vector, values: Mapping[int, Any]) -> Vector:
        """Text or doubles. A position that has none, or -1, gives NULL."""
        is_text = not any(isinstance(value, float) for value in values.values())
        dtype = "string" if is_text else "float64"
        present = {key: value for key, value in values.items() if value is not None}
        if not present:
            return ibis.null(dtype)
        if self.rows.dialect.name != "duckdb":
            branches = [(integer(key), literal(value)) for key, value in present.items()]
            return switch(position, branches, ibis.null(dtype))
        # A list is read in one step, where a CASE would test the positions one by one. As one
        # string it also compiles at once, where a literal for each item would not.
        items = [present.get(key) for key in range(max(present) + 1)]
        listed = literal(json.dumps(items, ensure_ascii=False)).cast("json")
        array = f"array<{dtype}>"
        extract = builtin("list_extract", (array, "int64"), dtype)
        return extract(listed.cast(array), position.cast("int64") + 1)

    def choice(self, head: int) -> Vector:
        index = [column.head for column in self._model.columns()].index(head)
        chosen = self.rows.table[self._outputs[index]]
        return label_index(self._model.heads[head], chosen, self.rows.dialect)


def explain_table(model: Model, table: Table, dialect: Dialect, request: Request) -> Table:
    """The table with the model's output columns, and then each row's rule and reasons."""
    reasons, prefix = Reasons(model, request), request.prefix
    refuse_clashes(reasons.added_names(), table.columns)
    scored = score_table(model, table, dialect, prefix)
    lookup = _TableLookup(model, scored, dialect, scored.columns[len(table.columns) :])
    places = range(model.starts()[-1], model.starts()[-1] + len(model.used_features()))
    known = [scored[SUMS][place] for place in places] if SUMS in table.columns else None
    computed, columns = reasons.compute(lookup, known), {}
    for name, by_leaf in reasons.constants().items():
        first, *rest = by_leaf.values()
        if first is not None and all(value == first for value in rest):
            columns[name] = literal(first)
        else:
            columns[name] = lookup.by_position(scored[scored.columns[-1]], by_leaf)
    columns |= computed
    names = dialect.distinct_names([*output_names(model, prefix), *reasons.added_names()])
    added = dict(zip(names[-len(columns) :], columns.values(), strict=True))
    return lookup.rows.extend(scored.columns, added)


def explaining_sql(
    model: Model, source: str, dialect: Dialect, request: Request, **more: str
) -> str:
    """The SELECT that gives `explain_table` of a table that is not at hand, with `more` columns."""
    table = placeholder_table(model, **more)
    explained = explain_table(model, table, dialect, request)
    return compile_over(table, explained, source, dialect, pretty=not model.is_ensemble)
