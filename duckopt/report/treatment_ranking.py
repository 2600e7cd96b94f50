"""The treatments in each leaf of a policy, best first."""

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.model.heads import TreatmentHead
from duckopt.model.model import LEAF_ID
from duckopt.model.tree import Tree
from duckopt.predict.arrays.rows import label_array


def are_training_rows(fitted: Tree, measured: Tree) -> bool:
    """Whether a ranking's rows have the counts of the fit in every leaf, and its mean outcomes."""
    for leaf in fitted.leaves():
        old, new = fitted.nodes[leaf].details or {}, measured.nodes[leaf].details or {}
        n_held = old.get("n_held_out", (0,))[0] or 0
        if new["n_held_out"][0] != fitted.nodes[leaf].n_rows + n_held:
            return False
        if "n_fitted" in old:
            before, after = (np.array(one["outcome"], float) for one in (old, new))
            if not np.allclose(before, after, rtol=1e-9, equal_nan=True):
                return False
    return True


def ranking_table(tree: Tree, head: TreatmentHead, are_new_rows: bool = True) -> pa.Table:
    """A row per leaf and treatment. `difference` is from the outcome of the leaf's treatment."""
    rows, order = [], []
    for leaf in tree.leaves():
        details, [chosen] = tree.nodes[leaf].details or {}, tree.nodes[leaf].choices
        if "outcome" not in details:
            raise DuckoptError(f"Leaf {leaf} has no ranking, as it was pruned. Pass the data.")
        outcomes, is_held_out = details["outcome"], "n_held_out" in details
        keys = [(outcome or 0) * (-1 if head.maximize else 1) for outcome in outcomes]
        for rank, index in enumerate(sorted(range(len(keys)), key=keys.__getitem__), 1):
            outcome = outcomes[index]
            order.append(index)
            rows.append(
                {
                    LEAF_ID: leaf,
                    "rank": None if outcome is None else rank,
                    "is_prescribed": index == chosen,
                    "outcome": outcome,
                    "standard_error": details["standard_error"][index],
                    "difference": None if outcome is None else outcome - (outcomes[chosen] or 0),
                    "difference_error": details["difference_error"][index],
                    "n_rows": round(details["n_held_out" if is_held_out else "n_fitted"][0] or 0),
                    "is_held_out": is_held_out and are_new_rows,
                }
            )
    types = {LEAF_ID: pa.int32(), "rank": pa.int32(), "is_prescribed": pa.bool_()}
    types |= dict.fromkeys(
        ("outcome", "standard_error", "difference", "difference_error"), pa.float64()
    )
    types |= {"n_rows": pa.int64(), "is_held_out": pa.bool_()}
    table = pa.Table.from_pylist(rows, pa.schema(types))
    return table.add_column(2, "treatment", pa.array(label_array(head)[order]))
