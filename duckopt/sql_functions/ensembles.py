"""Scoring an ensemble whose SQL would be too large to plan: a UDF traverses its trees instead.

The statement still streams, and still computes the output columns from what the UDF adds up.
"""

import uuid
from collections.abc import Callable
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.model.model import Model
from duckopt.predict.arrays.prepared import PreparedModel
from duckopt.predict.batches import is_too_large_for_sql
from duckopt.predict.outputs import array_rows
from duckopt.predict.reasons.arrays import ArrayLookup
from duckopt.predict.reasons.ranking import Reasons
from duckopt.predict.sql.compiler import SUMS
from duckopt.predict.sql.statements import features_read
from duckopt.sqlgen.quoting import quoted, string


class _SumScorer:
    """A model's `SUMS`, for batches of rows."""

    def __init__(self, model: Model, reasons: Reasons | None) -> None:
        self._model, self._reasons, self.key = model, reasons, uuid.uuid4().hex

    def sums(self, features: pa.Table) -> pa.Array:
        rows = array_rows(self._model, features)
        columns = PreparedModel.of(self._model).raw_scores(rows, rows)
        if self._reasons is not None:
            columns += self._reasons.contributions(ArrayLookup(self._model, rows))
        flat = np.stack([np.broadcast_to(one, rows.n_rows) for one in columns], axis=1).ravel()
        return pa.ListArray.from_arrays(np.arange(0, len(flat) + 1, len(columns)), flat)


# Each lives as long as its model, which the caches of planned statements hold.
_scorers: WeakValueDictionary[str, _SumScorer] = WeakValueDictionary()


def scored_sql(
    model: Model, rows: str, write: Callable[..., str], reasons: Reasons | None = None
) -> str:
    """`write(source, **more_columns)` for a query's rows. A large ensemble goes to the UDF."""
    used = model.used_features()
    if not (used and is_too_large_for_sql(model, len(used) if reasons else 0)):
        return write(f"({rows})")
    # With its kernel loaded, even one of DuckDB's small batches uses the compiled traversal.
    import duckopt_udfs.predictor  # noqa: F401

    scorers = vars(model).setdefault("sum_scorers", {})
    scorer = scorers.setdefault(repr(reasons and reasons.request), _SumScorer(model, reasons))
    _scorers[scorer.key] = scorer
    fields = ", ".join(f"{string(one.name)}: {quoted(one.name)}" for one in features_read(model))
    call = f"__duckopt_traverse('{scorer.key}', {{{fields}}})"
    summed = f"(SELECT *, {call} AS {SUMS} FROM ({rows}))"
    return f"SELECT * EXCLUDE ({SUMS}) FROM ({write(summed, **{SUMS: 'array<float64>'})})"


def traverse(keys: pa.ChunkedArray, rows: pa.ChunkedArray) -> pa.Array:
    """The UDF."""
    return _scorer(keys[0].as_py()).sums(pa.Table.from_struct_array(rows))


@lru_cache(maxsize=8)
def _scorer(key: str) -> _SumScorer:
    if (scorer := _scorers.get(key)) is None:
        raise DuckoptError("This statement's model is no longer loaded. Prepare it again.")
    return scorer
