"""A tree's leaves as a table of rules."""

import ibis
import pyarrow as pa

from duckopt.model.heads import LabelledHead
from duckopt.model.model import LEAF_ID, Model
from duckopt.scoring.rules import SqlWording, steps_to


def rules_table(model: Model) -> pa.Table:
    """A row per leaf. Its rule, as a WHERE clause in DuckDB, selects exactly the leaf's rows."""
    tree, wording = model.trees[0], SqlWording(model.features)
    leaves, paths = tree.leaves(), steps_to(tree)
    nodes = [tree.nodes[leaf] for leaf in leaves]
    columns = {
        LEAF_ID: pa.array(leaves, pa.int32()),
        "rule": pa.array([wording.rule(paths[leaf]) for leaf in leaves]),
        "n_rows": pa.array([node.n_rows for node in nodes], pa.int64()),
    }
    for name, index, score in model.columns():
        head = model.heads[index]
        if score is None:
            assert isinstance(head, LabelledHead)
            labels = [head.labels[node.choices[index]] for node in nodes]
            kind = ibis.dtype(head.label_type).to_pyarrow()
            columns[name] = pa.array(labels, None if isinstance(labels[0], str) else kind).cast(
                kind
            )
        else:
            columns[name] = pa.array([node.scores[model.starts()[index] + score] for node in nodes])
    return pa.table(columns)
