"""Each row's rule and reasons from arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from duckopt.model.model import Model
from duckopt.predict.arrays.prepared import PreparedModel
from duckopt.predict.arrays.rows import Array, ArrayRows
from duckopt.predict.formulas import Vector
from duckopt.predict.reasons.ranking import Lookup, Reasons

# A block holds a leaf and a contribution for each of its rows and each tree.
_BLOCK_VALUES = 2**21


class ArrayLookup(Lookup):
    """Rows in memory."""

    def __init__(self, model: Model, rows: ArrayRows) -> None:
        self.rows = self._rows = rows
        self._prepared = PreparedModel.of(model)
        self.leaves = self._prepared.leaves_by_tree(rows)

    def by_leaf(self, tree: int, values: Array) -> Vector:
        return values.take(self.leaves[tree])

    def by_position(self, position: Vector, values: Mapping[int, Any]) -> Vector:
        is_text = not any(isinstance(value, float) for value in values.values())
        items = [values.get(key) for key in range(-1, max(values, default=0) + 1)]
        places = np.broadcast_to(position, self._rows.n_rows).astype(np.int64) + 1
        return pa.array(items, pa.string() if is_text else pa.float64()).take(places)

    def choice(self, head: int) -> Vector:
        return self._prepared.choices(self._rows, head)


def reason_columns(reasons: Reasons, rows: ArrayRows) -> pa.Table:
    """The rule and the reasons of each row, in row order."""
    block, parts = min(max(_BLOCK_VALUES // len(reasons.model.trees), 1), 2**16), []
    constants = reasons.constants()
    for start in range(0, max(rows.n_rows, 1), block):
        some = rows.between(start, start + block).on_threads(rows.n_jobs)
        lookup = ArrayLookup(reasons.model, some)
        columns = {name: lookup.by_position(lookup.leaves[0], v) for name, v in constants.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            for name, value in reasons.compute(lookup).items():
                is_ready = isinstance(value, pa.Array)
                columns[name] = value if is_ready else np.broadcast_to(value, some.n_rows)
        parts.append(pa.table({reasons.request.prefix + n: v for n, v in columns.items()}))
    return pa.concat_tables(parts)
