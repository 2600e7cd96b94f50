"""A fit's cells and loss, as the branch and bound reads them."""

import math
from typing import NamedTuple

import numpy as np

from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.prove.orders import Order
from duckopt.model.tree import Tree
from duckopt.predict.arrays.rows import find_leaves
from duckopt.pushdown.sums import scatter
from duckopt_udfs.common.layout import Floats, Ints, Loss
from duckopt_udfs.prove.layout import Problem, Resolutions

RESOLUTIONS = Resolutions()
# A cell's mass blends its loss in the tree to beat, its loss in a single leaf, and its weight.
_MASS_SHARES = (0.8, 0.1, 0.1)


class ScaledProblem(NamedTuple):
    """A problem, and how its costs become objectives."""

    problem: Problem
    # The cost that adds 1 to the objective.
    unit: float
    # The most by which rounding can misstate a tree's objective.
    error: float


def build_problem(
    encoding: Encoding, loss: Loss, orders: list[Order], tree: Tree, cp: float, tolerance: float
) -> ScaledProblem:
    """The problem of beating a tree. Its costs leave out each cell's cost in a leaf of its own."""
    cells, baseline = encoding.cells, encoding.task.baseline(encoding.table.total)
    # Scaling the sums scales the costs alike, so the kernels can work in whole numbers.
    magnitude = np.abs(cells.values).sum() + np.abs(cells.lower_bounds).sum()
    scale = 2.0 ** (61 - math.frexp(magnitude)[1])
    slots, values = cells.slots, np.sign(cells.values) * np.ceil(np.abs(cells.values) * scale)
    # Whole numbers add up exactly in `objective_` too. Else each addition may lose a last digit.
    n_roundings = 256 + (len(cells.weights) if (cells.values % 1).any() else 0)
    error = n_roundings * np.finfo(float).eps * magnitude
    is_limit = loss.minimums > 0
    limits = loss.coefficients[is_limit] / (scale * loss.minimums[is_limit, None])
    slacks = (limits[:, slots] * values).sum(axis=1).max(axis=0, initial=0.0)
    if has_offsets := bool(cells.lower_bounds.any()):
        size, n_sums = len(slacks), limits.shape[1]
        alone = scatter(np.arange(size), size, slots, values, n_sums)
        offsets = encoding.task.costs(alone[:, : len(encoding.task.searched)])
        # They differ for a cell so light that fixed point, or a loss's least divisor, distorts it.
        error += np.abs(offsets / scale - cells.lower_bounds).sum()
        slots = np.vstack([slots, np.full_like(slots[0], n_sums)])
        values, limits = np.vstack([values, -offsets]), np.pad(limits, ((0, 0), (0, 1)))
    # Under a leaf minimum, the best threshold may lie inside a run of one label.
    has_labels = len(slots) == 1 and not len(limits)
    codes = np.array([ranks[cells.codes[feature]] for feature, ranks in orders], np.uint32)
    masses, unit = scale * _masses(encoding, tree), scale * baseline
    problem = Problem(
        codes=codes,
        order=np.argsort(codes, axis=1, kind="stable").astype(np.uint32),
        n_codes=codes.max(axis=1).astype(np.int64) + 1,
        slots=np.array(slots.T, np.uint32, order="C"),
        values=np.array(values.T, np.int64, order="C"),
        masses=masses,
        slacks=slacks,
        labels=slots[0].astype(np.int64) if has_labels else np.full(len(masses), -1),
        loss=loss._replace(coefficients=np.array(limits, order="C"), minimums=np.ones(len(limits))),
        has_offsets=has_offsets,
        penalty=cp * unit,
        tolerance=tolerance * unit,
        least_mass=float(masses.min()),
        resolutions=RESOLUTIONS,
    )
    return ScaledProblem(problem, unit, float(error / baseline))


def _masses(encoding: Encoding, tree: Tree) -> Floats:
    """They add up to about the tree's loss. They steer the search, and never change the optimum."""
    table = encoding.table
    leaves = np.unique(find_leaves(tree, table.rows), return_inverse=True)[1]
    parts = (_cell_losses(encoding, leaves), _cell_losses(encoding, 0 * leaves), table.weights)
    shares = sum(share * part / part.sum() for share, part in zip(_MASS_SHARES, parts, strict=True))
    # A least mass limits the number of bisections, however uneven the weights.
    return np.asarray((shares + 0.01 / len(table)) * (parts[0].sum() + 1e-3 * parts[1].sum()))


def _cell_losses(encoding: Encoding, leaves: Ints) -> Floats:
    table = encoding.table
    gradients = encoding.task.gradients(table.sum_by(leaves, leaves.max() + 1))
    losses = (gradients[leaves, table.slots] * table.values).sum(axis=0)
    return np.asarray(np.maximum(losses - encoding.cells.lower_bounds, 1e-100))
