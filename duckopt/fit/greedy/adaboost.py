"""AdaBoost for any number of classes: SAMME (Zhu, Zou, Rosset and Hastie)."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.cart import Grower, Grown
from duckopt.fit.greedy.grower import Figures, Writer, find_leaves
from duckopt.model.tree import Tree
from duckopt_udfs.common.layout import Floats, Ints

# The vote of a tree with no error, which ends the fit.
_PERFECT_VOTE = 1.0


class Committee(NamedTuple):
    """Trees whose scores are votes. Their sum over `divisor` goes through the head's link."""

    trees: tuple[Tree, ...]
    divisor: float
    # The share of the training weight that is misclassified, after each tree.
    errors: tuple[float, ...]


def boost_by_weights(
    grower: Grower, n_classes: int, n_trees: int, rate: float, seed: int, weight_unit: float
) -> Committee:
    """Fit trees in turn, each time giving more weight to the rows that the last got wrong."""
    rows, runner = grower.rows, grower.runner
    writer, given = Writer(rows.mappers, cuts_at_codes=True), rows.weights_or_ones()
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
        trees.append(writer.tree(grown.tree, _figures(grown, vote, n_classes, weight_unit)))
        class_votes[np.arange(len(rows)), chosen] += vote
        votes.append(vote)
        errors.append(float(np.average(class_votes.argmax(axis=1) != rows.targets, weights=given)))
        if not error or (len(trees) < n_trees and runner.is_out_of_time()):
            break
        weights = np.where(is_wrong, weights, weights * math.exp(-vote))
        weights *= given.sum() / weights.sum()
    return Committee(tuple(trees), sum(votes) * max(n_classes - 1, 1), tuple(errors))


def _predict(grower: Grower, grown: Grown, weights: Floats) -> Ints:
    """Each row's class. A row whose weight has shrunk to nothing was not in the tree."""
    assert grown.figures.choices is not None
    leaves, faded = np.empty(len(weights), np.uint32), np.flatnonzero(weights == 0)
    leaves[grown.rows] = grown.leaves
    leaves[faded] = find_leaves(grower.rows.table, grown.tree, faded.astype(np.uint32))
    return grown.figures.choices[leaves]


def _figures(grown: Grown, vote: float, n_classes: int, weight_unit: float) -> Figures:
    """A node votes for its class, and as much against all the others together."""
    _, weights, losses, choices = grown.figures
    ballots = np.where(np.eye(n_classes, dtype=bool), vote, -vote / max(n_classes - 1, 1))
    if n_classes == 2:
        ballots = ballots[:, 1:] - ballots[:, :1]
    # Importance then weighs each tree's shares by its vote.
    fall = losses[0] - losses[grown.tree.nodes["lower"] == 0].sum()
    return Figures(
        ballots[choices], weights * weight_unit, losses * (vote / fall if fall > 0 else 0)
    )
