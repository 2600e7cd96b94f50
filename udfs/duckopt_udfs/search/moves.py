"""The moves at one node. Each builds a candidate in `work.trial`, and `offer` judges it."""

import math

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import FormulaWorkspace
from duckopt_udfs.common.layout import LEAF, ROOT, Ints, Problem, Scratch, Span, Tree
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.oblique.hyperplane_move import Request, tilt
from duckopt_udfs.search.depth_two import MAX_BINS, Grid, look_ahead, take_proposal
from duckopt_udfs.search.monotone import HIGHEST, LOWEST, conform, find_bounds, is_in_order
from duckopt_udfs.search.node_move import fill_leaf_gradients, propose_resplit
from duckopt_udfs.search.stumps import split_on
from duckopt_udfs.search.trees import (
    copy_node,
    copy_subtree,
    find_leaf,
    is_forced,
    linearized_cost,
    list_nodes,
    make_leaf,
    members,
    move_subtree,
    partition,
    sprout,
    swap_children,
    tally,
)
from duckopt_udfs.search.workspace import Effort, Work

_MIN_BINS = 8
# How often a node that has been searched still tries hyperplanes far from its own split.
_THOROUGH_SHARE = 0.25


@inline
def unsettle(tree: Tree, node: int) -> None:
    """Have the search visit a node and its ancestors again."""
    while node >= ROOT:
        tree.nodes[node]["settled"] = False
        node >>= 1


@inline
def can_gain(problem: Problem, tree: Tree, node: int) -> bool:
    """Whether a subtree costs more than one split and a perfect fit would."""
    record = tree.nodes[node]
    room = record["cost"] - record["floor"] - problem.rules.penalty
    worth_trying = room > problem.rules.tolerance or is_forced(problem.rules, node)
    return bool(worth_trying and record["size"] > 1 and record["leaf_cost"] < np.inf)


@inline
def slack(problem: Problem, effort: Effort, loss: float) -> float:
    """How much worse than a subtree with this loss an unfinished trial may be, and go on."""
    loss = max(loss, 0.0)
    return effort.margin * loss + effort.noise * math.sqrt(loss * problem.rules.grain)


@kernel
def offer(problem: Problem, work: Work, node: int) -> bool:
    """Put the evaluated trial in the node's place if it is better."""
    held, trial = work.tree.nodes[node], work.trial.nodes[node]
    bar = held["cost"] - problem.rules.tolerance
    if is_forced(problem.rules, node):
        if trial["feature"] != problem.rules.root_feature:
            return False
        bar = np.inf if held["feature"] == LEAF else bar
    if not trial["cost"] < bar:
        return False
    trial["searched"], trial["searched_signature"] = held["searched"], held["searched_signature"]
    copy_subtree(work.trial, node, work.tree, node, work.scratch.nodes)
    unsettle(work.tree, node >> 1)
    return True


@kernel
def fit_stump(
    problem: Problem, scratch: Scratch, tree: Tree, node: int, span: Span, features: Ints
) -> bool:
    """Make a tallied leaf or stump the best stump on `features`. Returns whether it changed."""
    rules, record = problem.rules, tree.nodes[node]
    bar = np.inf if is_forced(rules, node) else record["leaf_cost"] - rules.penalty
    if record["feature"] != LEAF:
        bar = min(bar, tree.nodes[2 * node]["leaf_cost"] + tree.nodes[2 * node + 1]["leaf_cost"])
    if record["size"] < 2 or record["leaf_cost"] == np.inf:
        return False
    held = bar
    for index in range(1 if is_forced(rules, node) else len(features)):
        if bar - record["floor"] > rules.tolerance:
            feature = rules.root_feature if is_forced(rules, node) else features[index]
            bar = split_on(problem, scratch, tree, node, span, feature, bar)
    if bar < held:
        sprout(tree, node)
    return bool(bar < held)


@inline
def _tilts(
    problem: Problem,
    work: Work,
    formula_workspace: FormulaWorkspace | None,
    node: int,
    span: Span,
    bar: float,
) -> bool:
    """Give the trial a hyperplane in place of the tree's split, if one gets under `bar`."""
    if formula_workspace is not None and not is_forced(problem.rules, node):
        is_new = not work.tree.nodes[node]["searched"]
        is_thorough = is_new or uniform(work.scratch.random) < _THOROUGH_SHARE
        request = Request(node, bar, problem.rules.penalty, problem.rules.tolerance, is_thorough)
        return tilt(problem.cells, work, work.tree, work.trial, members(span), request)
    return False


@kernel
def move_node(problem: Problem, work: Work, node: int, span: Span) -> bool:
    """Change the trial by its best node move, if it has one. It then needs a tally."""
    trial, scratch = work.trial, work.scratch
    move, regret = propose_resplit(problem, work, trial, node, span)
    if _tilts(problem, work, scratch.formula_workspace, node, span, regret):
        return True
    if move == -1:
        swap_children(trial, node, scratch.nodes)
    elif move > 1:
        move_subtree(trial, move, trial, node, scratch.nodes)
    return move != 0


@kernel
def _bring_into_order(problem: Problem, work: Work, top: int, node: int, span: Span) -> None:
    """If a new stump in the trial breaks a monotonic constraint, fit one that surely does not."""
    trial, scratch, order = work.trial, work.scratch, work.scratch.lanes.order
    lower_holds = is_in_order(problem, scratch, trial, work.tree, top, 2 * node)
    if lower_holds and is_in_order(problem, scratch, trial, work.tree, top, 2 * node + 1):
        return
    make_leaf(trial, node)
    order[LOWEST], order[HIGHEST] = find_bounds(problem, scratch, trial, work.tree, top, node)
    fit_stump(problem, scratch, trial, node, span, work.features)
    order[LOWEST], order[HIGHEST] = -np.inf, np.inf
    tally(problem.cells, problem.loss, scratch, trial, node, members(span))


@kernel
def _polish_bottom(problem: Problem, work: Work, effort: Effort, node: int, span: Span) -> None:
    """Improve a trial of depth 2, by turns below its top split and at it."""
    trial, scratch, lists = work.trial, work.scratch, work.lists[2]
    record, held = trial.nodes[node], work.tree.nodes[node]
    previous = np.inf
    for turn in range(effort.polishes):
        middle = partition(problem.cells, trial, node, span, lists, work.spare)
        tally(problem.cells, problem.loss, scratch, trial, node, members(span))
        for side in range(2):
            part = Span(lists, middle, span.stop) if side else Span(lists, span.start, middle)
            if fit_stump(problem, scratch, trial, 2 * node + side, part, work.features):
                tally(problem.cells, problem.loss, scratch, trial, 2 * node + side, members(part))
                if len(problem.loss.ratio):
                    _bring_into_order(problem, work, node, 2 * node + side, part)
        conform(problem, scratch, trial, work.tree, node, members(span))
        offer(problem, work, node)
        if record["feature"] == LEAF or record["cost"] > previous - problem.rules.tolerance:
            return
        if record["cost"] - held["cost"] > slack(problem, effort, held["cost"] - held["floor"]):
            return
        previous = record["cost"]
        if turn + 1 == effort.polishes or not move_node(problem, work, node, span):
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
def _emphasise(problem: Problem, work: Work, grid: Grid, node: int, span: Span) -> None:
    """Share out emphasis: most by each cell's loss in the present subtree, the rest by weight."""
    cells, rows = problem.cells, members(span)
    fill_leaf_gradients(problem, work.scratch, work.tree, node, work.gradients)
    lost, weight = 1e-12, 0.0
    for position in range(len(rows)):
        cell = rows[position]
        gradients = work.gradients[find_leaf(cells, work.tree, node, cell)]
        grid.emphasis[position] = max(
            linearized_cost(cells, cell, gradients) - cells.lower_bounds[cell], 0.0
        )
        lost += grid.emphasis[position]
        weight += cells.weights[cell]
    share = 0.5 + 0.45 * uniform(work.scratch.random)
    for position in range(len(rows)):
        by_weight = (1.0 - share) / weight * cells.weights[rows[position]]
        grid.emphasis[position] = share / lost * grid.emphasis[position] + by_weight


@kernel
def survey_splits(
    problem: Problem, work: Work, grid: Grid, effort: Effort, node: int, span: Span
) -> int:
    """Run the depth-2 move on an evaluated node. Returns the number of axes to take splits from."""
    cells, total = problem.cells, work.tree.sums[node]
    n_axes = min(effort.axes, len(grid.n_bins))
    _choose_axes(work, grid, node, n_axes)
    _emphasise(problem, work, grid, node, span)
    # At this size, scanning a histogram takes about as long as filling it.
    size = span.stop - span.start
    n_bins = int(effort.resolution * math.sqrt(size * len(cells.slots) / len(total)))
    n_bins = min(max(n_bins, _MIN_BINS), MAX_BINS)
    look_ahead(problem, work.scratch, grid, span, total, (n_axes, n_bins))
    if is_forced(problem.rules, node):
        for axis in range(n_axes):
            grid.n_bins[axis] *= grid.features[axis] == problem.rules.root_feature
    return n_axes


@kernel
def improve_bottom(
    problem: Problem, work: Work, grid: Grid, effort: Effort, node: int, span: Span
) -> None:
    """Improve a subtree that has room for two levels of splits."""
    record = work.tree.nodes[node]
    if record["feature"] != LEAF:
        copy_subtree(work.tree, node, work.trial, node, work.scratch.nodes)
        _polish_bottom(problem, work, effort, node, span)
    if record["searched"] or not effort.proposals or not can_gain(problem, work.tree, node):
        return
    record["searched"], record["searched_signature"] = True, record["signature"]
    n_axes = survey_splits(problem, work, grid, effort, node, span)
    for _ in range(effort.proposals):
        copy_node(work.tree, node, work.trial, node)
        cost = take_proposal(problem.cells, grid, n_axes, work.trial, node)
        gap = cost + problem.rules.penalty - record["cost"]
        hopeless = gap > 2 * slack(problem, effort, record["cost"] - record["floor"])
        if cost == np.inf or (hopeless and not is_forced(problem.rules, node)):
            return
        sprout(work.trial, node)
        _polish_bottom(problem, work, effort, node, span)
