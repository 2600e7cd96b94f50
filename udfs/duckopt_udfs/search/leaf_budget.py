"""Keeping to a budget of leaves, and moving splits to the branches where they gain most.

Each leaf remembers its best split, its *proposal*, for as long as its cells stay the same. The tree
grows best-first, past the budget while a proposal gains more than the weakest split. An exact
knapsack then prunes it back. The old tree is one of the prunings, so the cost never rises.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.layout import LEAF, ROOT, UNKNOWN, Problem, Rules, Tree
from duckopt_udfs.search.constraints import (
    is_fixed,
    is_forced,
)
from duckopt_udfs.search.monotone import prune_monotone
from duckopt_udfs.search.moves import can_gain, mark_changed
from duckopt_udfs.search.perturbations import split_greedily
from duckopt_udfs.search.spans import all_cells, span_of
from duckopt_udfs.search.trees import (
    add_children,
    complexity,
    is_stump,
    list_nodes,
    members,
    next_node,
    sum_nodes,
)
from duckopt_udfs.search.workspace import Job, Work

# The rows of `work.knapsack`: where a node's costs start, how many there are, and its allowance.
_START, _LENGTH, _SPLITS = range(3)
# The warm-start loss's weight in a proposal's gain. It breaks the ties of a stepped loss.
_WARM_SHARE = 0.1
# Splits per pass that are tried, while the budget has room, though they gain too little.
_LOOKAHEAD = 2


@inline
def _gain(rules: Rules, tree: Tree, node: int) -> float:
    """What a split saves by itself, less its penalty."""
    children = tree.nodes[2 * node]["leaf_cost"] + tree.nodes[2 * node + 1]["leaf_cost"]
    return float(tree.nodes[node]["leaf_cost"] - children - rules.penalty * complexity(tree, node))


@kernel
def _propose(problem: Problem, work: Work, job: Job, top: int, leaf: int) -> None:
    """Find a leaf's proposal. A greedy job ranks proposals by the warm-start loss alone."""
    rules, warm, tree, scratch = problem.rules, job.warm, work.tree, work.scratch
    record = tree.nodes[leaf]
    if leaf >> rules.max_depth or not can_gain(problem, tree, leaf):
        record["proposal"] = LEAF
        return
    span = span_of(problem, work, top, leaf)
    split_greedily(problem, work, job, tree, leaf, span, work.features)
    sum_nodes(warm.cells, warm.loss, scratch, tree, leaf, members(span))
    gain = _gain(rules, tree, leaf)
    one, other = warm.loss.terms[0], problem.loss.terms[0]
    if one["kind"] != other["kind"] or one["start"] != other["start"]:
        sum_nodes(problem.cells, problem.loss, scratch, tree, leaf, members(span))
        if job.effort.passes:
            gain = _WARM_SHARE * gain + (1.0 - _WARM_SHARE) * _gain(rules, tree, leaf)
    record["proposal"], record["gain"] = record["feature"], gain
    record["feature"] = LEAF


@kernel
def _best_leaf(problem: Problem, work: Work, job: Job, top: int) -> int:
    """The leaf whose proposal gains most, or 0 if no leaf can be split."""
    tree, best, most, node = work.tree, 0, -np.inf, ROOT
    while node and not job.halt[0]:
        record = tree.nodes[node]
        if record["feature"] == LEAF and record["proposal"] == UNKNOWN:
            _propose(problem, work, job, top, node)
        has_proposal = record["feature"] == LEAF and record["proposal"] != LEAF
        if has_proposal and record["gain"] > most + problem.rules.tolerance:
            best, most = node, record["gain"]
        node = next_node(ROOT, node, record["feature"] != LEAF)
    return 0 if job.halt[0] else best


@kernel
def grow_best_first(problem: Problem, work: Work, job: Job, top: int) -> None:
    """Split the leaves that gain most. Unless the job is greedy, this may exceed the budget."""
    rules, tree, nodes = problem.rules, work.tree, work.scratch.nodes
    count, weakest = list_nodes(tree, ROOT, nodes), np.inf
    for node in nodes[:count]:
        if is_stump(tree, node) and not is_forced(rules, node):
            weakest = min(weakest, _gain(rules, tree, node))
    n_leaves, limit, lookahead = (count + 1) // 2, rules.max_leaves, rules.max_leaves
    if job.effort.passes:
        limit, lookahead = limit + limit // 4 + 2, _LOOKAHEAD
    while n_leaves < limit:
        leaf = _best_leaf(problem, work, job, top)
        if not leaf:
            return
        record = tree.nodes[leaf]
        gain = record["gain"]
        if len(problem.loss.ratio):
            # The range that the other leaves allow may have narrowed since the proposal.
            _propose(problem, work, job, top, leaf)
            if record["proposal"] == LEAF or not record["gain"] >= gain - rules.tolerance:
                continue
        needed = max(weakest, 0.0) if n_leaves >= rules.max_leaves else 0.0
        if gain <= needed + rules.tolerance and not is_forced(rules, leaf):
            # A split that is not worth keeping may still lead to one that is.
            if not lookahead or n_leaves >= rules.max_leaves:
                return
            lookahead -= 1
        span = span_of(problem, work, top, leaf)
        record["feature"] = record["proposal"]
        add_children(tree, leaf)
        sum_nodes(problem.cells, problem.loss, work.scratch, tree, leaf, members(span))
        mark_changed(tree, leaf)
        n_leaves += 1


@kernel
def _divide(rules: Rules, work: Work, node: int, n_splits: int) -> tuple[float, int]:
    """The least cost of a split with `n_splits` more below it, and the lower child's share."""
    starts, lengths, costs = work.knapsack[_START], work.knapsack[_LENGTH], work.pruned_costs
    lower, upper, least, best = 2 * node, 2 * node + 1, np.inf, 0
    n_splits = min(n_splits, lengths[lower] + lengths[upper] - 2)
    for share in range(max(n_splits + 1 - lengths[upper], 0), min(n_splits + 1, lengths[lower])):
        cost = costs[starts[lower] + share] + costs[starts[upper] + n_splits - share]
        if cost < least:
            least, best = cost, share
    return least + rules.penalty * complexity(work.tree, node), best


@kernel
def prune_to_budget(problem: Problem, work: Work) -> None:
    """Make the summed tree its cheapest pruning within the budget, and cost it."""
    rules, tree, scratch, costs = problem.rules, work.tree, work.scratch, work.pruned_costs
    starts, lengths, splits = work.knapsack[_START], work.knapsack[_LENGTH], work.knapsack[_SPLITS]
    nodes, end = scratch.nodes[: list_nodes(tree, ROOT, scratch.nodes)], 0
    # costs[starts[node] + k] is the least cost of a subtree with at most k splits.
    for position in range(len(nodes) - 1, -1, -1):
        node = nodes[position]
        starts[node], lengths[node], splits[node] = end, 1, -1
        costs[end] = np.inf if is_fixed(rules, node) else tree.nodes[node]["leaf_cost"]
        if tree.nodes[node]["feature"] != LEAF:
            lengths[node] = min(lengths[2 * node] + lengths[2 * node + 1], rules.max_leaves)
        for k in range(1, lengths[node]):
            costs[end + k] = min(costs[end], _divide(rules, work, node, k - 1)[0])
        end += lengths[node]
    splits[ROOT] = rules.max_leaves - 1
    for node in nodes:
        record = tree.nodes[node]
        if record["feature"] == LEAF or splits[node] < 0:
            continue
        cost, share = _divide(rules, work, node, splits[node] - 1)
        bound = np.inf if is_forced(rules, node) else record["leaf_cost"]
        if cost < bound or is_fixed(rules, node):
            splits[2 * node], splits[2 * node + 1] = share, splits[node] - 1 - share
            continue
        if is_stump(tree, node):
            record["proposal"], record["gain"] = record["feature"], _gain(rules, tree, node)
        record["feature"] = LEAF
        mark_changed(tree, node)
    prune_monotone(problem, scratch, tree, tree, ROOT, members(all_cells(problem)))
