"""Population drift: how new rows' shares of the leaves differ from the training rows'."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.io.sources import Source
from duckopt.model.model import LEAF_ID, Model
from duckopt.model.schema import find_column
from duckopt.predict.conditions import SqlWording, steps_to
from duckopt.predict.sql.compiler import TableScorer, as_column
from duckopt.report.phrases import counted, percent, printable
from duckopt.report.summary import weighting
from duckopt.report.terminal import for_stdout
from duckopt.report.text import TextColumn, table_lines
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Target, number, require_numbers

# The usual reading of the index in credit scoring.
_VERDICTS = ((0.1, "stable"), (0.25, "a moderate shift"), (np.inf, "a large shift"))
# An empty leaf counts as this many rows, which keeps its logarithm finite.
_EMPTY = 0.5


@dataclass(frozen=True, repr=False)
class Drift:
    """The population stability index, and an Arrow table of each leaf's part in it."""

    psi: float
    leaves: pa.Table
    # What to print after the number of rows, about their weights.
    weighting: str = ""

    def __repr__(self) -> str:
        leaves = self.leaves.sort_by([("psi", "descending")]).to_pydict()
        verdict = next(words for limit, words in _VERDICTS if self.psi < limit)
        rows = counted(sum(leaves["new_rows"]), "row") + printable(self.weighting)
        columns = [
            TextColumn("leaf", list(map(str, leaves[LEAF_ID]))),
            TextColumn("training", list(map(percent, leaves["training_share"]))),
            TextColumn("new", list(map(percent, leaves["new_share"]))),
            TextColumn("psi", [f"{part:.4f}" for part in leaves["psi"]]),
            TextColumn("rule", list(map(printable, leaves["rule"])), is_number=False),
        ]
        first = f"Population stability index {self.psi:.4f} on {rows}: {verdict}"
        return for_stdout("\n".join([first, "", *table_lines(columns)]))


def measure_drift(model: Model, source: Source) -> Drift:
    """Count a table's rows by the leaves of a single tree, in one query.

    Shares are of the weight if the table has the column that weighted the training rows.
    """
    tree, leaves, stored = model.trees[0], model.trees[0].leaves(), model.summary.weight_column
    column = find_column(source.table.columns, stored) if stored else None
    old = np.array(
        [
            (tree.nodes[one].n_rows, tree.nodes[one].weight if column else tree.nodes[one].n_rows)
            for one in leaves
        ]
    )
    totals = _totals_by_leaf(model, source, column)
    new = np.array([totals.get(one, (0, 0)) for one in leaves], float)
    (old_rows, old_shares), (new_rows, new_shares) = (
        (one[:, 0].astype(np.int64), one[:, 1] / one[:, 1].sum()) for one in (old, new)
    )
    before = np.where(old_shares > 0, old_shares, _EMPTY / old_rows.sum())
    # In a small sample, half a row can be more than the leaf was expected to hold.
    after = np.where(new_shares > 0, new_shares, np.minimum(_EMPTY / new_rows.sum(), before))
    parts = (after - before) * np.log(after / before)
    wording, paths = SqlWording(model.features), steps_to(tree)
    columns = {
        LEAF_ID: pa.array(leaves, pa.int32()),
        "rule": [wording.rule(paths[one]) for one in leaves],
        "training_rows": old_rows,
        "training_share": old_shares,
        "new_rows": new_rows,
        "new_share": new_shares,
        "psi": parts,
    }
    return Drift(float(parts.sum()), pa.table(columns), weighting(model, column is not None))


def _totals_by_leaf(
    model: Model, source: Source, column: str | None
) -> dict[int, tuple[int, float]]:
    """The rows and the weight of each leaf that has any."""
    table = source.table
    leaf = as_column(table, TableScorer(model, table, source.dialect).leaf_id(), LEAF_ID)
    if column is not None:
        require_numbers(Target(column, table[column]))
    rows = table.select(
        leaf, weight=double(1) if column is None else number(Target(column, table[column]))
    )
    is_valid = (rows.weight >= 0) & (rows.weight < double(1e300))
    sums = {"n": rows.count(), "n_valid": rows.count(where=is_valid), "weight": rows.weight.sum()}
    totals = source.fetch(rows.aggregate(by=[LEAF_ID], **sums)).to_pylist()
    if not totals:
        raise DuckoptError("The data is empty: it has no rows.")
    if any(one["n_valid"] < one["n"] for one in totals) or not any(one["weight"] for one in totals):
        raise DuckoptError(
            f"The weights in {column!r} must be finite, at least 0 and not all 0. "
            "Leave the column out to compare counts of rows."
        )
    return {one[LEAF_ID]: (one["n"], one["weight"]) for one in totals}
