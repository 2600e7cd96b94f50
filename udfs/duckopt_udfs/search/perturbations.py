"""Random splits: growing a leaf, opening a restart, and disturbing a settled subtree."""

import math

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import FormulaWorkspace
from duckopt_udfs.common.layout import LEAF, PLANE, Ints, Problem, Scratch, Span, Tree
from duckopt_udfs.common.losses import fill_gradients
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.linear.stumps import fit_model_stump
from duckopt_udfs.oblique.hyperplane_move import Request, tilt
from duckopt_udfs.search.depth_two import Grid, take_proposal
from duckopt_udfs.search.moves import (
    fit_stump,
    survey_splits,
    unsettle,
)
from duckopt_udfs.search.node_move import fill_leaf_gradients, fill_regrets
from duckopt_udfs.search.trees import (
    complexity,
    copy_node,
    depth_of,
    evaluate,
    is_forced,
    linearized_cost,
    make_leaf,
    members,
    move_subtree,
    partition,
    sprout,
    tally,
)
from duckopt_udfs.search.workspace import GREEDY_CUT, Job, Work

# The shares of perturbations of each kind. The rest put a random split on top.
_NUDGES, _REMOVALS, _ROTATIONS = 0.25, 0.1, 0.3
# Between a new hyperplane and its leaves.
_TURNS = 3


@inline
def _splits_for_models(
    work: Work,
    formula_workspace: FormulaWorkspace | None,
    job: Job,
    tree: Tree,
    node: int,
    span: Span,
    features: Ints,
) -> bool:
    if formula_workspace is not None and tree.models.shape[2]:
        fit_model_stump(job.warm, work.scratch, tree, node, span, features)
        return True
    return False


@kernel
def split_greedily(work: Work, job: Job, tree: Tree, node: int, span: Span, features: Ints) -> None:
    """Make a node the best stump on `features` by the warm-start loss, paying or not."""
    make_leaf(tree, node)
    tally(job.warm.cells, job.warm.loss, work.scratch, tree, node, members(span))
    if not _splits_for_models(
        work, work.scratch.formula_workspace, job, tree, node, span, features
    ):
        fit_stump(job.warm, work.scratch, tree, node, span, features)


@kernel
def lean(
    problem: Problem,
    work: Work,
    formula_workspace: FormulaWorkspace | None,
    job: Job,
    tree: Tree,
    node: int,
    span: Span,
) -> None:
    """Turn a new stump into a hyperplane: fit its leaves and its split by turns."""
    if formula_workspace is not None:
        warm, rules, rows = job.warm, problem.rules, members(span)
        has_planes = len(problem.cells.formulas.planes.kinds) > 0
        if not has_planes or is_forced(rules, node) or tree.nodes[node]["feature"] == LEAF:
            return
        for turn in range(_TURNS):
            tally(warm.cells, warm.loss, work.scratch, tree, node, rows)
            fill_leaf_gradients(warm, work.scratch, tree, node, work.gradients)
            regret = fill_regrets(warm, work, tree, node, rows)[0]
            regret += rules.penalty * (complexity(tree, node) - 1.0)
            request = Request(node, regret, rules.penalty, rules.tolerance, turn == 0)
            if not tilt(warm.cells, work, tree, tree, rows, request):
                return


@kernel
def adopt_split(problem: Problem, work: Work, node: int, span: Span) -> None:
    """Keep a node's new split until the subtrees below it have had their turn."""
    tally(problem.cells, problem.loss, work.scratch, work.tree, node, members(span))
    record = work.tree.nodes[node]
    record["searched"], record["searched_signature"] = True, record["signature"]
    record["fresh"] = record["feature"] != LEAF
    unsettle(work.tree, node)


@kernel
def grow(problem: Problem, work: Work, grid: Grid | None, job: Job, node: int, span: Span) -> None:
    """Split a leaf: greedily on a random few features, or by looking two levels ahead."""
    features, random = work.shuffled, work.scratch.random
    if grid is not None and job.effort.passes and uniform(random) < 0.5:
        n_axes = survey_splits(problem, work, grid, job.effort, node, span)
        if take_proposal(problem.cells, grid, n_axes, work.tree, node) < np.inf:
            sprout(work.tree, node)
    else:
        count = len(features)
        for index in range(count):
            features[index] = index
        if job.effort.passes:
            count = max(int(math.sqrt(count) + 0.5), below(random, count + 1))
            for index in range(count):
                other = index + below(random, len(features) - index)
                features[index], features[other] = features[other], features[index]
        split_greedily(work, job, work.tree, node, span, features[:count])
        lean(problem, work, work.scratch.formula_workspace, job, work.tree, node, span)
    adopt_split(problem, work, node, span)


@kernel
def open_split(
    problem: Problem, work: Work, job: Job, node: int, span: Span, opening: tuple[int, float]
) -> None:
    """Give a node a split on a feature: at a quantile, or the greedy one. It gets two leaves."""
    feature, quantile = opening
    cells, tree = problem.cells, work.tree
    rows = span.lists[feature][span.start : span.stop]
    if quantile == GREEDY_CUT:
        split_greedily(work, job, tree, node, span, work.features[feature : feature + 1])
        lean(problem, work, work.scratch.formula_workspace, job, tree, node, span)
        return
    # Cells count by weight and by loss alike, or else a rare class would never be divided.
    gradients = work.gradients[node]
    fill_gradients(problem.loss, work.scratch.lanes, tree.sums[node], gradients)
    lost, weight = 1e-12, 0.0
    for cell in rows:
        lost += max(linearized_cost(cells, cell, gradients) - cells.lower_bounds[cell], 0.0)
        weight += cells.weights[cell]
    cut = np.int64(0)
    for cell in rows:
        cut = np.int64(cells.codes[feature, cell])
        quantile -= (
            0.5
            * max(linearized_cost(cells, cell, gradients) - cells.lower_bounds[cell], 0.0)
            / lost
        )
        quantile -= 0.5 * cells.weights[cell] / weight
        if quantile < 0.0:
            break
    tree.nodes[node]["feature"] = feature
    tree.nodes[node]["cut"] = cut - (cut == cells.codes[feature, rows[len(rows) - 1]])
    for code in range(cells.n_free[feature]):
        tree.sides[node, code] = below(work.scratch.random, 2)
    sprout(tree, node)
    if work.scratch.formula_workspace is not None and below(work.scratch.random, 2):
        lean(problem, work, work.scratch.formula_workspace, job, tree, node, span)


@inline
def _nudge(problem: Problem, work: Work, node: int, span: Span) -> None:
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
    """Hang the old subtree on both sides of a node's new split, and cut each down to what fits."""
    tree, lists = work.tree, work.lists[1]
    middle = partition(problem.cells, tree, node, span, lists[:1], work.spare)
    for side in range(2):
        part = Span(lists, middle, span.stop) if side else Span(lists, span.start, middle)
        move_subtree(work.backup, node, tree, 2 * node + side, work.scratch.nodes)
        evaluate(problem, work.scratch, tree, 2 * node + side, members(part))


@kernel
def perturb(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """Disturb a subtree in one of several ways."""
    tree, scratch, rules = work.tree, work.scratch, problem.rules
    record, draw = tree.nodes[node], uniform(scratch.random)
    is_solved_outright = scratch.formula_workspace is None and rules.max_depth - depth_of(node) <= 2
    if is_solved_outright or record["feature"] == LEAF:
        record["searched"] = False
        unsettle(tree, node)
        return
    if record["feature"] == PLANE:
        draw = _NUDGES + (1.0 - _NUDGES) * draw
    if draw < _NUDGES:
        _nudge(problem, work, node, span)
    elif draw < _NUDGES + _REMOVALS and not is_forced(rules, node):
        # The larger child takes the node's place, which frees a level at the bottom.
        larger = tree.nodes[2 * node + 1]["size"] > uniform(scratch.random) * record["size"]
        move_subtree(tree, 2 * node + larger, tree, node, scratch.nodes)
        evaluate(problem, scratch, tree, node, members(span))
    else:
        other = _any_split(tree, scratch, node)
        if draw < _NUDGES + _REMOVALS + _ROTATIONS and other != node and not is_forced(rules, node):
            copy_node(work.backup, other, tree, node)
            sprout(tree, node)
        else:
            feature = below(scratch.random, len(work.features))
            quantile = GREEDY_CUT if uniform(scratch.random) < 0.3 else uniform(scratch.random)
            feature = rules.root_feature if is_forced(rules, node) else feature
            open_split(problem, work, job, node, span, (feature, quantile))
        if record["feature"] != LEAF and uniform(scratch.random) < 0.5:
            _insert_above(problem, work, node, span)
    adopt_split(problem, work, node, span)
