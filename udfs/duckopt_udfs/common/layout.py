"""The arrays that kernels share.

A *cell* is a group of equal rows. It adds a few numbers, its *entries*, to a vector of *sums*. A
*code* is a feature's value as a small integer. Each feature's first `n_free` codes have no order
(levels, special codes, missing) and a split gives each its own side. The rest are ordered, and go
to the upper child when they exceed the split's cut.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Indices = NDArray[np.uint32]
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Records = NDArray[Any]

ROOT = 1
LEAF = -1
PLANE = -2
UNKNOWN = -3
# A row of `Tree.planes` holds a weight per input, and then these.
THRESHOLD, MISSING_SIDE, COMPLEXITY, FAMILY, ORIENTATION = range(-5, 0)
NO_FEATURE = -1
LANES = 1024
# Sums found by subtraction are not exactly zero when empty. This keeps ratios of them harmless.
TINY = 1e-9

NODE = np.dtype(
    [
        ("feature", np.int64),  # LEAF for a leaf, PLANE for a hyperplane
        ("cut", np.int64),
        ("size", np.int64),  # cells that reach the node
        ("cell_hash", np.int64),  # sum of a hash per cell: tells when the cells change
        ("searched_hash", np.int64),  # `cell_hash` when `searched` was set
        ("lower_bound", np.float64),  # the cost if each cell had a leaf of its own
        ("leaf_cost", np.float64),  # infinite if the node may not be a leaf
        ("cost", np.float64),  # of the subtree, with its penalties
        # Under a leaf budget, a leaf keeps its best split in `cut` and its rows of the tree.
        ("proposal", np.int64),  # that split's feature; LEAF if there is none, or UNKNOWN
        ("gain", np.float64),  # what that split saves, less its penalty
        ("converged", np.bool_),  # no move improves the subtree on these cells
        ("searched", np.bool_),  # the expensive moves have been tried on about these cells
        ("is_new", np.bool_),  # the split is new, and stays until its subtrees have adapted
    ],
    align=True,
)

FIXED = np.dtype(
    [
        ("feature", np.int64),  # NO_FEATURE where the search is free
        ("cut", np.int64),
        ("is_frozen", np.bool_),  # if not, only the feature is fixed
        ("routes_missing", np.bool_),  # the search chooses the side of code 0 all the same
    ],
    align=True,
)

TERM = np.dtype(
    [
        ("kind", np.int64),
        ("start", np.int64),  # the term reads sums[start:stop]
        ("stop", np.int64),
        ("scale", np.float64),
        ("parameter", np.float64),
        ("count", np.float64),
    ],
    align=True,
)


class PlaneRules(NamedTuple):
    """The constraints on hyperplanes. A *family* is one hyperplane configuration."""

    owners: Ints  # (input,): the feature that an input comes from. One feature's are adjacent
    units: Floats  # (input,): the user's units in one of the input's
    allowed: Flags  # (family, input)
    penalties: Floats  # (family, number of features): the complexity; infinite if too many
    values: Floats  # (family, value): the weights allowed, or for integers those to try first
    kinds: Ints  # (family,): CONTINUOUS, INTEGER or LISTED
    restarts: int
    is_normalised: bool


CONTINUOUS, INTEGER, LISTED = range(3)


class LeafRules(NamedTuple):
    """How linear leaves are fitted. Regressor 0 is the constant 1."""

    strengths: Floats  # (sum,): the lasso's penalty on a target, per unit of weight
    factors: Floats  # (regressor,): multiplies the penalty
    total_weight: float  # multiplies it too; 0 stands for each leaf's own weight
    origin: Floats  # (regressor + sum,): a point that every fit must pass through, or empty
    n_grams: int  # matrices of second moments: 0 for LDA alone, else 1 or one per treatment
    is_naive: bool


class Formulas(NamedTuple):
    """What hyperplanes and linear leaves read. Either part may have no columns."""

    inputs: Floats  # (cell, input), with NaN for missing
    regressors: Floats  # (cell, regressor), standardised and filled in
    planes: PlaneRules
    leaves: LeafRules


class Cells(NamedTuple):
    """The encoded training data. Weights average 1 and entries are of that order."""

    codes: Indices  # (feature, cell)
    order: Indices  # (feature, position): the cells, sorted by that feature's code
    n_free: Ints  # (feature,)
    n_codes: Ints  # (feature,)
    slots: Indices  # (entry, cell): which sum the entry adds to
    values: Floats  # (entry, cell)
    weights: Floats  # (cell,)
    lower_bounds: Floats  # (cell,): the cost of a leaf that holds this cell alone
    # `Formulas`, or None. Kernels are compiled apart for None, and then hold no code for formulas.
    formulas: Any = None


class Loss(NamedTuple):
    """A leaf costs the total of the terms, or infinity if any `coefficients @ sums < minimums`."""

    terms: Records  # of TERM
    matrix: Floats  # (action, sum): what terms with a table of costs read
    coefficients: Floats  # (limit, sum)
    minimums: Floats  # (limit,)
    ratio: Floats  # (0 or 2, sum): numerator and denominator of the prediction, if monotonic


class Rules(NamedTuple):
    """What makes a tree valid, and the penalty on its size."""

    max_depth: int
    max_leaves: int  # no constraint from 2 ** max_depth on
    penalty: float  # per split
    tolerance: float  # smaller gains are rounding noise
    mean_weight: float  # of a cell, and so about what moving one can cost
    root_feature: int
    categoric_restarts: int
    scan_reversed: bool
    directions: Ints  # (feature,): 1 or -1 under a monotonic constraint
    # The top of every tree, by node. A fixed split's parent is fixed too.
    fixed: Records = np.zeros(0, FIXED)
    fixed_sides: Bytes = np.zeros((0, 0), np.uint8)  # (node, free code)
    # (group, feature and then hyperplane input): unless empty, each path keeps within one group.
    interactions: Flags = np.zeros((0, 0), bool)


class Problem(NamedTuple):
    """Everything that stays fixed during a search."""

    cells: Cells
    loss: Loss
    rules: Rules


class Tree(NamedTuple):
    """A tree in heap order: node i has children 2i and 2i + 1. Unreached nodes hold garbage."""

    nodes: Records  # of NODE
    sums: Floats  # (node, sum)
    sides: Bytes  # (node, free code): 1 sends the code to the upper child
    planes: Floats  # (node, input + 5): lower if the weighted inputs are at most THRESHOLD
    models: Floats  # (node, sum, regressor): as a linear leaf, a formula per class or target


class Span(NamedTuple):
    """A node's cells: `lists[feature, start:stop]` holds them, sorted by that feature's code."""

    lists: Indices
    start: int
    stop: int


class Lanes(NamedTuple):
    """Candidate leaves side by side, so that one vectorised call costs them all."""

    sums: Floats  # (sum, lane)
    costs: Floats  # (lane,)
    spare: Floats  # (4, lane)
    order: Floats  # (3,): the direction that a split must have, and its leaves' range


class Scratch(NamedTuple):
    """Buffers that any kernel may overwrite."""

    lanes: Lanes
    groups: Floats  # (sum + 1, block or level): sums of runs of cells; the last row varies
    vectors: Floats  # (4, sum)
    keys: Floats  # (level,)
    tags: Ints  # (3, lane or level)
    nodes: Ints  # (node,)
    random: NDArray[np.uint64]  # (1,): the generator's state
    # From `formula_workspace` if the cells have formulas. A kernel that takes one as an argument
    # and tests it for None is compiled without the code that needs it.
    design: Any = None  # DesignMatrix
    linear: Any = None  # LeafWorkspace


def no_planes() -> PlaneRules:
    """Rules that allow no hyperplane."""
    whole, table = np.zeros(0, np.int64), np.zeros((0, 0))
    return PlaneRules(whole, np.zeros(0), table.astype(bool), table, table, whole, 0, True)


def new_tree(
    max_depth: int, n_sums: int, n_free: int, plane_width: int = 0, n_regressors: int = 0
) -> Tree:
    """Allocate a tree, with a level to spare for `prune` to cut. Unused pages cost nothing."""
    size = 2 ** (max_depth + 2)
    return Tree(
        nodes=np.zeros(size, NODE),
        sums=np.zeros((size, n_sums)),
        sides=np.zeros((size, n_free), np.uint8),
        planes=np.zeros((size, plane_width)),
        models=np.zeros((size, n_sums, n_regressors)),
    )


def new_lanes(n_sums: int, n_lanes: int = LANES) -> Lanes:
    """Allocate lanes, with rows padded so that they fall on different cache sets."""
    width = n_lanes + 24
    order = np.array([0.0, -np.inf, np.inf])
    return Lanes(np.zeros((n_sums, width)), np.zeros(width), np.zeros((4, width)), order)


def new_scratch(max_depth: int, n_sums: int, n_free: int) -> Scratch:
    """Allocate scratch space for features of at most `n_free` free codes."""
    width = max(LANES, n_free) + 24
    return Scratch(
        lanes=new_lanes(n_sums, max(LANES, n_sums + 1)),
        groups=np.zeros((n_sums + 1, width)),
        vectors=np.zeros((4, n_sums)),
        keys=np.zeros(width),
        tags=np.zeros((3, width), np.int64),
        nodes=np.zeros(2 ** (max_depth + 2), np.int64),
        random=np.zeros(1, np.uint64),
    )
