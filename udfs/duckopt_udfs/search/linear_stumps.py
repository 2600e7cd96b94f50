"""Splitting a leaf for linear leaves.

A fit per threshold would be too slow. So each feature's sorted cells are summed in a few blocks,
and both children are fitted at the end of each. The node move then refines the cut on exact values.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import MODEL_BLOCKS, LeafWorkspace
from duckopt_udfs.common.layout import Floats, Indices, Ints, Loss, Problem, Scratch, Span, Tree
from duckopt_udfs.common.random import uniform
from duckopt_udfs.linear.leaf_models import add_moments, fit_model, scale_and_add
from duckopt_udfs.search.constraints import (
    forced_feature,
    is_forced,
    may_split,
)
from duckopt_udfs.search.split_selection import sort_by_key
from duckopt_udfs.search.stumps import place_cut
from duckopt_udfs.search.trees import add_children, linearized_cost

_TOTAL, _LOWER, _UPPER = range(MODEL_BLOCKS, MODEL_BLOCKS + 3)
# Each fit is warm-started from the previous block's, so few sweeps are enough.
_SWEEPS = 2


@inline
def _is_large_enough(loss: Loss, moments: Floats) -> bool:
    for limit in range(len(loss.minimums)):
        amount = 0.0
        for index in range(loss.coefficients.shape[1]):
            amount += loss.coefficients[limit, index] * moments[index, 0]
        if amount < loss.minimums[limit]:
            return False
    return True


@kernel
def _order_levels(
    problem: Problem, scratch: Scratch, model: Floats, feature: int, rows: Indices
) -> None:
    """Copy a feature's sorted rows to `workspace.within`, with the free codes in a promising order.

    That is the order of their entries along a random direction, with the targets taken as residuals
    of the leaf's model. Beside ordered codes they go first or last.
    """
    cells, workspace, codes = (problem.cells, scratch.linear, problem.cells.codes[feature])
    starts, order = scratch.tags[0], scratch.tags[1]
    keys, direction = scratch.keys, scratch.vectors[0]
    for index in range(len(direction)):
        direction[index] = uniform(scratch.random) - 0.5
    regressor = int(uniform(scratch.random) * 2 * model.shape[1]) - model.shape[1]
    n_levels, end = 0, 0
    while end < len(rows) and codes[rows[end]] < cells.n_free[feature]:
        starts[n_levels], key, weight = end, 0.0, 0.0
        while end < len(rows) and codes[rows[end]] == codes[rows[starts[n_levels]]]:
            cell, end = rows[end], end + 1
            own, residual = cells.formulas.regressors[cell], linearized_cost(cells, cell, direction)
            for slot in range(len(model) if cells.formulas.leaves.n_grams == 1 else 0):
                for index in range(len(own)):
                    residual -= (
                        direction[slot] * cells.weights[cell] * model[slot, index] * own[index]
                    )
            key, weight = key + residual * own[max(regressor, 0)], weight + cells.weights[cell]
        keys[n_levels], n_levels = key / weight, n_levels + 1
    starts[n_levels] = end
    sort_by_key(keys, order, n_levels)
    first = len(rows) - end if uniform(scratch.random) < 0.5 else 0
    place = first
    for level in order[:n_levels]:
        for position in range(starts[level], starts[level + 1]):
            workspace.within[place], place = rows[position], place + 1
    for position in range(end, len(rows)):
        workspace.within[position - end if first else position] = rows[position]


@kernel
def _sum_blocks(problem: Problem, scratch: Scratch, feature: int, rows: Indices) -> int:
    """Sum blocks of about equal size, which end in `tags[2]`. Returns their number."""
    cells, blocks, codes = (problem.cells, scratch.linear.blocks, problem.cells.codes[feature])
    start, count, phase = 0, 0, uniform(scratch.random) - 0.5
    while start < len(rows):
        stop = start + max(int((len(rows) - start) * (1.0 + phase) / (MODEL_BLOCKS - count)), 1)
        stop, phase = len(rows) if count == MODEL_BLOCKS - 1 else min(stop, len(rows)), 0.0
        code, before = codes[rows[stop - 1]], stop - 1
        while stop < len(rows) and codes[rows[stop]] == code:
            stop += 1
        while before > start and codes[rows[before - 1]] == code:
            before -= 1
        # A long run of one value gets a block of its own.
        if start < before and count < MODEL_BLOCKS - 1 and stop - before > before - start:
            stop = before
        scale_and_add(blocks[count], 0.0, blocks[count], 0.0)
        add_moments(cells, scratch.linear, rows[start:stop], blocks[count], True)
        scratch.tags[2, count], start, count = stop, stop, count + 1
    return count


@kernel
def _best_end(problem: Problem, scratch: Scratch, count: int) -> tuple[int, float]:
    """The number of cells that best go to the lower child, and the cost of both."""
    cells, loss, workspace = (problem.cells, problem.loss, scratch.linear)
    blocks, best, least = workspace.blocks, 0, np.inf
    for block in range(count):
        scale_and_add(blocks[_TOTAL], 1.0 if block else 0.0, blocks[block], 1.0)
    for side in range(2):
        scale_and_add(workspace.models[side], 0.0, workspace.models[side], 0.0)
    for block in range(count - 1):
        scale_and_add(blocks[_LOWER], 1.0 if block else 0.0, blocks[block], 1.0)
        scale_and_add(blocks[_UPPER], 0.0, blocks[_TOTAL], 1.0)
        scale_and_add(blocks[_UPPER], 1.0, blocks[_LOWER], -1.0)
        if _is_large_enough(loss, blocks[_LOWER]) and _is_large_enough(loss, blocks[_UPPER]):
            cost, no_rows = 0.0, workspace.members[:0]
            for side in range(2):
                moments, model = blocks[_LOWER + side], workspace.models[side]
                estimate, penalty = fit_model(
                    cells, loss, workspace, moments, model, _SWEEPS, no_rows
                )
                cost += estimate + penalty
            if cost < least:
                best, least = scratch.tags[2, block], cost
    return best, least


@kernel
def fit_linear_stump(
    problem: Problem,
    scratch: Scratch,
    linear: LeafWorkspace | None,
    tree: Tree,
    node: int,
    span: Span,
    features: Ints,
    halt: Ints,
) -> bool:
    """Give a summed leaf its best split on `features`. Returns False if leaves are not linear."""
    if linear is None or not tree.models.shape[2]:
        return False
    cells, rules, record, bound = problem.cells, problem.rules, tree.nodes[node], np.inf
    rows = linear.within[: span.stop - span.start]
    for index in range(1 if is_forced(rules, node) else len(features)):
        if halt[0]:
            break
        feature = forced_feature(rules, node) if is_forced(rules, node) else features[index]
        if not may_split(rules, tree, node, feature):
            continue
        ranked, codes = span.lists[feature][span.start : span.stop], cells.codes[feature]
        _order_levels(problem, scratch, tree.models[node], feature, ranked)
        n_lower, cost = _best_end(problem, scratch, _sum_blocks(problem, scratch, feature, rows))
        if cost < bound - rules.tolerance:
            bound, n_free, n_below = cost, 0, 0
            for position in range(len(rows)):
                if codes[rows[position]] < cells.n_free[feature]:
                    tree.sides[node, codes[rows[position]]] = position >= n_lower
                    n_free += 1
                else:
                    n_below += position < n_lower
            record["feature"] = feature
            record["cut"] = place_cut(cells, feature, ranked[n_free:], n_below)
    if bound < np.inf:
        add_children(tree, node)
    return True
