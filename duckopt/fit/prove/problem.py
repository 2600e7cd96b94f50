"""A fit's cells and loss, as the branch and bound reads them."""

import numpy as np

from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.prove.orders import Order
from duckopt.model.tree import Tree
from duckopt.predict.arrays.rows import find_leaves
from duckopt.pushdown.sums import scatter
from duckopt_udfs.common.layout import TINY, Floats, Ints, Loss
from duckopt_udfs.prove.layout import Problem, Resolutions

RESOLUTIONS = Resolutions()
# A cell's mass blends its loss in the best tree so far, its loss in a single leaf, and its weight.
_MASS_SHARES = (0.5, 0.25, 0.25)


def build_problem(
    encoding: Encoding,
    loss: Loss,
    orders: list[Order],
    tree: Tree,
    penalty: float,
    tolerance: float,
) -> Problem:
    """The problem of beating a tree. Its costs leave out each cell's cost in a leaf of its own."""
    cells = encoding.cells
    codes = np.array([ranks[cells.codes[feature]] for feature, ranks in orders], np.uint32)
    slots, values = cells.slots, cells.values
    coefficients = loss.coefficients[loss.minimums > 0] / loss.minimums[loss.minimums > 0, None]
    slacks = (coefficients[:, slots] * values).sum(axis=1).max(axis=0, initial=0.0)
    if has_offsets := bool(cells.lower_bounds.any()):
        slots = np.vstack([slots, np.full_like(slots[0], coefficients.shape[1])])
        values = np.vstack([values, -cells.lower_bounds])
        coefficients = np.pad(coefficients, ((0, 0), (0, 1)))
    # Under a leaf minimum, the best threshold may lie inside a run of one label.
    has_labels = len(slots) == 1 and not len(coefficients)
    masses = _masses(encoding, tree)
    return Problem(
        codes=codes,
        order=np.argsort(codes, axis=1, kind="stable").astype(np.uint32),
        n_codes=codes.max(axis=1).astype(np.int64) + 1,
        slots=np.ascontiguousarray(slots),
        values=np.ascontiguousarray(values),
        masses=masses,
        slacks=slacks,
        labels=slots[0].astype(np.int64) if has_labels else np.full(len(masses), -1),
        loss=loss._replace(
            coefficients=np.ascontiguousarray(coefficients), minimums=np.ones(len(coefficients))
        ),
        has_offsets=has_offsets,
        penalty=penalty,
        tolerance=tolerance,
        least_mass=float(masses.min()),
        resolutions=RESOLUTIONS,
    )


def _masses(encoding: Encoding, tree: Tree) -> Floats:
    """They add up to about the tree's loss. They steer the search, and never change its result."""
    table = encoding.table
    leaves = np.unique(find_leaves(tree, table.rows), return_inverse=True)[1]
    parts = (_cell_losses(encoding, leaves), _cell_losses(encoding, 0 * leaves), table.weights)
    shares = sum(share * part / part.sum() for share, part in zip(_MASS_SHARES, parts, strict=True))
    # A least mass bounds the number of bisections, however uneven the weights.
    return np.asarray((shares + 0.01 / len(table)) * (parts[0].sum() + 1e-3 * parts[1].sum()))


def _cell_losses(encoding: Encoding, leaves: Ints) -> Floats:
    table = encoding.table
    gradients = encoding.task.gradients(table.sum_by(leaves, leaves.max() + 1))
    losses = (gradients[leaves, table.slots] * table.values).sum(axis=0)
    return np.asarray(np.maximum(losses - encoding.cells.lower_bounds, 1e-300))


def rounding_error(encoding: Encoding) -> float:
    """The most by which floating point can misstate the cost of a tree."""
    cells, task = encoding.cells, encoding.task
    amounts = np.vstack([cells.values, cells.lower_bounds])
    # Whole numbers add up exactly. Otherwise each addition may lose a last digit.
    n_roundings = 256 + (0 if (amounts % 1 == 0).all() else amounts.shape[1])
    error = n_roundings * np.finfo(float).eps * np.abs(amounts).sum()
    # The losses divide by no less than TINY. Scaling a cell up shows what that does to its cost.
    light = np.flatnonzero(((cells.values != 0) & (np.abs(cells.values) < TINY)).any(axis=0))
    slots, values = encoding.table.slots[:, light], encoding.table.values[:, light]
    alone = scatter(np.arange(len(light)), len(light), slots, values, encoding.table.n_sums)
    searched = alone[:, task.searched]
    return float(
        error + np.abs(task.costs(searched * 2.0**100) / 2.0**100 - task.costs(searched)).sum()
    )
