"""The arrays of greedy trees, which may be of any depth and grow on every row of a table.

Codes are as in `common.layout`. A row adds its weight to one *slot* (its class, or slot 0), perhaps
a value to sum 1, and its count to the last sum. A *run* is the weight, value and count of some rows
that share a *key*: their code, shifted left, and their slot.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duckopt_udfs.common.layout import (
    Bytes,
    Floats,
    Indices,
    Ints,
    Loss,
    Records,
    Scratch,
    new_scratch,
)

# The columns of a run or of a histogram's bin.
WEIGHT, VALUE, COUNT = 0, 1, 2
# The entries of `GrowingTree.sizes`.
NODES, QUEUED, SIDES = 0, 1, 2
# Added to the side of a free code that no row of the node had.
ABSENT = 2
NO_CODE_BELOW, NO_CODE_ABOVE = -1, 2**32
# A histogram is quicker than sorting while it has at most this many bins per row.
BINS_PER_ROW = 6
RADIX_BITS = 8
BLOCK = 2048

NODE = np.dtype(
    [
        ("lower", np.int64),  # the lower child, which the upper follows; 0 for a leaf
        ("feature", np.int64),  # of the best split, whether or not it has been made
        ("cut", np.int64),
        ("sides", np.int64),  # where its free codes start in `GrowingTree.sides`
        ("low", np.int64),  # the highest ordered code sent down
        ("high", np.int64),  # the lowest sent up
        ("depth", np.int64),
        ("start", np.int64),  # its rows are `GrowerWorkspace.rows[start:stop]`
        ("stop", np.int64),
        ("seed", np.uint64),
        ("gain", np.float64),
        ("upper_is_heavier", np.bool_),
    ],
    align=True,
)


class CodeTable(NamedTuple):
    """Codes by (feature, row), in one of three widths. The other two arrays are empty."""

    narrow: Bytes
    wide: NDArray[np.uint16]
    exact: Indices
    n_free: Ints  # (feature,)
    n_codes: Ints  # (feature,)
    forced: Ints  # (feature,): the side that missing values must take, or -1
    offsets: Ints  # (feature + 1,): where its codes start, among those of all features
    positions: Floats  # (code of any feature,): its value, for drawing thresholds


class Entries(NamedTuple):
    """What each row adds to the sums. All but the weights may be empty."""

    slots: NDArray[np.uint16]
    weights: Floats
    values: Floats
    targets: Floats  # a node in which these are all equal stays a leaf
    counts: Floats = np.zeros(0)  # how many of the table's rows each stands for, if not 1


class GrowthLimits(NamedTuple):
    """How far a tree grows, and which splits it looks at."""

    max_depth: int
    max_leaves: int
    min_rows_to_split: int
    min_gain: float
    max_features: int
    is_random: bool = False  # one random split per feature
    skips_missing: bool = False  # score a feature only on the rows that have it
    weighs_rows: bool = True  # else the heavier child is the one with more rows


class GrowerInputs(NamedTuple):
    """Everything that stays fixed while a tree grows."""

    table: CodeTable
    entries: Entries
    loss: Loss
    growth: GrowthLimits
    features: Ints  # those that may be split
    n_slots: int
    shift: int  # the bits of a key that hold the slot


class GrowingTree(NamedTuple):
    """A tree whose nodes are numbered as they are made, so parents come first."""

    nodes: Records  # of NODE
    sums: Floats  # (node, sum)
    child_sums: Floats  # (node, side, 3): what its best split sends each way
    sides: Bytes
    queue: Ints  # a heap of the leaves that are worth splitting, by gain
    sizes: Ints  # how much of `nodes`, `queue` and `sides` is in use


class Scan(NamedTuple):
    """One feature's runs in one node, by rising key, and the buffers to score them."""

    keys: Indices
    runs: Floats  # (run, 3)
    scratch: Scratch
    total: Floats  # (sum,)
    sides: Bytes  # (2, free code): of the candidate split, and of the best so far
    order: Ints  # (feature,): in which they are tried


class GrowerWorkspace(NamedTuple):
    """One thread's buffers."""

    rows: Indices  # those that the tree grows on, grouped by leaf
    spare: Indices  # (row,)
    row_sides: Bytes  # (BLOCK,): the sides of some rows
    gathered: Entries  # of one node's rows
    histogram: Floats  # (key, 3): all zero between uses
    sorting: NDArray[np.uint64]  # (2, row)
    buckets: Indices
    scan: Scan


def new_growing_tree(n_nodes: int, n_sums: int, n_sides: int) -> GrowingTree:
    """Allocate a tree with no node."""
    return GrowingTree(
        nodes=np.zeros(n_nodes, NODE),
        sums=np.zeros((n_nodes, n_sums)),
        child_sums=np.zeros((n_nodes, 2, 3)),
        sides=np.zeros(n_sides, np.uint8),
        queue=np.zeros(n_nodes, np.int64),
        sizes=np.zeros(3, np.int64),
    )


def new_scan(table: CodeTable, n_sums: int, n_runs: int) -> Scan:
    """Allocate for at most `n_runs` runs."""
    n_free = int(table.n_free.max(initial=0))
    return Scan(
        keys=np.empty(n_runs + 1, np.uint32),
        runs=np.empty((n_runs + 1, 3)),
        scratch=new_scratch(0, n_sums, n_free),
        total=np.zeros(n_sums),
        sides=np.zeros((2, n_free), np.uint8),
        order=np.empty(len(table.n_codes), np.int64),
    )


def new_grower_workspace(inputs: GrowerInputs, n_rows: int) -> GrowerWorkspace:
    """Allocate for trees on at most `n_rows` rows."""
    n_keys = int(inputs.table.n_codes.max(initial=1)) << inputs.shift
    n_runs = min(n_rows, n_keys)
    return GrowerWorkspace(
        rows=np.empty(n_rows, np.uint32),
        spare=np.empty(n_rows + 1, np.uint32),
        row_sides=np.empty(BLOCK, np.uint8),
        gathered=Entries(
            np.zeros(n_rows, np.uint16),
            np.empty(n_rows),
            np.zeros(n_rows),
            np.empty(0),
            np.empty_like(inputs.entries.counts),
        ),
        histogram=np.zeros((min(n_keys, BINS_PER_ROW * n_rows), 3)),
        sorting=np.empty((2, n_runs), np.uint64),
        buckets=np.empty(2**RADIX_BITS, np.uint32),
        scan=new_scan(inputs.table, inputs.loss.coefficients.shape[1], n_runs),
    )
