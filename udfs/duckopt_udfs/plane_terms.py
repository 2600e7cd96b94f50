"""Which terms a hyperplane keeps, and which values their weights take."""

from typing import NamedTuple

import numpy as np

from duckopt_udfs.algebra import add_scaled, assign, fill, solve
from duckopt_udfs.benches import Sheet
from duckopt_udfs.jit import inline, kernel
from duckopt_udfs.layout import INTEGER, Floats, PlaneRules
from duckopt_udfs.plane_fits import NEGLIGIBLE, judge, smooth

# The smooth fit is renewed when this share of its inputs is left.
_STALE = 0.7
_PATIENCE, _SWEEPS = 3, 3


class Tariff(NamedTuple):
    """What a plane pays beside its regret, in the sheet's units."""

    family: int
    penalty: float  # per unit of complexity
    chance: float  # per input: about what one more would gain on noise alone


@kernel
def count_terms(sheet: Sheet, rules: PlaneRules, weights: Floats) -> tuple[int, int]:
    """The number of a plane's inputs, and of its features."""
    n_inputs, n_features, previous = 0, 0, -1
    for slot in range(1, len(weights)):
        if weights[slot] != 0.0:
            owner = rules.owners[sheet.inputs[slot]]
            n_inputs, n_features, previous = n_inputs + 1, n_features + (owner != previous), owner
    return n_inputs, n_features


@kernel
def appraise(sheet: Sheet, rules: PlaneRules, tariff: Tariff, weights: Floats) -> float:
    """Give a plane its best offset. Returns its regret plus its tariff: infinite if not allowed."""
    n_inputs, n_features = count_terms(sheet, rules, weights)
    size = rules.penalties[tariff.family, n_features]
    if size == np.inf:
        return np.inf
    return float(judge(sheet, weights) + tariff.penalty * (size - 1.0) + tariff.chance * n_inputs)


@kernel
def _refit(sheet: Sheet, weights: Floats, n_steps: int) -> None:
    """Smooth a plane on the inputs that it has, and invert the Hessian there."""
    for slot in range(1, len(weights)):
        sheet.is_on[slot] = weights[slot] != 0.0
    assign(sheet.pulls[: sheet.size[1]], sheet.regrets)
    smooth(sheet, weights, sheet.size[1], n_steps, False)
    for slot in range(len(weights)):
        row = sheet.inverse[slot][: len(weights)]
        fill(row, 0.0)
        if sheet.is_on[slot]:
            row[slot] = 1.0
            solve(sheet.factor, row)


@kernel
def _drop_weakest(sheet: Sheet, weights: Floats) -> None:
    """Remove the input whose loss the others can best make up for, and let them."""
    inverse, weakest, least = sheet.inverse, 0, np.inf
    for slot in range(1, len(weights)):
        if weights[slot] != 0.0:
            worth = weights[slot] * weights[slot] / max(inverse[slot, slot], 1e-300)
            worth -= max(sheet.harms[slot], 0.0)
            if not weakest or worth < least:
                weakest, least = slot, worth
    row, pivot = inverse[weakest], max(inverse[weakest, weakest], 1e-300)
    add_scaled(weights, -weights[weakest] / pivot, row)
    weights[weakest] = 0.0
    for slot in range(len(weights)):
        if slot != weakest:
            add_scaled(inverse[slot][: len(weights)], -inverse[slot, weakest] / pivot, row)
            inverse[slot, weakest] = 0.0


@kernel
def thin_out(sheet: Sheet, rules: PlaneRules, tariff: Tariff, best: Floats) -> float:
    """Drop a plane's inputs one by one, and keep the best plane on the way. Returns its value."""
    weights = sheet.weights[1][: len(best)]
    least, misses, n_fitted = appraise(sheet, rules, tariff, best), 0, len(best)
    assign(weights, best)
    _refit(sheet, weights, 1)
    for _ in range(len(best)):
        n_inputs, n_features = count_terms(sheet, rules, weights)
        if n_features < 2 or n_inputs == 2 or misses == _PATIENCE:
            break
        _drop_weakest(sheet, weights)
        if n_inputs - 1 <= _STALE * n_fitted:
            _refit(sheet, weights, 2)
            n_fitted = n_inputs - 1
        value = appraise(sheet, rules, tariff, weights)
        # An infinite value is no miss: the plane has yet to get sparse enough.
        misses = misses + 1 if value > least + NEGLIGIBLE else 0
        if value < least:
            least = value
            assign(best, weights)
    return least


@inline
def _nearest(rules: PlaneRules, family: int, wanted: float) -> float:
    if rules.kinds[family] == INTEGER:
        return float(np.rint(wanted))
    best = 0.0
    for value in rules.values[family]:
        best = value if abs(value - wanted) < abs(best - wanted) else best
    return best


@inline
def _unit(sheet: Sheet, rules: PlaneRules, slot: int) -> float:
    """A slot's weight, if the user's is 1."""
    return float(sheet.spreads[slot] * rules.units[sheet.inputs[slot]])


@kernel
def snap(sheet: Sheet, rules: PlaneRules, tariff: Tariff, best: Floats) -> tuple[float, float]:
    """Replace a plane by a near one whose weights are allowed. Returns its value and orientation.

    With an orientation of -1, it is the negated weights that are allowed.
    """
    free, weights, family = (
        sheet.weights[2][: len(best)],
        sheet.weights[1][: len(best)],
        tariff.family,
    )
    assign(free, best)
    heaviest, finest, smallest = 1, 1, np.inf
    for slot in range(1, len(best)):
        heaviest = slot if abs(free[slot]) > abs(free[heaviest]) else heaviest
        if 0.0 < abs(free[slot]) / _unit(sheet, rules, slot) < smallest:
            finest, smallest = slot, abs(free[slot]) / _unit(sheet, rules, slot)
    least, orientation = np.inf, 1.0
    for value in rules.values[family]:
        for anchor in (finest, heaviest):
            factor = value * _unit(sheet, rules, anchor) / free[anchor]
            weights[0] = abs(factor) * free[0]
            for slot in range(1, len(best)):
                unit = _unit(sheet, rules, slot)
                allowed = _nearest(rules, family, factor * free[slot] / unit)
                weights[slot] = np.sign(factor) * allowed * unit
            found = appraise(sheet, rules, tariff, weights)
            if found < least - tariff.chance - NEGLIGIBLE:
                least, orientation = found, np.sign(factor)
                assign(best, weights)
    if least < np.inf:
        least = _step_weights(sheet, rules, tariff, best, orientation, least)
    return least, orientation


@kernel
def _step_weights(
    sheet: Sheet, rules: PlaneRules, tariff: Tariff, best: Floats, orientation: float, least: float
) -> float:
    """Try each weight at other allowed values, while that helps."""
    weights, values = sheet.weights[1][: len(best)], rules.values[tariff.family]
    is_integer = rules.kinds[tariff.family] == INTEGER
    for _ in range(_SWEEPS):
        before = least
        for slot in range(1, len(best)):
            unit = orientation * _unit(sheet, rules, slot)
            for choice in range(3 if is_integer else len(values) + 1):
                assign(weights, best)
                if choice == 0:
                    weights[slot] = 0.0
                elif is_integer:
                    weights[slot] = (np.rint(best[slot] / unit) + 2 * choice - 3) * unit
                else:
                    weights[slot] = values[choice - 1] * unit
                if weights[slot] != best[slot]:
                    found = appraise(sheet, rules, tariff, weights)
                    if found < least - NEGLIGIBLE:
                        least = found
                        assign(best, weights)
        if least == before:
            break
    return least
