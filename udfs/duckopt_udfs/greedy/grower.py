"""Growing one greedy tree on one thread, the best leaf first."""

from duckopt_udfs._numba.jit import entry, kernel
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import NO_FEATURE, Bytes, Floats, Indices, Ints
from duckopt_udfs.common.random import below
from duckopt_udfs.greedy.histogram import fill_runs, gather, read_class_histogram, read_histogram
from duckopt_udfs.greedy.layout import (
    NODES,
    QUEUED,
    SIDES,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
    Scan,
)
from duckopt_udfs.greedy.nodes import (
    add_children,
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
def _next_feature(inputs: GrowerInputs, scan: Scan, index: int, best: int) -> int:
    """The feature to try after `index` others. None once enough are tried and one is the `best`."""
    order, n_features, wanted = scan.order, len(inputs.features), inputs.growth.max_features
    for place in range(0 if index else n_features):
        order[place] = inputs.features[place]
    if index >= wanted and best != NO_FEATURE:
        return NO_FEATURE
    if wanted < n_features:
        other = index + below(scan.scratch.random, n_features - index)
        order[index], order[other] = order[other], order[index]
    return int(order[index])


@kernel
def _search(inputs: GrowerInputs, workspace: GrowerWorkspace, tree: GrowingTree, node: int) -> None:
    """Sum a new leaf, and queue it with its best split."""
    record, scan = tree.nodes[node], workspace.scan
    rows = workspace.rows[record["start"] : record["stop"]]
    gather(inputs.entries, rows, workspace.gathered, tree.sums[node])
    if not open_node(inputs, scan, tree, node, tree.sums[node, len(scan.total) - 1]):
        return
    if _is_pure(inputs.entries.targets, rows):
        return
    for index in range(len(inputs.features)):
        feature = _next_feature(inputs, scan, index, record["feature"])
        if feature == NO_FEATURE:
            break
        try_feature(inputs, scan, tree, node, feature, fill_runs(inputs, workspace, feature, rows))
    enqueue(inputs.table, scan, tree, node)


@kernel
def search_histogram(
    inputs: GrowerInputs, scan: Scan, tree: GrowingTree, node: int, histogram: Floats
) -> None:
    """Queue a leaf with its best split, given its sums and (code of any feature, sum)."""
    if not open_node(inputs, scan, tree, node, tree.sums[node, len(scan.total) - 1]):
        return
    for index in range(len(inputs.features)):
        feature = _next_feature(inputs, scan, index, tree.nodes[node]["feature"])
        if feature == NO_FEATURE:
            break
        own = histogram[inputs.table.offsets[feature] : inputs.table.offsets[feature + 1]]
        if inputs.n_slots > 1:
            n_runs = read_class_histogram(own, inputs.shift, scan)
        else:
            n_runs = read_histogram(own, scan)
        try_feature(inputs, scan, tree, node, feature, n_runs)
    enqueue(inputs.table, scan, tree, node)


@entry
def search_leaf(
    inputs: GrowerInputs, scan: Scan, tree: GrowingTree, node: int, histogram: Floats
) -> None:
    """See `search_histogram`."""
    search_histogram(by_reference(inputs), by_reference(scan), by_reference(tree), node, histogram)


@entry
def split_leaf(tree: GrowingTree, node: int) -> None:
    """Make a leaf's split out of the queue's order."""
    add_children(by_reference(tree), node)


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
    they are the sides of the rows of the next split. `halt` never stops the first.
    """
    fixed, buffers, growing = by_reference(inputs), by_reference(workspace), by_reference(tree)
    sizes = tree.sizes
    if not sizes[NODES]:
        sizes[NODES] = 1
        _search(fixed, buffers, growing, 0)
    for _ in range(n_splits):
        if halt[0] and sizes[NODES] > 1:
            break
        if not sizes[QUEUED] or (sizes[NODES] + 1) // 2 >= inputs.growth.max_leaves:
            break
        if sizes[NODES] + 2 > len(tree.nodes):
            return True
        if sizes[SIDES] + 2 * workspace.scan.sides.shape[1] > len(tree.sides):
            return True
        _split(fixed, buffers, growing, row_sides)
    return False
