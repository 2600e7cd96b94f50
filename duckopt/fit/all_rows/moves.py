"""The best split of a node, from histograms of its rows, and the tree that such moves give.

A node move keeps both subtrees. Its input is a histogram per leaf, of all the node's rows that
would reach the leaf if they were sent its way. A stump is the case of one leaf on each side.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from duckopt.fit.all_rows.objective import LeafOrder, Objective
from duckopt.fit.bin_mapper import BinMapper, Observed
from duckopt.fit.finalize.node_statistics import SummedTree
from duckopt.model.splits import Split
from duckopt.model.tree import Node, Tree, assemble
from duckopt.tasks.task import COUNT, WEIGHT
from duckopt_udfs.common.layout import TINY, Flags, Floats, Ints
from duckopt_udfs.greedy.layout import NO_CODE_ABOVE
from duckopt_udfs.search.split_selection import MAX_LEVELS_ENUMERATED

# Beside ordered codes, each subset of the free codes is a scan of its own.
_MAX_CODES_ENUMERATED = 3


class Move(NamedTuple):
    """A new split for a node, above its old subtrees or, for a stump, above two new leaves."""

    split: Split
    # Whether the leaves that were scored as the lower ones belong on the split's upper side.
    is_swapped: bool
    is_stump: bool
    # (leaf, sum), the lower leaves first, and the total of their costs.
    sums: Floats
    cost: float
    # What a cut inside one of the neighbouring bins stands to gain.
    gain_bound: float = 0.0


class _Cuts(NamedTuple):
    """A feature's candidates: each subset of the `free` codes, with each prefix of `ordered`."""

    free: Ints
    # (subset, free code): whether it goes to the lower side.
    subsets: Flags
    ordered: Ints

    def lower_sums(self, histogram: Floats) -> Floats:
        """(candidate, leaf, sum), from (code, leaf, sum)."""
        prefixes = np.zeros((len(self.ordered) + 1, *histogram.shape[1:]))
        np.cumsum(histogram[self.ordered], axis=0, out=prefixes[1:])
        if not len(self.free):
            return prefixes
        free = np.tensordot(self.subsets, histogram[self.free], 1)
        return np.asarray((free[:, None] + prefixes).reshape(-1, *histogram.shape[1:]))

    def lower_codes(self, candidate: int) -> Ints:
        subset, length = divmod(candidate, len(self.ordered) + 1)
        return np.concatenate([self.free[self.subsets[subset]], self.ordered[:length]])


class SplitFinder:
    """Scores the splits of one tree's nodes. Histograms are keyed by position in `mappers`."""

    def __init__(
        self,
        objective: Objective,
        mappers: Sequence[BinMapper],
        summed: SummedTree,
        median_codes: Sequence[int] = (),
    ) -> None:
        """With `median_codes`, one per mapper, splits keep to the monotonic constraints."""
        self._objective, self._mappers, self._summed = objective, mappers, summed
        self._median_codes = median_codes
        self._order = LeafOrder(objective, summed) if median_codes else None

    def stump(self, node: int, histograms: Mapping[int, Floats]) -> tuple[Move, dict[int, float]]:
        """The best split into two leaves, and each feature's least cost, from (code, sum)."""
        both = {place: np.stack([one, one], axis=1) for place, one in histograms.items()}
        return self._best(node, np.array([node, node]), 1, both)

    def node_move(self, node: int, leaves: Ints, histograms: Mapping[int, Floats]) -> Move:
        """The best split above a node's subtrees, from (code, leaf, sum) for their `leaves`."""
        n_lower = int(np.searchsorted(leaves, self._summed.tree.nodes[node].upper))
        return self._best(node, leaves, n_lower, histograms)[0]

    def _best(
        self, node: int, leaves: Ints, n_lower: int, histograms: Mapping[int, Floats]
    ) -> tuple[Move, dict[int, float]]:
        is_stump, cuts, parts = bool(leaves[0] == node), {}, []
        for place, histogram in histograms.items():
            cuts[place] = self._cuts(self._mappers[place], histogram, leaves, n_lower)
            parts.append(sums := cuts[place].lower_sums(histogram))
            sums[:, n_lower:] = histogram[:, n_lower:].sum(axis=0) - sums[:, n_lower:]
        sums, sizes = np.concatenate(parts), list(map(len, parts))
        starts, costs = np.cumsum([0, *sizes[:-1]]), self._objective.costs(sums).sum(axis=1)
        if self._order:
            predictions = self._objective.predictions(sums)
            is_allowed = self._order.allows(node, leaves, predictions)
            if is_stump:
                signs = np.repeat([self._mappers[place].rule.direction for place in cuts], sizes)
                is_allowed &= signs * (predictions[:, 1] - predictions[:, 0]) >= 0
            costs[~is_allowed] = np.inf
        best = int(costs.argmin())
        if self._order and costs[best] < np.inf:
            self._order.reserve(leaves, predictions[best])
        part = int(np.searchsorted(starts, best, "right")) - 1
        place, weights = list(cuts)[part], sums[best, :, WEIGHT]
        mapper, lower_codes = self._mappers[place], cuts[place].lower_codes(best - starts[part])
        unseen_upper = bool(weights[n_lower:].sum() > weights[:n_lower].sum())
        if self._order:
            # Unseen values follow the median: each node's heavier child could break the order.
            median = self._median_codes[place]
            is_free = median < mapper.n_free
            unseen_upper = median not in lower_codes if is_free else bool(all(lower_codes < median))
        counts = histograms[place][:, :n_lower, COUNT].sum(axis=1)
        split, is_swapped = split_of(mapper, counts, lower_codes, unseen_upper)
        least = dict(zip(cuts, np.minimum.reduceat(costs, starts).tolist(), strict=True))
        near = slice(max(best - 2, starts[part]), min(best + 3, starts[part] + sizes[part]))
        gain_bound = _gain_bound(sums[near, :n_lower, WEIGHT].sum(axis=1), costs[near])
        move = Move(split, is_swapped, is_stump, sums[best].copy(), float(costs[best]), gain_bound)
        return move, least

    def _cuts(self, mapper: BinMapper, histogram: Floats, leaves: Ints, n_lower: int) -> _Cuts:
        seen = np.flatnonzero(histogram[:, :n_lower, COUNT].any(axis=1))
        free, ordered = seen[seen < mapper.n_free], seen[seen >= mapper.n_free]
        if len(free) <= (_MAX_CODES_ENUMERATED if len(ordered) else MAX_LEVELS_ENUMERATED):
            return _Cuts(free, _all_subsets(len(free)), ordered)
        free = free[np.argsort(self._keys(histogram[free], leaves, n_lower), kind="stable")]
        if not len(ordered):
            return _Cuts(ordered, _all_subsets(0), free)
        prefixes = np.tri(len(free), dtype=bool)
        return _Cuts(free, np.concatenate([prefixes, ~prefixes]), ordered)

    def _keys(self, histogram: Floats, leaves: Ints, n_lower: int) -> Floats:
        """An order of unordered codes, of which some prefix is a good lower side."""
        sums = histogram[:, :n_lower].sum(axis=1)
        weights = np.maximum(sums[:, [WEIGHT]], TINY)
        if leaves[0] != leaves[1]:
            gradients = self._objective.gradients(self._summed.sums[leaves])
            gradients[n_lower:] *= -1
            return np.asarray(np.tensordot(histogram, gradients, 2) / weights[:, 0])
        if self._objective.ratio is not None:
            return self._objective.predictions(sums)
        # The first principal component of the codes' means (Coppersmith, Hong and Hosking).
        offsets = sums[:, :WEIGHT] / weights - sums[:, :WEIGHT].sum(axis=0) / weights.sum()
        return np.asarray(offsets @ np.linalg.eigh((offsets * weights).T @ offsets)[1][:, -1])


def split_of(
    mapper: BinMapper, counts: Floats | Ints, lower_codes: Ints, unseen_upper: bool
) -> tuple[Split, bool]:
    """The split that parts some codes from the others, and whether they are its upper side."""
    sides = np.ones(len(counts), np.uint8)
    sides[lower_codes] = 0
    ordered = mapper.n_free + np.flatnonzero(counts[mapper.n_free :])
    low = int(ordered[sides[ordered] == 0].max(initial=-1))
    high = int(ordered[sides[ordered] == 1].min(initial=NO_CODE_ABOVE))
    return mapper.split(Observed(sides, counts.astype(np.float64), low, high, unseen_upper))


def _gain_bound(weights: Floats, costs: Floats) -> float:
    """How far a convex loss can fall below its middle one of five edges, at these `weights`."""
    if len(costs) < 5 or costs.max() >= costs.min() + 1 or not (np.diff(weights) > 0).all():
        return 0.0
    slopes, gain_bounds = np.diff(costs) / np.diff(weights), [0.0]
    for left in (1, 2):
        # Within a bin, the loss lies above the lines through the bins on either side.
        falling, own, rising = slopes[left - 1 : left + 2]
        if falling < 0 < rising and falling <= own <= rising:
            width = (weights[left + 1] - weights[left]) * (rising - own) / (rising - falling)
            gain_bounds.append(costs[2] - costs[left] - falling * width)
    return float(max(gain_bounds))


@cache
def _all_subsets(size: int) -> Flags:
    return np.asarray(np.arange(2**size)[:, None] >> np.arange(size) & 1, bool)


def apply_moves(summed: SummedTree, moves: Mapping[int, Move]) -> SummedTree:
    """The tree after some moves. Its sums are exact unless one move lies below another."""
    tree, by_node = summed.tree, summed.sums.copy()
    leaves, ends, rows = np.array(tree.leaves()), tree.ends(), []
    for node, move in moves.items():
        if not move.is_stump:
            by_node[leaves[(node < leaves) & (leaves < ends[node])]] = move.sums

    def visit(key: int | Floats) -> tuple[Node, tuple[int | Floats, int | Floats]]:
        rows.append(by_node[key] if isinstance(key, int) else key)
        if not isinstance(key, int):
            return Node(), (0, 0)
        if (move := moves.get(key)) is None:
            return Node(tree.nodes[key].split), tree.children(key)
        lower, upper = move.sums if move.is_stump else tree.children(key)
        return Node(move.split), (upper, lower) if move.is_swapped else (lower, upper)

    root: int | Floats = 0
    moved = Tree(assemble(root, visit))
    return SummedTree(moved, moved.add_up(np.array(rows)))


def graft(summed: SummedTree, subtrees: Mapping[int, tuple[SummedTree, int]]) -> SummedTree:
    """The tree with some nodes replaced, each by a node of another tree and all below that."""
    rows = []

    def visit(key: tuple[SummedTree, int]) -> tuple[Node, tuple[Any, Any]]:
        source, node = subtrees.get(key[1], key) if key[0] is summed else key
        rows.append(source.sums[node])
        lower, upper = source.tree.children(node)
        return source.tree.nodes[node], ((source, lower), (source, upper))

    return SummedTree(Tree(assemble((summed, 0), visit)), np.array(rows))
