"""Linear discriminants that allow for correlated features, with a ridge penalty.

The search treats features as independent, which is quick, but counts shared evidence many times.
"""

import numpy as np

from duckopt_udfs.common.layout import TINY, Floats
from duckopt_udfs.linear.leaf_models import ABSENT

# Per regressor, the rows of unit variance that are added to a leaf's scatter matrix.
_RIDGE_ROWS = 4.0


def ridge_discriminants(firsts: Floats, grams: Floats) -> Floats:
    """(node, class, regressor): the log-odds against each node's commonest class.

    `firsts` (node, class, regressor) are weighted sums, and `grams` the lower triangles of the
    weighted products. Regressor 0 is the constant 1, and the others are standardised.
    """
    weights, width = firsts[..., 0], firsts.shape[2] - 1
    means = firsts[..., 1:] / np.maximum(weights, TINY)[..., None]
    products = (np.tril(grams) + np.tril(grams, -1).swapaxes(1, 2))[:, 1:, 1:]
    scatter = products - np.einsum("nci,ncj->nij", firsts[..., 1:], means)
    ridge = _RIDGE_ROWS * width * np.eye(width)
    covariances = (scatter + ridge) / np.maximum(weights.sum(axis=1), TINY)[:, None, None]
    commonest = np.arange(len(firsts)), np.round(weights, 9).argmax(axis=1)
    references = means[commonest][:, None]
    slopes = np.linalg.solve(covariances, (means - references).swapaxes(1, 2)).swapaxes(1, 2)
    priors = np.log(np.maximum(weights, TINY) / np.maximum(weights[commonest], TINY)[:, None])
    intercepts = priors - ((means + references) / 2 * slopes).sum(axis=2)
    models = np.concatenate([intercepts[..., None], slopes], axis=2)
    models[weights <= TINY] = np.r_[ABSENT, np.zeros(width)]
    return models
