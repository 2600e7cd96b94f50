"""Gradient boosting with Newton steps: each round fits a tree per score to the loss's slopes."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.dataset import CodedRows
from duckopt.fit.greedy.gradient_trees import fitter_for, n_shards, spread
from duckopt.fit.greedy.grower import Figures, Writer, sum_nodes, weighted_median
from duckopt.fit.greedy.impurities import limited_loss
from duckopt.fit.greedy.objectives import Objective
from duckopt.fit.runner import Runner
from duckopt.model.tree import Tree
from duckopt.tasks.task import Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import Floats, Indices, Ints
from duckopt_udfs.greedy.layout import COUNT, VALUE, WEIGHT, GrowingTree, Growth
from duckopt_udfs.greedy.shards import add_steps

# A leaf needs this much hessian, where a row of average weight has at most about 1.
_LEAST_HESSIAN = 1e-3
# Smaller gains are the noise of single precision.
_LEAST_GAIN = 1e-13
# Slopes are computed for this many scores at a time, which stay in the processor's cache.
_BLOCK = 2**16


@dataclass(frozen=True)
class BoostingSettings:
    """The parameters, resolved against the data. `weight_unit` is that of `Rows`."""

    growth: Growth
    min_rows: int
    n_rounds: int
    rate: float
    l2: float
    subsample: float
    patience: int | None
    seed: int
    weight_unit: float


class Boosted(NamedTuple):
    """The trees and the scores that they add to. `objective` is on all rows."""

    trees: tuple[Tree, ...]
    base: tuple[float, ...]
    objective: float
    curves: dict[str, tuple[float, ...]]


def hold_out(rows: CodedRows, share: float, by_class: bool, seed: int) -> tuple[CodedRows, int]:
    """The rows with a random share of each class moved to the end, and how many come before."""
    order = np.random.default_rng(seed).permutation(len(rows))
    if by_class:
        order = order[np.argsort(rows.targets[order], kind="stable")]
    is_held = np.diff(np.floor(np.arange(len(rows) + 1) * share)) > 0
    if by_class:
        is_held &= np.r_[False, np.diff(rows.targets[order]) == 0]
    if not is_held.any():
        raise DuckoptError(
            f"validation_fraction {share:g} holds out none of {len(rows):,} rows, "
            "and early_stopping_rounds needs some."
        )
    parts = np.sort(order[~is_held]), np.sort(order[is_held])
    return rows.take(np.concatenate(parts)), len(parts[0])


class Booster:
    """Fits one model to the first `n_fitted` rows. The others, if any, say when to stop."""

    def __init__(
        self,
        rows: CodedRows,
        n_fitted: int,
        objective: Objective,
        settings: BoostingSettings,
        job_runner: Runner,
    ) -> None:
        """`crew` shares out the work within a round."""
        self._rows, self._n_fitted, self._objective = rows, n_fitted, objective
        self._settings, self._job_runner = settings, job_runner
        self._targets, self._weights = objective.prepare(rows.targets), rows.weights_or_ones()
        self._start = objective.start(self._targets[:n_fitted], self._weights[:n_fitted])
        self._scores = np.repeat(self._start[:, None], len(rows), axis=1)
        self._hessians, self._gradients = np.empty((2, *self._scores.shape), np.float32)
        self._leaves = np.zeros(self._scores.shape, np.uint32)
        self._l2 = settings.l2 / settings.weight_unit / objective.hessian_unit
        term = Term(losses.SQUARED, 0, 2, parameter=self._l2)
        loss = limited_loss(term, 1, settings.min_rows, _LEAST_HESSIAN)
        growth = settings.growth._replace(min_gain=_LEAST_GAIN, weighs_rows=False)
        self._fitter = fitter_for(rows, loss, growth, job_runner)
        self._writer = Writer(rows.mappers, cuts_at_codes=True)
        self._random, self._greatest = np.random.default_rng(settings.seed), np.zeros((0, 2))
        self._everyone = np.arange(len(rows), dtype=np.uint32)
        self._trees: list[Tree] = []
        step = max(_BLOCK // len(self._start), 1024)
        bounds = [*range(0, n_fitted, step), *range(n_fitted, len(rows), step), len(rows)]
        self._blocks = list(map(slice, bounds, bounds[1:]))

    def fit(self, runner: Runner) -> Boosted:
        """Boost until the rounds, the patience or the runner's time run out."""
        settings, n_kept = self._settings, 0
        history: list[Floats] = []
        runner.stage("Boosting", settings.n_rounds)
        baseline = float(self._sweep([]).sum())
        while len(history) < settings.n_rounds:
            history += runner.map(self._round, [baseline])
            if not n_kept or settings.patience is None or history[-1][1] < history[n_kept - 1][1]:
                n_kept = len(history)
            elif len(history) - n_kept >= settings.patience:
                break
            if len(history) < settings.n_rounds and runner.is_out_of_time():
                break
        objective = self._objective
        return Boosted(
            trees=tuple(self._trees[: n_kept * len(self._start)]),
            base=tuple((objective.centre + objective.unit * self._start).tolist()),
            objective=float(history[n_kept - 1].sum() / baseline) if baseline > 0 else 0.0,
            curves=self._curves(np.array(history)),
        )

    def _round(self, baseline: float) -> Floats:
        """Add a tree for each score. Returns the new losses."""
        (members, others), steps = self._draw(), []
        for score, leaves in enumerate(self._leaves):
            grid = self._fitter.steps(self._greatest[score])
            slopes = self._hessians[score], self._gradients[score], grid
            tree = self._fitter.fit(slopes, members, int(self._random.integers(2**63)), leaves)
            self._fitter.route(tree, others, leaves)
            steps.append(self._settings.rate * self._steps(tree, score, members))
            self._trees.append(self._write(tree, score, steps[-1], members, baseline))
        return self._sweep(steps)

    def _draw(self) -> tuple[Indices, Indices]:
        """The rows of one round, and all the others."""
        if self._settings.subsample == 1:
            return self._everyone[: self._n_fitted], self._everyone[self._n_fitted :]
        is_drawn = np.zeros(len(self._rows), bool)
        chances = self._random.random(self._n_fitted, np.float32)
        is_drawn[: self._n_fitted] = chances < self._settings.subsample
        is_drawn[chances.argmin()] = True
        return self._everyone.compress(is_drawn), self._everyone.compress(~is_drawn)

    def _sweep(self, steps: list[Floats]) -> Floats:
        """Add the last trees to the scores, and compute the slopes there.

        Returns the loss of the fitted and of the held rows.
        """
        count = n_shards(self._scores.size, self._job_runner)
        groups = np.array_split(np.arange(len(self._blocks)), min(count, len(self._blocks)))

        def work(group: Ints) -> list[tuple[float, Floats]]:
            return list(map(partial(self._sweep_block, steps), (self._blocks[i] for i in group)))

        found = [one for part in spread(self._job_runner, work, groups) for one in part]
        is_held = [block.start >= self._n_fitted for block in self._blocks]
        sums = np.bincount(is_held, [loss for loss, _ in found], 2).astype(np.float64)
        self._greatest = np.max([greatest for _, greatest in found], axis=0)
        if not (np.isfinite(sums).all() and np.isfinite(self._greatest).all()):
            raise DuckoptError("Boosting diverged. Lower learning_rate.")
        return sums

    def _sweep_block(self, steps: list[Floats], block: slice) -> tuple[float, Floats]:
        scores = self._scores[:, block]
        hessians, gradients = self._hessians[:, block], self._gradients[:, block]
        for score, own in enumerate(steps):
            add_steps(own, self._leaves[score, block], scores[score])
        with np.errstate(over="ignore", invalid="ignore"):
            row_losses = self._objective.slopes(scores, self._targets[block], hessians, gradients)
            if self._rows.weights is not None:
                weights = self._weights[block].astype(np.float32)
                hessians *= weights
                gradients *= weights
                row_losses *= weights
        steepest = np.maximum(gradients.max(axis=1), -gradients.min(axis=1))
        return float(row_losses.sum()), np.array([hessians.max(axis=1), steepest], np.float64).T

    def _steps(self, tree: GrowingTree, score: int, members: Indices) -> Floats:
        """What each node would add to the score at a learning rate of 1."""
        if not self._objective.takes_medians:
            return self._objective.limit(tree.sums[:, VALUE] / (tree.sums[:, WEIGHT] + self._l2))
        leaves, size = self._leaves[score, members], len(tree.nodes)
        order = members[np.argsort(leaves.astype(np.min_scalar_type(size)), kind="stable")]
        residuals, weights = self._targets[order] - self._scores[score, order], self._weights[order]
        ends, medians = np.cumsum(np.bincount(leaves, minlength=size)), np.zeros(size)
        for leaf in np.flatnonzero(tree.nodes["lower"] == 0):
            span = slice(ends[leaf] - int(tree.sums[leaf, COUNT]), ends[leaf])
            medians[leaf] = weighted_median(residuals[span], weights[span])
        masses = tree.sums[:, WEIGHT]
        sums = sum_nodes(tree.nodes, np.arange(size, dtype=np.uint32), medians * masses)
        return np.asarray(sums / (masses + self._l2))

    def _write(
        self, tree: GrowingTree, score: int, steps: Floats, members: Indices, baseline: float
    ) -> Tree:
        """A node's loss is the change that Newton's method expects from its step."""
        weights = tree.sums[:, COUNT]
        if self._rows.weights is not None:
            weights = sum_nodes(tree.nodes, self._leaves[score, members], self._weights[members])
        falls = tree.sums[:, VALUE] ** 2 / (tree.sums[:, WEIGHT] + self._l2) / (baseline or 1.0)
        scores = steps[:, None] * self._objective.unit
        return self._writer.tree(
            tree, Figures(scores, weights * self._settings.weight_unit, -falls), score
        )

    def _curves(self, history: Floats) -> dict[str, tuple[float, ...]]:
        parts = {"train_loss": self._weights[: self._n_fitted]}
        if self._n_fitted < len(self._rows):
            parts["validation_loss"] = self._weights[self._n_fitted :]
        return {
            name: tuple((sums * self._objective.loss_unit / weights.sum()).tolist())
            for (name, weights), sums in zip(parts.items(), history.T, strict=False)
        }
