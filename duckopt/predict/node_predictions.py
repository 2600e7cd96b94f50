"""What a node would predict as a leaf, on the scale of the output columns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.model.model import Model
from duckopt.model.tree import Node
from duckopt.predict import formulas
from duckopt.predict.arrays.rows import ArrayRows
from duckopt.predict.reasons.attribution import typical_scores

# An algebra for scores that are already known, which reads no feature.
_NO_ROWS = ArrayRows.of_matrix(np.empty((1, 0)))


class Prediction(NamedTuple):
    """One head's score outputs, and the position of its class or treatment."""

    scores: list[float]
    choice: int


def predictions(model: Model, node: Node) -> list[Prediction]:
    """A node's prediction per head. That of a linear leaf is its mean over the training rows."""
    means = (node.details or {}).get("mean")
    if model.inputs and means and len(means) == len(node.scores) and None not in means:
        scores = by_head(model, means)
    else:
        pairs = zip(model.heads, by_head(model, typical_scores(model, node)), strict=True)
        scores = [list(map(float, formulas.link(_NO_ROWS, *pair))) for pair in pairs]
    return list(map(Prediction, scores, node.choices))


def observed(model: Model, node: Node) -> list[Prediction]:
    """`predictions` before shrinkage: what the node's own training rows show."""
    scores = [one for one in (node.details or {}).get("observed", ()) if one is not None]
    return predictions(model, replace(node, scores=(*scores, *node.scores[len(scores) :])))


def is_shrunk(model: Model) -> bool:
    """Whether any node of a single tree predicts other scores than it observed."""
    nodes = [node for node in model.trees[0].nodes if "observed" in (node.details or {})]
    return any(observed(model, node) != predictions(model, node) for node in nodes)


def best_choices(model: Model, node: Node) -> tuple[int, ...]:
    """Per head, the class or treatment that a node's constant scores call for."""
    return tuple(
        int(formulas.choose(_NO_ROWS, head, scores, range(len(head.labels)))) if head.labels else 0
        for head, scores in zip(model.heads, by_head(model, node.scores), strict=True)
    )


def by_head(model: Model, scores: Sequence[Any]) -> list[list[float]]:
    """A value for each of the model's scores, grouped by head."""
    return [list(scores[start:end]) for start, end in pairwise(model.starts())]
