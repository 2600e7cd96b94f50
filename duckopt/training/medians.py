"""Giving each node of a hinge tree its exact best constant."""

import numpy as np
from msgspec.structs import replace

from duckopt.literals import double
from duckopt.model.tree import Tree
from duckopt.pushdown.profile import Profile
from duckopt.pushdown.sums import floats, group
from duckopt.scoring.cases import leaf_expression
from duckopt.tasks.hinge import best_constant
from duckopt.tasks.rows import Scale, number

# With more rows than this, targets that differ by a tiny share of their spread count as one.
_EXACT_ROWS, _STEPS = 1_000_000, 4096


def fit_medians(tree: Tree, found: Profile, scale: Scale, epsilon: float) -> Tree:
    """The tree with the best constants, and their losses, from each leaf's distribution."""
    rows, target = found.rows, number(found.rows.targets["y"][0])
    keys = {"value": target}
    if rows.n_rows > _EXACT_ROWS:
        keys["value"] = (scale.apply(target) * double(_STEPS)).floor()
    if len(tree.nodes) > 1:
        keys["leaf"] = leaf_expression(found.columns, tree)
    result = rows.fetch(group(rows, keys, {"weight": rows.total(), "sum": rows.total(target)}))
    weights = floats(result["weight"])
    values = (
        floats(result["sum"]) / weights if rows.n_rows > _EXACT_ROWS else floats(result["value"])
    )
    leaves = floats(result["leaf"]) if "leaf" in keys else np.zeros(len(result))
    nodes, baseline = list(tree.nodes), best_constant(values, weights, epsilon)[1]
    for index, (node, end) in enumerate(zip(tree.nodes, tree.ends(), strict=True)):
        if (own := (index <= leaves) & (leaves < end)).any():
            best, loss = best_constant(values[own], weights[own], epsilon)
            nodes[index] = replace(node, scores=(best,), loss=loss / baseline if baseline else 0.0)
    return Tree(tuple(nodes))
