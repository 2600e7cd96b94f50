"""A linear formula per node, on numeric features, for a kernel to compute on many rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.model.model import Model
from duckopt.model.splits import Hyperplane, Split, Subset
from duckopt.model.tree import Node
from duckopt.predict.arrays.rows import Array

_CONSTANT = -1


class Term(NamedTuple):
    """A weight times a feature, or times `fill` where that is missing."""

    feature: int
    weight: float
    fill: float = math.nan


def split_terms(split: Split | None) -> list[Term]:
    """The number that a split compares."""
    if isinstance(split, Hyperplane):
        return list(map(Term, (one.feature for one in split.inputs), split.weights))
    return [Term(_CONSTANT if split is None or isinstance(split, Subset) else split.feature, 1.0)]


def leaf_terms(model: Model, leaf: Node, score: int) -> list[Term]:
    """The terms of `formulas.leaf_score`."""
    pairs = zip(model.inputs, leaf.slopes[score] if leaf.slopes else (), strict=False)
    sloped = [Term(one.feature, slope, one.fill) for one, slope in pairs if slope]
    return [Term(_CONSTANT, leaf.scores[score]), *sloped]


class LinearForms:
    """Some formulas' terms, end to end."""

    def __init__(self, forms: Sequence[Sequence[Term]]) -> None:
        features, weights, fills = np.array([term for form in forms for term in form]).T.copy()
        starts = np.cumsum([0, *map(len, forms)]).astype(np.uint32)
        self._terms = starts, features.astype(np.int64), weights, fills
        self._longest = max(map(len, forms))

    def compute(self, values: Array, chosen: Array) -> Array:
        """Each row's value under its chosen formula, given (row, feature) numbers."""
        from duckopt_udfs.predictor import predict_linear

        out = np.empty(len(values))
        predict_linear(
            self._terms, values, chosen.astype(np.uint32, copy=False), np.empty(self._longest), out
        )
        return out
