"""The local search: descend by moves until none helps, perturb, and descend again."""

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, kernel
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import LEAF, NO_FEATURE, ROOT, UNKNOWN, Problem, Span, Tree
from duckopt_udfs.common.random import below, uniform
from duckopt_udfs.search.constraints import (
    has_budget,
    is_best_first,
    is_fixed,
    is_forced,
    is_frozen,
)
from duckopt_udfs.search.depth_two import Grid
from duckopt_udfs.search.leaf_budget import grow_best_first, prune_to_budget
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
    impose_fixed_splits,
    perturb,
    protect_split,
    split_greedily,
    start_split,
)
from duckopt_udfs.search.spans import INNER, OUTER, all_cells, forget_spans, span_of
from duckopt_udfs.search.trees import (
    copy_node,
    copy_subtree,
    depth_of,
    evaluate,
    is_stump,
    list_nodes,
    members,
    next_node,
    prune_fully,
    sum_nodes,
)
from duckopt_udfs.search.workspace import Job, Work

# Under a leaf budget, the share of the perturbations that regrow a subtree from a new top split.
_REGROWTH = 0.3


@inline
def _search_again(problem: Problem, work: Work, job: Job, node: int, span: Span) -> None:
    """In place of the depth-2 move, mark a node as searched, and try a new greedy stump."""
    tree, trial, scratch = work.tree, work.trial, work.scratch
    record = tree.nodes[node]
    record["searched"], record["searched_hash"] = True, record["cell_hash"]
    if is_stump(tree, node):
        split_greedily(problem, work, job, trial, node, span, work.features)
        sum_nodes(problem.cells, problem.loss, scratch, trial, node, members(span))
        prune_monotone(problem, scratch, trial, tree, node, members(span))
        if accept_if_better(problem, work, node):
            record["converged"] = False


@inline
def _height(problem: Problem, job: Job, tree: Tree, node: int) -> int:
    """The levels of splits that a node's moves may fill. Beyond 2, only the node move applies."""
    if is_fixed(problem.rules, node):
        return 3
    if not is_best_first(problem, not job.effort.passes):
        return problem.rules.max_depth - depth_of(node)
    # No move may add a leaf, so only full subtrees are solved outright.
    if tree.nodes[node]["feature"] == LEAF:
        return 0
    if tree.nodes[node]["is_new"]:
        return 3
    if is_stump(tree, node) and not len(problem.loss.ratio):
        return 1
    return 2 if is_stump(tree, 2 * node) and is_stump(tree, 2 * node + 1) else 3


@kernel
def _visit(
    problem: Problem, work: Work, grid: Grid | None, job: Job, node: int, span: Span
) -> bool:
    """Try the moves that suit a node. Returns whether its children need visits of their own."""
    tree, scratch = work.tree, work.scratch
    record, height = tree.nodes[node], _height(problem, job, tree, node)
    record["converged"] = True
    if height == 0 or is_frozen(problem.rules, node):
        return height > 0
    # The trial's splits must be checked against the same path.
    for shift in range(depth_of(node) if len(problem.rules.interactions) else 0):
        copy_node(tree, node >> shift + 1, work.trial, node >> shift + 1)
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
        has_no_grid = grid is None or is_fixed(problem.rules, node)
        if has_no_grid and record["feature"] != LEAF and not record["searched"]:
            _search_again(problem, work, job, node, span)
    if record["is_new"]:
        record["is_new"] = record["converged"] = False
    return bool(record["feature"] != LEAF)


@inline
def _is_reached(tree: Tree, node: int) -> bool:
    while node > ROOT and tree.nodes[node >> 1]["feature"] != LEAF:
        node >>= 1
    return node == ROOT


@kernel
def _descend(
    problem: Problem, work: Work, grid: Grid | None, job: Job, top: int, bound: float, gap: float
) -> None:
    """Improve a subtree, pass by pass, until it converges or is unlikely to get under `bound`.

    Under a leaf budget splits move between branches, so `bound` is on the whole tree's cost.
    """
    tree, is_global, previous = work.tree, is_best_first(problem, not job.effort.passes), np.inf
    record = tree.nodes[ROOT if is_global else top]
    for _ in range(max(job.effort.passes, 1)):
        if not _is_reached(tree, top):
            return
        forget_spans(work, INNER, top)
        node = top
        while node and not job.halt[0]:
            enters = not tree.nodes[node]["converged"]
            if enters:
                enters = _visit(problem, work, grid, job, node, span_of(problem, work, top, node))
            node = next_node(top, node, enters)
        if is_global:
            grow_best_first(problem, work, job, top)
            prune_to_budget(problem, work)
            # Splits that were tried and pruned again leave their ancestors marked as changed.
            record["converged"] = record["cost"] > previous - problem.rules.tolerance
        else:
            rows = members(span_of(problem, work, top, top))
            prune_monotone(problem, work.scratch, tree, tree, top, rows)
        max_gap = min(gap, 2 * (previous - record["cost"]))
        if record["converged"] or job.halt[0] or record["cost"] - bound > max_gap:
            return
        previous = record["cost"]


@kernel
def _try_perturbation(problem: Problem, work: Work, grid: Grid | None, job: Job, node: int) -> None:
    """Perturb a subtree and descend in it. The result is kept only if it is no worse."""
    rules, tree, nodes = problem.rules, work.tree, work.scratch.nodes
    scope = ROOT if has_budget(rules) else node
    record, span = tree.nodes[scope], span_of(problem, work, node, node)
    bound, was_converged = record["cost"], tree.nodes[ROOT]["converged"]
    loss = tree.nodes[node]["cost"] - tree.nodes[node]["lower_bound"]
    copy_subtree(tree, scope, work.backup, scope, nodes)
    if has_budget(rules) and uniform(work.scratch.random) < _REGROWTH and not is_fixed(rules, node):
        grow(problem, work, grid, job, node, span)
    else:
        perturb(problem, work, job, node, span)
    if has_budget(rules) and list_nodes(tree, ROOT, nodes) > 2 * rules.max_leaves + 1:
        prune_to_budget(problem, work)
    _descend(problem, work, grid, job, node, bound, allowed_gap(problem, job.effort, loss))
    lost_root = is_forced(rules, scope) and record["feature"] == LEAF
    if record["cost"] > bound + 0.01 * rules.tolerance or lost_root:
        copy_subtree(work.backup, scope, tree, scope, nodes)
    is_level = was_converged and record["cost"] > bound - rules.tolerance
    if has_budget(rules):
        record["converged"] = is_level
    elif is_level and record["converged"]:
        while node > ROOT:
            node >>= 1
            tree.nodes[node]["converged"] = True


@inline
def _perturb_level(problem: Problem, work: Work, grid: Grid | None, job: Job) -> None:
    """Try a perturbation of every subtree at a random depth."""
    tree, scratch, node = work.tree, work.scratch, ROOT
    depth = below(scratch.random, max(problem.rules.max_depth - (grid is not None), 1))
    forget_spans(work, OUTER, ROOT)
    while node and not job.halt[0]:
        enters = depth_of(node) < depth and tree.nodes[node]["feature"] != LEAF
        if is_frozen(problem.rules, node):
            enters = True
        elif not can_gain(problem, tree, node):
            enters = False
        elif not enters:
            _try_perturbation(problem, work, grid, job, node)
        node = next_node(ROOT, node, enters)
    prune_monotone(problem, scratch, tree, tree, ROOT, members(all_cells(problem)))


@inline
def _perturb_nodes(problem: Problem, work: Work, grid: Grid | None, job: Job) -> None:
    """Under a leaf budget, try perturbations of random nodes, for about the work of one level."""
    tree, scratch = work.tree, work.scratch
    n_cells, done = tree.nodes[ROOT]["size"], 0
    while done < n_cells and not job.halt[0]:
        count = list_nodes(tree, ROOT, scratch.nodes)
        node = scratch.nodes[below(scratch.random, count)]
        # Most perturbations need a subtree, so most draws of a leaf go to its parent.
        if tree.nodes[node]["feature"] == LEAF and node != ROOT and below(scratch.random, 4):
            node >>= 1
        done += tree.nodes[node]["size"] + n_cells // count + 1
        is_free = not (node >> problem.rules.max_depth or is_frozen(problem.rules, node))
        if is_free and can_gain(problem, tree, node):
            forget_spans(work, OUTER, ROOT)
            _try_perturbation(problem, work, grid, job, node)


@inline
def _restart(problem: Problem, work: Work, job: Job) -> None:
    """Put the job's initial split at the root, or in a random leaf of the fixed splits."""
    node = ROOT
    while is_fixed(problem.rules, node):
        node = 2 * node + below(work.scratch.random, 2)
    if can_gain(problem, work.tree, node) and not node >> problem.rules.max_depth:
        forget_spans(work, OUTER, ROOT)
        span = span_of(problem, work, node, node)
        start_split(problem, work, job, node, span, (job.feature, job.quantile))
        protect_split(problem, work, node, span)


@kernel
def _run(problem: Problem, work: Work, grid: Grid | None, job: Job) -> int:
    tree, scratch, whole = work.tree, work.scratch, all_cells(problem)
    scratch.random[0] = job.seed
    impose_fixed_splits(problem, work, job)
    sum_nodes(problem.cells, problem.loss, scratch, tree, ROOT, members(whole))
    prune_monotone(problem, scratch, tree, tree, ROOT, members(whole))
    if is_best_first(problem, not job.effort.passes):
        prune_to_budget(problem, work)
        # A candidate tree does not carry its leaves' proposals.
        for node in scratch.nodes[: list_nodes(tree, ROOT, scratch.nodes)]:
            tree.nodes[node]["proposal"] = UNKNOWN
        tree.nodes[ROOT]["converged"] = False
    if job.feature != NO_FEATURE:
        _restart(problem, work, job)
    for iteration in range(job.effort.n_perturbations + 1):
        if iteration and has_budget(problem.rules):
            _perturb_nodes(problem, work, grid, job)
        elif iteration:
            _perturb_level(problem, work, grid, job)
        if not tree.nodes[ROOT]["converged"]:
            _descend(problem, work, grid, job, ROOT, np.inf, np.inf)
    return list_nodes(tree, ROOT, scratch.nodes)


@entry
def improve(problem: Problem, work: Work, grid: Grid | None, job: Job) -> int:
    """Improve `work.tree`. Returns its number of nodes, and lists them in `work.scratch.nodes`.

    Cells with formulas have no grid and no depth-2 move, and are compiled apart.
    """
    return _run(by_reference(problem), by_reference(work), by_reference(grid), by_reference(job))
