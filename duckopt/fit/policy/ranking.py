"""How the treatments compare in each leaf of a policy, as details of its nodes."""

import math

import pyarrow as pa
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.model.heads import TreatmentHead
from duckopt.model.model import LEAF_ID
from duckopt.model.tree import Tree
from duckopt.predict.arrays.rows import label_array
from duckopt.predict.sql.cases import case_expression, leaf_expression
from duckopt.predict.sql.columns import TableRows
from duckopt.pushdown.estimates import estimate
from duckopt.tasks.policy import rewards_of
from duckopt.tasks.rows import Rows, round_off


def with_rankings(tree: Tree, rows: Rows, columns: TableRows, are_held_out: bool) -> Tree:
    """The tree with each leaf's estimates from these rows.

    Per treatment there is the mean `outcome` and its `standard_error`, and the standard error of
    its difference from the leaf's treatment, which pairs the two rewards of each row.
    """
    rewards, size = rewards_of(rows), len(tree.nodes[0].scores)
    taken = case_expression(columns, tree, lambda i: tree.nodes[i].choices[0], rewards.__getitem__)
    estimates = estimate(
        rows,
        [*rewards, *(reward - taken for reward in rewards)],
        [*tree.nodes[0].scores, *[0.0] * size],
        leaf_expression(columns, tree),
    )
    nodes = list(tree.nodes)
    for leaf in tree.leaves():
        n_rows, means, errors, *_ = estimates.get(
            leaf, (0, [math.nan] * size, [math.nan] * 2 * size)
        )
        statistics = {
            "outcome": means[:size],
            "standard_error": round_off(errors[:size]),
            "difference_error": round_off(errors[size:]),
            "n_held_out" if are_held_out else "n_fitted": [n_rows],
        }
        details = {
            name: tuple(None if math.isnan(value) else float(value) for value in values)
            for name, values in statistics.items()
        }
        nodes[leaf] = replace(nodes[leaf], details=details)
    return replace(tree, nodes=tuple(nodes))


def ranking_table(tree: Tree, head: TreatmentHead) -> pa.Table:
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
                    "is_held_out": is_held_out,
                }
            )
    types = {LEAF_ID: pa.int32(), "rank": pa.int32(), "is_prescribed": pa.bool_()}
    types |= dict.fromkeys(
        ("outcome", "standard_error", "difference", "difference_error"), pa.float64()
    )
    types |= {"n_rows": pa.int64(), "is_held_out": pa.bool_()}
    table = pa.Table.from_pylist(rows, pa.schema(types))
    return table.add_column(2, "treatment", pa.array(label_array(head)[order]))
