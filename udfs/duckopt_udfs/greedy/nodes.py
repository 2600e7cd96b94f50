"""A greedy tree's nodes: the queue of leaves to split, and sending rows through splits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry, inline, kernel, vectorised
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import NO_FEATURE, Bytes, Floats, Indices, Ints, Records
from duckopt_udfs.common.random import scramble
from duckopt_udfs.greedy.layout import (
    NODES,
    QUEUED,
    SIDES,
    CodeTable,
    GrowerInputs,
    GrowingTree,
    Scan,
)

_BLOCK = 256


@inline
def _precedes(tree: GrowingTree, one: int, other: int) -> bool:
    gain, other_gain = tree.nodes[one]["gain"], tree.nodes[other]["gain"]
    return bool(gain > other_gain or (gain == other_gain and one < other))


@kernel
def open_node(
    inputs: GrowerInputs, scan: Scan, tree: GrowingTree, node: int, n_rows: float
) -> bool:
    """Get a leaf ready for `try_feature`. Returns whether its depth and size allow a split."""
    record, growth = tree.nodes[node], inputs.growth
    record["feature"], record["gain"] = NO_FEATURE, growth.min_gain
    scan.scratch.random[0] = record["seed"]
    has_room = (tree.sizes[NODES] + 1) // 2 < growth.max_leaves
    return bool(
        has_room and record["depth"] < growth.max_depth and n_rows >= growth.min_rows_to_split
    )


@kernel
def enqueue(table: CodeTable, scan: Scan, tree: GrowingTree, node: int) -> None:
    """Queue a leaf if a split was found for it."""
    record = tree.nodes[node]
    if record["feature"] == NO_FEATURE:
        return
    record["sides"] = tree.sizes[SIDES]
    for code in range(table.n_free[record["feature"]]):
        tree.sides[record["sides"] + code] = scan.sides[1, code]
    tree.sizes[SIDES] += table.n_free[record["feature"]]
    place = tree.sizes[QUEUED]
    tree.sizes[QUEUED] += 1
    while place and _precedes(tree, node, tree.queue[(place - 1) // 2]):
        tree.queue[place] = tree.queue[(place - 1) // 2]
        place = (place - 1) // 2
    tree.queue[place] = node


@kernel
def split_next(tree: GrowingTree) -> int:
    """Take the best leaf off the queue and give it two children. Returns it."""
    queue, node = tree.queue, tree.queue[0]
    size = tree.sizes[QUEUED] = tree.sizes[QUEUED] - 1
    moved, place = queue[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and _precedes(tree, queue[child + 1], queue[child])
        if not _precedes(tree, queue[child], moved):
            break
        queue[place], place = queue[child], child
    queue[place] = moved
    add_children(tree, node)
    return int(node)


@kernel
def add_children(tree: GrowingTree, node: int) -> None:
    """Make a leaf's split."""
    record = tree.nodes[node]
    record["lower"] = tree.sizes[NODES]
    tree.sizes[NODES] += 2
    for side in range(2):
        leaf = tree.nodes[record["lower"] + side]
        leaf["lower"], leaf["depth"] = 0, record["depth"] + 1
        leaf["seed"] = scramble(record["seed"] + np.uint64(side + 1))
        leaf["feature"] = NO_FEATURE


@vectorised
def _fill_row_sides(
    codes: NDArray[Any], sides: Bytes, cut: int, rows: Indices, row_sides: Bytes
) -> None:
    if len(sides) > 1 or cut < 0:
        for place in range(len(rows)):
            code = codes[rows[place]]
            row_sides[place] = sides[code] & 1 if code < len(sides) else code > cut
        return
    # Where the one free code goes up, subtracting 1 wraps it round to the highest number.
    drop = np.uint32(sides[0] & 1 if len(sides) else 0)
    bound = np.uint32(cut - np.int64(drop))
    for place in range(len(rows)):
        row_sides[place] = np.uint32(codes[rows[place]] - drop) > bound


@kernel
def fill_row_sides(
    table: CodeTable, tree: GrowingTree, node: int, rows: Indices, row_sides: Bytes
) -> None:
    """Write the side that each of some rows takes at a split."""
    record = tree.nodes[node]
    feature, cut = record["feature"], record["cut"]
    sides = tree.sides[record["sides"] : record["sides"] + table.n_free[feature]]
    if len(table.narrow):
        _fill_row_sides(table.narrow[feature], sides, cut, rows, row_sides)
    elif len(table.wide):
        _fill_row_sides(table.wide[feature], sides, cut, rows, row_sides)
    else:
        _fill_row_sides(table.exact[feature], sides, cut, rows, row_sides)


@vectorised
def partition_by_side(rows: Indices, row_sides: Bytes, lower: Indices, upper: Indices) -> int:
    """Copy each row to one of two lists, in order. Returns how many went down.

    `lower` may be the memory of `rows`, or start before it.
    """
    n_upper = np.uint64(0)
    for place in range(len(rows)):
        row = rows[place]
        lower[np.uint64(place) - n_upper] = row
        upper[n_upper] = row
        n_upper += np.uint64(row_sides[place])
    return len(rows) - np.int64(n_upper)  # type: ignore[return-value]


@vectorised
def copy_rows(source: Indices, target: Indices) -> None:
    """Fill `target` from the start of `source`."""
    for place in range(len(target)):
        target[place] = source[place]


@kernel
def partition(
    table: CodeTable, tree: GrowingTree, node: int, rows: Indices, spare: Indices, row_sides: Bytes
) -> int:
    """Move the rows that go down before those that go up, in order. Returns their number."""
    n_lower = 0
    for start in range(0, len(rows), len(row_sides)):
        block = rows[start : start + len(row_sides)]
        fill_row_sides(table, tree, node, block, row_sides)
        n_lower += partition_by_side(block, row_sides, rows[n_lower:], spare[start - n_lower :])
    copy_rows(spare, rows[n_lower:])
    return n_lower


@kernel
def _route(
    codes: NDArray[Any],
    n_free: Ints,
    tree: GrowingTree,
    rows: Indices,
    swap: tuple[int, Indices],
    leaves: Indices,
) -> None:
    swapped, donors = swap
    for start in range(0, len(rows), _BLOCK):
        stop, is_moving = min(start + _BLOCK, len(rows)), True
        for place in range(start, stop):
            leaves[place] = 0
        # A level at a time for many rows, so that no row waits for its last step.
        while is_moving:
            is_moving = False
            for place in range(start, stop):
                record = tree.nodes[leaves[place]]
                if record["lower"]:
                    feature = np.uint64(record["feature"])
                    row = donors[place] if record["feature"] == swapped else rows[place]
                    code = np.int64(codes[feature, row])
                    side = np.int64(code > record["cut"])
                    if code < n_free[feature]:
                        side = np.int64(tree.sides[record["sides"] + code] & 1)
                    leaves[place], is_moving = record["lower"] + side, True


@entry
def route(
    table: CodeTable, tree: GrowingTree, rows: Indices, swap: tuple[int, Indices], leaves: Indices
) -> None:
    """Write the leaves of some rows. `swap` is a feature to read from other rows, and those."""
    if len(table.narrow):
        _route(table.narrow, table.n_free, by_reference(tree), rows, swap, leaves)
    elif len(table.wide):
        _route(table.wide, table.n_free, by_reference(tree), rows, swap, leaves)
    else:
        _route(table.exact, table.n_free, by_reference(tree), rows, swap, leaves)


@entry
def add_up(nodes: Records, sums: Floats) -> None:
    """Give each split the sum of its children's entries."""
    for node in range(len(nodes) - 1, -1, -1):
        lower = nodes[node]["lower"]
        if lower:
            sums[node] = sums[lower] + sums[lower + 1]


@entry
def preorder(nodes: Records, is_swapped: Bytes, stack: Ints, order: Ints) -> int:
    """List the nodes that the root reaches, each before its children. Returns their number."""
    stack[0] = 0
    height, count = 1, 0
    while height > 0:
        height -= 1
        node = stack[height]
        order[count] = node
        count += 1
        lower = nodes[node]["lower"]
        if lower:
            stack[height] = lower + 1 - is_swapped[node]
            stack[height + 1] = lower + is_swapped[node]
            height += 2
    return count
