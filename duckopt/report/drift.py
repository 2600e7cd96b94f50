"""Population drift: how new rows' shares of the leaves differ from the training rows'."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.io.sources import Source
from duckopt.model.model import LEAF_ID, Model
from duckopt.predict.conditions import SqlWording, steps_to
from duckopt.predict.sql.compiler import TableScorer, as_column
from duckopt.report.phrases import counted, percent, printable
from duckopt.report.terminal import for_stdout
from duckopt.report.text import TextColumn, table_lines

# The usual reading of the index in credit scoring.
_VERDICTS = ((0.1, "stable"), (0.25, "a moderate shift"), (np.inf, "a large shift"))
# An empty leaf counts as this many rows, which keeps its logarithm finite.
_EMPTY = 0.5


@dataclass(frozen=True, repr=False)
class Drift:
    """The population stability index, and an Arrow table of each leaf's part in it."""

    psi: float
    leaves: pa.Table

    def __repr__(self) -> str:
        leaves = self.leaves.sort_by([("psi", "descending")]).to_pydict()
        verdict = next(words for limit, words in _VERDICTS if self.psi < limit)
        rows = counted(sum(leaves["new_rows"]), "row")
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
    """Count a table's rows by the leaves of a single tree, in one query."""
    tree, table = model.trees[0], source.table
    leaf = as_column(table, TableScorer(model, table, source.dialect).leaf_id(), LEAF_ID)
    keyed = table.select(leaf)
    result = source.fetch(keyed.aggregate(by=[LEAF_ID], n=keyed.count())).to_pydict()
    counts, leaves = dict(zip(result[LEAF_ID], result["n"], strict=True)), tree.leaves()
    old = np.array([tree.nodes[one].n_rows for one in leaves])
    new = np.array([counts.get(one, 0) for one in leaves])
    if not new.sum():
        raise DuckoptError("The data is empty: it has no rows.")
    before, after = (np.maximum(rows, _EMPTY) / rows.sum() for rows in (old, new))
    # In a small sample, half a row can be more than the leaf was expected to hold.
    after = np.where(new > 0, after, np.minimum(after, before))
    parts = (after - before) * np.log(after / before)
    wording, paths = SqlWording(model.features), steps_to(tree)
    columns = {
        LEAF_ID: pa.array(leaves, pa.int32()),
        "rule": [wording.rule(paths[one]) for one in leaves],
        "training_rows": old,
        "training_share": old / old.sum(),
        "new_rows": new,
        "new_share": new / new.sum(),
        "psi": parts,
    }
    return Drift(float(parts.sum()), pa.table(columns))
