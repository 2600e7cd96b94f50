"""AdaBoost for any number of classes: SAMME (Zhu, Zou, Rosset and Hastie)."""

import math
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.cart import CartGrower, GrownTree
from duckopt.fit.greedy.dataset import CodedRows, read_rows
from duckopt.fit.greedy.grower import NodeValues, TreeWriter
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.pushdown.training_data import TrainingData
from duckopt_udfs.common.layout import Ints

# The vote of a tree with no error, which ends the fit.
_PERFECT_VOTE = 1.0


def fit_adaboost(
    training: TrainingData, settings: GreedySettings, n_trees: int, rate: float, runner: Runner
) -> Model:
    """Fit trees in turn, each time giving more weight to the rows that the last got wrong."""
    task = settings.task(training)
    rows = read_rows(training, task, settings, runner)
    grower, n_classes = CartGrower(rows, task, settings, runner), task.heads[0].width
    writer, weight_unit = TreeWriter(rows.mappers, cuts_at_codes=True), training.rows.weight_unit
    state, trees, votes, errors = _RowState(rows, n_classes), list[Tree](), [], []
    runner.stage("Boosting", n_trees)
    for seed in np.random.default_rng(settings.seed).integers(2**63, size=n_trees).tolist():
        [grown] = runner.map(partial(grower.grow, state.weights, is_essential=True), [seed])
        error = state.error(grown)
        if error > 0 and error >= (1 - 1 / n_classes) * (1 - 1e-12):
            if not trees:
                raise DuckoptError(
                    "AdaBoost's first tree is no better than chance. Raise max_depth."
                )
            break
        vote = rate * math.log((1 - error) / error * (n_classes - 1)) if error else _PERFECT_VOTE
        trees.append(writer.tree(grown.tree, _node_votes(grown, vote, n_classes, weight_unit)))
        votes.append(vote)
        errors.append(state.add(grown, vote))
        if not error or (len(trees) < n_trees and runner.is_out_of_time()):
            break
    baseline = float(1 - state.class_weights.max() / state.class_weights.sum())
    return settings.model(
        training,
        rows.features,
        runner,
        {"objective": errors[-1] / (baseline or 1.0), "curves": {"train_loss": tuple(errors)}},
        heads=(replace(task.heads[0], link="logistic" if n_classes == 2 else "softmax"),),
        trees=tuple(trees),
        is_ensemble=True,
        divisor=sum(votes) * max(n_classes - 1, 1),
    )


class _RowState:
    """Each row's weight for the next tree, and its votes so far."""

    def __init__(self, rows: CodedRows, n_classes: int) -> None:
        self._rows, self._store = rows, rows.store
        self.weights = rows.store.compute(lambda block: rows.weights_of(block).copy())
        self._votes, self._total = rows.store.zeros(np.float64, n_classes), self._sum_weights()
        self.class_weights = rows.store.total(
            lambda one: np.bincount(rows.targets[one].astype(int), self.weights[one], n_classes)
        )

    def error(self, grown: GrownTree) -> float:
        """The share of the weights that a tree misclassifies."""

        def wrong(block: slice) -> Any:
            is_wrong = _classes(grown, block) != self._rows.targets[block]
            return (is_wrong * self.weights[block]).sum()

        return float(self._store.total(wrong) / self._sum_weights())

    def add(self, grown: GrownTree, vote: float) -> float:
        """Count a tree's votes and reweigh the rows. Returns the ensemble's error."""
        error = 0.0
        for block in self._store.scan():
            chosen, votes, targets = (
                _classes(grown, block),
                self._votes[:, block],
                self._rows.targets[block],
            )
            votes[chosen, np.arange(len(chosen))] += vote
            error += ((votes.argmax(axis=0) != targets) * self._rows.weights_of(block)).sum()
            self.weights[block] *= np.where(chosen == targets, math.exp(-vote), 1.0)
        factor = self._total / self._sum_weights()
        for block in self._store.scan():
            self.weights[block] *= factor
        return float(error / self._total)

    def _sum_weights(self) -> float:
        return float(self._store.total(lambda block: self.weights[block].sum()))


def _classes(grown: GrownTree, block: slice) -> Ints:
    assert grown.values.choices is not None
    return grown.values.choices[grown.leaves[block]]


def _node_votes(grown: GrownTree, vote: float, n_classes: int, weight_unit: float) -> NodeValues:
    """A node votes for its class, and as much against all the others together."""
    _, weights, losses, choices = grown.values
    ballots = np.where(np.eye(n_classes, dtype=bool), vote, -vote / max(n_classes - 1, 1))
    if n_classes == 2:
        ballots = ballots[:, 1:] - ballots[:, :1]
    # Importance then weighs each tree's shares by its vote.
    fall = losses[0] - losses[grown.tree.nodes["lower"] == 0].sum()
    return NodeValues(
        ballots[choices], weights * weight_unit, losses * (vote / fall if fall > 0 else 0)
    )
