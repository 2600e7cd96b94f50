"""Monotonic constraints, held across the whole tree.

Two leaves must be in order if a row can pass from one to the other by a change in a constrained
feature alone. Their lowest common ancestor then splits on that feature, and no two splits on their
paths below it keep them apart in any other.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, vectorised
from duckopt_udfs.common.layout import (
    LEAF,
    PLANE,
    ROOT,
    TINY,
    Cells,
    Floats,
    Indices,
    Lanes,
    Loss,
    Problem,
    Scratch,
    Tree,
)
from duckopt_udfs.common.losses import combine
from duckopt_udfs.search.constraints import (
    is_fixed,
)
from duckopt_udfs.search.trees import depth_of, list_nodes, prune_fully

DIRECTION, LOWEST, HIGHEST = range(3)
_ROUNDING = 1e-12


@vectorised
def apply_monotonicity(loss: Loss, lanes: Lanes, count: int) -> None:
    """Make the cost infinite for each of `count` candidate splits that breaks `lanes.order`."""
    if not len(loss.ratio):
        return
    values, weights, costs = lanes.spare[0], lanes.spare[1], lanes.costs
    combine(lanes.sums, loss.ratio[0], values, 2 * count)
    combine(lanes.sums, loss.ratio[1], weights, 2 * count)
    direction, lowest, highest = lanes.order[DIRECTION], lanes.order[LOWEST], lanes.order[HIGHEST]
    for lane in range(count):
        lower = values[lane] / max(weights[lane], TINY)
        upper = values[count + lane] / max(weights[count + lane], TINY)
        is_outside = min(lower, upper) < lowest or max(lower, upper) > highest
        if is_outside or direction * (upper - lower) < 0.0:
            costs[lane] = np.inf


@inline
def _value(loss: Loss, sums: Floats) -> float:
    value, weight = 0.0, 0.0
    for index in range(len(sums)):
        value += loss.ratio[0, index] * sums[index]
        weight += loss.ratio[1, index] * sums[index]
    return value / max(weight, TINY)


@inline
def _is_within(node: int, top: int) -> bool:
    return node >= top and node >> (depth_of(node) - depth_of(top)) == top


@kernel
def _are_disjoint(cells: Cells, tree: Tree, child: int, other_tree: Tree, other_child: int) -> bool:
    """Whether no value of one feature passes both of the splits above two nodes."""
    split, other = tree.nodes[child >> 1], other_tree.nodes[other_child >> 1]
    feature, side, other_side = split["feature"], child & 1, other_child & 1
    if feature != other["feature"] or feature == PLANE:
        return False
    for code in range(cells.n_free[feature]):
        passes = tree.sides[child >> 1, code] == side
        if passes and other_tree.sides[other_child >> 1, code] == other_side:
            return False
    if cells.n_free[feature] == cells.n_codes[feature]:
        return True
    gap = other["cut"] - split["cut"]
    return bool(side != other_side and (gap <= 0 if side else gap >= 0))


@kernel
def find_bounds(
    problem: Problem, scratch: Scratch, inner: Tree, outer: Tree, top: int, leaf: int
) -> tuple[float, float]:
    """The range that the other leaves allow a leaf. `inner` holds the subtree at `top`."""
    lowest, highest, stack = -np.inf, np.inf, scratch.tags[2]
    branch = leaf
    while branch > ROOT:
        tree = inner if _is_within(branch >> 1, top) else outer
        feature = tree.nodes[branch >> 1]["feature"]
        # Positive if the leaves across this split must be higher.
        # No hyperplane reads a constrained feature.
        sign = 0 if feature == PLANE else problem.rules.directions[feature] * (1 - 2 * (branch & 1))
        stack[0], size = branch ^ 1, abs(sign)
        while size:
            size -= 1
            node = stack[size]
            if tree.nodes[node]["feature"] == LEAF:
                if tree.nodes[node]["size"] and sign > 0:
                    highest = min(highest, _value(problem.loss, tree.sums[node]))
                elif tree.nodes[node]["size"]:
                    lowest = max(lowest, _value(problem.loss, tree.sums[node]))
                continue
            for child in range(2 * node, 2 * node + 2):
                step, is_disjoint = leaf, False
                while step != branch and not is_disjoint and tree.nodes[node]["feature"] != feature:
                    own = inner if _is_within(step >> 1, top) else outer
                    is_disjoint = _are_disjoint(problem.cells, own, step, tree, child)
                    step >>= 1
                stack[size] = child
                size += not is_disjoint
        branch >>= 1
    return lowest - _ROUNDING, highest + _ROUNDING


@kernel
def is_monotone(
    problem: Problem, scratch: Scratch, inner: Tree, outer: Tree, top: int, leaf: int
) -> bool:
    """Whether a leaf's prediction lies in the range that the other leaves allow it."""
    lowest, highest = find_bounds(problem, scratch, inner, outer, top, leaf)
    return lowest <= _value(problem.loss, inner.sums[leaf]) <= highest


@kernel
def prune_monotone(
    problem: Problem, scratch: Scratch, inner: Tree, outer: Tree, top: int, rows: Indices
) -> None:
    """Prune and cost the subtree at `top`, merging leaves that are out of order, cheapest first.

    Its cost is infinite if it is out of order with no leaves left to merge.
    """
    while True:
        prune_fully(problem, scratch, inner, top, rows)
        if not len(problem.loss.ratio):
            return
        merged, least, is_stuck = 0, np.inf, False
        for node in scratch.nodes[: list_nodes(inner, top, scratch.nodes)]:
            is_leaf = inner.nodes[node]["feature"] == LEAF
            if is_leaf and not is_monotone(problem, scratch, inner, outer, top, node):
                if node == top or is_fixed(problem.rules, node >> 1):
                    is_stuck = True
                    continue
                parent = inner.nodes[node >> 1]
                if not merged or parent["leaf_cost"] - parent["cost"] < least:
                    merged, least = node >> 1, parent["leaf_cost"] - parent["cost"]
        if not merged:
            if is_stuck:
                inner.nodes[top]["cost"] = np.inf
            return
        inner.nodes[merged]["feature"] = LEAF
