"""Validation loss as a step function of cp, from weakest-link pruning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.fit.finalize.pruning import collapse_points
from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.leaf_models import LeafModels, fit_moments
from duckopt.fit.tuning.folds import Fold
from duckopt.tasks.task import Task
from duckopt_udfs.common.layout import Flags, Floats, Ints, Problem


class Curve(NamedTuple):
    """`losses[i]` holds for cp from `steps[i - 1]` up to `steps[i]`; the last, for any larger."""

    steps: Floats
    # (interval, part): per unit of weight, in each independent part of the validation rows.
    losses: Floats

    def at(self, cps: Floats) -> Floats:
        """(cp, part)."""
        return self.losses[np.searchsorted(self.steps, cps, "right")]


class _ConstantLeaves:
    """A draft's nodes as leaves, given their sums on a fold's fitting rows and on each part."""

    def __init__(self, task: Task, sums: Floats, criterion: str) -> None:
        self._task, self._fitted, self._parts, self._criterion = task, sums[0], sums[1:], criterion

    def losses(self) -> Floats:
        """(node,): on the fitting rows."""
        return self._task.losses(self._fitted)

    def held_out_losses(self) -> Floats:
        """(node, part)."""
        loss = self._task.held_out_loss
        return np.stack([loss(self._fitted, part, self._criterion) for part in self._parts], axis=1)

    def rankings(self, ends: Flags) -> list[float | None]:
        """Per part, the loss of the tree whose leaves are `ends`, by a ranking criterion."""
        rank = self._task.held_out_ranking
        return [rank(self._fitted[ends], part[ends], self._criterion) for part in self._parts]


class _LinearLeaves(_ConstantLeaves):
    """The same with a formula in each node, which has to be judged cell by cell."""

    def fit(
        self, models: LeafModels, candidate: CandidateTree, leaves: Ints, fold: Fold
    ) -> "_LinearLeaves":
        """Fit every node, given the position of each cell's leaf."""
        self._models, self._fold = models, fold
        parents = np.searchsorted(candidate.ids, candidate.ids // 2)
        moments = models.moments(leaves, len(parents), fold.fit)
        for node in range(len(parents) - 1, 0, -1):
            moments[parents[node]] += moments[node]
        self._formulas, self._penalties = fit_moments(self._task, moments)
        # Per step up from the leaves, the cells that can take it and the nodes that they reach.
        self._steps = [(np.arange(len(leaves)), leaves)]
        while (nodes := self._steps[-1][1]).any():
            self._steps.append((self._steps[-1][0][nodes > 0], parents[nodes[nodes > 0]]))
        return self

    def _add_up(self, criterion: str, shares: Sequence[Floats], sums: Floats) -> Floats:
        losses = np.array([self._task.omitted_loss(one) for one in sums])
        for cells, nodes in self._steps:
            costs = self._models.costs(self._formulas, cells, nodes, criterion)
            for own, share in zip(losses, shares, strict=True):
                own += np.bincount(nodes, costs * share[cells], len(own))
        return losses

    def losses(self) -> Floats:
        fitted = self._add_up(self._task.criterion, [self._fold.fit], self._fitted[None])
        return np.asarray(fitted[0] + self._penalties)

    def held_out_losses(self) -> Floats:
        return self._add_up(self._criterion, self._fold.parts, self._parts).T

    def rankings(self, ends: Flags) -> list[float | None]:
        table, places = self._models.table, np.zeros(len(self._fold.fit), np.int64)
        for cells, nodes in self._steps:
            places[cells[ends[nodes]]] = nodes[ends[nodes]]
        shares, own = self._models.class_shares(self._formulas, places), np.arange(len(places))
        return [
            self._task.held_out_ranking(shares, table.sum_by(own, len(own), part), self._criterion)
            for part in self._fold.parts
        ]


def validation_curve(
    encoding: Encoding, problem: Problem, fold: Fold, candidate: CandidateTree, criterion: str
) -> Curve:
    """The curve of one tree that was fitted on a fold."""
    table, task, size = encoding.table, encoding.task, len(candidate.ids)
    lowers, splits = candidate.lower_children(), np.flatnonzero(candidate.is_split)
    leaves = np.zeros(len(table), np.int64)
    if size > 1:
        leaves = candidate.generalised(problem.cells).leaves_of(encoding.cells)
    sums = np.stack(
        [table.sum_by(leaves, size, share) for share in (fold.fit, *fold.parts)], axis=1
    )
    for node in splits[::-1].tolist():
        sums[node] = sums[lowers[node]] + sums[lowers[node] + 1]
    fitted, parts = sums[:, 0], sums[:, 1:].swapaxes(0, 1)

    def fall(values: Floats) -> Floats:
        gains = np.zeros_like(values)
        gains[splits] = values[splits] - values[lowers[splits]] - values[lowers[splits] + 1]
        return gains

    judge = _ConstantLeaves(task, sums.swapaxes(0, 1), criterion)
    if task.linear:
        judge = _LinearLeaves(task, sums.swapaxes(0, 1), criterion).fit(
            encoding.leaf_models, candidate, leaves, fold
        )
    gains = fall(judge.losses()) / max(task.baseline(fitted[0]), 1e-300)
    points = collapse_points(np.c_[lowers, lowers + 1], gains, candidate.complexities)
    if problem.rules.root_feature >= 0 and size > 1:
        points[0] = np.inf
    steps = np.unique(points[(points > 0) & (points < np.inf)])
    # (interval, node): whether the node is a split there.
    is_kept = points > np.r_[0.0, steps][:, None]
    if task.held_out_ranking(fitted[:1], parts[0, :1], criterion) is None:
        held = judge.held_out_losses()
        return Curve(steps, (held[0] - is_kept @ fall(held)) * len(parts) / parts[:, 0, -2].sum())
    is_reached = np.ones_like(is_kept)
    is_reached[:, lowers[splits]] = is_reached[:, lowers[splits] + 1] = is_kept[:, splits]
    return Curve(steps, np.array(list(map(judge.rankings, is_reached & ~is_kept)), float))


def average(folds: Sequence[Sequence[Curve]]) -> Curve:
    """The mean over each fold's trees, with the parts of all folds side by side."""
    steps = np.unique(np.concatenate([curve.steps for curves in folds for curve in curves]))
    starts = np.r_[0.0, steps]
    means = [np.mean([curve.at(starts) for curve in curves], axis=0) for curves in folds]
    return Curve(steps, np.hstack(means))


class Choice(NamedTuple):
    """A cp, with its validation loss and that figure's standard error."""

    cp: float
    loss: float
    error: float


def evaluate(curve: Curve, cp: float) -> Choice:
    """The validation loss at one cp."""
    parts = curve.at(np.array([cp]))[0]
    error = parts.std(ddof=1) / np.sqrt(len(parts)) if len(parts) > 1 else 0.0
    return Choice(cp, float(parts.mean()), float(error))


def choose_cp(curve: Curve, se_tolerance: float) -> Choice:
    """The middle of the best interval, or the largest cp within the tolerance of the best."""
    means = curve.losses.mean(axis=1)
    starts = np.r_[0.0, curve.steps]
    # At a cp of 1, no split can pay.
    ends = np.r_[curve.steps, max(1.0, 2 * starts[-1])]
    noise = 1e-9 * np.abs(means).max()
    is_best = means <= means.min() + noise
    first = last = int(np.flatnonzero(is_best)[-1])
    while first and is_best[first - 1]:
        first -= 1
    best = evaluate(curve, float(starts[first] + ends[last]) / 2)
    within = int(np.flatnonzero(means <= best.loss + noise + se_tolerance * best.error)[-1])
    return best if within <= last else evaluate(curve, float(starts[within] + ends[within]) / 2)
