"""The moves at one node. Each builds a candidate in `work.trial`, to be accepted if better."""

import math

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import DesignMatrix
from duckopt_udfs.common.layout import LEAF, ROOT, Ints, Problem, Scratch, Span, Tree
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.common.routing import find_leaf
from duckopt_udfs.oblique.hyperplane_move import Request, fit_hyperplane
from duckopt_udfs.search.constraints import (
    forced_feature,
    is_forced,
    may_split,
)
from duckopt_udfs.search.depth_two import MAX_BINS, Grid, fill_grid, take_proposal
from duckopt_udfs.search.monotone import HIGHEST, LOWEST, find_bounds, is_monotone, prune_monotone
from duckopt_udfs.search.node_move import best_node_move, fill_leaf_gradients
from duckopt_udfs.search.stumps import split_on
from duckopt_udfs.search.trees import (
    add_children,
    copy_node,
    copy_subtree,
    excess_cost,
    list_nodes,
    make_leaf,
    members,
    move_subtree,
    partition,
    sum_nodes,
    swap_children,
)
from duckopt_udfs.search.workspace import Effort, Work

_MIN_BINS = 8
# How often a node that has been searched still tries hyperplanes far from its own split.
_THOROUGH_SHARE = 0.25


@inline
def mark_changed(tree: Tree, node: int) -> None:
    """Have the search visit a node and its ancestors again."""
    while node >= ROOT:
        tree.nodes[node]["converged"] = False
        node >>= 1


@inline
def can_gain(problem: Problem, tree: Tree, node: int) -> bool:
    """Whether a subtree costs more than one split and a perfect fit would."""
    record = tree.nodes[node]
    room = record["cost"] - record["lower_bound"] - problem.rules.penalty
    worth_trying = room > problem.rules.tolerance or is_forced(problem.rules, node)
    return bool(worth_trying and record["size"] > 1 and record["leaf_cost"] < np.inf)


@inline
def allowed_gap(problem: Problem, effort: Effort, loss: float) -> float:
    """How far above a subtree with this loss an unfinished trial may be before it is dropped."""
    loss = max(loss, 0.0)
    return effort.margin * loss + effort.noise * math.sqrt(loss * problem.rules.mean_weight)


@kernel
def accept_if_better(problem: Problem, work: Work, node: int) -> bool:
    """Put the evaluated trial in the node's place if it is better."""
    current, trial = work.tree.nodes[node], work.trial.nodes[node]
    bound = current["cost"] - problem.rules.tolerance
    if is_forced(problem.rules, node):
        if trial["feature"] != forced_feature(problem.rules, node):
            return False
        bound = np.inf if current["feature"] == LEAF else bound
    if not trial["cost"] < bound:
        return False
    trial["searched"], trial["searched_hash"] = current["searched"], current["searched_hash"]
    copy_subtree(work.trial, node, work.tree, node, work.scratch.nodes)
    mark_changed(work.tree, node >> 1)
    return True


@kernel
def fit_stump(
    problem: Problem, scratch: Scratch, tree: Tree, node: int, span: Span, features: Ints
) -> bool:
    """Make a summed leaf or stump the best stump on `features`. Returns whether it changed."""
    rules, record = problem.rules, tree.nodes[node]
    bound = np.inf if is_forced(rules, node) else record["leaf_cost"] - rules.penalty
    if record["feature"] != LEAF:
        bound = min(
            bound, tree.nodes[2 * node]["leaf_cost"] + tree.nodes[2 * node + 1]["leaf_cost"]
        )
    if record["size"] < 2 or record["leaf_cost"] == np.inf:
        return False
    current = bound
    for index in range(1 if is_forced(rules, node) else len(features)):
        feature = forced_feature(rules, node) if is_forced(rules, node) else features[index]
        if bound - record["lower_bound"] > rules.tolerance and may_split(
            rules, tree, node, feature
        ):
            bound = split_on(problem, scratch, tree, node, span, feature, bound)
    if bound < current:
        add_children(tree, node)
    return bool(bound < current)


@kernel
def open_inputs(problem: Problem, design: DesignMatrix, tree: Tree, node: int) -> None:
    """Note the inputs that a hyperplane at a node may read."""
    owners = problem.cells.formulas.planes.owners
    for index in range(len(owners)):
        design.is_open[index] = may_split(problem.rules, tree, node, owners[index])


@inline
def _try_hyperplane(
    problem: Problem, work: Work, design: DesignMatrix | None, node: int, span: Span, bound: float
) -> bool:
    """Give the trial a hyperplane in place of the tree's split, if one gets under `bound`."""
    if design is not None and not is_forced(problem.rules, node):
        open_inputs(problem, design, work.tree, node)
        rules, is_new = problem.rules, not work.tree.nodes[node]["searched"]
        is_thorough = is_new or uniform(work.scratch.random) < _THOROUGH_SHARE
        request = Request(node, bound, rules.penalty, rules.tolerance, work.regrets, is_thorough)
        return fit_hyperplane(
            problem.cells, work.scratch, work.tree, work.trial, members(span), request
        )
    return False


@kernel
def apply_node_move(problem: Problem, work: Work, node: int, span: Span) -> bool:
    """Change the trial by its best node move, if it has one. It must then be summed."""
    trial, scratch = work.trial, work.scratch
    move, regret = best_node_move(problem, work, trial, node, span)
    if _try_hyperplane(problem, work, scratch.design, node, span, regret):
        return True
    if move == -1:
        swap_children(trial, node, scratch.nodes)
    elif move > 1:
        move_subtree(trial, move, trial, node, scratch.nodes)
    return move != 0


@kernel
def fit_bounded_stump(
    problem: Problem, work: Work, tree: Tree, top: int, leaf: int, span: Span, features: Ints
) -> None:
    """`fit_stump`, within the range that monotonic constraints allow a leaf below `top`."""
    scratch, order = work.scratch, work.scratch.lanes.order
    order[LOWEST], order[HIGHEST] = find_bounds(problem, scratch, tree, work.tree, top, leaf)
    fit_stump(problem, scratch, tree, leaf, span, features)
    order[LOWEST], order[HIGHEST] = -np.inf, np.inf


@kernel
def _repair_monotonicity(problem: Problem, work: Work, top: int, node: int, span: Span) -> None:
    """If a new stump in the trial breaks a monotonic constraint, fit one that surely does not."""
    trial, scratch = work.trial, work.scratch
    lower_holds = is_monotone(problem, scratch, trial, work.tree, top, 2 * node)
    if lower_holds and is_monotone(problem, scratch, trial, work.tree, top, 2 * node + 1):
        return
    make_leaf(trial, node)
    fit_bounded_stump(problem, work, trial, top, node, span, work.features)
    sum_nodes(problem.cells, problem.loss, scratch, trial, node, members(span))


@kernel
def _alternate(problem: Problem, work: Work, effort: Effort, node: int, span: Span) -> None:
    """Improve a trial of depth 2, alternating between its children and its top split."""
    trial, scratch, lists = work.trial, work.scratch, work.lists[2]
    record, current = trial.nodes[node], work.tree.nodes[node]
    previous = np.inf
    for turn in range(effort.alternations):
        middle = partition(problem.cells, trial, node, span, lists, work.spare)
        sum_nodes(problem.cells, problem.loss, scratch, trial, node, members(span))
        for side in range(2):
            part = Span(lists, middle, span.stop) if side else Span(lists, span.start, middle)
            if fit_stump(problem, scratch, trial, 2 * node + side, part, work.features):
                sum_nodes(
                    problem.cells, problem.loss, scratch, trial, 2 * node + side, members(part)
                )
                if len(problem.loss.ratio):
                    _repair_monotonicity(problem, work, node, 2 * node + side, part)
        prune_monotone(problem, scratch, trial, work.tree, node, members(span))
        accept_if_better(problem, work, node)
        if record["feature"] == LEAF or record["cost"] > previous - problem.rules.tolerance:
            return
        if record["cost"] - current["cost"] > allowed_gap(
            problem, effort, current["cost"] - current["lower_bound"]
        ):
            return
        previous = record["cost"]
        if turn + 1 == effort.alternations or not apply_node_move(problem, work, node, span):
            return
        if record["feature"] == LEAF:
            return


@inline
def _choose_axes(work: Work, grid: Grid, node: int, n_axes: int) -> None:
    """Put first the features that the subtree and its ancestors use, and then a random few."""
    features, nodes = grid.features, work.scratch.nodes
    for index in range(len(features)):
        features[index] = index
    if n_axes == len(features):
        return
    count = list_nodes(work.tree, node, nodes)
    while node > ROOT:
        node >>= 1
        nodes[count] = node
        count += 1
    chosen = 0
    for used in nodes[:count]:
        for index in range(chosen, len(features)):
            if features[index] == work.tree.nodes[used]["feature"] and 2 * chosen < n_axes:
                features[chosen], features[index] = features[index], features[chosen]
                chosen += 1
    for axis in range(chosen, n_axes):
        index = axis + below(work.scratch.random, len(features) - axis)
        features[axis], features[index] = features[index], features[axis]


@kernel
def _fill_importance(problem: Problem, work: Work, grid: Grid, node: int, span: Span) -> None:
    """Weigh cells for binning: mostly by their loss in the current subtree, the rest by weight."""
    cells, rows = problem.cells, members(span)
    fill_leaf_gradients(problem, work.scratch, work.tree, node, work.gradients)
    lost, weight = 1e-12, 0.0
    for position in range(len(rows)):
        cell = rows[position]
        gradients = work.gradients[find_leaf(cells, work.tree, node, cell)]
        grid.importance[position] = excess_cost(cells, cell, gradients)
        lost += grid.importance[position]
        weight += cells.weights[cell]
    share = 0.5 + 0.45 * uniform(work.scratch.random)
    for position in range(len(rows)):
        by_weight = (1.0 - share) / weight * cells.weights[rows[position]]
        grid.importance[position] = share / lost * grid.importance[position] + by_weight


@kernel
def rank_splits(
    problem: Problem, work: Work, grid: Grid, effort: Effort, node: int, span: Span
) -> int:
    """Run the depth-2 move on an evaluated node. Returns the number of axes to take splits from."""
    cells, total = problem.cells, work.tree.sums[node]
    n_axes = min(effort.axes, len(grid.n_bins))
    _choose_axes(work, grid, node, n_axes)
    _fill_importance(problem, work, grid, node, span)
    # At this size, scanning a histogram takes about as long as filling it.
    size = span.stop - span.start
    n_bins = int(effort.resolution * math.sqrt(size * len(cells.slots) / len(total)))
    n_bins = min(max(n_bins, _MIN_BINS), MAX_BINS)
    fill_grid(problem, work.scratch, grid, span, total, (n_axes, n_bins))
    for axis in range(n_axes):
        grid.n_bins[axis] *= may_split(problem.rules, work.tree, node, grid.features[axis])
    return n_axes


@kernel
def improve_depth_two(
    problem: Problem, work: Work, grid: Grid, effort: Effort, node: int, span: Span
) -> None:
    """Improve a subtree that has room for two levels of splits."""
    record = work.tree.nodes[node]
    if record["feature"] != LEAF:
        copy_subtree(work.tree, node, work.trial, node, work.scratch.nodes)
        _alternate(problem, work, effort, node, span)
    if record["searched"] or not effort.proposals or not can_gain(problem, work.tree, node):
        return
    record["searched"], record["searched_hash"] = True, record["cell_hash"]
    n_axes = rank_splits(problem, work, grid, effort, node, span)
    for _ in range(effort.proposals):
        copy_node(work.tree, node, work.trial, node)
        cost = take_proposal(problem.cells, grid, n_axes, work.trial, node)
        gap = cost + problem.rules.penalty - record["cost"]
        is_too_costly = gap > 2 * allowed_gap(
            problem, effort, record["cost"] - record["lower_bound"]
        )
        if cost == np.inf or (is_too_costly and not is_forced(problem.rules, node)):
            return
        add_children(work.trial, node)
        _alternate(problem, work, effort, node, span)
