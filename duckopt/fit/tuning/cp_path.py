"""Validation loss as a step function of cp, from weakest-link pruning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.fit.finalize.pruning import collapse_points
from duckopt.fit.finalize.shrinkage import shrink
from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.leaf_models import fit_moments
from duckopt.fit.tuning.folds import Fold
from duckopt.pushdown.cells import CellTable
from duckopt.tasks.task import COUNT, WEIGHT
from duckopt_udfs.common.layout import Flags, Floats, Ints, Problem


class Curve(NamedTuple):
    """Interval i holds for cp from `steps[i - 1]` up to `steps[i]`; the last, for any larger."""

    steps: Floats
    # (interval, shrinkage, part): per unit of weight, in each independent part of the held rows.
    losses: Floats
    # (interval,): the complexity of the pruned trees.
    sizes: Floats

    @property
    def starts(self) -> Floats:
        """The least cp of each interval."""
        return np.asarray(np.r_[0.0, self.steps])

    def interval(self, cps: Floats | float) -> Ints:
        """The interval of each cp."""
        return np.asarray(np.searchsorted(self.steps, cps, "right"))

    def gain(self) -> float:
        """The share of a single leaf's validation loss that the best tree saves."""
        means = self.losses.mean(axis=2)
        single = means[-1].min()
        return float(min((single - means.min()) / abs(single), 1)) if single else 0.0


class FoldProblem(NamedTuple):
    """A fold, and the cells that its trees are searched on: the real ones or the teacher's."""

    fold: Fold
    searched: Encoding
    # The share of each of those cells. The real cells are the first of them.
    shares: Floats


def _node_sums(table: CellTable, tree: CandidateTree, leaves: Ints, shares: Floats) -> Floats:
    sums, lowers = table.sum_by(leaves, len(tree.ids), shares), tree.lower_children()
    for node in np.flatnonzero(tree.is_split)[::-1].tolist():
        sums[node] = sums[lowers[node]] + sums[lowers[node] + 1]
    return sums


class _ConstantLeaves:
    """A tree's nodes as leaves that are fitted to the real rows of a fold."""

    def __init__(
        self, encoding: Encoding, fold: Fold, tree: CandidateTree, leaves: Ints, shrinkages: Floats
    ) -> None:
        self._task, self._parents = encoding.task, np.searchsorted(tree.ids, tree.ids // 2)
        self._fitted = fitted = _node_sums(encoding.table, tree, leaves, fold.fit)
        self.parts = np.array([_node_sums(encoding.table, tree, leaves, one) for one in fold.parts])
        read = np.arange(len(fitted))
        for node in np.flatnonzero(fitted[:, WEIGHT] <= 0):
            read[node] = read[self._parents[node]]
        weights = fitted[read][:, [WEIGHT]]
        # (shrinkage, node, sum)
        self._shrunk = shrink(fitted[read] / weights, self._parents, fitted[:, COUNT], shrinkages)
        self._shrunk *= weights

    def held_out_losses(self, criterion: str) -> Floats:
        """(node, shrinkage, part)."""
        fitted, held = np.broadcast_arrays(self._shrunk[:, None], self.parts)
        flat = (one.reshape(-1, held.shape[-1]) for one in (fitted, held))
        losses = self._task.held_out_loss(next(flat), next(flat), criterion)
        return losses.reshape(held.shape[:-1]).transpose(2, 0, 1)

    def rankings(self, ends: Flags, criterion: str) -> list[list[float | None]]:
        """(shrinkage, part): the ranking loss of the tree whose leaves are `ends`."""
        rank = self._task.held_out_ranking
        return [[rank(one[ends], p[ends], criterion) for p in self.parts] for one in self._shrunk]


class _LinearLeaves(_ConstantLeaves):
    """The same with a formula in each node, which has to be scored cell by cell."""

    def __init__(self, encoding: Encoding, fold: Fold, tree: CandidateTree, leaves: Ints) -> None:
        super().__init__(encoding, fold, tree, leaves, np.zeros(1))
        self._models, self._fold, parents = encoding.leaf_models, fold, self._parents
        moments = self._models.moments(leaves, len(parents), fold.fit)
        for node in range(len(parents) - 1, 0, -1):
            moments[parents[node]] += moments[node]
        self._formulas, self._penalties = fit_moments(self._task, moments)
        # Per step up from the leaves, the cells that can take it and the nodes that they reach.
        self._steps = [(np.arange(len(leaves)), leaves)]
        while (nodes := self._steps[-1][1]).any():
            self._steps.append((self._steps[-1][0][nodes > 0], parents[nodes[nodes > 0]]))

    def _add_up(self, criterion: str, shares: Sequence[Floats], sums: Floats) -> Floats:
        losses = np.array([self._task.omitted_loss(one) for one in sums])
        for cells, nodes in self._steps:
            costs = self._models.costs(self._formulas, cells, nodes, criterion)
            for own, share in zip(losses, shares, strict=True):
                own += np.bincount(nodes, costs * share[cells], len(own))
        return losses

    def losses(self) -> Floats:
        """(node,): on the fitting rows."""
        fitted = self._add_up(self._task.criterion, [self._fold.fit], self._fitted[None])
        return np.asarray(fitted[0] + self._penalties)

    def held_out_losses(self, criterion: str) -> Floats:
        return self._add_up(criterion, self._fold.parts, self.parts).T[:, None]

    def rankings(self, ends: Flags, criterion: str) -> list[list[float | None]]:
        table, places = self._models.table, np.zeros(len(self._fold.fit), np.int64)
        for cells, nodes in self._steps:
            places[cells[ends[nodes]]] = nodes[ends[nodes]]
        shares, own = self._models.class_shares(self._formulas, places), np.arange(len(places))
        parts = [table.sum_by(own, len(own), part) for part in self._fold.parts]
        return [[self._task.held_out_ranking(shares, part, criterion) for part in parts]]


def validation_curve(
    encoding: Encoding,
    on: FoldProblem,
    problem: Problem,
    tree: CandidateTree,
    criterion: str,
    shrinkages: Floats,
) -> Curve:
    """The curve of a fold's tree. It is pruned on the searched cells, and scored on real ones."""
    task, lowers, splits = encoding.task, tree.lower_children(), np.flatnonzero(tree.is_split)
    leaves = np.zeros(len(on.shares), np.int64)
    if len(splits):
        leaves = tree.generalised(problem.cells).leaves_of(on.searched.cells)
    sums = _node_sums(on.searched.table, tree, leaves, on.shares)

    def decreases(values: Floats) -> Floats:
        gains = np.zeros_like(values)
        gains[splits] = values[splits] - values[lowers[splits]] - values[lowers[splits] + 1]
        return gains

    nodes: _ConstantLeaves
    if task.linear:
        nodes = _LinearLeaves(encoding, on.fold, tree, leaves)
        gains = decreases(nodes.losses())
    else:
        nodes = _ConstantLeaves(encoding, on.fold, tree, leaves[: len(on.fold.fit)], shrinkages)
        gains = decreases(task.losses(sums))
    gains /= max(task.baseline(sums[0]), 1e-300)
    gains[np.isin(tree.ids, np.flatnonzero(problem.rules.fixed["feature"] >= 0))] = np.inf
    points = collapse_points(np.c_[lowers, lowers + 1], gains, tree.complexities)
    if problem.rules.root_feature >= 0 and len(splits):
        points[0] = np.inf
    steps = np.unique(points[(points > 0) & (points < np.inf)])
    # (interval, node): whether the node is a split there.
    is_kept = points > np.r_[0.0, steps][:, None]
    if task.held_out_ranking(sums[:1], nodes.parts[0, :1], criterion) is None:
        held = nodes.held_out_losses(criterion)
        losses = held[0] - np.tensordot(is_kept, decreases(held), 1)
        losses /= nodes.parts[:, 0, WEIGHT].mean()
    else:
        is_reached = np.ones_like(is_kept)
        is_reached[:, lowers[splits]] = is_reached[:, lowers[splits] + 1] = is_kept[:, splits]
        losses = np.array(
            [nodes.rankings(ends, criterion) for ends in is_reached & ~is_kept], float
        )
    return Curve(steps, losses, is_kept @ tree.complexities)


def average(folds: Sequence[Sequence[Curve]]) -> Curve:
    """The mean over each fold's trees, with the parts of all folds side by side."""
    every = [curve for curves in folds for curve in curves]
    steps = np.unique(np.concatenate([curve.steps for curve in every]))
    starts = np.r_[0.0, steps]
    losses = [np.mean([one.losses[one.interval(starts)] for one in own], axis=0) for own in folds]
    sizes = np.mean([curve.sizes[curve.interval(starts)] for curve in every], axis=0)
    return Curve(steps, np.concatenate(losses, axis=2), sizes)
