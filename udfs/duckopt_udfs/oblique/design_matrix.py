"""The standardised design matrix of a node's cells, and converting planes to and from it."""

import numpy as np

from duckopt_udfs._numba.jit import kernel, reassociated
from duckopt_udfs.common.algebra import fill, scale
from duckopt_udfs.common.formula_workspace import MAX_INPUTS, DesignMatrix
from duckopt_udfs.common.layout import PLANE, THRESHOLD, Cells, Floats, Formulas, Indices, Tree
from duckopt_udfs.common.routing import side_of

# Random starts are compared on this many cells.
PREFIX = 400


@kernel
def gather_cells(design: DesignMatrix, rows: Indices, regrets: Floats) -> float:
    """List the cells with a regret. Returns its mean size, or 0 if all prefer one side."""
    stride, count, upper, lower = len(rows) // PREFIX + 1, 0, 0.0, 0.0
    for offset in range(stride):
        for position in range(offset, len(rows), stride):
            cell = rows[position]
            design.members[count] = cell
            count += regrets[cell] != 0.0
            upper += max(regrets[cell], 0.0)
            lower -= min(regrets[cell], 0.0)
    if upper == 0.0 or lower == 0.0:
        return 0.0
    design.size[1], unit = count, (upper + lower) / count
    for position in range(count):
        design.regrets[position] = regrets[design.members[position]] / unit
    return unit


@reassociated
def _standardise(column: Floats, regrets: Floats) -> tuple[float, float, int]:
    """Centre a column, with 0 for missing. Returns its mean, mean deviation and missing count."""
    total, weight, n_missing = 0.0, 1e-300, 0
    for position in range(len(column)):
        value, size = column[position], abs(regrets[position])
        total += size * value if value == value else 0.0
        weight += size if value == value else 0.0
        n_missing += value != value
    centre, deviation = total / weight, 0.0
    for position in range(len(column)):
        value = column[position]
        column[position] = value - centre if value == value else 0.0
        deviation += abs(regrets[position] * column[position])
    return centre, deviation / weight, n_missing


@kernel
def _load(design: DesignMatrix, formulas: Formulas, index: int, slot: int) -> bool:
    """Put an input in a slot, centred. Returns whether it varies."""
    column, inputs = design.columns[slot][: design.size[1]], formulas.inputs
    for position in range(len(column)):
        column[position] = inputs[design.members[position], index]
    centre, spread, n_missing = _standardise(column, design.regrets)
    design.inputs[slot], design.centres[slot], design.spreads[slot] = index, centre, spread
    upper, lower = 0.0, 0.0
    for position in range(len(column) if n_missing else 0):
        is_absent = np.isnan(inputs[design.members[position], index])
        design.absences[slot, position] = is_absent
        upper += is_absent * max(design.regrets[position], 0.0)
        lower -= is_absent * min(design.regrets[position], 0.0)
    design.missing_regrets[slot] = min(upper, lower) if n_missing else -1.0
    return spread > 1e-10 * abs(centre) + 1e-100


@kernel
def _screen(design: DesignMatrix, formulas: Formulas, family: int, plane: Floats) -> None:
    """Give a positive score to the inputs to use: all that fit, else the most promising."""
    scores, n_kept = design.scores, 0
    for index in range(len(scores)):
        scores[index] = formulas.planes.allowed[family, index] and design.is_open[index]
        n_kept += scores[index] != 0.0
    if n_kept <= MAX_INPUTS:
        return
    for index in range(len(scores)):
        if scores[index]:
            trend = 0.0
            if _load(design, formulas, index, 1):
                for position in range(design.size[1]):
                    trend += (
                        design.regrets[position] * design.columns[1, position] / design.spreads[1]
                    )
            scores[index] = 1.0 + abs(trend) + 1e100 * (len(plane) and plane[index] != 0.0)
    for _ in range(n_kept - MAX_INPUTS):
        weakest, least = 0, np.inf
        for index in range(len(scores)):
            if 0.0 < scores[index] < least:
                weakest, least = index, scores[index]
        scores[weakest] = 0.0


@kernel
def gather_inputs(
    design: DesignMatrix, formulas: Formulas, family: int, tree: Tree, node: int
) -> int:
    """Fill the slots from a family's inputs. Returns their number."""
    rules, count, n_slots, widest = formulas.planes, design.size[1], 1, 0.0
    is_plane = tree.nodes[node]["feature"] == PLANE
    _screen(design, formulas, family, tree.planes[node][: len(design.scores) * is_plane])
    fill(design.columns[0][:count], 1.0)
    for index in range(len(design.scores)):
        if design.scores[index] and _load(design, formulas, index, n_slots):
            widest = max(widest, design.spreads[n_slots] * rules.units[index])
            n_slots += 1
    for slot in range(1, n_slots):
        if not rules.is_normalised:
            design.spreads[slot] = widest / rules.units[design.inputs[slot]]
        scale(design.columns[slot][:count], 1.0 / design.spreads[slot])
    design.size[0] = n_slots
    return n_slots


@kernel
def read_split(cells: Cells, design: DesignMatrix, tree: Tree, node: int, weights: Floats) -> bool:
    """Write a node's split as weights, as nearly as the slots allow. Returns whether any is set."""
    feature, plane = tree.nodes[node]["feature"], tree.planes[node]
    weights[0], is_set = -plane[THRESHOLD] if feature == PLANE else 0.0, False
    for slot in range(1, len(weights)):
        index, weights[slot] = design.inputs[slot], 0.0
        if feature == PLANE:
            weights[slot] = plane[index] * design.spreads[slot]
            weights[0] += plane[index] * design.centres[slot]
        elif cells.formulas.planes.owners[index] == feature:
            for position in range(min(design.size[1], PREFIX)):
                side = side_of(cells, tree, node, design.members[position])
                weights[slot] += (side - 0.5) * design.columns[slot, position]
        is_set |= weights[slot] != 0.0
    return is_set


@kernel
def write_weights(design: DesignMatrix, weights: Floats, plane: Floats) -> None:
    """Write a plane's weights and threshold, in the units of the cells' inputs."""
    fill(plane, 0.0)
    plane[THRESHOLD] = -weights[0]
    for slot in range(1, len(weights)):
        plane[design.inputs[slot]] = weights[slot] / design.spreads[slot]
        plane[THRESHOLD] += plane[design.inputs[slot]] * design.centres[slot]
