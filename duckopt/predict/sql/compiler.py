"""A model as Ibis expressions, and as SQL."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import ibis

from duckopt.errors import DuckoptError
from duckopt.model.heads import Head
from duckopt.model.model import LEAF_ID, Column, Model
from duckopt.model.spellings import flag_spellings
from duckopt.model.tree import Tree
from duckopt.predict import formulas
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.cases import case_expression, leaf_expression
from duckopt.predict.sql.columns import StagedRows, TableRows
from duckopt.sqlgen.dialects import Dialect, builtin
from duckopt.sqlgen.expressions import cast, extend, is_constant
from duckopt.sqlgen.literals import double, is_among, literal
from duckopt.sqlgen.types import Table

# A list in each row, if a UDF traversed the trees: the raw scores, then any contributions.
SUMS = "__duckopt_sums"
CLASH = "The data already has a column '%s'. Pass `prefix` to rename the output columns."


def label_literals(head: Head) -> list[Vector]:
    """A head's labels in the target's own type."""
    values = [literal(label) for label in head.labels]
    if head.label_type in ("string", "boolean"):
        return values
    return [cast(value, head.label_type) for value in values]


def label_index(head: Head, column: Vector) -> Vector:
    """A value's position among a head's labels, or their number. Its type may have changed."""
    trained, actual = ibis.dtype(head.label_type), column.type()
    # Text such as True stands for the label 1.
    is_bits = actual.is_string() and trained.is_integer() and head.labels == (0, 1)
    if flags := flag_spellings(("no", "yes") if is_bits else head.labels):
        lowered = cast(column, "string").lower()
        tests = [is_among(lowered, words) for words in flags.values()]
    else:
        if trained.is_string() or actual.is_string() or trained.is_boolean() != actual.is_boolean():
            column = column.cast(trained)
        tests = [column == label for label in label_literals(head)]
    branches = [(test, place) for place, test in enumerate(tests)]
    return ibis.cases(*branches, else_=len(branches)).cast("int32")


class TableScorer:
    """A model's outputs as expressions over a table."""

    def __init__(self, model: Model, table: Table, dialect: Dialect) -> None:
        self._model = model
        self.rows = TableRows(table, model.features, dialect)
        for feature in model.used_features():
            self.rows.column(feature)
        self._refusals = formulas.refusals(self.rows, model)

    def leaf_id(self) -> Vector:
        """The leaf of a single tree."""
        return self._guard(leaf_expression(self.rows, self._model.trees[0]).cast("int32"))

    def raw_scores(self, head: int) -> list[Vector]:
        """A head's scores before its link."""
        start, stop = self._model.starts()[head : head + 2]
        return [self._raw_score(score) for score in range(start, stop)]

    def outputs(self, columns: Sequence[Column]) -> list[Vector]:
        """Some of the model's output columns."""
        model = self._model
        if model.is_lookup:
            return [self._guard(self._look_up(column)) for column in columns]
        scores = {head: self.raw_scores(head) for head in {column.head for column in columns}}
        return _linked_outputs(self.rows, model, columns, scores)

    def _look_up(self, column: Column) -> Vector:
        tree, head = self._model.trees[0], self._model.heads[column.head]
        if column.score is not None:
            return self._tree_score(tree, self._model.starts()[column.head] + column.score)
        choices = [node.choices[column.head] for node in tree.nodes]
        labels = label_literals(head)
        return case_expression(self.rows, tree, choices.__getitem__, labels.__getitem__)

    def _raw_score(self, score: int) -> Vector:
        if SUMS in self.rows.table.columns:
            return self._guard(self.rows.table[SUMS][score])
        parts = [
            self._tree_score(tree, score - tree.offset)
            for tree in self._model.trees
            if 0 <= score - tree.offset < len(tree.nodes[0].scores)
        ]
        return self._guard(formulas.combine(self.rows, self._model, score, parts))

    def _tree_score(self, tree: Tree, score: int) -> Vector:
        if not self._model.inputs:
            return case_expression(self.rows, tree, lambda i: tree.nodes[i].scores[score], double)

        def formula(leaf: int) -> Vector:
            return formulas.leaf_score(self.rows, self._model, tree.nodes[leaf], score)

        return case_expression(self.rows, tree, int, formula)

    def _guard(self, value: Vector) -> Vector:
        """Stop at a row that the model refuses."""
        raises, dtype = self.rows.dialect.raises, value.type()
        stop = builtin(raises, ("string",), str(dtype)) if raises else lambda _: ibis.null(dtype)
        return self.rows.cases([(bad, stop(message)) for bad, message in self._refusals], value)


def _linked_outputs(
    rows: TableRows, model: Model, columns: Sequence[Column], scores: dict[int, list[Vector]]
) -> list[Vector]:
    """Output columns, from the raw scores by head."""
    wanted = [(column.head, column.score) for column in columns]
    return formulas.outputs(rows, model, wanted, scores, label_literals)


def as_column(table: Table, value: Vector, name: str) -> Vector:
    """A value with a row for each of the table's, even if it is a constant."""
    if is_constant(value):
        value = ibis.ifelse(table[table.columns[0]].isnull(), value, value)
    return value.name(name)


def output_names(model: Model, prefix: str = "") -> list[str]:
    """The columns that scoring adds."""
    names = [column.name for column in model.columns()] + ([] if model.is_ensemble else [LEAF_ID])
    return [prefix + name for name in names]


def refuse_clashes(names: list[str], columns: Sequence[str]) -> list[str]:
    """The names of columns to add to a table, which must not have them already."""
    taken = {name.lower() for name in columns}
    if clash := next((name for name in names if name.lower() in taken), None):
        raise DuckoptError(CLASH % clash)
    return names


def arrow_type(model: Model, column: Column) -> Any:
    """An output column's type in Arrow."""
    name = model.heads[column.head].label_type if column.score is None else "float64"
    return ibis.dtype(name).to_pyarrow()


def score_table(model: Model, table: Table, dialect: Dialect, prefix: str = "") -> Table:
    """The table with the model's output columns after its own."""
    names = refuse_clashes(output_names(model, prefix), table.columns)
    scorer, columns = TableScorer(model, table, dialect), model.columns()
    if model.is_lookup:
        values = [*scorer.outputs(columns), scorer.leaf_id()]
        return extend(table, table.columns, dict(zip(names, values, strict=True)))

    rows = StagedRows(table, model.features, dialect, "score")
    raw = [score for head in range(len(model.heads)) for score in scorer.raw_scores(head)]
    raw, starts = rows.keep(raw + ([] if model.is_ensemble else [scorer.leaf_id()])), model.starts()
    scores = {head: raw[slice(*bounds)] for head, bounds in enumerate(pairwise(starts))}
    values = _linked_outputs(rows, model, columns, scores) + raw[starts[-1] :]
    return rows.extend(table.columns, dict(zip(names, values, strict=True)))
