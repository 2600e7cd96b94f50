"""Growing one greedy tree on one thread, the best leaf first."""

from duckopt_udfs._numba.jit import entry, kernel
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import NO_FEATURE, Bytes, Floats, Indices, Ints
from duckopt_udfs.common.random import below
from duckopt_udfs.greedy.histogram import fill_runs, gather
from duckopt_udfs.greedy.layout import (
    NODES,
    QUEUED,
    SIDES,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
)
from duckopt_udfs.greedy.nodes import (
    copy_rows,
    enqueue,
    open_node,
    partition,
    partition_by_side,
    split_next,
)
from duckopt_udfs.greedy.splitting import try_feature


@kernel
def _is_pure(targets: Floats, rows: Indices) -> bool:
    for row in rows[1 : len(rows) if len(targets) else 0]:
        if targets[row] != targets[rows[0]]:
            return False
    return len(targets) > 0


@kernel
def _search(inputs: GrowerInputs, workspace: GrowerWorkspace, tree: GrowingTree, node: int) -> None:
    """Sum a new leaf, and queue it with its best split."""
    record, order, scan = tree.nodes[node], workspace.order, workspace.scan
    rows = workspace.rows[record["start"] : record["stop"]]
    gather(inputs.entries, rows, workspace.gathered, tree.sums[node])
    if not open_node(inputs, scan, tree, node, tree.sums[node, len(scan.total) - 1]):
        return
    if _is_pure(inputs.entries.targets, rows):
        return
    n_features, wanted = len(inputs.features), inputs.growth.max_features
    for index in range(n_features):
        order[index] = inputs.features[index]
    for index in range(n_features):
        if index >= wanted and record["feature"] != NO_FEATURE:
            break
        if wanted < n_features:
            other = index + below(scan.scratch.random, n_features - index)
            order[index], order[other] = order[other], order[index]
        n_runs = fill_runs(inputs, workspace, order[index], rows)
        try_feature(inputs, scan, tree, node, order[index], n_runs)
    enqueue(inputs.table, scan, tree, node)


@kernel
def _split(
    inputs: GrowerInputs, workspace: GrowerWorkspace, tree: GrowingTree, row_sides: Bytes
) -> None:
    node = split_next(tree)
    record = tree.nodes[node]
    rows = workspace.rows[record["start"] : record["stop"]]
    if len(row_sides):
        n_lower = partition_by_side(rows, row_sides, rows, workspace.spare)
        copy_rows(workspace.spare, rows[n_lower:])
    else:
        n_lower = partition(inputs.table, tree, node, rows, workspace.spare, workspace.row_sides)
    lower, upper = tree.nodes[record["lower"]], tree.nodes[record["lower"] + 1]
    lower["start"], lower["stop"] = record["start"], record["start"] + n_lower
    upper["start"], upper["stop"] = lower["stop"], record["stop"]
    _search(inputs, workspace, tree, record["lower"])
    _search(inputs, workspace, tree, record["lower"] + 1)


@entry
def grow(
    inputs: GrowerInputs,
    workspace: GrowerWorkspace,
    tree: GrowingTree,
    n_splits: int,
    row_sides: Bytes,
    halt: Ints,
) -> bool:
    """Make up to `n_splits` more splits. Returns whether the tree stopped for lack of room.

    A tree with no node starts from the span and the seed in `nodes[0]`. If there are `row_sides`,
    they are the sides of the rows of the next split.
    """
    fixed, buffers, growing = by_reference(inputs), by_reference(workspace), by_reference(tree)
    sizes = tree.sizes
    if not sizes[NODES]:
        sizes[NODES] = 1
        _search(fixed, buffers, growing, 0)
    for _ in range(n_splits):
        if halt[0] or not sizes[QUEUED] or (sizes[NODES] + 1) // 2 >= inputs.growth.max_leaves:
            break
        if sizes[NODES] + 2 > len(tree.nodes):
            return True
        if sizes[SIDES] + 2 * workspace.scan.sides.shape[1] > len(tree.sides):
            return True
        _split(fixed, buffers, growing, row_sides)
    return False
