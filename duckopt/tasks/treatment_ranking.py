"""How the treatments compare in each leaf of a policy, as details of its nodes."""

import math

from msgspec.structs import replace

from duckopt.model.tree import Tree
from duckopt.predict.sql.cases import case_expression, leaf_expression
from duckopt.predict.sql.columns import TableRows
from duckopt.tasks.estimates import estimate
from duckopt.tasks.policy import rewards_of
from duckopt.tasks.rows import Expression, Rows, round_off


def prescribed_reward(columns: TableRows, tree: Tree, rewards: list[Expression]) -> Expression:
    """Each row's reward for the treatment of its leaf."""
    return case_expression(columns, tree, lambda i: tree.nodes[i].choices[0], rewards.__getitem__)


def with_rankings(tree: Tree, rows: Rows, columns: TableRows, are_held_out: bool) -> Tree:
    """The tree with each leaf's estimates from these rows.

    Per treatment there is the mean `outcome` and its `standard_error`, and the standard error of
    its difference from the leaf's treatment, which pairs the two rewards of each row.
    """
    rewards, size = rewards_of(rows), len(tree.nodes[0].scores)
    taken = prescribed_reward(columns, tree, rewards)
    found = estimate(
        rows,
        [*rewards, *(reward - taken for reward in rewards)],
        [*tree.nodes[0].scores, *[0.0] * size],
        leaf_expression(columns, tree),
    )
    nodes = list(tree.nodes)
    for leaf in tree.leaves():
        n_rows, means, errors = found.get(leaf, (0, [math.nan] * size, [math.nan] * 2 * size))
        figures = {
            "outcome": means[:size],
            "standard_error": round_off(errors[:size]),
            "difference_error": round_off(errors[size:]),
            "n_held_out" if are_held_out else "n_fitted": [n_rows],
        }
        details = {
            name: tuple(None if math.isnan(value) else float(value) for value in values)
            for name, values in figures.items()
        }
        nodes[leaf] = replace(nodes[leaf], details=details)
    return replace(tree, nodes=tuple(nodes))
