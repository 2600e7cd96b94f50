"""The node move for hyperplanes: find a plane that sends each cell to the side it prefers.

Starts are the present split, a convex fit, and random planes. The best of them loses the inputs
that do not pay, and is then polished by exact scans, or snapped to the weights that are allowed.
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
    leave_out_missing,
    mean_margin,
    project,
    scan,
    shift,
    smooth,
)
from duckopt_udfs.oblique.sparsity import Penalty, appraise, count_terms, snap, thin_out
from duckopt_udfs.search.workspace import Work

# Cells further out than this many mean deviations pull less on the convex fit.
_FAR = 4.0
_STEPS = 4
# The factor on `_chance_gain` that an input must beat.
_CHANCE = 0.3


class Request(NamedTuple):
    """A plane is wanted at `node`, with a regret under `bar` after its extra penalty."""

    node: int
    bar: float
    penalty: float
    tolerance: float
    is_thorough: bool  # whether to start from anything but the present split


@kernel
def _set_sharpness(design: DesignMatrix, weights: Floats, sharpness: float) -> None:
    project(design, weights, design.margins[: design.size[1]])
    scale(weights, sharpness / mean_margin(design))


@kernel
def _start_convex(design: DesignMatrix, weights: Floats) -> None:
    """The first step from zero is the discriminant, and later ones approach a logistic fit."""
    count, reaches = design.size[1], design.steps
    fill(reaches[:count], _FAR)
    for slot in range(1, len(weights)):
        for position in range(count):
            reaches[position] = max(reaches[position], abs(design.columns[slot, position]))
    for position in range(count):
        design.pulls[position] = design.regrets[position] * _FAR / reaches[position]
    fill(weights, 0.0)
    smooth(design, weights, count, 4, True)
    assign(design.pulls[:count], design.regrets)


@kernel
def _start_random(design: DesignMatrix, scratch: Scratch, restarts: int, best: Floats) -> None:
    """Race random planes, each through a random cell, on a sample."""
    weights, count, least = design.weights[2][: len(best)], min(design.size[1], PREFIX), np.inf
    for _ in range(restarts):
        through, weights[0] = int(uniform(scratch.random) * count), 0.0
        for slot in range(1, len(best)):
            weights[slot] = (uniform(scratch.random) - 0.5) * 4.0 / len(best) ** 0.5
            weights[0] -= weights[slot] * design.columns[slot, through]
        value = smooth(design, weights, count, 3, False)
        if value < least:
            least = value
            assign(best, weights)


@kernel
def _fit_dense(cells: Cells, scratch: Scratch, tree: Tree, request: Request) -> float:
    """Leave the best plane on all slots in `weights[0]`. Returns its regret, ignoring missing."""
    design, rules = scratch.formula_workspace.design, cells.formulas.planes
    n_slots, count = design.size[0], design.size[1]
    best, weights, least = design.weights[0][:n_slots], design.weights[1][:n_slots], np.inf
    for slot in range(n_slots):
        design.is_on[slot] = True
    assign(design.pulls[:count], design.regrets)
    for start in range(3):
        if start == 0:
            if not read_split(cells, design, tree, request.node, weights):
                continue
            if tree.nodes[request.node]["feature"] != PLANE:
                shift(design, weights)
            # From blurred, which can move far, to so sharp that only the nearest cells count.
            _set_sharpness(design, weights, 2.0 * (count / 50) ** (0.5 * uniform(scratch.random)))
        elif not request.is_thorough and least < np.inf:
            break
        elif start == 1:
            _start_convex(design, weights)
        else:
            _start_random(design, scratch, rules.restarts, weights)
        smooth(design, weights, count, _STEPS, False)
        regret = shift(design, weights)
        if regret < least:
            least = regret
            assign(best, weights)
    return least


@kernel
def _polish(
    design: DesignMatrix, rules: PlaneRules, tariff: Penalty, best: Floats, least: float
) -> float:
    """Sharpen a plane on the cells that have all its inputs, and then scan each weight."""
    weights = design.weights[1][: len(best)]
    for slot in range(1, len(best)):
        design.is_on[slot] = best[slot] != 0.0
    assign(weights, best)
    for stage in range(2):
        leave_out_missing(design, weights)
        if stage == 0:
            scale(weights, 2.0)
            smooth(design, weights, design.size[1], _STEPS - 1, False)
        else:
            project(design, weights, design.margins[: design.size[1]])
            for slot in range(1, len(best)):
                if design.is_on[slot]:
                    scan(design, weights, slot)
        value = appraise(design, rules, tariff, weights)
        if value < least - NEGLIGIBLE - stage * tariff.chance:
            least = value
            assign(best, weights)
        assign(weights, best)
    return least


@inline
def _chance_gain(design: DesignMatrix, regret: float) -> float:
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
def _adopt(
    design: DesignMatrix, rules: PlaneRules, family: int, best: Floats, plane: Floats
) -> None:
    write_weights(design, best, plane)
    plane[COMPLEXITY] = rules.penalties[family, count_terms(design, rules, best)[1]]
    missing = leave_out_missing(design, best)
    plane[FAMILY], plane[MISSING_SIDE] = family, missing > 0.0 if missing else best[0] > 0.0


@kernel
def tilt(
    cells: Cells, work: Work, source: Tree, target: Tree, rows: Indices, request: Request
) -> bool:
    """Give the target's node a plane for `work.regrets`, if one meets the request."""
    rules, design, node = cells.formulas.planes, work.scratch.formula_workspace.design, request.node
    unit = gather_cells(design, rows, work.regrets) if len(rules.kinds) else 0.0
    if unit == 0.0:
        return False
    bar, n_held = (
        (request.bar - request.tolerance) / unit,
        _inputs_of(source, node, len(rules.owners)),
    )
    is_found = False
    for family in range(len(rules.kinds)):
        best = design.weights[0][: gather_inputs(design, cells.formulas, family, source, node)]
        if len(best) < 3:
            continue
        regret = _fit_dense(cells, work.scratch, source, request)
        if not regret < bar + _chance_gain(design, regret):
            continue
        chance = _CHANCE * _chance_gain(design, regret)
        tariff = Penalty(family, request.penalty / unit, chance)
        value, orientation = thin_out(design, rules, tariff, best), 1.0
        if value < np.inf and rules.kinds[family] == CONTINUOUS:
            value = _polish(design, rules, tariff, best, value)
        elif value < np.inf:
            value, orientation = snap(design, rules, tariff, best)
        n_inputs = count_terms(design, rules, best)[0]
        if value < bar + chance * min(n_held, n_inputs):
            bar, n_held, is_found = value - chance * n_inputs, n_inputs, True
            _adopt(design, rules, family, best, target.planes[node])
            target.nodes[node]["feature"], target.planes[node, ORIENTATION] = PLANE, orientation
    return is_found
