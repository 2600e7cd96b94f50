"""The node move for hyperplanes: find a plane that sends each cell to the side it prefers.

Starts are the present split, a convex fit, and random planes. The best of them loses the inputs
that do not pay, and is then polished by exact scans, or snapped to the weights that are allowed.
"""

from typing import NamedTuple

import numpy as np

from duckopt_udfs.algebra import assign, fill, scale
from duckopt_udfs.benches import Sheet
from duckopt_udfs.chance import uniform
from duckopt_udfs.jit import inline, kernel
from duckopt_udfs.layout import (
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
from duckopt_udfs.plane_fits import (
    NEGLIGIBLE,
    leave_out_missing,
    mean_margin,
    project,
    scan,
    shift,
    smooth,
)
from duckopt_udfs.plane_sheets import (
    PREFIX,
    gather_cells,
    gather_inputs,
    read_split,
    write_weights,
)
from duckopt_udfs.plane_terms import Tariff, appraise, count_terms, snap, thin_out
from duckopt_udfs.workspace import Work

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
def _set_sharpness(sheet: Sheet, weights: Floats, sharpness: float) -> None:
    project(sheet, weights, sheet.margins[: sheet.size[1]])
    scale(weights, sharpness / mean_margin(sheet))


@kernel
def _start_convex(sheet: Sheet, weights: Floats) -> None:
    """The first step from zero is the discriminant, and later ones approach a logistic fit."""
    count, reaches = sheet.size[1], sheet.steps
    fill(reaches[:count], _FAR)
    for slot in range(1, len(weights)):
        for position in range(count):
            reaches[position] = max(reaches[position], abs(sheet.columns[slot, position]))
    for position in range(count):
        sheet.pulls[position] = sheet.regrets[position] * _FAR / reaches[position]
    fill(weights, 0.0)
    smooth(sheet, weights, count, 4, True)
    assign(sheet.pulls[:count], sheet.regrets)


@kernel
def _start_random(sheet: Sheet, scratch: Scratch, restarts: int, best: Floats) -> None:
    """Race random planes, each through a random cell, on a sample."""
    weights, count, least = sheet.weights[2][: len(best)], min(sheet.size[1], PREFIX), np.inf
    for _ in range(restarts):
        through, weights[0] = int(uniform(scratch.random) * count), 0.0
        for slot in range(1, len(best)):
            weights[slot] = (uniform(scratch.random) - 0.5) * 4.0 / len(best) ** 0.5
            weights[0] -= weights[slot] * sheet.columns[slot, through]
        value = smooth(sheet, weights, count, 3, False)
        if value < least:
            least = value
            assign(best, weights)


@kernel
def _fit_dense(cells: Cells, scratch: Scratch, tree: Tree, request: Request) -> float:
    """Leave the best plane on all slots in `weights[0]`. Returns its regret, ignoring missing."""
    sheet, rules = scratch.bench.sheet, cells.formulas.planes
    n_slots, count = sheet.size[0], sheet.size[1]
    best, weights, least = sheet.weights[0][:n_slots], sheet.weights[1][:n_slots], np.inf
    for slot in range(n_slots):
        sheet.is_on[slot] = True
    assign(sheet.pulls[:count], sheet.regrets)
    for start in range(3):
        if start == 0:
            if not read_split(cells, sheet, tree, request.node, weights):
                continue
            if tree.nodes[request.node]["feature"] != PLANE:
                shift(sheet, weights)
            # From blurred, which can move far, to so sharp that only the nearest cells count.
            _set_sharpness(sheet, weights, 2.0 * (count / 50) ** (0.5 * uniform(scratch.random)))
        elif not request.is_thorough and least < np.inf:
            break
        elif start == 1:
            _start_convex(sheet, weights)
        else:
            _start_random(sheet, scratch, rules.restarts, weights)
        smooth(sheet, weights, count, _STEPS, False)
        regret = shift(sheet, weights)
        if regret < least:
            least = regret
            assign(best, weights)
    return least


@kernel
def _polish(sheet: Sheet, rules: PlaneRules, tariff: Tariff, best: Floats, least: float) -> float:
    """Sharpen a plane on the cells that have all its inputs, and then scan each weight."""
    weights = sheet.weights[1][: len(best)]
    for slot in range(1, len(best)):
        sheet.is_on[slot] = best[slot] != 0.0
    assign(weights, best)
    for stage in range(2):
        leave_out_missing(sheet, weights)
        if stage == 0:
            scale(weights, 2.0)
            smooth(sheet, weights, sheet.size[1], _STEPS - 1, False)
        else:
            project(sheet, weights, sheet.margins[: sheet.size[1]])
            for slot in range(1, len(best)):
                if sheet.is_on[slot]:
                    scan(sheet, weights, slot)
        value = appraise(sheet, rules, tariff, weights)
        if value < least - NEGLIGIBLE - stage * tariff.chance:
            least = value
            assign(best, weights)
        assign(weights, best)
    return least


@inline
def _chance_gain(sheet: Sheet, regret: float) -> float:
    """What a useless input gains grows with the cube root of the regret that is left to gain."""
    for position in range(sheet.size[1]):
        regret -= min(sheet.regrets[position], 0.0)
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
def _adopt(sheet: Sheet, rules: PlaneRules, family: int, best: Floats, plane: Floats) -> None:
    write_weights(sheet, best, plane)
    plane[COMPLEXITY] = rules.penalties[family, count_terms(sheet, rules, best)[1]]
    missing = leave_out_missing(sheet, best)
    plane[FAMILY], plane[MISSING_SIDE] = family, missing > 0.0 if missing else best[0] > 0.0


@kernel
def tilt(
    cells: Cells, work: Work, source: Tree, target: Tree, rows: Indices, request: Request
) -> bool:
    """Give the target's node a plane for `work.regrets`, if one meets the request."""
    rules, sheet, node = cells.formulas.planes, work.scratch.bench.sheet, request.node
    unit = gather_cells(sheet, rows, work.regrets) if len(rules.kinds) else 0.0
    if unit == 0.0:
        return False
    bar, n_held = (
        (request.bar - request.tolerance) / unit,
        _inputs_of(source, node, len(rules.owners)),
    )
    is_found = False
    for family in range(len(rules.kinds)):
        best = sheet.weights[0][: gather_inputs(sheet, cells.formulas, family, source, node)]
        if len(best) < 3:
            continue
        regret = _fit_dense(cells, work.scratch, source, request)
        if not regret < bar + _chance_gain(sheet, regret):
            continue
        chance = _CHANCE * _chance_gain(sheet, regret)
        tariff = Tariff(family, request.penalty / unit, chance)
        value, orientation = thin_out(sheet, rules, tariff, best), 1.0
        if value < np.inf and rules.kinds[family] == CONTINUOUS:
            value = _polish(sheet, rules, tariff, best, value)
        elif value < np.inf:
            value, orientation = snap(sheet, rules, tariff, best)
        n_inputs = count_terms(sheet, rules, best)[0]
        if value < bar + chance * min(n_held, n_inputs):
            bar, n_held, is_found = value - chance * n_inputs, n_inputs, True
            _adopt(sheet, rules, family, best, target.planes[node])
            target.nodes[node]["feature"], target.planes[node, ORIENTATION] = PLANE, orientation
    return is_found
