"""The local search: descend by moves until none helps, perturb, and descend again."""

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, kernel
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import LEAF, NO_FEATURE, ROOT, Ints, Problem, Span
from duckopt_udfs.common.random import below
from duckopt_udfs.search.depth_two import Grid
from duckopt_udfs.search.monotone import conform
from duckopt_udfs.search.moves import (
    can_gain,
    fit_stump,
    improve_bottom,
    move_node,
    offer,
    slack,
)
from duckopt_udfs.search.perturbations import (
    adopt_split,
    grow,
    lean,
    open_split,
    perturb,
    split_greedily,
)
from duckopt_udfs.search.trees import (
    copy_subtree,
    depth_of,
    evaluate,
    is_forced,
    list_nodes,
    members,
    partition,
    recost,
    tally,
)
from duckopt_udfs.search.workspace import Job, Work


@inline
def _search_again(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """With formulas, note that a node has had the costly moves, and give a stump a rival."""
    tree, trial, scratch = work.tree, work.trial, work.scratch
    record = tree.nodes[node]
    record["searched"], record["searched_signature"] = True, record["signature"]
    if tree.nodes[2 * node]["feature"] == LEAF and tree.nodes[2 * node + 1]["feature"] == LEAF:
        split_greedily(work, job, trial, node, span, work.features)
        lean(problem, work, scratch.formula_workspace, job, trial, node, span)
        tally(problem.cells, problem.loss, scratch, trial, node, members(span))
        conform(problem, scratch, trial, tree, node, members(span))
        if offer(problem, work, node):
            record["settled"] = False


@kernel
def _visit(
    problem: Problem, work: Work, grid: Grid | None, job: Job, node: int, span: Span
) -> bool:
    """Try the moves that suit a node. Returns whether its children need visits of their own."""
    tree, scratch = work.tree, work.scratch
    record, height = tree.nodes[node], problem.rules.max_depth - depth_of(node)
    record["settled"] = True
    if height == 0:
        return False
    if grid is not None and job.effort.passes and height <= 2:
        conform(problem, scratch, tree, tree, node, members(span))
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
            grow(problem, work, grid, job, node, span)
    elif not record["fresh"]:
        recost(problem, scratch, tree, node, members(span))
        copy_subtree(tree, node, work.trial, node, scratch.nodes)
        if record["feature"] != LEAF and move_node(problem, work, node, span):
            tally(problem.cells, problem.loss, scratch, work.trial, node, members(span))
            conform(problem, scratch, work.trial, tree, node, members(span))
            if offer(problem, work, node):
                record["settled"] = False
        if grid is None and record["feature"] != LEAF and not record["searched"]:
            _search_again(problem, work, job, node, span)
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
    problem: Problem, work: Work, grid: Grid | None, job: Job, top: int, whole: Span, bar: float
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
        conform(problem, work.scratch, tree, tree, top, members(whole))
        hope = min(
            slack(problem, job.effort, bar - record["floor"]), 2 * (previous - record["cost"])
        )
        if record["settled"] or job.halt[0] or record["cost"] - bar > hope:
            return
        previous = record["cost"]


@kernel
def _shake(
    problem: Problem, work: Work, grid: Grid | None, job: Job, depth: int, whole: Span
) -> None:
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
        perturb(problem, work, job, node, span)
        _descend(problem, work, grid, job, node, span, bar)
        lost_root = is_forced(problem.rules, node) and record["feature"] == LEAF
        if record["cost"] > bar + 0.01 * problem.rules.tolerance or lost_root:
            copy_subtree(work.backup, node, tree, node, nodes)
        if were_settled and record["settled"] and record["cost"] > bar - problem.rules.tolerance:
            while node > ROOT:
                node >>= 1
                tree.nodes[node]["settled"] = True
    conform(problem, work.scratch, tree, tree, ROOT, members(whole))


@kernel
def _run(problem: Problem, work: Work, grid: Grid | None, job: Job) -> int:
    whole = Span(problem.cells.order, np.int64(0), problem.cells.order.shape[1])  # type: ignore[arg-type]
    scratch = work.scratch
    scratch.random[0] = job.seed
    tally(problem.cells, problem.loss, scratch, work.tree, ROOT, members(whole))
    conform(problem, scratch, work.tree, work.tree, ROOT, members(whole))
    if job.feature != NO_FEATURE and can_gain(problem, work.tree, ROOT):
        open_split(problem, work, job, ROOT, whole, (job.feature, job.quantile))
        adopt_split(problem, work, ROOT, whole)
    for shake in range(job.effort.n_perturbations + 1):
        if shake:
            depth = below(scratch.random, max(problem.rules.max_depth - (grid is not None), 1))
            _shake(problem, work, grid, job, depth, whole)
        if not work.tree.nodes[ROOT]["settled"]:
            _descend(problem, work, grid, job, ROOT, whole, np.inf)
    return list_nodes(work.tree, ROOT, scratch.nodes)


@entry
def improve(problem: Problem, work: Work, grid: Grid, job: Job) -> int:
    """Improve `work.tree`. Returns its number of nodes, and lists them in `work.scratch.nodes`."""
    return _run(by_reference(problem), by_reference(work), by_reference(grid), by_reference(job))


@entry
def improve_formulas(problem: Problem, work: Work, grid: None, job: Job) -> int:
    """`improve`, for cells with formulas. It has no depth-2 move, and is compiled on first use."""
    return _run(by_reference(problem), by_reference(work), grid, by_reference(job))
