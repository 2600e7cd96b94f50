"""Listing, copying, summing and pruning heap-ordered trees."""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, view
from duckopt_udfs.common.layout import (
    COMPLEXITY,
    LANES,
    LEAF,
    PLANE,
    ROOT,
    UNKNOWN,
    Cells,
    Floats,
    Indices,
    Ints,
    Loss,
    Problem,
    Rules,
    Scratch,
    Span,
    Tree,
)
from duckopt_udfs.common.losses import apply_limits, fill_costs
from duckopt_udfs.common.random import scramble
from duckopt_udfs.common.routing import find_leaf, side_of
from duckopt_udfs.linear.leaf_models import fit_nodes
from duckopt_udfs.search.constraints import (
    is_fixed,
    is_forced,
    may_split,
)

# A cell's hash is uniform on 32 bits. Changing k cells moves a node's by k such variances.
_HASH_VARIANCE = 2.0**64 / 12
_CHANGED_SHARE = 0.02


@inline
def depth_of(node: int) -> int:
    """The number of splits above a node."""
    depth = 0
    while node > ROOT:
        node >>= 1
        depth += 1
    return depth


@view
def members(span: Span) -> Indices:
    """The cells of a span, in the order of the first feature."""
    return span.lists[0][span.start : span.stop]  # type: ignore[no-any-return]


@inline
def add_cell(cells: Cells, cell: int, sums: Floats) -> None:
    """Add a cell's entries to a vector of sums."""
    for index in range(len(cells.slots)):
        sums[cells.slots[index, cell]] += cells.values[index, cell]


@inline
def linearized_cost(cells: Cells, cell: int, gradients: Floats) -> float:
    """A cell's cost in a leaf with these gradients."""
    cost = 0.0
    for index in range(len(cells.slots)):
        cost += gradients[cells.slots[index, cell]] * cells.values[index, cell]
    return cost


@inline
def excess_cost(cells: Cells, cell: int, gradients: Floats) -> float:
    """How much more a cell costs in a leaf with these gradients than in a leaf of its own."""
    return float(max(linearized_cost(cells, cell, gradients) - cells.lower_bounds[cell], 0.0))


@inline
def complexity(tree: Tree, node: int) -> float:
    """The multiple of the penalty that a node's split costs."""
    return float(tree.planes[node, COMPLEXITY]) if tree.nodes[node]["feature"] == PLANE else 1.0


@inline
def is_stump(tree: Tree, node: int) -> bool:
    """Whether a node is a split with two leaves."""
    if tree.nodes[node]["feature"] == LEAF:
        return False
    return bool(tree.nodes[2 * node]["feature"] == tree.nodes[2 * node + 1]["feature"] == LEAF)


@inline
def next_node(top: int, node: int, enters: bool) -> int:
    """The next node of a subtree in preorder, entering or skipping those below; 0 at the end."""
    if enters:
        return 2 * node
    while node != top and node & 1:
        node >>= 1
    return 0 if node == top else node + 1


@kernel
def list_nodes(tree: Tree, top: int, out: Ints) -> int:
    """Write a subtree's nodes level by level, and return their number."""
    out[0] = top
    count, done = 1, 0
    while done < count:
        node = out[done]
        done += 1
        if tree.nodes[node]["feature"] != LEAF:
            out[count], out[count + 1] = 2 * node, 2 * node + 1
            count += 2
    return count


@kernel
def copy_node(source: Tree, node: int, target: Tree, place: int) -> None:
    """Copy one node with its split and sums."""
    target.nodes[place] = source.nodes[node]
    for index in range(source.sums.shape[1]):
        target.sums[place, index] = source.sums[node, index]
    for code in range(source.sides.shape[1]):
        target.sides[place, code] = source.sides[node, code]
    for index in range(source.planes.shape[1]):
        target.planes[place, index] = source.planes[node, index]
    for regressor in range(source.models.shape[2]):
        for index in range(source.models.shape[1]):
            target.models[place, index, regressor] = source.models[node, index, regressor]


@kernel
def copy_subtree(source: Tree, top: int, target: Tree, place: int, nodes: Ints) -> None:
    """Copy a subtree to `place`. Within one tree it may only move up."""
    top_depth = depth_of(top)
    for index in range(list_nodes(source, top, nodes)):
        node = nodes[index]
        copy_node(source, node, target, node + ((place - top) << (depth_of(node) - top_depth)))


@kernel
def move_subtree(source: Tree, top: int, target: Tree, place: int, nodes: Ints) -> None:
    """Copy a subtree to another depth, where the search must visit all of it again."""
    copy_subtree(source, top, target, place, nodes)
    for index in range(list_nodes(target, place, nodes)):
        record = target.nodes[nodes[index]]
        record["converged"] = record["searched"] = False
        record["proposal"] = UNKNOWN


@kernel
def swap_children(tree: Tree, top: int, nodes: Ints) -> None:
    """Swap a split's two subtrees. Node 0, which no tree uses, is the temporary."""
    nodes[0] = 2 * top
    count, done = 1, 0
    while done < count:
        node = nodes[done]
        done += 1
        mirror = node + (1 << (depth_of(node) - depth_of(2 * top)))
        # Below a leaf lies garbage, which must not read as a split.
        splits = (tree.nodes[node]["feature"] != LEAF, tree.nodes[mirror]["feature"] != LEAF)
        if splits[0] != splits[1]:
            add_children(tree, mirror if splits[0] else node)
        if splits[0] or splits[1]:
            nodes[count], nodes[count + 1] = 2 * node, 2 * node + 1
            count += 2
        copy_node(tree, node, tree, 0)
        copy_node(tree, mirror, tree, node)
        copy_node(tree, 0, tree, mirror)


@kernel
def make_leaf(tree: Tree, node: int) -> None:
    """Turn a node into a leaf that the search has yet to visit."""
    record = tree.nodes[node]
    record["feature"], record["proposal"] = LEAF, UNKNOWN
    record["cost"] = record["leaf_cost"]
    record["converged"] = record["searched"] = record["is_new"] = False
    # A split sets only the sides of codes that it sees. The rest must not depend on earlier jobs.
    for code in range(tree.sides.shape[1]):
        tree.sides[node, code] = 0


@inline
def add_children(tree: Tree, node: int) -> None:
    """Give a split two new leaves."""
    tree.nodes[node]["proposal"] = UNKNOWN
    make_leaf(tree, 2 * node)
    make_leaf(tree, 2 * node + 1)


@kernel
def sum_nodes(
    cells: Cells, loss: Loss, scratch: Scratch, tree: Tree, top: int, rows: Indices
) -> None:
    """Send the cells `rows` down from `top`, and give every node its sums and its leaf cost."""
    nodes = scratch.nodes[: list_nodes(tree, top, scratch.nodes)]
    for node in nodes:
        record = tree.nodes[node]
        # The old hash is kept in `cost`, which `prune` is about to overwrite.
        record["cost"] = record["cell_hash"]
        record["size"] = record["cell_hash"] = 0
        record["lower_bound"] = 0.0
        for index in range(tree.sums.shape[1]):
            tree.sums[node, index] = 0.0
    for cell in rows:
        leaf = np.uint64(find_leaf(cells, tree, top, cell))
        record = tree.nodes[leaf]
        record["size"] += 1
        record["cell_hash"] += np.int64(scramble(np.uint64(cell + 1))) >> 32
        record["lower_bound"] += cells.lower_bounds[cell]
        add_cell(cells, cell, tree.sums[leaf])
    for position in range(len(nodes) - 1, -1, -1):
        _finish_node(tree, nodes[position], top)
    for start in range(0, len(nodes), LANES):
        _cost_as_leaves(loss, scratch, tree, nodes[start : start + LANES])
    fit_nodes(cells, loss, scratch.linear, tree, nodes, rows)


@inline
def _finish_node(tree: Tree, node: int, top: int) -> None:
    """Note whether a node's cells have changed, and add it to its parent."""
    record = tree.nodes[node]
    if record["cell_hash"] != record["cost"]:
        record["converged"], record["proposal"] = False, UNKNOWN
        drift = np.float64(record["cell_hash"] - record["searched_hash"])
        if drift * drift > _CHANGED_SHARE * record["size"] * _HASH_VARIANCE:
            record["searched"] = False
    if node != top:
        parent = tree.nodes[node >> 1]
        parent["size"] += record["size"]
        parent["cell_hash"] += record["cell_hash"]
        parent["lower_bound"] += record["lower_bound"]
        parent["converged"] &= record["converged"]
        for index in range(tree.sums.shape[1]):
            tree.sums[node >> 1, index] += tree.sums[node, index]


@inline
def _cost_as_leaves(loss: Loss, scratch: Scratch, tree: Tree, nodes: Ints) -> None:
    lanes = scratch.lanes
    for lane in range(len(nodes)):
        for index in range(tree.sums.shape[1]):
            lanes.sums[index, lane] = tree.sums[nodes[lane], index]
    fill_costs(loss, lanes, len(nodes))
    apply_limits(loss, lanes, len(nodes))
    for lane in range(len(nodes)):
        record = tree.nodes[nodes[lane]]
        record["leaf_cost"] = lanes.costs[lane] if record["size"] else np.inf
        record["cost"] = record["leaf_cost"]


@kernel
def prune(rules: Rules, scratch: Scratch, tree: Tree, top: int) -> bool:
    """Cost a summed subtree bottom-up, dropping splits that are forbidden or gain too little.

    A split with a child too small for a leaf is replaced by its other child. Cells then take new
    paths, so the return value says whether the subtree must be summed again.
    """
    nodes = scratch.nodes
    count = list_nodes(tree, top, nodes)
    for position in range(count):
        node = nodes[position]
        if tree.nodes[node]["feature"] == LEAF or is_forced(rules, node):
            continue
        for child in range(2 * node, 2 * node + 2):
            if (
                tree.nodes[child ^ 1]["leaf_cost"] == np.inf
                and tree.nodes[child]["feature"] != LEAF
            ):
                move_subtree(tree, child, tree, node, nodes)
                return True
    for position in range(count - 1, -1, -1):
        node = nodes[position]
        record = tree.nodes[node]
        record["cost"] = record["leaf_cost"]
        if record["feature"] == LEAF:
            continue
        if node >> rules.max_depth or not may_split(rules, tree, node, record["feature"]):
            record["feature"] = LEAF
        else:
            cost = tree.nodes[2 * node]["cost"] + tree.nodes[2 * node + 1]["cost"]
            cost += rules.penalty * complexity(tree, node)
            bound = np.inf if is_forced(rules, node) else record["leaf_cost"]
            if cost < bound or is_fixed(rules, node):
                record["cost"] = cost
            else:
                record["feature"] = LEAF
    return False


@kernel
def prune_fully(problem: Problem, scratch: Scratch, tree: Tree, top: int, rows: Indices) -> None:
    """Make a summed subtree valid on its cells `rows`, and cost it."""
    while prune(problem.rules, scratch, tree, top):
        sum_nodes(problem.cells, problem.loss, scratch, tree, top, rows)


@inline
def evaluate(problem: Problem, scratch: Scratch, tree: Tree, top: int, rows: Indices) -> None:
    """`sum_nodes`, then `prune_fully`."""
    sum_nodes(problem.cells, problem.loss, scratch, tree, top, rows)
    prune_fully(problem, scratch, tree, top, rows)


@kernel
def partition(
    cells: Cells, tree: Tree, node: int, span: Span, target: Indices, spare: Indices
) -> int:
    """Divide a span by a node's split, keeping each list sorted. `target` may be the span's lists.

    `spare` has shape (2, cell). Returns where the upper child starts.
    """
    sides, uppers = spare[0], spare[1]
    for cell in members(span):
        sides[cell] = side_of(cells, tree, node, cell)
    n_lower = np.uint64(0)
    for feature in range(len(target)):
        lowers = target[feature][span.start : span.stop]
        n_lower, n_upper = np.uint64(0), np.uint64(0)
        for cell in span.lists[feature][span.start : span.stop]:
            side = np.uint64(sides[cell])
            lowers[n_lower] = uppers[n_upper] = cell
            n_lower += np.uint64(1) - side
            n_upper += side
        rest = lowers[np.int64(n_lower) :]
        for position in range(len(rest)):
            rest[position] = uppers[position]
    return span.start + int(np.int64(n_lower))
