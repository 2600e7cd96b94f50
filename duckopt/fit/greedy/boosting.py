"""Gradient boosting with Newton steps: each round fits a tree per score to the gradients."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.dataset import CodedRows, read_rows
from duckopt.fit.greedy.gradient_trees import fitter_for, n_shards, spread
from duckopt.fit.greedy.grower import NodeValues, TreeWriter, sum_nodes
from duckopt.fit.greedy.impurities import limited_loss
from duckopt.fit.greedy.objectives import OBJECTIVES, Objective
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.fit.tuning.folds import holdout_rows
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.statistics import weighted_median
from duckopt.tasks.task import Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import Floats, Indices, Ints
from duckopt_udfs.greedy.layout import COUNT, VALUE, WEIGHT, GrowingTree
from duckopt_udfs.greedy.shards import add_steps

# A leaf needs this much hessian, where a row of average weight has at most about 1.
_LEAST_HESSIAN = 1e-3
# Smaller gains are the noise of single precision.
_LEAST_GAIN = 1e-13
# Gradients are computed for this many scores at a time, which stay in the processor's cache.
_BLOCK = 2**16


class Boosting(NamedTuple):
    """The parameters of boosting itself."""

    n_rounds: int
    rate: float
    l2: float
    subsample: float
    # Of early stopping: the rounds without a gain, and the share of the rows to hold out.
    patience: int | None
    validation_fraction: float


def fit_boosting(
    training: TrainingData, settings: GreedySettings, plan: Boosting, runner: Runner
) -> Model:
    """Boost until the rounds, the patience or the time run out."""
    task = settings.task(training)
    rows = read_rows(training, task, settings, runner)
    objective, n_fitted = OBJECTIVES[settings.criterion](task), len(rows)
    if plan.patience is not None:
        by_class = task.heads[0].is_classification
        rows, n_fitted = _hold_out(rows, plan.validation_fraction, by_class, settings.seed)
    with Runner(runner.n_threads, show_progress=False) as inner:
        unit = training.rows.weight_unit
        facts, parts = _Booster(rows, n_fitted, objective, settings, plan, unit, inner).fit(runner)
    return settings.model(training, rows.features, runner, facts, is_ensemble=True, **parts)


def _hold_out(rows: CodedRows, share: float, by_class: bool, seed: int) -> tuple[CodedRows, int]:
    """The rows with a random share of each class moved to the end, and how many come before."""
    is_held = holdout_rows((rows.targets * by_class).astype(np.int64), share, seed)
    if not is_held.any():
        raise DuckoptError(
            f"validation_fraction {share:g} holds out none of {len(rows):,} rows, "
            "and early_stopping_rounds needs some."
        )
    return rows.take(np.argsort(is_held, kind="stable")), int((~is_held).sum())


class _Booster:
    """Fits one model to the first `n_fitted` rows. The others, if any, say when to stop."""

    def __init__(
        self,
        rows: CodedRows,
        n_fitted: int,
        objective: Objective,
        settings: GreedySettings,
        plan: Boosting,
        weight_unit: float,
        job_runner: Runner,
    ) -> None:
        """`job_runner` shares out the work within a round."""
        self._rows, self._n_fitted, self._objective = rows, n_fitted, objective
        self._plan, self._weight_unit, self._job_runner = plan, weight_unit, job_runner
        self._targets, self._weights = objective.prepare(rows.targets), rows.weights_or_ones()
        self._start = objective.start(self._targets[:n_fitted], self._weights[:n_fitted])
        self._scores = np.repeat(self._start[:, None], len(rows), axis=1)
        self._hessians, self._gradients = np.empty((2, *self._scores.shape), np.float32)
        self._leaves = np.zeros(self._scores.shape, np.uint32)
        self._l2 = plan.l2 / weight_unit / objective.hessian_unit
        term = Term(losses.SQUARED, 0, 2, parameter=self._l2)
        loss = limited_loss(term, 1, settings.min_samples_leaf, _LEAST_HESSIAN)
        growth = settings.growth(len(rows.mappers))._replace(
            min_gain=_LEAST_GAIN, weighs_rows=False
        )
        self._fitter = fitter_for(rows, loss, growth, job_runner)
        self._writer = TreeWriter(rows.mappers, cuts_at_codes=True)
        self._random, self._greatest = np.random.default_rng(settings.seed), np.zeros((0, 2))
        self._everyone = np.arange(len(rows), dtype=np.uint32)
        self._trees: list[Tree] = []
        step = max(_BLOCK // len(self._start), 1024)
        bounds = [*range(0, n_fitted, step), *range(n_fitted, len(rows), step), len(rows)]
        self._blocks = list(map(slice, bounds, bounds[1:]))

    def fit(self, runner: Runner) -> tuple[dict[str, Any], dict[str, Any]]:
        """The facts of the model's summary, and its parts."""
        plan, n_kept = self._plan, 0
        history: list[Floats] = []
        runner.stage("Boosting", plan.n_rounds)
        baseline = float(self._sweep([]).sum())
        while len(history) < plan.n_rounds:
            history += runner.map(self._round, [baseline])
            if not n_kept or plan.patience is None or history[-1][1] < history[n_kept - 1][1]:
                n_kept = len(history)
            elif len(history) - n_kept >= plan.patience:
                break
            if len(history) < plan.n_rounds and runner.is_out_of_time():
                break
        objective = self._objective
        return {
            "objective": float(history[n_kept - 1].sum() / baseline) if baseline > 0 else 0.0,
            "curves": self._curves(np.array(history)),
        }, {
            "heads": (objective.head,),
            "trees": tuple(self._trees[: n_kept * len(self._start)]),
            "base": tuple((objective.centre + objective.unit * self._start).tolist()),
        }

    def _round(self, baseline: float) -> Floats:
        """Add a tree for each score. Returns the new losses."""
        (members, others), steps = self._draw(), []
        for score, leaves in enumerate(self._leaves):
            grid = self._fitter.steps(self._greatest[score])
            derivatives = self._hessians[score], self._gradients[score], grid
            tree = self._fitter.fit(derivatives, members, int(self._random.integers(2**63)), leaves)
            self._fitter.route(tree, others, leaves)
            steps.append(self._plan.rate * self._steps(tree, score, members))
            self._trees.append(self._write(tree, score, steps[-1], members, baseline))
        return self._sweep(steps)

    def _draw(self) -> tuple[Indices, Indices]:
        """The rows of one round, and all the others."""
        if self._plan.subsample == 1:
            return self._everyone[: self._n_fitted], self._everyone[self._n_fitted :]
        is_drawn = np.zeros(len(self._rows), bool)
        chances = self._random.random(self._n_fitted, np.float32)
        is_drawn[: self._n_fitted] = chances < self._plan.subsample
        is_drawn[chances.argmin()] = True
        return self._everyone.compress(is_drawn), self._everyone.compress(~is_drawn)

    def _sweep(self, steps: list[Floats]) -> Floats:
        """Add the last trees to the scores, and compute the derivatives there.

        Returns the loss of the fitted and of the held rows.
        """
        count = n_shards(self._scores.size, self._job_runner)
        groups = np.array_split(np.arange(len(self._blocks)), min(count, len(self._blocks)))

        def work(group: Ints) -> list[tuple[float, Floats]]:
            return list(map(partial(self._sweep_block, steps), (self._blocks[i] for i in group)))

        results = [one for part in spread(self._job_runner, work, groups) for one in part]
        is_held = [block.start >= self._n_fitted for block in self._blocks]
        sums = np.bincount(is_held, [loss for loss, _ in results], 2).astype(np.float64)
        self._greatest = np.max([greatest for _, greatest in results], axis=0)
        if not (np.isfinite(sums).all() and np.isfinite(self._greatest).all()):
            raise DuckoptError("Boosting diverged. Lower learning_rate.")
        return sums

    def _sweep_block(self, steps: list[Floats], block: slice) -> tuple[float, Floats]:
        scores = self._scores[:, block]
        hessians, gradients = self._hessians[:, block], self._gradients[:, block]
        for score, own in enumerate(steps):
            add_steps(own, self._leaves[score, block], scores[score])
        with np.errstate(over="ignore", invalid="ignore"):
            row_losses = self._objective.derivatives(
                scores, self._targets[block], hessians, gradients
            )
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
        gains = tree.sums[:, VALUE] ** 2 / (tree.sums[:, WEIGHT] + self._l2) / (baseline or 1.0)
        scores = steps[:, None] * self._objective.unit
        return self._writer.tree(
            tree, NodeValues(scores, weights * self._weight_unit, -gains), score
        )

    def _curves(self, history: Floats) -> dict[str, tuple[float, ...]]:
        parts = {"train_loss": self._weights[: self._n_fitted]}
        if self._n_fitted < len(self._rows):
            parts["validation_loss"] = self._weights[self._n_fitted :]
        return {
            name: tuple((sums * self._objective.loss_unit / weights.sum()).tolist())
            for (name, weights), sums in zip(parts.items(), history.T, strict=False)
        }
