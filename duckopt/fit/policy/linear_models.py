"""Ridge and logistic regression in NumPy, and the stacking of several models' predictions."""

from itertools import combinations

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import expit, logit

from duckopt_udfs.common.layout import Floats

# Wider data keeps the columns that correlate most with the treatment or the outcome.
_MOST_LINEAR, _MOST_CURVED, _MOST_PAIRED = 150, 20, 6
# In standard deviations. It keeps an outlier from deciding a slope.
_CLIP = 8.0
_TINY = 1e-6


class Basis:
    """Design matrices of encoded features: linear, or with splines and pairwise products too."""

    def __init__(self, matrix: Floats, targets: Floats) -> None:
        centred = targets - targets.mean(axis=0)
        spreads = np.outer(matrix.std(axis=0), centred.std(axis=0))
        strengths = (np.abs(matrix.T @ centred) / np.maximum(spreads, 1e-300)).max(axis=1)
        ranked = np.argsort(-strengths * (matrix.std(axis=0) > 0), kind="stable")[:_MOST_LINEAR]
        self._matrix = np.clip(matrix[:, ranked], -_CLIP, _CLIP)
        curved = [i for i, one in enumerate(self._matrix.T) if len(np.unique(one)) > 2]
        self._knots = [
            (index, np.unique(np.quantile(self._matrix[:, index], [0.1, 0.3, 0.5, 0.7, 0.9])))
            for index in curved[:_MOST_CURVED]
        ]

    def design(self, picks: np.ndarray, is_curved: bool) -> Floats:
        """(row, term), without an intercept."""
        rows = self._matrix[picks]
        if not is_curved:
            return np.asarray(rows)
        hinges = [np.abs(rows[:, [index]] - knots) / 2 for index, knots in self._knots]
        pairs = combinations(rows.T[:_MOST_PAIRED], 2)
        return np.column_stack([rows, *hinges, *(one * other / 4 for one, other in pairs)])


def ridge(design: Floats, target: Floats, weights: Floats) -> Floats:
    """The intercept and slopes, at the penalty that generalised cross-validation chooses."""
    weights = weights / weights.mean()
    centre, mean = np.average(design, 0, weights), np.average(target, 0, weights)
    roots = np.sqrt(weights)
    scaled, residuals = (design - centre) * roots[:, None], (target - mean) * roots
    values, vectors = np.linalg.eigh(scaled.T @ scaled)
    values, loadings = np.maximum(values, 0), vectors.T @ (scaled.T @ residuals)
    inverses = 1 / (values + np.logspace(-2, 5, 15)[:, None])
    errors = residuals @ residuals - (inverses * (2 - values * inverses)) @ loadings**2
    freedom = np.maximum(len(target) - 1 - 1.4 * inverses @ values, _TINY)
    slopes = vectors @ (loadings * inverses[np.argmin(np.maximum(errors, _TINY) / freedom**2)])
    return np.asarray(np.r_[mean - centre @ slopes, slopes])


def logistic(
    design: Floats, target: Floats, weights: Floats, penalty: float, offset: Floats | float = 0.0
) -> Floats:
    """The intercept and slopes of a ridge logistic regression, by damped Newton steps."""
    design, weights = np.c_[np.ones(len(design)), design], weights / weights.mean()
    penalties = np.r_[_TINY, np.full(design.shape[1] - 1, penalty)]

    def loss(coefficients: Floats) -> float:
        scores = design @ coefficients + offset
        fit = weights @ (np.logaddexp(0, scores) - target * scores)
        return float(fit + penalties @ coefficients**2 / 2)

    coefficients = np.zeros(design.shape[1])
    for _ in range(30):
        chances = expit(design @ coefficients + offset)
        gradient = design.T @ (weights * (chances - target)) + penalties * coefficients
        hessian = (design.T * (weights * chances * (1 - chances))) @ design + np.diag(penalties)
        step, before = np.linalg.solve(hessian, gradient), loss(coefficients)
        if gradient @ step < 1e-4:
            break
        while loss(coefficients - step) > before:
            step /= 2
        coefficients = coefficients - step
    return coefficients


def stacking_weights(predictions: Floats, target: Floats, weights: Floats) -> Floats:
    """The convex combination of the columns with the least squared error."""
    errors = (predictions - target[:, None]) * np.sqrt(weights)[:, None]
    errors /= np.linalg.norm(errors, axis=0).min() or 1.0
    # The last row fixes only the scale, so the normalised solution is the constrained one.
    shares = nnls(np.r_[errors, np.ones((1, errors.shape[1]))], np.r_[np.zeros(len(errors)), 1])[0]
    return np.asarray(shares / shares.sum())


def mixture_weights(likelihoods: Floats, weights: Floats) -> Floats:
    """The convex combination of the columns with the least log loss."""
    size, weights = likelihoods.shape[1], weights / weights.sum()

    def loss(shares: Floats) -> tuple[float, Floats]:
        # With the sum as a penalty, the minimum sums to 1.
        mixed = likelihoods @ shares + _TINY
        return shares.sum() - weights @ np.log(mixed), 1 - (weights / mixed) @ likelihoods

    shares = minimize(loss, np.full(size, 1 / size), jac=True, bounds=[(0, 1)] * size, tol=1e-10).x
    return np.asarray(shares / shares.sum())


def calibrated(chances: Floats, was_given: Floats, weights: Floats) -> Floats:
    """Out-of-fold probabilities after Platt scaling of each column."""
    columns = []
    for scores, target in zip(
        logit(np.clip(chances, _TINY, 1 - _TINY)).T, was_given.T, strict=True
    ):
        centred = scores - scores.mean()
        shift, slope = logistic(centred[:, None], target, weights, 5.0, scores)
        columns.append(expit(scores + shift + slope * centred))
    return np.asarray(np.column_stack(columns) / np.sum(columns, axis=0)[:, None])
