"""Scoring a query's rows in Arrow, a batch at a time. Ensembles are far quicker so than in SQL."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckopt.model.model import Model
from duckopt.predict.arrays.prepared import PreparedModel
from duckopt.predict.arrays.rows import ArrayRows, to_array
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.columns import TableRows
from duckopt.predict.sql.compiler import arrow_type, output_names, refuse_clashes

# An engine takes about half a second to plan the SQL of this many nodes.
_SQL_NODES = 5_000


def is_too_large_for_sql(model: Model, n_copies: int = 0) -> bool:
    """Whether an ensemble is quicker to traverse in arrays than to plan in SQL.

    Its SQL has each tree once per score, and `n_copies` more times.
    """
    size = sum(len(tree.nodes) * (len(tree.nodes[0].scores) + n_copies) for tree in model.trees)
    return model.is_ensemble and size > _SQL_NODES


def feature_columns(model: Model, rows: TableRows) -> dict[str, Vector]:
    """The columns that a query must give for `rows_of`."""
    return {_name(index): rows.column(index) for index in PreparedModel.of(model).used_features}


def rows_of(model: Model, batch: Any, n_jobs: int | None = None) -> ArrayRows:
    """The rows of an Arrow table or batch that has the `feature_columns`."""
    used = PreparedModel.of(model).used_features
    arrays = {index: to_array(batch.column(_name(index))) for index in used}
    return ArrayRows(arrays.__getitem__, len(batch)).on_threads(n_jobs)


def with_outputs(model: Model, batch: Any, rows: ArrayRows, prefix: str) -> Any:
    """An Arrow table or batch, with the model's output columns for its rows."""
    names = refuse_clashes(output_names(model, prefix), batch.column_names)
    scorer, columns = PreparedModel.of(model), model.columns()
    values = scorer.outputs(rows, [(column.head, column.score) for column in columns])
    kinds = [arrow_type(model, column) for column in columns]
    if not model.is_ensemble:
        leaves = [scorer.leaves(rows)]
        if model.grades:
            grades, ids = model.grades.by_leaf(), range(len(model.trees[0].nodes))
            leaves.insert(0, np.array([grades.get(leaf, 0) for leaf in ids])[leaves[0]])
        values, kinds = [*values, *leaves], kinds + [pa.int32()] * len(leaves)
    for name, own, kind in zip(names, values, kinds, strict=True):
        batch = batch.append_column(name, pa.array(own, kind))
    return batch


def _name(feature: int) -> str:
    return f"__duckopt_feature_{feature}"
