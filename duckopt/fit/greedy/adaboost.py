"""AdaBoost for any number of classes: SAMME (Zhu, Zou, Rosset and Hastie)."""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.cart import CartGrower, GrownTree
from duckopt.fit.greedy.dataset import read_rows
from duckopt.fit.greedy.grower import NodeValues, TreeWriter, find_leaves
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.pushdown.training_data import TrainingData
from duckopt_udfs.common.layout import Floats, Ints

# The vote of a tree with no error, which ends the fit.
_PERFECT_VOTE = 1.0


def fit_adaboost(
    training: TrainingData, settings: GreedySettings, n_trees: int, rate: float, runner: Runner
) -> Model:
    """Fit trees in turn, each time giving more weight to the rows that the last got wrong."""
    task = settings.task(training)
    rows = read_rows(training, task, settings, runner)
    grower, n_classes = CartGrower(rows, task, settings, runner), task.heads[0].width
    seed, weight_unit = settings.seed, training.rows.weight_unit
    writer, given = TreeWriter(rows.mappers, cuts_at_codes=True), rows.weights_or_ones()
    weights, class_votes = given, np.zeros((len(rows), n_classes))
    trees: list[Tree] = []
    votes, errors = [], []
    runner.stage("Boosting", n_trees)
    for own_seed in np.random.default_rng(seed).integers(2**63, size=n_trees).tolist():
        [grown] = runner.map(partial(grower.grow, weights, is_essential=True), [own_seed])
        chosen = _predict(grower, grown, weights)
        is_wrong = chosen != rows.targets
        error = float(np.average(is_wrong, weights=weights))
        if error > 0 and error >= (1 - 1 / n_classes) * (1 - 1e-12):
            if not trees:
                raise DuckoptError(
                    "AdaBoost's first tree is no better than chance. Raise max_depth."
                )
            break
        vote = rate * math.log((1 - error) / error * (n_classes - 1)) if error else _PERFECT_VOTE
        trees.append(writer.tree(grown.tree, _node_votes(grown, vote, n_classes, weight_unit)))
        class_votes[np.arange(len(rows)), chosen] += vote
        votes.append(vote)
        errors.append(float(np.average(class_votes.argmax(axis=1) != rows.targets, weights=given)))
        if not error or (len(trees) < n_trees and runner.is_out_of_time()):
            break
        weights = np.where(is_wrong, weights, weights * math.exp(-vote))
        weights *= given.sum() / weights.sum()
    sums = np.bincount(rows.targets.astype(np.int64), rows.weights)
    baseline = float(1 - sums.max() / sums.sum())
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


def _predict(grower: CartGrower, grown: GrownTree, weights: Floats) -> Ints:
    """Each row's class. A row whose weight has shrunk to nothing was not in the tree."""
    assert grown.values.choices is not None
    leaves, faded = np.empty(len(weights), np.uint32), np.flatnonzero(weights == 0)
    leaves[grown.rows] = grown.leaves
    leaves[faded] = find_leaves(grower.rows.table, grown.tree, faded.astype(np.uint32))
    return grown.values.choices[leaves]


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
