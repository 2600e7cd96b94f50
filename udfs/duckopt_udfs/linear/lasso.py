"""The lasso by coordinate descent: on a leaf's moments, or on its cells' residuals.

Both minimise the weighted squared error plus `strength * sum(factors * abs(slopes))`. A model is
its intercept and then its slopes. Rows of `workspace.vectors` have the meanings named below.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.algebra import factorise, solve
from duckopt_udfs.common.formula_workspace import LeafWorkspace
from duckopt_udfs.common.layout import TINY, Cells, Floats, Indices, LeafRules

# The pivot is the point that the fit passes through: the leaf's means, or else the origin.
PIVOT, SQUARES, PRODUCTS, CORRELATIONS, STEP = range(5)
# A regressor whose spread is below this share of its size is constant but for rounding.
_FLAT = 1e-10
_CONVERGED = 1e-14
_NAIVE_SWEEPS = 300


@kernel
def set_pivot(
    rules: LeafRules, workspace: LeafWorkspace, firsts: Floats, targets: Floats, slot: int
) -> float:
    """Write the pivot and each regressor's product with the target about it. Returns its target."""
    pivot, width, weight = workspace.vectors[PIVOT], len(firsts), max(firsts[0], TINY)
    level = rules.origin[width + slot] if len(rules.origin) else targets[0] / weight
    for index in range(1, width):
        pivot[index] = rules.origin[index] if len(rules.origin) else firsts[index] / weight
        product = targets[index] - level * firsts[index]
        workspace.vectors[PRODUCTS, index] = product - pivot[index] * (
            targets[0] - level * firsts[0]
        )
    return float(level)


@kernel
def centre_gram(workspace: LeafWorkspace, gram: Floats) -> None:
    """Write the second moments about the pivot in `matrices[0]`, given their lower triangle."""
    pivot, centred = workspace.vectors[PIVOT], workspace.matrices[0]
    for row in range(1, len(pivot)):
        excess = gram[row, 0] - pivot[row] * gram[0, 0]
        for column in range(1, row + 1):
            value = gram[row, column] - pivot[row] * gram[column, 0] - pivot[column] * excess
            centred[row, column] = centred[column, row] = value
        is_flat = centred[row, row] <= _FLAT * gram[row, row] + 1e-3 * TINY
        workspace.vectors[SQUARES, row] = 0.0 if is_flat else centred[row, row]


@inline
def _soft_threshold(correlation: float, threshold: float, square: float) -> float:
    size = abs(correlation) - threshold
    return float(np.sign(correlation) * size / square) if size > 0.0 and square > 0.0 else 0.0


@kernel
def _newton_step(
    rules: LeafRules, workspace: LeafWorkspace, model: Floats, strength: float
) -> None:
    """Take a Newton step in the non-zero slopes, as far as their signs hold.

    Coordinate descent alone is slow where regressors are correlated.
    """
    centred, system, active = (workspace.matrices[0], workspace.matrices[1], workspace.active)
    correlations, step, size = workspace.vectors[CORRELATIONS], workspace.vectors[STEP], 0
    for index in range(1, len(model)):
        if model[index] != 0.0:
            active[size] = index
            step[size] = correlations[index] - 0.5 * strength * rules.factors[index] * np.sign(
                model[index]
            )
            for other in range(size + 1):
                system[size, other] = centred[index, active[other]]
            system[size, size] *= 1.0 + 1e-9
            size += 1
    factorise(system, size)
    solve(system, step[:size])
    length, blocker = 1.0, -1
    for place in range(size if strength else 0):
        if 0.0 < -model[active[place]] / step[place] < length:
            length, blocker = -model[active[place]] / step[place], place
    for place in range(size):
        change = -model[active[place]] if place == blocker else length * step[place]
        model[active[place]] += change
        for index in range(1, len(model)):
            correlations[index] -= change * centred[active[place], index]


@kernel
def descend_moments(
    rules: LeafRules, workspace: LeafWorkspace, model: Floats, strength: float, n_sweeps: int
) -> float:
    """Improve the slopes in `model`, after `centre_gram`. Returns the error they explain."""
    centred, squares = workspace.matrices[0], workspace.vectors[SQUARES]
    products, correlations = workspace.vectors[PRODUCTS], workspace.vectors[CORRELATIONS]
    for index in range(1, len(model)):
        model[index] = model[index] if squares[index] else 0.0
    for row in range(1, len(model)):
        correlations[row] = products[row]
        for index in range(1, len(model)):
            correlations[row] -= centred[row, index] * model[index]
    explained = 0.0
    for sweep in range(n_sweeps):
        gain = 0.0
        for row in range(1, len(model)):
            correlation = correlations[row] + squares[row] * model[row]
            slope = _soft_threshold(correlation, 0.5 * strength * rules.factors[row], squares[row])
            change, model[row] = slope - model[row], slope
            gain += squares[row] * change * change
            for index in range(1, len(model) if change else 0):
                correlations[index] -= change * centred[row, index]
        explained = 0.0
        for row in range(1, len(model)):
            explained += model[row] * (products[row] + correlations[row])
        if gain <= _CONVERGED * explained or sweep + 1 == n_sweeps:
            break
        _newton_step(rules, workspace, model, strength)
    return explained


@kernel
def descend_residuals(
    cells: Cells, workspace: LeafWorkspace, rows: Indices, model: Floats, strength: float
) -> float:
    """Fit slopes from zero. `workspace.residuals` holds the weighted targets about the pivot.

    Returns the squared error that the slopes explain.
    """
    regressors, factors = cells.formulas.regressors, cells.formulas.leaves.factors
    pivot, squares, residuals = (
        workspace.vectors[PIVOT],
        workspace.vectors[SQUARES],
        workspace.residuals,
    )
    for index in range(1, len(model)):
        square, size = 0.0, 0.0
        for cell in rows:
            square += cells.weights[cell] * (regressors[cell, index] - pivot[index]) ** 2
            size += cells.weights[cell] * regressors[cell, index] ** 2
        squares[index] = square if square > _FLAT * size + 1e-3 * TINY else 0.0
    explained = 0.0
    for _ in range(_NAIVE_SWEEPS):
        before = explained
        for index in range(1, len(model)):
            rest = 0.0
            for cell in rows:
                rest += residuals[cell] * (regressors[cell, index] - pivot[index])
            correlation = rest + squares[index] * model[index]
            slope = _soft_threshold(correlation, 0.5 * strength * factors[index], squares[index])
            change, model[index] = slope - model[index], slope
            explained += change * (2.0 * rest - change * squares[index])
            for cell in rows[: len(rows) * (change != 0.0)]:
                step = change * (regressors[cell, index] - pivot[index])
                residuals[cell] -= cells.weights[cell] * step
        if abs(explained - before) <= 1e-9 * explained:
            break
    return explained
