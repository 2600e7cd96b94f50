"""Measuring a finished tree: where cells land, and what lies on either side of each split."""

import numpy as np

from duckopt_udfs._numba.jit import entry
from duckopt_udfs.common.layout import LEAF, PLANE, ROOT, Cells, Floats, Ints, Tree
from duckopt_udfs.search.trees import find_leaf, side_of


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
