"""A model's outputs for any kind of input."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.model.heads import LabelledHead
from duckopt.model.model import LEAF_ID, Column, Model
from duckopt.model.schema import NUMBERS
from duckopt.scoring.arrays import ArrayRows, ArrayScorer, label_array, to_array


def compute(model: Model, data: Any, columns: Sequence[Column]) -> list[Any]:
    """Some output columns: lazy for an Ibis table, and else NumPy arrays."""
    if _is_lazy(data):
        from duckopt.scoring.compiler import as_column

        values = _table_scorer(model, data).outputs(columns)
        return [as_column(data, v, one.name) for v, one in zip(values, columns, strict=True)]
    scorer = ArrayScorer(model, array_rows(model, data))
    scores = {
        head: scorer.scores(head) for head in {c.head for c in columns if c.score is not None}
    }

    def array(column: Column) -> Any:
        if column.score is not None:
            return scores[column.head][:, column.score]
        head = model.heads[column.head]
        assert isinstance(head, LabelledHead)
        return label_array(head)[scorer.choices(column.head)]

    return [array(column) for column in columns]


def leaf_ids(model: Model, data: Any) -> Any:
    """Each row's leaf in a single tree."""
    if _is_lazy(data):
        from duckopt.scoring.compiler import as_column

        return as_column(data, _table_scorer(model, data).leaf_id(), LEAF_ID)
    return ArrayScorer(model, array_rows(model, data)).leaves()


def side_by_side(columns: list[Any]) -> Any:
    """Arrays as one matrix. Lazy columns stay a list."""
    if not isinstance(columns[0], np.ndarray):
        return columns
    is_mixed = len({column.dtype.kind for column in columns}) > 1
    return np.stack([column.astype(object) if is_mixed else column for column in columns], axis=1)


def table(model: Model, data: Any, prefix: str) -> Any:
    """The data with the output columns added."""
    from duckopt.pushdown import frames, sources
    from duckopt.scoring.compiler import output_names, score_table

    if _is_lazy(data):
        return score_table(model, data, sources.dialect_of(data), prefix)
    data = match_columns(model, data)
    with sources.open_source(data, types=feature_types(model)) as source:
        scored = score_table(model, source.table, source.dialect, prefix)
        if not sources.is_in_memory(data):
            return source.fetch(scored)
        # The input's own columns skip the database, which would change some of their types.
        added = source.fetch(scored.select(output_names(model, prefix)))
    result = frames.to_arrow(data)
    for field, column in zip(added.schema, added.columns, strict=True):
        result = result.append_column(field, column)
    return result


def feature_types(model: Model) -> dict[str, Any]:
    """The types to read the model's features with, from an input that has none of its own."""
    return {feature.name: feature.type for feature in model.features}


def match_columns(model: Model, data: Any) -> Any:
    """Data in memory as an Arrow table, with the model's names if either side has none."""
    from duckopt.pushdown import frames, sources

    if not sources.is_in_memory(data):
        return data
    found, names = frames.to_arrow(data), [feature.name for feature in model.features]
    has_own = model.summary.named_features or set(names) & set(found.column_names)
    if frames.is_frame(data) and has_own:
        return found
    if not model.summary.named_features and model.summary.identifiers:
        return found
    _check_width(model, found.num_columns)
    return found.rename_columns(names)


def array_rows(model: Model, data: Any) -> ArrayRows:
    """The features that a model reads, as arrays."""
    is_matrix = type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind in "fiu"
    if is_matrix and all(feature.type in NUMBERS for feature in model.features):
        _check_width(model, data.shape[1])
        return ArrayRows.of_matrix(data)

    from duckopt.pushdown.sources import open_source
    from duckopt.scoring.columns import TableRows

    with open_source(match_columns(model, data), types=feature_types(model)) as source:
        rows, used = TableRows(source.table, model.features, source.dialect), model.used_features()
        columns = {str(index): rows.column(index) for index in used}
        result = source.fetch(source.table.select(**columns or {"one": 1}))
    arrays = {index: to_array(result[str(index)]) for index in used}
    return ArrayRows(arrays.__getitem__, len(result))


def _check_width(model: Model, width: int) -> None:
    if width != len(model.features):
        raise DuckoptError(
            f"X has {width} features, but {model.learner} is expecting "
            f"{len(model.features)} features as input."
        )


def _is_lazy(data: Any) -> bool:
    """As `sources.is_lazy`, but arrays are scored without importing Ibis."""
    return "ibis" in sys.modules and isinstance(data, sys.modules["ibis"].Table)


def _table_scorer(model: Model, data: Any) -> Any:
    from duckopt.pushdown.sources import dialect_of
    from duckopt.scoring.compiler import TableScorer

    return TableScorer(model, data, dialect_of(data))
