"""Laying out a node's cells for a hyperplane search, and moving planes on and off the sheet."""

import numpy as np

from duckopt_udfs.algebra import fill, scale
from duckopt_udfs.benches import MAX_INPUTS, Sheet
from duckopt_udfs.jit import kernel, reassociated
from duckopt_udfs.layout import PLANE, THRESHOLD, Cells, Floats, Formulas, Indices, Tree
from duckopt_udfs.trees import side_of

# Random starts race on this many cells.
PREFIX = 400


@kernel
def gather_cells(sheet: Sheet, rows: Indices, regrets: Floats) -> float:
    """List the cells with a regret. Returns its mean size, or 0 if all prefer one side."""
    stride, count, upper, lower = len(rows) // PREFIX + 1, 0, 0.0, 0.0
    for offset in range(stride):
        for position in range(offset, len(rows), stride):
            cell = rows[position]
            sheet.members[count] = cell
            count += regrets[cell] != 0.0
            upper += max(regrets[cell], 0.0)
            lower -= min(regrets[cell], 0.0)
    if upper == 0.0 or lower == 0.0:
        return 0.0
    sheet.size[1], unit = count, (upper + lower) / count
    for position in range(count):
        sheet.regrets[position] = regrets[sheet.members[position]] / unit
    return unit


@reassociated
def _standardise(column: Floats, regrets: Floats) -> tuple[float, float, int]:
    """Centre a column, with 0 for missing. Returns its mean, its mean deviation, and its gaps."""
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
def _load(sheet: Sheet, formulas: Formulas, index: int, slot: int) -> bool:
    """Put an input in a slot, centred. Returns whether it varies."""
    column, inputs = sheet.columns[slot][: sheet.size[1]], formulas.inputs
    for position in range(len(column)):
        column[position] = inputs[sheet.members[position], index]
    centre, spread, n_missing = _standardise(column, sheet.regrets)
    sheet.inputs[slot], sheet.centres[slot], sheet.spreads[slot] = index, centre, spread
    upper, lower = 0.0, 0.0
    for position in range(len(column) if n_missing else 0):
        is_absent = np.isnan(inputs[sheet.members[position], index])
        sheet.absences[slot, position] = is_absent
        upper += is_absent * max(sheet.regrets[position], 0.0)
        lower -= is_absent * min(sheet.regrets[position], 0.0)
    sheet.harms[slot] = min(upper, lower) if n_missing else -1.0
    return spread > 1e-10 * abs(centre) + 1e-100


@kernel
def _screen(sheet: Sheet, formulas: Formulas, family: int, plane: Floats) -> None:
    """Give a positive merit to the inputs to use: all that fit, else the most promising."""
    merits, n_kept = sheet.merits, 0
    for index in range(len(merits)):
        merits[index] = formulas.planes.allowed[family, index]
        n_kept += formulas.planes.allowed[family, index]
    if n_kept <= MAX_INPUTS:
        return
    for index in range(len(merits)):
        if merits[index]:
            trend = 0.0
            if _load(sheet, formulas, index, 1):
                for position in range(sheet.size[1]):
                    trend += sheet.regrets[position] * sheet.columns[1, position] / sheet.spreads[1]
            merits[index] = 1.0 + abs(trend) + 1e100 * (len(plane) and plane[index] != 0.0)
    for _ in range(n_kept - MAX_INPUTS):
        weakest, least = 0, np.inf
        for index in range(len(merits)):
            if 0.0 < merits[index] < least:
                weakest, least = index, merits[index]
        merits[weakest] = 0.0


@kernel
def gather_inputs(sheet: Sheet, formulas: Formulas, family: int, tree: Tree, node: int) -> int:
    """Fill the slots from a family's inputs. Returns their number."""
    rules, count, n_slots, widest = formulas.planes, sheet.size[1], 1, 0.0
    is_plane = tree.nodes[node]["feature"] == PLANE
    _screen(sheet, formulas, family, tree.planes[node][: len(sheet.merits) * is_plane])
    fill(sheet.columns[0][:count], 1.0)
    for index in range(len(sheet.merits)):
        if sheet.merits[index] and _load(sheet, formulas, index, n_slots):
            widest = max(widest, sheet.spreads[n_slots] * rules.units[index])
            n_slots += 1
    for slot in range(1, n_slots):
        if not rules.is_normalised:
            sheet.spreads[slot] = widest / rules.units[sheet.inputs[slot]]
        scale(sheet.columns[slot][:count], 1.0 / sheet.spreads[slot])
    sheet.size[0] = n_slots
    return n_slots


@kernel
def read_split(cells: Cells, sheet: Sheet, tree: Tree, node: int, weights: Floats) -> bool:
    """Write a node's split as weights, as nearly as the slots allow. Returns whether any is set."""
    feature, plane = tree.nodes[node]["feature"], tree.planes[node]
    weights[0], is_set = -plane[THRESHOLD] if feature == PLANE else 0.0, False
    for slot in range(1, len(weights)):
        index, weights[slot] = sheet.inputs[slot], 0.0
        if feature == PLANE:
            weights[slot] = plane[index] * sheet.spreads[slot]
            weights[0] += plane[index] * sheet.centres[slot]
        elif cells.formulas.planes.owners[index] == feature:
            for position in range(min(sheet.size[1], PREFIX)):
                side = side_of(cells, tree, node, sheet.members[position])
                weights[slot] += (side - 0.5) * sheet.columns[slot, position]
        is_set |= weights[slot] != 0.0
    return is_set


@kernel
def write_weights(sheet: Sheet, weights: Floats, plane: Floats) -> None:
    """Write a plane's weights and threshold, in the units of the cells' inputs."""
    fill(plane, 0.0)
    plane[THRESHOLD] = -weights[0]
    for slot in range(1, len(weights)):
        plane[sheet.inputs[slot]] = weights[slot] / sheet.spreads[slot]
        plane[THRESHOLD] += plane[sheet.inputs[slot]] * sheet.centres[slot]
