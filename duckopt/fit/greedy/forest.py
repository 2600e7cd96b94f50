"""Bagging: trees on bootstrap weights, and what the rows left out of each say about them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.cart import Grower, Grown, write
from duckopt.fit.greedy.grower import Writer, find_leaves
from duckopt.model.tree import Tree
from duckopt_udfs.common.layout import Flags, Floats, Indices, Ints

# Each thread grows this many trees before their votes are added up, in order.
_TREES_PER_THREAD = 10


@dataclass(frozen=True)
class Bagging:
    """How the trees differ. Without `n_draws`, every tree grows on all rows."""

    n_trees: int
    n_draws: int | None
    seed: int
    scores_out_of_bag: bool = False
    permutes: bool = False


class Forest(NamedTuple):
    """The trees, their squared error over a single leaf's, and the figures out of bag."""

    trees: tuple[Tree, ...]
    objective: float
    out_of_bag: dict[str, tuple[float, ...]]


class _Member(NamedTuple):
    tree: Tree
    scores: Floats  # (score, node)
    leaves: Indices
    is_left_out: Flags
    # Per usable feature, how much the error out of bag rises when it is shuffled.
    rises: Floats | None


class Forester:
    """Grows one forest."""

    def __init__(self, grower: Grower, plan: Bagging, n_classes: int, weight_unit: float) -> None:
        """`n_classes` is 0 for regression."""
        self._grower, self._plan, self._rows = grower, plan, grower.rows
        self._n_classes, self._weight_unit = n_classes, weight_unit
        self._weights = self._rows.weights_or_ones()
        self._writer = Writer(self._rows.mappers, cuts_at_codes=True)

    def grow(self) -> Forest:
        """All the trees, or as many as there is time for."""
        plan, runner, trees, rises = self._plan, self._grower.runner, [], []
        votes = np.zeros((max(self._n_classes, 1), len(self._rows)))
        outside = np.zeros_like(votes) if plan.scores_out_of_bag else None
        n_outside = np.zeros(len(self._rows))
        runner.stage("Growing", plan.n_trees)
        for start in range(0, plan.n_trees, step := _TREES_PER_THREAD * runner.n_threads):
            indices = range(start, min(start + step, plan.n_trees))
            for member in filter(None, runner.map(self._grow_one, indices)):
                trees.append(member.tree)
                own = member.scores.take(member.leaves, axis=1)
                votes += own
                if outside is not None:
                    outside += own * member.is_left_out
                    n_outside += member.is_left_out
                rises += [] if member.rises is None else [member.rises]
            if runner.halt[0]:
                break
        if (plan.scores_out_of_bag or plan.permutes) and not (rises or n_outside.any()):
            raise DuckoptError("No tree left a row out of its bag. Fit more rows or trees.")
        figures: dict[str, tuple[float, ...]] = {}
        if outside is not None:
            figures["oob_score"] = (self._score(outside, n_outside),)
        if plan.permutes:
            importance = np.zeros(len(self._rows.features))
            importance[[mapper.index for mapper in self._rows.mappers]] = np.mean(rises, axis=0)
            figures["oob_importance"] = tuple(importance.tolist())
        everyone = np.arange(len(self._rows))
        return Forest(tuple(trees), self._relative_error(votes / len(trees), everyone), figures)

    def _grow_one(self, index: int) -> _Member | None:
        """Past the time limit, only the first tree is kept."""
        halt, size = self._grower.runner.halt, len(self._rows)
        if index and halt[0]:
            return None
        random, weights = np.random.default_rng([self._plan.seed, index]), self._weights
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
            np.ascontiguousarray(grown.figures.scores.T),
            leaves,
            is_left_out,
            self._permute(grown, left_out, random) if is_permuted else None,
        )

    def _permute(self, grown: Grown, rows: Indices, random: np.random.Generator) -> Floats:
        targets, weights, nodes = self._rows.targets[rows], self._weights[rows], grown.tree.nodes

        def error(swap: tuple[int, Indices] | None) -> float:
            leaves = find_leaves(self._rows.table, grown.tree, rows, swap)
            if self._n_classes:
                assert grown.figures.choices is not None
                return float(np.average(grown.figures.choices[leaves] != targets, weights=weights))
            errors = (grown.figures.scores[leaves, 0] - targets) ** 2
            return float(np.average(errors, weights=weights))

        rises, usual, donors = (
            np.zeros(len(self._rows.mappers)),
            error(None),
            random.permutation(rows),
        )
        for feature in np.unique(nodes["feature"][nodes["lower"] > 0]).tolist():
            rises[feature] = error((feature, donors)) - usual
        return rises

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
