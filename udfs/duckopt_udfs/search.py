"""The local search: descend by moves until none helps, perturb, and descend again."""

import math
from typing import NamedTuple

import numpy as np

from duckopt_udfs.chance import below, uniform
from duckopt_udfs.jit import entry, inline, kernel
from duckopt_udfs.layout import LEAF, NO_FEATURE, ROOT, Ints, Problem, Span
from duckopt_udfs.lookahead import Grid, take_proposal
from duckopt_udfs.losses import fill_prices
from duckopt_udfs.moves import (
    can_gain,
    fit_stump,
    improve_bottom,
    move_node,
    offer,
    survey_splits,
    unsettle,
)
from duckopt_udfs.references import by_reference
from duckopt_udfs.trees import (
    copy_node,
    copy_subtree,
    depth_of,
    evaluate,
    is_forced,
    list_nodes,
    make_leaf,
    members,
    partition,
    price_cell,
    sprout,
    tally,
)
from duckopt_udfs.workspace import Effort, Work

GREEDY_CUT = -1.0


class Job(NamedTuple):
    """One call's instructions."""

    seed: int
    feature: int  # the root's opening split, or NO_FEATURE to go on from the tree in hand
    quantile: float  # of the opening split's cut, or GREEDY_CUT
    warm: Problem  # what greedy splits minimise: the same cells, with no penalty
    effort: Effort
    halt: Ints  # (1,): another thread sets it to end the job early, with a valid tree


@kernel
def _split_greedily(work: Work, job: Job, node: int, span: Span, features: Ints) -> None:
    """Make a node the best stump on `features` by the warm-start loss, paying or not."""
    make_leaf(work.tree, node)
    tally(job.warm.cells, job.warm.loss, work.scratch, work.tree, node, members(span))
    fit_stump(job.warm, work.scratch, work.tree, node, span, features)


@kernel
def _adopt_split(problem: Problem, work: Work, node: int, span: Span) -> None:
    """Keep a node's new split until the subtrees below it have had their turn."""
    tally(problem.cells, problem.loss, work.scratch, work.tree, node, members(span))
    record = work.tree.nodes[node]
    record["searched"], record["searched_signature"] = True, record["signature"]
    record["fresh"] = record["feature"] != LEAF
    unsettle(work.tree, node)


@kernel
def _grow(problem: Problem, work: Work, grid: Grid, job: Job, node: int, span: Span) -> None:
    """Split a leaf: greedily on a random few features, or by looking two levels ahead."""
    features, random = grid.features, work.scratch.random
    if job.effort.passes and uniform(random) < 0.5:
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
        _split_greedily(work, job, node, span, features[:count])
    _adopt_split(problem, work, node, span)


@kernel
def _visit(problem: Problem, work: Work, grid: Grid, job: Job, node: int, span: Span) -> bool:
    """Try the moves that suit a node. Returns whether its children need visits of their own."""
    tree, scratch = work.tree, work.scratch
    record, height = tree.nodes[node], problem.rules.max_depth - depth_of(node)
    record["settled"] = True
    if height == 0:
        return False
    if job.effort.passes and height <= 2:
        evaluate(problem, scratch, tree, node, members(span))
        if height == 2:
            improve_bottom(problem, work, grid, job.effort, node, span)
        else:
            fit_stump(problem, scratch, tree, node, span, work.features)
            evaluate(problem, scratch, tree, node, members(span))
        for below_node in scratch.nodes[: list_nodes(tree, node, scratch.nodes)]:
            tree.nodes[below_node]["settled"] = True
        return False
    if record["feature"] == LEAF:
        if not record["searched"] and can_gain(problem, tree, node):
            _grow(problem, work, grid, job, node, span)
    elif not record["fresh"]:
        evaluate(problem, scratch, tree, node, members(span))
        copy_subtree(tree, node, work.trial, node, scratch.nodes)
        if record["feature"] != LEAF and move_node(problem, work, node, span):
            evaluate(problem, scratch, work.trial, node, members(span))
            if offer(problem, work, node):
                record["settled"] = False
    if record["fresh"]:
        record["fresh"] = record["settled"] = False
    return bool(record["feature"] != LEAF)


@inline
def _push_children(stack: Ints, size: int, node: int, span: Span, middle: int) -> int:
    stack[size, 0], stack[size, 1], stack[size, 2] = 2 * node + 1, middle, span.stop
    stack[size + 1, 0], stack[size + 1, 1], stack[size + 1, 2] = 2 * node, span.start, middle
    return size + 2


@kernel
def _descend(
    problem: Problem, work: Work, grid: Grid, job: Job, top: int, whole: Span, bar: float
) -> None:
    """Improve a subtree, pass by pass, until it settles or is unlikely to get under `bar`."""
    tree, lists, stack = work.tree, work.lists[1], work.stacks[1]
    record, previous = tree.nodes[top], np.inf
    for _ in range(max(job.effort.passes, 1)):
        stack[0, 0], stack[0, 1], stack[0, 2] = top, whole.start, whole.stop
        size = 1
        while size and not job.halt[0]:
            size -= 1
            node = stack[size, 0]
            span = Span(whole.lists if node == top else lists, stack[size, 1], stack[size, 2])
            if tree.nodes[node]["settled"] or not _visit(problem, work, grid, job, node, span):
                continue
            if not (tree.nodes[2 * node]["settled"] and tree.nodes[2 * node + 1]["settled"]):
                middle = partition(problem.cells, tree, node, span, lists, work.spare)
                size = _push_children(stack, size, node, span, middle)
        evaluate(problem, work.scratch, tree, top, members(whole))
        hope = min(job.effort.margin * (bar - record["floor"]), 2 * (previous - record["cost"]))
        if record["settled"] or job.halt[0] or record["cost"] - bar > hope:
            return
        previous = record["cost"]


@kernel
def _open(
    problem: Problem, work: Work, job: Job, node: int, span: Span, opening: tuple[int, float]
) -> None:
    """Give a node a split on a feature: at a quantile, or the greedy one. It gets two leaves."""
    feature, quantile = opening
    cells, tree = problem.cells, work.tree
    rows = span.lists[feature][span.start : span.stop]
    if quantile == GREEDY_CUT:
        _split_greedily(work, job, node, span, work.features[feature : feature + 1])
        return
    # Cells count by weight and by loss alike, or else a rare class would never be divided.
    prices = work.prices[node]
    fill_prices(problem.loss, work.scratch.lanes, tree.sums[node], prices)
    lost, weight = 1e-12, 0.0
    for cell in rows:
        lost += max(price_cell(cells, cell, prices) - cells.floors[cell], 0.0)
        weight += cells.weights[cell]
    cut = np.int64(0)
    for cell in rows:
        cut = np.int64(cells.codes[feature, cell])
        quantile -= 0.5 * max(price_cell(cells, cell, prices) - cells.floors[cell], 0.0) / lost
        quantile -= 0.5 * cells.weights[cell] / weight
        if quantile < 0.0:
            break
    tree.nodes[node]["feature"] = feature
    tree.nodes[node]["cut"] = cut - (cut == cells.codes[feature, rows[len(rows) - 1]])
    for code in range(cells.n_free[feature]):
        tree.sides[node, code] = below(work.scratch.random, 2)
    sprout(tree, node)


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


@kernel
def _perturb(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """Disturb a subtree in one of several ways."""
    tree, scratch, rules = work.tree, work.scratch, problem.rules
    record, draw = tree.nodes[node], uniform(scratch.random)
    if rules.max_depth - depth_of(node) <= 2 or record["feature"] == LEAF:
        record["searched"] = False
        unsettle(tree, node)
        return
    count = list_nodes(tree, node, scratch.nodes)
    other = scratch.nodes[1 + below(scratch.random, min(count - 1, 6))]
    if draw < 0.3:
        _nudge(problem, work, node, span)
    elif draw < 0.6 and tree.nodes[other]["feature"] != LEAF and not is_forced(rules, node):
        # A rotation: a split from below comes to the top, and the old top may follow it.
        for child in range(2 * node, 2 * node + 2):
            copy_node(work.backup, node, tree, child)
            sprout(tree, child)
            tree.nodes[child]["fresh"] = True
            if uniform(scratch.random) < 0.3:
                make_leaf(tree, child)
        copy_node(work.backup, other, tree, node)
    else:
        feature = below(scratch.random, len(work.features))
        quantile = GREEDY_CUT if uniform(scratch.random) < 0.3 else uniform(scratch.random)
        feature = rules.root_feature if is_forced(rules, node) else feature
        _open(problem, work, job, node, span, (feature, quantile))
    _adopt_split(problem, work, node, span)


@kernel
def _shake(problem: Problem, work: Work, grid: Grid, job: Job, depth: int, whole: Span) -> None:
    """Perturb every subtree at one depth and descend in it. Each is kept only if no worse."""
    tree, lists, stack, nodes = work.tree, work.lists[0], work.stacks[0], work.scratch.nodes
    stack[0, 0], stack[0, 1], stack[0, 2] = ROOT, whole.start, whole.stop
    size = 1
    while size and not job.halt[0]:
        size -= 1
        node = stack[size, 0]
        span = Span(whole.lists if node == ROOT else lists, stack[size, 1], stack[size, 2])
        record = tree.nodes[node]
        if not can_gain(problem, tree, node):
            continue
        if depth_of(node) < depth and record["feature"] != LEAF:
            middle = partition(problem.cells, tree, node, span, lists, work.spare)
            size = _push_children(stack, size, node, span, middle)
            continue
        bar, were_settled = record["cost"], tree.nodes[ROOT]["settled"]
        copy_subtree(tree, node, work.backup, node, nodes)
        _perturb(problem, work, job, node, span)
        _descend(problem, work, grid, job, node, span, bar)
        lost_root = is_forced(problem.rules, node) and record["feature"] == LEAF
        if record["cost"] > bar + 0.01 * problem.rules.tolerance or lost_root:
            copy_subtree(work.backup, node, tree, node, nodes)
        if were_settled and record["settled"] and record["cost"] > bar - problem.rules.tolerance:
            while node > ROOT:
                node >>= 1
                tree.nodes[node]["settled"] = True
    evaluate(problem, work.scratch, tree, ROOT, members(whole))


@kernel
def _run(problem: Problem, work: Work, grid: Grid, job: Job) -> int:
    whole = Span(problem.cells.order, np.int64(0), problem.cells.order.shape[1])  # type: ignore[arg-type]
    scratch = work.scratch
    scratch.random[0] = job.seed
    evaluate(problem, scratch, work.tree, ROOT, members(whole))
    if job.feature != NO_FEATURE and can_gain(problem, work.tree, ROOT):
        _open(problem, work, job, ROOT, whole, (job.feature, job.quantile))
        _adopt_split(problem, work, ROOT, whole)
    for shake in range(job.effort.shakes + 1):
        if shake:
            depth = below(scratch.random, max(problem.rules.max_depth - 1, 1))
            _shake(problem, work, grid, job, depth, whole)
        if not work.tree.nodes[ROOT]["settled"]:
            _descend(problem, work, grid, job, ROOT, whole, np.inf)
    return list_nodes(work.tree, ROOT, scratch.nodes)


@entry
def improve(problem: Problem, work: Work, grid: Grid, job: Job) -> int:
    """Improve `work.tree`. Returns its number of nodes, and lists them in `work.scratch.nodes`."""
    return _run(by_reference(problem), by_reference(work), by_reference(grid), by_reference(job))
