"""Giving each node of a hinge tree its exact best constant."""

import numpy as np
from msgspec.structs import replace

from duckopt.model.tree import Tree
from duckopt.predict.sql.cases import leaf_parts
from duckopt.pushdown.sums import floats, group
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double
from duckopt.tasks.hinge import best_constant
from duckopt.tasks.rows import Scale, number
from duckopt_udfs.common.layout import Floats

# With more rows than this, targets that differ by a tiny share of their spread count as one.
_EXACT_ROWS, _STEPS = 1_000_000, 4096
# From another engine, the same for fewer rows. The leaves share the steps, down to a least number.
_FETCHED_ROWS, _FETCHED_STEPS, _LEAST_STEPS = 250_000, 2**14, 64


def fit_medians(tree: Tree, training: TrainingData, scale: Scale, epsilon: float) -> Tree:
    """The tree with the best constants, and their losses, from each leaf's distribution."""
    leaves, values, weights = _distributions(tree, training, scale)
    nodes, baseline = list(tree.nodes), best_constant(values, weights, epsilon)[1]
    starts = np.searchsorted(leaves, np.arange(len(nodes) + 1))
    for index, (node, end) in enumerate(zip(tree.nodes, tree.ends(), strict=True)):
        if (own := slice(starts[index], starts[end])).start < own.stop:
            best, loss = best_constant(values[own], weights[own], epsilon)
            nodes[index] = replace(node, scores=(best,), loss=loss / baseline if baseline else 0.0)
    return Tree(tuple(nodes))


def _distributions(tree: Tree, training: TrainingData, scale: Scale) -> Floats:
    """The leaf, the target and the weight of groups of rows, by rising leaf."""
    rows, target = training.rows, number(training.rows.targets["y"][0])
    most, steps = _EXACT_ROWS, _STEPS
    if training.source.relate is None:
        most = _FETCHED_ROWS
        steps = min(max(_FETCHED_STEPS // len(tree.leaves()), _LEAST_STEPS), steps)
    is_exact, parts = rows.n_rows <= most, []
    value = target if is_exact else (scale.apply(target) * double(steps)).floor()
    sums = {"weight": rows.total(), "sum": rows.total(target)}
    for leaf in leaf_parts(training.columns, tree):
        keys = {"value": value} | ({"leaf": leaf} if len(tree.nodes) > 1 else {})
        groups = group(rows, keys, sums)
        result = rows.fetch(groups.filter(groups.leaf >= 0) if "leaf" in keys else groups)
        weights = floats(result["weight"])
        values = floats(result["value"]) if is_exact else floats(result["sum"]) / weights
        leaves = floats(result["leaf"]) if "leaf" in keys else np.zeros(len(result))
        parts.append(np.array([leaves, values, weights]))
    whole = np.hstack(parts)
    return whole[:, np.argsort(whole[0], kind="stable")]
