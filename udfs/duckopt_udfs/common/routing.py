"""Sending cells through a tree of the search."""

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, reassociated
from duckopt_udfs.common.layout import (
    LEAF,
    MISSING_SIDE,
    PLANE,
    ROOT,
    THRESHOLD,
    Cells,
    Floats,
    Formulas,
    Ints,
    Tree,
)


@reassociated
def _side_of_plane(inputs: Floats, plane: Floats) -> int:
    value = 0.0
    for index in range(len(inputs)):
        value += plane[index] * inputs[index] if plane[index] != 0.0 else 0.0
    if value != value:
        return int(plane[MISSING_SIDE])
    return 1 if value > plane[THRESHOLD] else 0


@inline
def side_of(cells: Cells, tree: Tree, node: int, cell: int) -> int:
    """0 if the node's split sends the cell to the lower child, 1 if to the upper."""
    return _side_of(cells, cells.formulas, tree, node, cell)


@inline
def _side_of(cells: Cells, formulas: Formulas | None, tree: Tree, node: int, cell: int) -> int:
    if formulas is not None and tree.nodes[node]["feature"] == PLANE:
        return _side_of_plane(formulas.inputs[cell], tree.planes[node])
    feature = np.uint64(tree.nodes[np.uint64(node)]["feature"])
    code = cells.codes[feature, cell]
    if code < cells.n_free[feature]:
        return int(np.int64(tree.sides[node, code]))
    return 1 if code > tree.nodes[np.uint64(node)]["cut"] else 0


@inline
def find_leaf(cells: Cells, tree: Tree, node: int, cell: int) -> int:
    """The leaf below `node` that the cell reaches."""
    while tree.nodes[np.uint64(node)]["feature"] != LEAF:
        node = 2 * node + side_of(cells, tree, node, cell)
    return node


@entry
def route(cells: Cells, tree: Tree, leaves: Ints) -> None:
    """Write each cell's leaf."""
    for cell in range(len(leaves)):
        leaves[cell] = find_leaf(cells, tree, ROOT, cell)


@entry
def node_codes(cells: Cells, tree: Tree, places: Ints, gaps: Ints, seen: Floats) -> None:
    """Describe the splits. `places` maps a node to its row in the two outputs.

    `gaps` (row, 2) narrows to the highest ordered code sent down and the lowest sent up. `seen`
    (row, free code + 2) adds up the weight of each free code, and then of each side.
    """
    for cell in range(cells.codes.shape[1]):
        node = ROOT
        while tree.nodes[node]["feature"] != LEAF:
            feature, place = tree.nodes[node]["feature"], places[node]
            side = side_of(cells, tree, node, cell)
            if feature != PLANE:
                code = np.int64(cells.codes[feature, cell])
                if code < cells.n_free[feature]:
                    seen[place, code] += cells.weights[cell]
                elif side:
                    gaps[place, 1] = min(gaps[place, 1], code)
                else:
                    gaps[place, 0] = max(gaps[place, 0], code)
            seen[place, seen.shape[1] - 2 + side] += cells.weights[cell]
            node = 2 * node + side
