"""Growing one greedy tree on one thread, the best leaf first."""

from duckopt_udfs.chance import below
from duckopt_udfs.greedy_layout import NODES, QUEUED, SIDES, Nursery, Plot, Sapling
from duckopt_udfs.greedy_nodes import copy_rows, deal, divide, enqueue, open_node, split_next
from duckopt_udfs.greedy_runs import fill_runs, gather
from duckopt_udfs.greedy_scan import try_feature
from duckopt_udfs.jit import entry, kernel
from duckopt_udfs.layout import NO_FEATURE, Bytes, Floats, Indices, Ints
from duckopt_udfs.references import by_reference


@kernel
def _is_pure(targets: Floats, rows: Indices) -> bool:
    for row in rows[1 : len(rows) if len(targets) else 0]:
        if targets[row] != targets[rows[0]]:
            return False
    return len(targets) > 0


@kernel
def _search(nursery: Nursery, plot: Plot, tree: Sapling, node: int) -> None:
    """Sum a new leaf, and queue it with its best split."""
    fork, order, scan = tree.nodes[node], plot.order, plot.scan
    rows = plot.rows[fork["start"] : fork["stop"]]
    gather(nursery.entries, rows, plot.gathered, tree.sums[node])
    if not open_node(nursery, scan, tree, node, tree.sums[node, len(scan.total) - 1]):
        return
    if _is_pure(nursery.entries.targets, rows):
        return
    n_features, wanted = len(nursery.features), nursery.growth.max_features
    for index in range(n_features):
        order[index] = nursery.features[index]
    for index in range(n_features):
        if index >= wanted and fork["feature"] != NO_FEATURE:
            break
        if wanted < n_features:
            other = index + below(scan.scratch.random, n_features - index)
            order[index], order[other] = order[other], order[index]
        n_runs = fill_runs(nursery, plot, order[index], rows)
        try_feature(nursery, scan, tree, node, order[index], n_runs)
    enqueue(nursery.table, scan, tree, node)


@kernel
def _split(nursery: Nursery, plot: Plot, tree: Sapling, turns: Bytes) -> None:
    node = split_next(tree)
    fork = tree.nodes[node]
    rows = plot.rows[fork["start"] : fork["stop"]]
    if len(turns):
        n_lower = deal(rows, turns, rows, plot.spare)
        copy_rows(plot.spare, rows[n_lower:])
    else:
        n_lower = divide(nursery.table, tree, node, rows, plot.spare, plot.turns)
    lower, upper = tree.nodes[fork["lower"]], tree.nodes[fork["lower"] + 1]
    lower["start"], lower["stop"] = fork["start"], fork["start"] + n_lower
    upper["start"], upper["stop"] = lower["stop"], fork["stop"]
    _search(nursery, plot, tree, fork["lower"])
    _search(nursery, plot, tree, fork["lower"] + 1)


@entry
def grow(
    nursery: Nursery, plot: Plot, tree: Sapling, n_splits: int, turns: Bytes, halt: Ints
) -> bool:
    """Make up to `n_splits` more splits. Returns whether the tree stopped for lack of room.

    A tree with no node starts from the span and the seed in `nodes[0]`. If there are `turns`, they
    are the sides of the rows of the next split.
    """
    fixed, buffers, sapling = by_reference(nursery), by_reference(plot), by_reference(tree)
    sizes = tree.sizes
    if not sizes[NODES]:
        sizes[NODES] = 1
        _search(fixed, buffers, sapling, 0)
    for _ in range(n_splits):
        if halt[0] or not sizes[QUEUED] or (sizes[NODES] + 1) // 2 >= nursery.growth.max_leaves:
            break
        if sizes[NODES] + 2 > len(tree.nodes):
            return True
        if sizes[SIDES] + 2 * plot.scan.sides.shape[1] > len(tree.sides):
            return True
        _split(fixed, buffers, sapling, turns)
    return False
