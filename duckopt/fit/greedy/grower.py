"""Growing a tree with the greedy kernels, and turning it into a model's tree."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.fit.bin_mapper import Observed
from duckopt.fit.greedy.bins import Bins
from duckopt.model.splits import Split, Surrogate
from duckopt.model.tree import Node, Tree
from duckopt_udfs.common.layout import NO_FEATURE, Bytes, Floats, Indices, Ints, Records
from duckopt_udfs.greedy.grower import grow
from duckopt_udfs.greedy.layout import (
    ABSENT,
    NO_CODE_ABOVE,
    NODES,
    SIDES,
    CodeTable,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
    new_growing_tree,
)
from duckopt_udfs.greedy.nodes import add_up, preorder, route

ALL_SPLITS = 2**62
_FIRST_NODES = 2**11
_NO_SIDES = np.zeros(0, np.uint8)
_NEVER = np.zeros(1, np.int64)


def allocate_tree(inputs: GrowerInputs) -> GrowingTree:
    """Room for a tree's first nodes."""
    n_nodes = min(_FIRST_NODES, 2 << min(inputs.growth.max_depth, 30))
    n_sides = n_nodes + 4 * inputs.table.n_free.max(initial=0)
    return new_growing_tree(n_nodes, inputs.loss.coefficients.shape[1], n_sides)


def start_tree(
    inputs: GrowerInputs, workspace: GrowerWorkspace, rows: Indices, seed: int
) -> GrowingTree:
    """A tree that is ready to grow on some rows."""
    workspace.rows[: len(rows)] = rows
    tree = allocate_tree(inputs)
    tree.nodes["stop"][0], tree.nodes["seed"][0] = len(rows), seed
    return tree


def extend(
    inputs: GrowerInputs,
    workspace: GrowerWorkspace,
    tree: GrowingTree,
    halt: Ints = _NEVER,
    n_splits: int = ALL_SPLITS,
    row_sides: Bytes = _NO_SIDES,
) -> GrowingTree:
    """Grow a tree, moving it to larger arrays as it needs them. See `grow`."""
    while grow(inputs, workspace, tree, n_splits, row_sides, halt):
        tree = enlarged(tree)
    return tree


def enlarged(tree: GrowingTree) -> GrowingTree:
    """A copy with more room for sides, and for nodes if it has none for another split."""
    n_nodes = len(tree.nodes) * (2 if tree.sizes[NODES] + 2 > len(tree.nodes) else 1)
    larger = new_growing_tree(n_nodes, tree.sums.shape[1], 2 * len(tree.sides))
    for name, old in tree._asdict().items():
        getattr(larger, name)[: len(old)] = old
    return larger


def trimmed(tree: GrowingTree) -> GrowingTree:
    """A finished tree without its unused room."""
    count = tree.sizes[NODES]
    return tree._replace(
        nodes=tree.nodes[:count], sums=tree.sums[:count], sides=tree.sides[: tree.sizes[SIDES]]
    )


def find_leaves(
    table: CodeTable, tree: GrowingTree, rows: Indices, swap: tuple[int, Indices] | None = None
) -> Indices:
    """The leaves of some rows. `swap` is a feature to read from other rows, and those."""
    leaves = np.empty(len(rows), np.uint32)
    route(table, tree, rows, swap or (NO_FEATURE, rows), leaves)
    return leaves


def spanned_leaves(nodes: Records) -> Indices:
    """The leaf of each of `GrowerWorkspace.rows`, for a tree that `grow` made."""
    leaves = np.flatnonzero(nodes["lower"] == 0)
    leaves = leaves[np.argsort(nodes["start"][leaves])]
    return np.repeat(leaves.astype(np.uint32), (nodes["stop"] - nodes["start"])[leaves])


def sum_nodes(nodes: Records, leaves: Indices, values: Floats) -> Floats:
    """Per node, the sum of the values of its rows, given their leaves."""
    sums = np.bincount(leaves, values, len(nodes)).astype(np.float64, copy=False)
    add_up(nodes, sums)
    return sums


def node_spans(nodes: Records, leaves: Indices) -> tuple[Ints, list[slice]]:
    """An order of some rows in which each node's are adjacent, and each node's slice of it."""
    size = len(nodes)
    visits, ranks = np.empty(size, np.int64), np.empty(size, np.min_scalar_type(size))
    preorder(nodes, np.zeros(size, np.uint8), np.empty(size + 1, np.int64), visits)
    ranks[visits], counts = np.arange(size), np.bincount(leaves, minlength=size)
    starts = (np.cumsum(counts[visits]) - counts[visits])[ranks]
    add_up(nodes, totals := counts.astype(np.float64))
    spans = map(slice, starts.tolist(), (starts + totals.astype(np.int64)).tolist())
    return np.argsort(ranks[leaves], kind="stable"), list(spans)


class NodeValues(NamedTuple):
    """What a model keeps of each node. See `Node`."""

    scores: Floats  # (node, score)
    weights: Floats
    losses: Floats
    choices: Ints | None = None


class TreeWriter:
    """Puts grown trees in the user's terms. Equal splits share one object."""

    def __init__(self, mappers: Sequence[Bins], *, cuts_at_codes: bool) -> None:
        """With `cuts_at_codes`, thresholds divide all rows as the kernels do, and not only the
        rows of their own node, in whose gap they otherwise lie halfway."""
        self._mappers, self._cuts_at_codes = mappers, cuts_at_codes
        self._n_free = np.array([mapper.n_free for mapper in mappers], np.int64)
        self._split = lru_cache(maxsize=2**18)(self._translate)

    def splits(self, tree: GrowingTree, records: Records) -> list[tuple[Split, bool]]:
        """Some nodes' splits, each with whether its children are the other way round."""
        low, high, starts = records["low"], records["high"], records["sides"]
        if self._cuts_at_codes:
            has_gap = (low >= 0) & (high < NO_CODE_ABOVE)
            low = np.where(has_gap, records["cut"], low)
            high = np.where(has_gap, records["cut"] + 1, high)
        pool, stops = tree.sides.tobytes(), starts + self._n_free[records["feature"]]
        sides = map(pool.__getitem__, map(slice, starts.tolist(), stops.tolist()))
        columns = (records["feature"], low, high, records["upper_is_heavier"])
        return list(map(self._split, sides, *(column.tolist() for column in columns)))

    def tree(
        self,
        tree: GrowingTree,
        values: NodeValues,
        offset: int = 0,
        surrogates: Mapping[int, tuple[Surrogate, ...]] | None = None,
    ) -> Tree:
        """The nodes that the root reaches, in preorder."""
        nodes, size = tree.nodes, len(tree.nodes)
        internal = np.flatnonzero(nodes["lower"])
        translated = self.splits(tree, nodes[internal])
        splits, is_swapped = np.full(size, None, object), np.zeros(size, np.uint8)
        splits[internal] = np.fromiter((split for split, _ in translated), object, len(translated))
        is_swapped[internal] = [swapped for _, swapped in translated]
        for node, own in (surrogates or {}).items():
            if splits[node] is not None:
                splits[node] = replace(splits[node], surrogates=own)
        order, places = np.empty(size, np.int64), np.zeros(size, np.int64)
        order = order[: preorder(nodes, is_swapped, np.empty(size + 1, np.int64), order)]
        places[order] = np.arange(len(order))
        uppers = np.zeros(size, np.int64)
        uppers[internal] = places[nodes["lower"][internal] + 1 - is_swapped[internal]]
        counts = tree.sums[:, -1].astype(np.int64)
        fields = [one[order].tolist() for one in (splits, uppers, counts, *values[1:3])]
        fields.append(zip(*values.scores[order].T.tolist(), strict=True))
        if values.choices is not None:
            fields.append(zip(values.choices[order].tolist()))
        return Tree(tuple(map(Node, *fields)), offset)

    def skeleton(self, tree: GrowingTree) -> tuple[Tree, dict[int, int]]:
        """The splits alone, and the id of each of the grown tree's nodes."""
        zeros = np.zeros(len(tree.nodes))
        written = self.tree(tree, NodeValues(zeros[:, None], zeros, zeros, np.arange(len(zeros))))
        return written, {node.choices[0]: index for index, node in enumerate(written.nodes)}

    def _translate(
        self, marks: bytes, feature: int, low: int, high: int, upper_is_heavier: bool
    ) -> tuple[Split, bool]:
        sides = np.frombuffer(marks, np.uint8)
        seen = (sides < ABSENT).astype(np.float64)
        return self._mappers[feature].split(
            Observed(sides & np.uint8(1), seen, low, high, upper_is_heavier)
        )
