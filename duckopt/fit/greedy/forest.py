"""Bagging: trees on bootstrap weights, with out-of-bag scores and importances."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.cart import CartGrower, GrownTree, write
from duckopt.fit.greedy.dataset import read_rows
from duckopt.fit.greedy.grower import TreeWriter, find_leaves
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.pushdown.training_data import TrainingData
from duckopt_udfs.common.layout import Flags, Floats, Indices, Ints

# Each thread grows this many trees before their votes are added up, in order.
_TREES_PER_THREAD = 10


@dataclass(frozen=True)
class Bagging:
    """How the trees differ. Without `n_draws`, every tree grows on all rows."""

    n_trees: int
    n_draws: int | None
    scores_out_of_bag: bool = False
    permutes: bool = False


class _Member(NamedTuple):
    tree: Tree
    scores: Floats  # (score, node)
    leaves: Indices
    is_left_out: Flags
    # Per usable feature, how much the error out of bag rises when it is shuffled.
    increases: Floats | None


def fit_forest(
    training: TrainingData, settings: GreedySettings, plan: Bagging, runner: Runner
) -> Model:
    """All the trees, or as many as there is time for."""
    task = settings.task(training)
    rows = read_rows(training, task, settings, runner)
    grower, n_classes = CartGrower(rows, task, settings, runner), len(task.heads[0].labels)
    trees, objective, curves = _Forest(grower, plan, n_classes, training.rows.weight_unit).grow()
    notes = tuple(f"Out-of-bag score: {one:.4g}" for one in curves.get("oob_score", ()))
    facts = {"objective": objective, "curves": curves or None, "notes": notes}
    parts = {"heads": task.heads, "trees": trees, "divisor": float(len(trees))}
    return settings.model(training, rows.features, runner, facts, is_ensemble=True, **parts)


class _Forest:
    def __init__(
        self, grower: CartGrower, plan: Bagging, n_classes: int, weight_unit: float
    ) -> None:
        """`n_classes` is 0 for regression."""
        self._grower, self._plan, self._rows = grower, plan, grower.rows
        self._n_classes, self._weight_unit = n_classes, weight_unit
        self._weights = self._rows.weights_or_ones()
        self._writer = TreeWriter(self._rows.mappers, cuts_at_codes=True)

    def grow(self) -> tuple[tuple[Tree, ...], float, dict[str, tuple[float, ...]]]:
        """The trees, their squared error over a single leaf's, and the out-of-bag metrics."""
        plan, runner, trees, increases = self._plan, self._grower.runner, [], []
        votes = np.zeros((max(self._n_classes, 1), len(self._rows)))
        oob_votes = np.zeros_like(votes) if plan.scores_out_of_bag else None
        n_oob = np.zeros(len(self._rows))
        runner.stage("Growing", plan.n_trees)
        for start in range(0, plan.n_trees, step := _TREES_PER_THREAD * runner.n_threads):
            indices = range(start, min(start + step, plan.n_trees))
            for member in filter(None, runner.map(self._grow_one, indices)):
                trees.append(member.tree)
                own = member.scores.take(member.leaves, axis=1)
                votes += own
                if oob_votes is not None:
                    oob_votes += own * member.is_left_out
                    n_oob += member.is_left_out
                increases += [] if member.increases is None else [member.increases]
            if runner.halt[0]:
                break
        if (plan.scores_out_of_bag or plan.permutes) and not (increases or n_oob.any()):
            raise DuckoptError("No tree left a row out of its bag. Fit more rows or trees.")
        metrics: dict[str, tuple[float, ...]] = {}
        if oob_votes is not None:
            metrics["oob_score"] = (self._score(oob_votes, n_oob),)
        if plan.permutes:
            importance = np.zeros(len(self._rows.features))
            importance[[mapper.index for mapper in self._rows.mappers]] = np.mean(increases, axis=0)
            metrics["oob_importance"] = tuple(importance.tolist())
        everyone = np.arange(len(self._rows))
        return tuple(trees), self._relative_error(votes / len(trees), everyone), metrics

    def _grow_one(self, index: int) -> _Member | None:
        """Past the time limit, only the first tree is kept."""
        halt, size = self._grower.runner.halt, len(self._rows)
        if index and halt[0]:
            return None
        random, weights = np.random.default_rng([self._grower.settings.seed, index]), self._weights
        if self._plan.n_draws is not None:
            draws = random.integers(size, size=self._plan.n_draws)
            weights = weights * np.bincount(draws, minlength=size)
        grown = self._grower.grow(weights, int(random.integers(2**63)), is_essential=not index)
        if index and halt[0]:
            return None
        is_left_out, leaves = weights == 0, np.empty(size, np.uint32)
        left_out = np.flatnonzero(is_left_out).astype(np.uint32)
        leaves[grown.rows] = grown.leaves
        leaves[left_out] = find_leaves(self._rows.table, grown.tree, left_out)
        is_permuted = self._plan.permutes and len(left_out) > 0
        return _Member(
            write(self._writer, grown, self._weight_unit),
            np.ascontiguousarray(grown.values.scores.T),
            leaves,
            is_left_out,
            self._permute(grown, left_out, random) if is_permuted else None,
        )

    def _permute(self, grown: GrownTree, rows: Indices, random: np.random.Generator) -> Floats:
        targets, weights, nodes = self._rows.targets[rows], self._weights[rows], grown.tree.nodes

        def error(swap: tuple[int, Indices] | None) -> float:
            leaves = find_leaves(self._rows.table, grown.tree, rows, swap)
            if self._n_classes:
                assert grown.values.choices is not None
                return float(np.average(grown.values.choices[leaves] != targets, weights=weights))
            errors = (grown.values.scores[leaves, 0] - targets) ** 2
            return float(np.average(errors, weights=weights))

        increases, usual, donors = (
            np.zeros(len(self._rows.mappers)),
            error(None),
            random.permutation(rows),
        )
        for feature in np.unique(nodes["feature"][nodes["lower"] > 0]).tolist():
            increases[feature] = error((feature, donors)) - usual
        return increases

    def _score(self, votes: Floats, counts: Floats) -> float:
        """The accuracy or R squared of the rows that some tree left out."""
        rows = np.flatnonzero(counts)
        votes = votes[:, rows] / counts[rows]
        if not self._n_classes:
            return 1 - self._relative_error(votes, rows)
        is_right = votes.argmax(axis=0) == self._rows.targets[rows]
        return float(np.average(is_right, weights=self._weights[rows]))

    def _relative_error(self, predictions: Floats, rows: Indices | Ints) -> float:
        targets, weights = self._rows.targets[rows], self._weights[rows]
        error = spread = 0.0
        for label, predicted in enumerate(predictions):
            actual = targets == label if self._n_classes else targets
            error += (weights * (actual - predicted) ** 2).sum()
            spread += (weights * (actual - np.average(actual, weights=weights)) ** 2).sum()
        return float(error / spread) if np.ptp(targets) > 0 else 0.0
