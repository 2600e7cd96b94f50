"""Regression: a leaf sums the weight and the target, and predicts the mean."""

import numpy as np

from duckopt.model.heads import ValueHead
from duckopt.model.tree import Node
from duckopt.tasks.rows import Expression, Rows, Target, number
from duckopt.tasks.task import Statistic, Task, Term
from duckopt_udfs import losses
from duckopt_udfs.layout import Floats

_WEIGHT, _SCALED, _SQUARE, _RAW = range(4)


class Regression(Task):
    """Squared error. The search sums a centred target: raw squares cancel at large offsets."""

    criterion = warm_criterion = validation_criterion = "mse"

    def __init__(self, rows: Rows, target: Target) -> None:
        self.scale = rows.scale(target)
        self._scaled = self.scale.apply(number(target))
        self.heads = (ValueHead(target.name),)
        self.statistics = (
            Statistic(),
            Statistic(self._scaled),
            Statistic(self._scaled * self._scaled, is_searched=False),
            Statistic(number(target), is_searched=False),
        )

    def terms(self, criterion: str) -> list[Term]:
        return [Term(losses.SQUARED, _WEIGHT, _SCALED + 1)]

    def omitted_loss(self, sums: Floats) -> Floats:
        return np.asarray(sums[:, _SQUARE])

    def weight_tally(self) -> Floats:
        return np.eye(len(self.searched))[_WEIGHT]

    def ratio_tallies(self) -> Floats:
        return np.eye(len(self.searched))[[_SCALED, _WEIGHT]]

    def emphasis(self) -> Expression:
        return self._scaled.abs()

    def predict(self, sums: Floats) -> Node:
        mean = min(max(sums[_RAW] / sums[_WEIGHT], self.scale.low), self.scale.high)
        return Node(scores=(float(mean),), choices=(0,))

    def held_out_loss(self, fitted: Floats, held: Floats, criterion: str) -> Floats:
        mean = fitted[:, _SCALED] / fitted[:, _WEIGHT]
        return np.asarray(
            held[:, _SQUARE] - mean * (2 * held[:, _SCALED] - mean * held[:, _WEIGHT])
        )
