"""The losses of gradient boosting. Scores have the shape (score, row).

`derivatives` writes each row's hessian and negative gradient, and returns each row's loss. It works
in single precision, which is far finer than the noise in any gradient.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from duckopt.model.heads import Head
from duckopt.predict.arrays.rows import Array
from duckopt.tasks.classification import Classification
from duckopt.tasks.regression import Regression
from duckopt.tasks.rows import power_of_two
from duckopt.tasks.statistics import weighted_median
from duckopt_udfs.common.layout import Floats

Singles = NDArray[np.float32]
# Targets and weights, a block of rows at a time.
Parts = Iterable[tuple[Array, Floats]]

# Newton's step has no bound where a leaf's probabilities are near 0 or 1.
_MAX_LOG_ODDS_STEP = 10.0
_MAX_EXPONENT = 60.0
_LEAST_SHARE = 1e-12


class Objective(ABC):
    """A loss on a scaled target. A model's score is `centre` plus `unit` times a score here."""

    head: Head
    centre, unit = 0.0, 1.0
    # What a unit of this loss, and of its hessian, is in the user's terms.
    loss_unit, hessian_unit = 1.0, 1.0
    # Whether a leaf takes the median of its residuals, and not Newton's step.
    takes_medians = False

    def prepare(self, targets: Floats) -> Array:
        """The targets as the other methods take them."""
        return targets.astype(np.float32)

    @abstractmethod
    def start(self, parts: Parts) -> Floats:
        """The best constant scores."""

    @abstractmethod
    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        """See the module."""

    def limit(self, steps: Floats) -> Floats:
        """Newton's steps, held back where they would overshoot."""
        return steps


class _Squared(Objective):
    def __init__(self, task: Regression) -> None:
        [self.head], self.centre, self.unit = task.heads, task.scale.centre, task.scale.unit
        self.loss_unit = self.unit**2

    def prepare(self, targets: Floats) -> Floats:
        return (targets - self.centre) / self.unit

    def start(self, parts: Parts) -> Floats:
        return np.array([_mean(parts)])

    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        residuals = targets - scores[0]
        hessians[0], gradients[0] = 1.0, residuals
        return np.asarray(residuals * residuals)


class _Absolute(_Squared):
    takes_medians = True

    def __init__(self, task: Regression) -> None:
        super().__init__(task)
        self.loss_unit = self.unit

    def start(self, parts: Parts) -> Floats:
        return np.array([weighted_median(*map(np.concatenate, zip(*parts, strict=True)))])

    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        residuals = targets - scores[0]
        hessians[0], gradients[0] = 1.0, np.sign(residuals)
        return np.asarray(np.abs(residuals))


class _Poisson(Objective):
    def __init__(self, task: Regression) -> None:
        self.head = replace(task.heads[0], link="exp")
        self.loss_unit = self.hessian_unit = power_of_two(task.scale.mean)
        self.centre = float(np.log(self.loss_unit))

    def prepare(self, targets: Floats) -> Array:
        return (targets / self.loss_unit).astype(np.float32)

    def start(self, parts: Parts) -> Floats:
        return np.log([max(_mean(parts), _LEAST_SHARE)])

    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        logs = np.minimum(scores[0].astype(np.float32), _MAX_EXPONENT)
        np.exp(logs, out=hessians[0])
        np.subtract(targets, hessians[0], out=gradients[0])
        return np.asarray(
            2 * (targets * (np.log(np.maximum(targets, 1e-30)) - logs) - gradients[0])
        )

    def limit(self, steps: Floats) -> Floats:
        """Upwards, the best step is known: the logarithm of observed over expected."""
        return np.where(steps > 0, np.log1p(np.abs(steps)), steps)


class _NarrowPoisson(_Squared):
    """Over a narrow range the logarithm is linear, and the deviance is a squared error."""

    def __init__(self, task: Regression) -> None:
        self.head, self._scale = replace(task.heads[0], link="exp"), task.scale
        mean, unit = task.scale.mean, task.scale.unit
        self.centre, self.unit = float(np.log(mean)), unit / mean
        self.loss_unit, self.hessian_unit = unit**2 / mean, mean

    def prepare(self, targets: Floats) -> Floats:
        return (targets - self._scale.mean) / self._scale.unit


class _Softmax(Objective):
    def __init__(self, task: Classification) -> None:
        self.head, self._n_classes = replace(task.heads[0], link="softmax"), task.n_classes

    def start(self, parts: Parts) -> Floats:
        own = (np.bincount(y.astype(np.int64), weights, self._n_classes) for y, weights in parts)
        sums = np.sum(list(own), axis=0)
        return np.asarray(np.log(np.maximum(sums / sums.sum(), _LEAST_SHARE)))

    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        logs = (scores - scores.max(axis=0)).astype(np.float32)
        shares = np.exp(logs)
        whole = shares.sum(axis=0)
        shares /= whole
        is_class = targets == np.arange(self._n_classes, dtype=np.float32)[:, None]
        np.subtract(is_class, shares, out=gradients)
        # Friedman's factor: the classes' trees each take their step as if the others stood still.
        factor = self._n_classes / max(self._n_classes - 1, 1)
        np.multiply(shares * factor, 1 - shares, out=hessians)
        return np.asarray(np.log(whole) - (logs * is_class).sum(axis=0))

    def limit(self, steps: Floats) -> Floats:
        return np.clip(steps, -_MAX_LOG_ODDS_STEP, _MAX_LOG_ODDS_STEP)


class _Logistic(_Softmax):
    def __init__(self, task: Classification) -> None:
        super().__init__(task)
        self.head = replace(task.heads[0], link="logistic")

    def prepare(self, targets: Floats) -> Array:
        return (2 * targets - 1).astype(np.float32)

    def start(self, parts: Parts) -> Floats:
        return np.diff(super().start(((y + 1) / 2, weights) for y, weights in parts))

    def derivatives(
        self, scores: Floats, targets: Array, hessians: Singles, gradients: Singles
    ) -> Array:
        odds = scores[0].astype(np.float32)
        odds *= targets
        # The odds on the wrong class, and then the probability of the right one.
        np.exp(np.clip(odds, -_MAX_EXPONENT, _MAX_EXPONENT, out=odds) * -1, out=odds)
        right = 1 / (1 + odds)
        odds *= right
        np.multiply(odds, targets, out=gradients[0])
        np.multiply(odds, right, out=hessians[0])
        return np.asarray(np.negative(np.log(right, out=right), out=right))


def _mean(parts: Parts) -> float:
    total, weight = np.sum([((y * weights).sum(), weights.sum()) for y, weights in parts], axis=0)
    return float(total / weight)


# By scikit-learn's names.
OBJECTIVES: dict[str, Callable[[Any], Objective]] = {
    "log_loss": lambda task: _Logistic(task) if task.n_classes == 2 else _Softmax(task),
    "squared_error": _Squared,
    "absolute_error": _Absolute,
    "poisson": lambda task: _NarrowPoisson(task) if task.scale.is_narrow else _Poisson(task),
}
