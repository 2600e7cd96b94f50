"""The node move for hyperplanes: find a plane that sends each cell to the side it prefers.

Starts are the current split, a convex fit, and random planes. The best of them goes through
backward elimination, and is then refined by line searches or rounded to the allowed weights.
"""

from typing import NamedTuple

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.algebra import assign, fill, scale
from duckopt_udfs.common.formula_workspace import DesignMatrix
from duckopt_udfs.common.layout import (
    COMPLEXITY,
    CONTINUOUS,
    FAMILY,
    MISSING_SIDE,
    ORIENTATION,
    PLANE,
    Cells,
    Floats,
    Indices,
    PlaneRules,
    Scratch,
    Tree,
)
from duckopt_udfs.common.random import uniform
from duckopt_udfs.oblique.design_matrix import (
    PREFIX,
    gather_cells,
    gather_inputs,
    read_split,
    write_weights,
)
from duckopt_udfs.oblique.fitting import (
    NEGLIGIBLE,
    fit_offset,
    leave_out_missing,
    line_search,
    mean_margin,
    newton_fit,
    project,
)
from duckopt_udfs.oblique.sparsity import (
    Penalty,
    count_terms,
    eliminate_inputs,
    penalised_regret,
    round_weights,
)

# Cells further out than this many mean deviations weigh less in the convex fit.
_FAR = 4.0
_STEPS = 4
# The factor on `_noise_gain` that an input must beat.
_NOISE_FACTOR = 0.3


class Request(NamedTuple):
    """A plane is wanted at `node`, with a regret under `bound` after its extra penalty."""

    node: int
    bound: float
    penalty: float
    tolerance: float
    regrets: Floats  # (cell,)
    is_thorough: bool  # whether to start from anything but the current split


@kernel
def _set_sharpness(design: DesignMatrix, weights: Floats, sharpness: float) -> None:
    project(design, weights, design.margins[: design.size[1]])
    scale(weights, sharpness / mean_margin(design))


@kernel
def _start_convex(design: DesignMatrix, weights: Floats) -> None:
    """The first step from zero is the discriminant, and later ones approach a logistic fit."""
    count, extents = design.size[1], design.steps
    fill(extents[:count], _FAR)
    for slot in range(1, len(weights)):
        for position in range(count):
            extents[position] = max(extents[position], abs(design.columns[slot, position]))
    for position in range(count):
        design.active[position] = design.regrets[position] * _FAR / extents[position]
    fill(weights, 0.0)
    newton_fit(design, weights, count, 4, True)
    assign(design.active[:count], design.regrets)


@kernel
def _start_random(design: DesignMatrix, scratch: Scratch, restarts: int, best: Floats) -> None:
    """Keep the best of some random planes, each through a random cell, fitted on a sample."""
    weights, count, least = design.weights[2][: len(best)], min(design.size[1], PREFIX), np.inf
    for _ in range(restarts):
        through, weights[0] = int(uniform(scratch.random) * count), 0.0
        for slot in range(1, len(best)):
            weights[slot] = (uniform(scratch.random) - 0.5) * 4.0 / len(best) ** 0.5
            weights[0] -= weights[slot] * design.columns[slot, through]
        value = newton_fit(design, weights, count, 3, False)
        if value < least:
            least = value
            assign(best, weights)


@kernel
def _fit_dense(cells: Cells, scratch: Scratch, tree: Tree, request: Request) -> float:
    """Leave the best plane on all slots in `weights[0]`. Returns its regret, ignoring missing."""
    design, rules = scratch.design, cells.formulas.planes
    n_slots, count = design.size[0], design.size[1]
    best, weights, least = design.weights[0][:n_slots], design.weights[1][:n_slots], np.inf
    for slot in range(n_slots):
        design.is_used[slot] = True
    assign(design.active[:count], design.regrets)
    for start in range(3):
        if start == 0:
            if not read_split(cells, design, tree, request.node, weights):
                continue
            if tree.nodes[request.node]["feature"] != PLANE:
                fit_offset(design, weights)
            # From a smooth loss, which can move far, to so sharp that only the nearest cells count.
            _set_sharpness(design, weights, 2.0 * (count / 50) ** (0.5 * uniform(scratch.random)))
        elif not request.is_thorough and least < np.inf:
            break
        elif start == 1:
            _start_convex(design, weights)
        else:
            _start_random(design, scratch, rules.restarts, weights)
        newton_fit(design, weights, count, _STEPS, False)
        regret = fit_offset(design, weights)
        if regret < least:
            least = regret
            assign(best, weights)
    return least


@kernel
def _refine(
    design: DesignMatrix, rules: PlaneRules, penalty: Penalty, best: Floats, least: float
) -> float:
    """Sharpen a plane on the cells that have all its inputs, then line-search each weight."""
    weights = design.weights[1][: len(best)]
    for slot in range(1, len(best)):
        design.is_used[slot] = best[slot] != 0.0
    assign(weights, best)
    for stage in range(2):
        leave_out_missing(design, weights)
        if stage == 0:
            scale(weights, 2.0)
            newton_fit(design, weights, design.size[1], _STEPS - 1, False)
        else:
            project(design, weights, design.margins[: design.size[1]])
            for slot in range(1, len(best)):
                if design.is_used[slot]:
                    line_search(design, weights, slot)
        value = penalised_regret(design, rules, penalty, weights)
        if value < least - NEGLIGIBLE - stage * penalty.per_input:
            least = value
            assign(best, weights)
        assign(weights, best)
    return least


@inline
def _noise_gain(design: DesignMatrix, regret: float) -> float:
    """What a useless input gains grows with the cube root of the regret that is left to gain."""
    for position in range(design.size[1]):
        regret -= min(design.regrets[position], 0.0)
    return float(max(regret, 0.0) ** (1 / 3))


@inline
def _inputs_of(tree: Tree, node: int, n_inputs: int) -> int:
    if tree.nodes[node]["feature"] != PLANE:
        return 1
    count = 0
    for index in range(n_inputs):
        count += tree.planes[node, index] != 0.0
    return count


@kernel
def _write_plane(
    design: DesignMatrix, rules: PlaneRules, family: int, best: Floats, plane: Floats
) -> None:
    write_weights(design, best, plane)
    plane[COMPLEXITY] = rules.penalties[family, count_terms(design, rules, best)[1]]
    missing = leave_out_missing(design, best)
    plane[FAMILY], plane[MISSING_SIDE] = family, missing > 0.0 if missing else best[0] > 0.0


@kernel
def fit_hyperplane(
    cells: Cells, scratch: Scratch, source: Tree, target: Tree, rows: Indices, request: Request
) -> bool:
    """Give the target's node a plane, if one meets the request."""
    rules, design, node = cells.formulas.planes, scratch.design, request.node
    unit = gather_cells(design, rows, request.regrets) if len(rules.kinds) else 0.0
    if unit == 0.0:
        return False
    bound, is_improved = (request.bound - request.tolerance) / unit, False
    n_current = _inputs_of(source, node, len(rules.owners))
    for family in range(len(rules.kinds)):
        best = design.weights[0][: gather_inputs(design, cells.formulas, family, source, node)]
        if len(best) < 3:
            continue
        regret = _fit_dense(cells, scratch, source, request)
        if not regret < bound + _noise_gain(design, regret):
            continue
        per_input = _NOISE_FACTOR * _noise_gain(design, regret)
        penalty = Penalty(family, request.penalty / unit, per_input)
        value, orientation = eliminate_inputs(design, rules, penalty, best), 1.0
        if value < np.inf and rules.kinds[family] == CONTINUOUS:
            value = _refine(design, rules, penalty, best, value)
        elif value < np.inf:
            value, orientation = round_weights(design, rules, penalty, best)
        n_inputs = count_terms(design, rules, best)[0]
        if value < bound + per_input * min(n_current, n_inputs):
            bound, n_current, is_improved = value - per_input * n_inputs, n_inputs, True
            _write_plane(design, rules, family, best, target.planes[node])
            target.nodes[node]["feature"], target.planes[node, ORIENTATION] = PLANE, orientation
    return is_improved
