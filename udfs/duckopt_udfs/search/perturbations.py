"""Random splits: growing a leaf, starting a restart, and perturbing a converged subtree."""

import math

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import DesignMatrix
from duckopt_udfs.common.layout import LEAF, PLANE, ROOT, Ints, Problem, Scratch, Span, Tree
from duckopt_udfs.common.losses import fill_gradients
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.oblique.hyperplane_move import Request, fit_hyperplane
from duckopt_udfs.search.constraints import (
    forced_feature,
    has_budget,
    is_best_first,
    is_fixed,
    is_forced,
)
from duckopt_udfs.search.depth_two import Grid, take_proposal
from duckopt_udfs.search.linear_stumps import fit_linear_stump
from duckopt_udfs.search.moves import (
    fit_bounded_stump,
    fit_stump,
    mark_changed,
    open_inputs,
    rank_splits,
)
from duckopt_udfs.search.node_move import fill_leaf_gradients, fill_regrets
from duckopt_udfs.search.spans import OUTER, forget_spans, span_of
from duckopt_udfs.search.trees import (
    add_children,
    complexity,
    copy_node,
    depth_of,
    evaluate,
    excess_cost,
    make_leaf,
    members,
    move_subtree,
    partition,
    sum_nodes,
)
from duckopt_udfs.search.workspace import GREEDY_CUT, Job, Work

# The shares of perturbations of each kind. The rest put a random split on top.
_SHIFTS, _REMOVALS, _ROTATIONS = 0.25, 0.1, 0.3
# Between fitting a new hyperplane and fitting its leaves.
_ALTERNATIONS = 3


@kernel
def split_greedily(
    problem: Problem, work: Work, job: Job, tree: Tree, node: int, span: Span, features: Ints
) -> None:
    """Make a node the best stump on `features` by the warm-start loss, whatever the penalty."""
    warm, scratch = job.warm, work.scratch
    make_leaf(tree, node)
    sum_nodes(warm.cells, warm.loss, scratch, tree, node, members(span))
    if is_best_first(problem, not job.effort.passes) and len(warm.loss.ratio):
        fit_bounded_stump(warm, work, tree, node, node, span, features)
    elif not fit_linear_stump(warm, scratch, scratch.linear, tree, node, span, features, job.halt):
        fit_stump(warm, scratch, tree, node, span, features)
    _make_oblique(problem, work, scratch.design, job, tree, node, span)


@kernel
def _make_oblique(
    problem: Problem,
    work: Work,
    design: DesignMatrix | None,
    job: Job,
    tree: Tree,
    node: int,
    span: Span,
) -> None:
    """Turn a new stump into a hyperplane, alternating between its leaves and its split."""
    if design is None or not len(problem.cells.formulas.planes.kinds):
        return
    warm, rules, rows = job.warm, problem.rules, members(span)
    if is_forced(rules, node) or tree.nodes[node]["feature"] == LEAF:
        return
    open_inputs(problem, design, tree, node)
    for turn in range(_ALTERNATIONS):
        sum_nodes(warm.cells, warm.loss, work.scratch, tree, node, rows)
        fill_leaf_gradients(warm, work.scratch, tree, node, work.gradients)
        regret = fill_regrets(warm, work, tree, node, rows)[0]
        regret += rules.penalty * (complexity(tree, node) - 1.0)
        request = Request(node, regret, rules.penalty, rules.tolerance, work.regrets, turn == 0)
        if not fit_hyperplane(warm.cells, work.scratch, tree, tree, rows, request):
            return


@kernel
def protect_split(problem: Problem, work: Work, node: int, span: Span) -> None:
    """Keep a node's new split until the subtrees below it have been optimised."""
    sum_nodes(problem.cells, problem.loss, work.scratch, work.tree, node, members(span))
    record = work.tree.nodes[node]
    record["searched"], record["searched_hash"] = True, record["cell_hash"]
    record["is_new"] = record["feature"] != LEAF
    mark_changed(work.tree, node)


@kernel
def grow(problem: Problem, work: Work, grid: Grid | None, job: Job, node: int, span: Span) -> None:
    """Split a leaf: greedily on a random few features, or by looking two levels ahead."""
    features, random = work.shuffled, work.scratch.random
    if grid is not None and job.effort.passes and uniform(random) < 0.5:
        n_axes = rank_splits(problem, work, grid, job.effort, node, span)
        if take_proposal(problem.cells, grid, n_axes, work.tree, node) < np.inf:
            add_children(work.tree, node)
    else:
        count = len(features)
        for index in range(count):
            features[index] = index
        if job.effort.passes:
            count = max(int(math.sqrt(count) + 0.5), below(random, count + 1))
            for index in range(count):
                other = index + below(random, len(features) - index)
                features[index], features[other] = features[other], features[index]
        split_greedily(problem, work, job, work.tree, node, span, features[:count])
    protect_split(problem, work, node, span)


@kernel
def start_split(
    problem: Problem, work: Work, job: Job, node: int, span: Span, start: tuple[int, float]
) -> None:
    """Give a node a split on a feature: at a quantile, or the greedy one. It gets two leaves."""
    feature, quantile = start
    cells, tree = problem.cells, work.tree
    rows = span.lists[feature][span.start : span.stop]
    if quantile == GREEDY_CUT:
        split_greedily(problem, work, job, tree, node, span, work.features[feature : feature + 1])
        return
    # Cells count by weight and by loss alike, or else a rare class would never be divided.
    gradients = work.gradients[node]
    fill_gradients(problem.loss, work.scratch.lanes, tree.sums[node], gradients)
    lost, weight = 1e-12, 0.0
    for cell in rows:
        lost += excess_cost(cells, cell, gradients)
        weight += cells.weights[cell]
    cut = np.int64(0)
    for cell in rows:
        cut = np.int64(cells.codes[feature, cell])
        quantile -= 0.5 * excess_cost(cells, cell, gradients) / lost
        quantile -= 0.5 * cells.weights[cell] / weight
        if quantile < 0.0:
            break
    tree.nodes[node]["feature"] = feature
    tree.nodes[node]["cut"] = cut - (cut == cells.codes[feature, rows[len(rows) - 1]])
    for code in range(cells.n_free[feature]):
        tree.sides[node, code] = below(work.scratch.random, 2)
    add_children(tree, node)
    if work.scratch.design is not None and below(work.scratch.random, 2):
        _make_oblique(problem, work, work.scratch.design, job, tree, node, span)


@kernel
def impose_fixed_splits(problem: Problem, work: Work, job: Job) -> None:
    """Put the user's splits at the top of the tree, above whatever it has there."""
    rules, tree = problem.rules, work.tree
    forget_spans(work, OUTER, ROOT)
    for node in range(len(rules.fixed)):
        record, fixed = tree.nodes[node], rules.fixed[node]
        if not is_fixed(rules, node):
            continue
        span = span_of(problem, work, node, node)
        if not fixed["is_frozen"] and record["feature"] != fixed["feature"]:
            # Monotonic bounds read the sums of all other leaves.
            sum_nodes(problem.cells, problem.loss, work.scratch, tree, ROOT, problem.cells.order[0])
            split_greedily(problem, work, job, tree, node, span, work.features)
        if not fixed["is_frozen"] and record["feature"] != LEAF:
            continue
        if record["feature"] == LEAF:
            add_children(tree, node)
        record["feature"], record["cut"] = fixed["feature"], fixed["cut"]
        for code in range(tree.sides.shape[1]):
            tree.sides[node, code] = rules.fixed_sides[node, code]
        best, least = 0, np.inf
        for side in range(2 * fixed["routes_missing"]):
            tree.sides[node, 0] = side
            sum_nodes(problem.cells, problem.loss, work.scratch, tree, node, members(span))
            cost = tree.nodes[2 * node]["leaf_cost"] + tree.nodes[2 * node + 1]["leaf_cost"]
            if cost < least:
                best, least = side, cost
            tree.sides[node, 0] = best


@inline
def _shift_cut(problem: Problem, work: Work, node: int, span: Span) -> None:
    """Move a node's cut past a random number of cells, small numbers being likelier."""
    record, random = work.tree.nodes[node], work.scratch.random
    cells, feature = problem.cells, record["feature"]
    rows = span.lists[feature][span.start : span.stop]
    step = int((0.3 * len(rows)) ** (0.3 + 0.7 * uniform(random))) * (2 * below(random, 2) - 1)
    place = min(max(work.tree.nodes[2 * node]["size"] + step, 0), len(rows) - 1)
    code = np.int64(cells.codes[feature, rows[place]])
    if code < cells.n_free[feature]:
        work.tree.sides[node, code] ^= 1
    else:
        record["cut"] = code - (step < 0)


@inline
def _any_split(tree: Tree, scratch: Scratch, top: int) -> int:
    """A random split below `top`, more likely a high one, or `top` itself if there is none."""
    node = top
    while True:
        child = 2 * node + below(scratch.random, 2)
        child ^= tree.nodes[child]["feature"] == LEAF
        if tree.nodes[child]["feature"] == LEAF or (node != top and below(scratch.random, 2)):
            return node
        node = child


@inline
def _insert_above(problem: Problem, work: Work, node: int, span: Span) -> None:
    """Copy the old subtree to both sides of a node's new split, and prune each copy."""
    tree, lists = work.tree, work.lists[1]
    middle = partition(problem.cells, tree, node, span, lists[:1], work.spare)
    for side in range(2):
        part = Span(lists, middle, span.stop) if side else Span(lists, span.start, middle)
        move_subtree(work.backup, node, tree, 2 * node + side, work.scratch.nodes)
        evaluate(problem, work.scratch, tree, 2 * node + side, members(part))


@kernel
def perturb(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """Perturb a subtree in one of several ways."""
    tree, scratch, rules = work.tree, work.scratch, problem.rules
    record, draw = tree.nodes[node], uniform(scratch.random)
    is_leaf = record["feature"] == LEAF
    is_solved_outright = scratch.design is None and rules.max_depth - depth_of(node) <= 2
    if is_fixed(rules, node):
        draw = 0.0
    elif (is_solved_outright or is_leaf) and not has_budget(rules):
        record["searched"] = False
        mark_changed(tree, node)
        return
    elif is_leaf:
        draw = 1.0
    if record["feature"] == PLANE:
        draw = _SHIFTS + (1.0 - _SHIFTS) * draw
    if draw < _SHIFTS:
        _shift_cut(problem, work, node, span)
    elif draw < _SHIFTS + _REMOVALS and not is_forced(rules, node):
        # The larger child takes the node's place, which frees a level at the bottom.
        larger = tree.nodes[2 * node + 1]["size"] > uniform(scratch.random) * record["size"]
        move_subtree(tree, 2 * node + larger, tree, node, scratch.nodes)
        evaluate(problem, scratch, tree, node, members(span))
    else:
        other = node if is_leaf else _any_split(tree, scratch, node)
        if draw < _SHIFTS + _REMOVALS + _ROTATIONS and other != node and not is_forced(rules, node):
            copy_node(work.backup, other, tree, node)
            add_children(tree, node)
        else:
            feature = below(scratch.random, len(work.features))
            quantile = GREEDY_CUT if uniform(scratch.random) < 0.3 else uniform(scratch.random)
            feature = forced_feature(rules, node) if is_forced(rules, node) else feature
            start_split(problem, work, job, node, span, (feature, quantile))
        if record["feature"] != LEAF and uniform(scratch.random) < 0.5:
            _insert_above(problem, work, node, span)
    protect_split(problem, work, node, span)
