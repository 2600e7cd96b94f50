"""The local search: descend by moves until none helps, perturb, and descend again."""

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, kernel
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import LEAF, NO_FEATURE, ROOT, Ints, Problem, Span
from duckopt_udfs.common.random import below
from duckopt_udfs.search.depth_two import Grid
from duckopt_udfs.search.monotone import prune_monotone
from duckopt_udfs.search.moves import (
    accept_if_better,
    allowed_gap,
    apply_node_move,
    can_gain,
    fit_stump,
    improve_depth_two,
)
from duckopt_udfs.search.perturbations import (
    grow,
    perturb,
    protect_split,
    split_greedily,
    start_split,
)
from duckopt_udfs.search.trees import (
    copy_subtree,
    depth_of,
    evaluate,
    is_forced,
    list_nodes,
    members,
    partition,
    prune_fully,
    sum_nodes,
)
from duckopt_udfs.search.workspace import Job, Work


@inline
def _search_again(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """With formulas, mark a node as searched, and compare a stump with a new greedy one."""
    tree, trial, scratch = work.tree, work.trial, work.scratch
    record = tree.nodes[node]
    record["searched"], record["searched_hash"] = True, record["cell_hash"]
    if tree.nodes[2 * node]["feature"] == LEAF and tree.nodes[2 * node + 1]["feature"] == LEAF:
        split_greedily(problem, work, job, trial, node, span, work.features)
        sum_nodes(problem.cells, problem.loss, scratch, trial, node, members(span))
        prune_monotone(problem, scratch, trial, tree, node, members(span))
        if accept_if_better(problem, work, node):
            record["converged"] = False


@kernel
def _visit(
    problem: Problem, work: Work, grid: Grid | None, job: Job, node: int, span: Span
) -> bool:
    """Try the moves that suit a node. Returns whether its children need visits of their own."""
    tree, scratch = work.tree, work.scratch
    record, height = tree.nodes[node], problem.rules.max_depth - depth_of(node)
    record["converged"] = True
    if height == 0:
        return False
    if grid is not None and job.effort.passes and height <= 2:
        prune_monotone(problem, scratch, tree, tree, node, members(span))
        if height == 2:
            improve_depth_two(problem, work, grid, job.effort, node, span)
        else:
            fit_stump(problem, scratch, tree, node, span, work.features)
            evaluate(problem, scratch, tree, node, members(span))
        for below_node in scratch.nodes[: list_nodes(tree, node, scratch.nodes)]:
            tree.nodes[below_node]["converged"] = True
        return False
    if record["feature"] == LEAF:
        if not record["searched"] and can_gain(problem, tree, node):
            grow(problem, work, grid, job, node, span)
    elif not record["is_new"]:
        prune_fully(problem, scratch, tree, node, members(span))
        copy_subtree(tree, node, work.trial, node, scratch.nodes)
        if record["feature"] != LEAF and apply_node_move(problem, work, node, span):
            sum_nodes(problem.cells, problem.loss, scratch, work.trial, node, members(span))
            prune_monotone(problem, scratch, work.trial, tree, node, members(span))
            if accept_if_better(problem, work, node):
                record["converged"] = False
        if grid is None and record["feature"] != LEAF and not record["searched"]:
            _search_again(problem, work, job, node, span)
    if record["is_new"]:
        record["is_new"] = record["converged"] = False
    return bool(record["feature"] != LEAF)


@inline
def _push_children(stack: Ints, size: int, node: int, span: Span, middle: int) -> int:
    stack[size, 0], stack[size, 1], stack[size, 2] = 2 * node + 1, middle, span.stop
    stack[size + 1, 0], stack[size + 1, 1], stack[size + 1, 2] = 2 * node, span.start, middle
    return size + 2


@kernel
def _descend(
    problem: Problem, work: Work, grid: Grid | None, job: Job, top: int, whole: Span, bound: float
) -> None:
    """Improve a subtree, pass by pass, until it converges or is unlikely to get under `bound`."""
    tree, lists, stack = work.tree, work.lists[1], work.stacks[1]
    record, previous = tree.nodes[top], np.inf
    for _ in range(max(job.effort.passes, 1)):
        stack[0, 0], stack[0, 1], stack[0, 2] = top, whole.start, whole.stop
        size = 1
        while size and not job.halt[0]:
            size -= 1
            node = stack[size, 0]
            span = Span(whole.lists if node == top else lists, stack[size, 1], stack[size, 2])
            if tree.nodes[node]["converged"] or not _visit(problem, work, grid, job, node, span):
                continue
            if not (tree.nodes[2 * node]["converged"] and tree.nodes[2 * node + 1]["converged"]):
                middle = partition(problem.cells, tree, node, span, lists, work.spare)
                size = _push_children(stack, size, node, span, middle)
        prune_monotone(problem, work.scratch, tree, tree, top, members(whole))
        max_gap = min(
            allowed_gap(problem, job.effort, bound - record["lower_bound"]),
            2 * (previous - record["cost"]),
        )
        if record["converged"] or job.halt[0] or record["cost"] - bound > max_gap:
            return
        previous = record["cost"]


@kernel
def _perturb_level(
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
        bound, was_converged = record["cost"], tree.nodes[ROOT]["converged"]
        copy_subtree(tree, node, work.backup, node, nodes)
        perturb(problem, work, job, node, span)
        _descend(problem, work, grid, job, node, span, bound)
        lost_root = is_forced(problem.rules, node) and record["feature"] == LEAF
        if record["cost"] > bound + 0.01 * problem.rules.tolerance or lost_root:
            copy_subtree(work.backup, node, tree, node, nodes)
        if (
            was_converged
            and record["converged"]
            and record["cost"] > bound - problem.rules.tolerance
        ):
            while node > ROOT:
                node >>= 1
                tree.nodes[node]["converged"] = True
    prune_monotone(problem, work.scratch, tree, tree, ROOT, members(whole))


@kernel
def _run(problem: Problem, work: Work, grid: Grid | None, job: Job) -> int:
    whole = Span(problem.cells.order, np.int64(0), problem.cells.order.shape[1])  # type: ignore[arg-type]
    scratch = work.scratch
    scratch.random[0] = job.seed
    sum_nodes(problem.cells, problem.loss, scratch, work.tree, ROOT, members(whole))
    prune_monotone(problem, scratch, work.tree, work.tree, ROOT, members(whole))
    if job.feature != NO_FEATURE and can_gain(problem, work.tree, ROOT):
        start_split(problem, work, job, ROOT, whole, (job.feature, job.quantile))
        protect_split(problem, work, ROOT, whole)
    for iteration in range(job.effort.n_perturbations + 1):
        if iteration:
            depth = below(scratch.random, max(problem.rules.max_depth - (grid is not None), 1))
            _perturb_level(problem, work, grid, job, depth, whole)
        if not work.tree.nodes[ROOT]["converged"]:
            _descend(problem, work, grid, job, ROOT, whole, np.inf)
    return list_nodes(work.tree, ROOT, scratch.nodes)


@entry
def improve(problem: Problem, work: Work, grid: Grid | None, job: Job) -> int:
    """Improve `work.tree`. Returns its number of nodes, and lists them in `work.scratch.nodes`.

    Cells with formulas have no grid and no depth-2 move, and are compiled apart.
    """
    return _run(by_reference(problem), by_reference(work), by_reference(grid), by_reference(job))
