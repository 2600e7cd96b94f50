"""A greedy tree's nodes: the queue of leaves to split, and sending rows through splits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs._numba.jit import entry, inline, kernel, vectorised
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.layout import NO_FEATURE, Bytes, Floats, Indices, Ints, Records
from duckopt_udfs.common.random import scramble
from duckopt_udfs.greedy.layout import NODES, QUEUED, SIDES, GrowerInputs, GrowingTree, Scan, Table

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
    fork, growth = tree.nodes[node], inputs.growth
    fork["feature"], fork["gain"] = NO_FEATURE, growth.min_gain
    scan.scratch.random[0] = fork["seed"]
    has_room = (tree.sizes[NODES] + 1) // 2 < growth.max_leaves
    return bool(
        has_room and fork["depth"] < growth.max_depth and n_rows >= growth.min_rows_to_split
    )


@kernel
def enqueue(table: Table, scan: Scan, tree: GrowingTree, node: int) -> None:
    """Queue a leaf if a split was found for it."""
    fork = tree.nodes[node]
    if fork["feature"] == NO_FEATURE:
        return
    fork["sides"] = tree.sizes[SIDES]
    for code in range(table.n_free[fork["feature"]]):
        tree.sides[fork["sides"] + code] = scan.sides[1, code]
    tree.sizes[SIDES] += table.n_free[fork["feature"]]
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
    fork = tree.nodes[node]
    fork["lower"] = tree.sizes[NODES]
    tree.sizes[NODES] += 2
    for side in range(2):
        leaf = tree.nodes[fork["lower"] + side]
        leaf["lower"], leaf["depth"] = 0, fork["depth"] + 1
        leaf["seed"] = scramble(fork["seed"] + np.uint64(side + 1))
    return int(node)


@vectorised
def _fill_turns(codes: NDArray[Any], sides: Bytes, cut: int, rows: Indices, turns: Bytes) -> None:
    if len(sides) > 1 or cut < 0:
        for place in range(len(rows)):
            code = codes[rows[place]]
            turns[place] = sides[code] & 1 if code < len(sides) else code > cut
        return
    # Where the one free code goes up, subtracting 1 wraps it round to the highest number.
    drop = np.uint32(sides[0] & 1 if len(sides) else 0)
    bound = np.uint32(cut - np.int64(drop))
    for place in range(len(rows)):
        turns[place] = np.uint32(codes[rows[place]] - drop) > bound


@kernel
def fill_turns(table: Table, tree: GrowingTree, node: int, rows: Indices, turns: Bytes) -> None:
    """Write the side that each of some rows takes at a split."""
    fork = tree.nodes[node]
    feature, cut = fork["feature"], fork["cut"]
    sides = tree.sides[fork["sides"] : fork["sides"] + table.n_free[feature]]
    if len(table.narrow):
        _fill_turns(table.narrow[feature], sides, cut, rows, turns)
    elif len(table.wide):
        _fill_turns(table.wide[feature], sides, cut, rows, turns)
    else:
        _fill_turns(table.exact[feature], sides, cut, rows, turns)


@vectorised
def deal(rows: Indices, turns: Bytes, lower: Indices, upper: Indices) -> int:
    """Copy each row to one of two lists, in order. Returns how many went down.

    `lower` may be the memory of `rows`, or start before it.
    """
    n_upper = np.uint64(0)
    for place in range(len(rows)):
        row = rows[place]
        lower[np.uint64(place) - n_upper] = row
        upper[n_upper] = row
        n_upper += np.uint64(turns[place])
    return len(rows) - np.int64(n_upper)  # type: ignore[return-value]


@vectorised
def copy_rows(source: Indices, target: Indices) -> None:
    """Fill `target` from the start of `source`."""
    for place in range(len(target)):
        target[place] = source[place]


@kernel
def divide(
    table: Table, tree: GrowingTree, node: int, rows: Indices, spare: Indices, turns: Bytes
) -> int:
    """Move the rows that go down before those that go up, in order. Returns their number."""
    n_lower = 0
    for start in range(0, len(rows), len(turns)):
        block = rows[start : start + len(turns)]
        fill_turns(table, tree, node, block, turns)
        n_lower += deal(block, turns, rows[n_lower:], spare[start - n_lower :])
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
                fork = tree.nodes[leaves[place]]
                if fork["lower"]:
                    feature = np.uint64(fork["feature"])
                    row = donors[place] if fork["feature"] == swapped else rows[place]
                    code = np.int64(codes[feature, row])
                    side = np.int64(code > fork["cut"])
                    if code < n_free[feature]:
                        side = np.int64(tree.sides[fork["sides"] + code] & 1)
                    leaves[place], is_moving = fork["lower"] + side, True


@entry
def route(
    table: Table, tree: GrowingTree, rows: Indices, swap: tuple[int, Indices], leaves: Indices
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
