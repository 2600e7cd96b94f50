"""Linear leaves: sum their moments, fit them, and cost cells under them.

The loss's terms say what to fit: a lasso per target of a squared error, a lasso per treatment of a
prescription, and LDA for classes. A leaf's model has a formula in the row of each target's or
class's sum. Its moments are products of a cell's entries and regressors, never stored per cell:

    a row per sum      the entries of that sum, times each regressor
    one row            weight times each regressor's square
    a square per gram  weight times each product of two regressors, in the lower triangle
"""

import math

import numpy as np

from duckopt_udfs._numba.jit import entry, inline, kernel, reassociated
from duckopt_udfs._numba.references import by_reference
from duckopt_udfs.common.algebra import dot, fill
from duckopt_udfs.common.formula_workspace import RUN, LeafWorkspace
from duckopt_udfs.common.layout import (
    LEAF,
    TINY,
    Cells,
    Floats,
    Indices,
    Ints,
    LeafRules,
    Loss,
    Tree,
)
from duckopt_udfs.common.losses import (
    COST_MATRIX,
    ENTROPY,
    GINI,
    MISCLASSIFICATION,
    PRESCRIPTION,
    SQUARED,
)
from duckopt_udfs.common.routing import find_leaf
from duckopt_udfs.linear.lasso import (
    PIVOT,
    SQUARES,
    centre_gram,
    descend_moments,
    descend_residuals,
    set_pivot,
)

SWEEPS = 200
# Of a regressor's variance in the whole table.
VARIANCE_FLOOR = 1e-3
# The score of a class that a leaf never saw. That of its commonest class is 0.
ABSENT = -50.0


@kernel
def _add_firsts(
    cells: Cells, workspace: LeafWorkspace, rows: Indices, index: int, moments: Floats
) -> None:
    """Add one entry of each cell of a run, times its regressors."""
    slots, values, columns = (
        cells.slots[index],
        workspace.weighted[: len(rows)],
        workspace.columns,
    )
    first, is_keyed = slots[rows[0]], False
    for position in range(len(rows)):
        values[position] = cells.values[index, rows[position]]
        is_keyed |= slots[rows[position]] != first
    for column in range(len(columns)):
        if is_keyed:
            for position in range(len(rows)):
                product = values[position] * columns[column, position]
                moments[slots[rows[position]], column] += product
        else:
            moments[first, column] += dot(values, columns[column])


@reassociated
def _add_seconds(workspace: LeafWorkspace, count: int, squares: Floats, gram: Floats) -> None:
    """Add a run's products of regressors, times `workspace.weights`. `gram` may be empty."""
    columns, weighted, weights = (workspace.columns, workspace.weighted[:count], workspace.weights)
    for row in range(len(columns)):
        own = columns[row]
        for position in range(count):
            weighted[position] = weights[position] * own[position]
        square = dot(weighted, own)
        squares[row] += square
        if len(gram):
            gram[row, row] += square
            for column in range(row):
                gram[row, column] += dot(weighted, columns[column])


@kernel
def add_moments(
    cells: Cells, workspace: LeafWorkspace, rows: Indices, moments: Floats, has_grams: bool
) -> None:
    """Add cells to a matrix of moments. Runs of them are transposed, so that the sums vectorise."""
    regressors, n_grams = cells.formulas.regressors, cells.formulas.leaves.n_grams
    width, columns = regressors.shape[1], workspace.columns
    n_sums = len(moments) - 1 - n_grams * width
    for start in range(0, len(rows), RUN):
        run = rows[start : start + RUN]
        for position in range(len(run)):
            for column in range(width):
                columns[column, position] = regressors[run[position], column]
        for index in range(len(cells.slots)):
            _add_firsts(cells, workspace, run, index, moments)
        for group in range(max(n_grams, 1)):
            for position in range(len(run)):
                is_member = n_grams < 2 or cells.slots[0, run[position]] == group
                workspace.weights[position] = cells.weights[run[position]] * is_member
            gram = moments[n_sums + 1 + group * width :][: width * has_grams]
            _add_seconds(workspace, len(run), moments[n_sums], gram)


@reassociated
def scale_and_add(target: Floats, kept: float, source: Floats, added: float) -> None:
    """Replace a matrix by `kept` times itself plus `added` times another."""
    for row in range(len(target)):
        for column in range(target.shape[1]):
            own = kept * target[row, column] if kept else 0.0
            target[row, column] = own + added * source[row, column] if added else own


@kernel
def _fit_discriminant(
    workspace: LeafWorkspace, firsts: Floats, squares: Floats, model: Floats
) -> float:
    """LDA with independent regressors. Returns its Brier score, as estimated from moments."""
    weight, commonest, variances = max(squares[0], TINY), 0, workspace.vectors[SQUARES]
    for label in range(len(firsts)):
        commonest = label if firsts[label, 0] > firsts[commonest, 0] * (1 + TINY) else commonest
    for index in range(1, len(squares)):
        within = squares[index]
        for label in range(len(firsts)):
            within -= firsts[label, index] ** 2 / max(firsts[label, 0], TINY)
        variances[index] = max(within / weight, VARIANCE_FLOOR)
    base, guess = max(firsts[commonest, 0], TINY), 0.0
    for label in range(len(firsts)):
        own = firsts[label, 0]
        fill(model[label], 0.0)
        model[label, 0] = math.log(own / base) if own > TINY else ABSENT
        for index in range(1, len(squares) if own > TINY else 0):
            mean, reference = firsts[label, index] / own, firsts[commonest, index] / base
            model[label, index] = (mean - reference) / variances[index]
            model[label, 0] -= 0.5 * (mean + reference) * model[label, index]
        for other in range(label if own > TINY else 0):
            distance = 0.0
            for index in range(1, len(squares)):
                distance += (model[label, index] - model[other, index]) ** 2 * variances[index]
            pair = own * firsts[other, 0]
            guess += 2.0 * pair / weight / (1.0 + distance * pair / (own + firsts[other, 0]) ** 2)
    return guess


@inline
def _strength(rules: LeafRules, moments: Floats, n_sums: int, slot: int) -> float:
    return float(rules.strengths[slot] * (rules.total_weight or moments[n_sums, 0]))


@kernel
def _list_residuals(
    cells: Cells, workspace: LeafWorkspace, rows: Indices, slot: int, level: float
) -> int:
    """List the cells that have a target, with its weighted residual about `level`."""
    count = 0
    for cell in rows:
        for index in range(len(cells.slots)):
            if cells.slots[index, cell] == slot:
                workspace.members[count] = cell
                workspace.residuals[cell] = cells.values[index, cell] - level * cells.weights[cell]
                count += 1
    return count


@kernel
def fit_model(
    cells: Cells,
    loss: Loss,
    workspace: LeafWorkspace,
    moments: Floats,
    model: Floats,
    n_sweeps: int,
    rows: Indices,
) -> tuple[float, float]:
    """Fit a leaf, warm-started from the slopes in `model`. Lassos use the residuals of any `rows`.

    Returns its loss as estimated from the moments, exactly for squared error, and its penalty.
    """
    rules, n_sums, width = cells.formulas.leaves, len(model), model.shape[1]
    estimate, penalty = 0.0, 0.0
    for number in range(len(loss.terms)):
        term = loss.terms[number]
        start, stop, scale = term["start"], term["stop"], term["scale"]
        if term["kind"] != SQUARED and term["kind"] != PRESCRIPTION:
            firsts, squares = moments[start:stop], moments[n_sums]
            estimate += scale * _fit_discriminant(workspace, firsts, squares, model[start:stop])
            continue
        n_groups = (stop - start) // 3 if term["kind"] == PRESCRIPTION else 1
        if term["kind"] == PRESCRIPTION:
            stop, scale = start + 2 * n_groups, scale * max(1.0 - term["parameter"], 1e-6)
        for slot in range(start + n_groups, stop):
            group = (slot - start) % n_groups
            firsts, targets, own = moments[start + group], moments[slot], model[slot]
            strength = _strength(rules, moments, n_sums, slot)
            level = set_pivot(rules, workspace, firsts, targets, slot)
            if len(rows):
                count = _list_residuals(cells, workspace, rows, slot, level)
                explained = descend_residuals(
                    cells, workspace, workspace.members[:count], own, strength
                )
            else:
                centre_gram(workspace, moments[n_sums + 1 + group * width :])
                explained = descend_moments(rules, workspace, own, strength, n_sweeps)
            estimate += scale * (level * (level * firsts[0] - 2.0 * targets[0]) - explained)
            own[0] = level
            for index in range(1, width):
                own[0] -= own[index] * workspace.vectors[PIVOT, index]
                penalty += scale * strength * rules.factors[index] * abs(own[index])
    return estimate, penalty


@kernel
def _class_cost(loss: Loss, number: int, scores: Floats, label: int) -> float:
    """What a unit of a class costs under a term, given the scores of the term's classes."""
    term, best = loss.terms[number], 0
    for other in range(len(scores)):
        best = other if scores[other] > scores[best] else best
    if term["kind"] == MISCLASSIFICATION:
        return 1.0 if best != label else 0.0
    top, own, total, square = scores[best], scores[label], 0.0, 0.0
    for other in range(len(scores)):
        scores[other] = math.exp(scores[other] - top)
        total, square = total + scores[other], square + scores[other] ** 2
    if term["kind"] == GINI:
        return float(1.0 - 2.0 * scores[label] / total + square / (total * total))
    if term["kind"] == ENTROPY:
        return float(math.log(total) + top - own)
    first, unit_cost, least = int(term["parameter"]), 0.0, np.inf
    for action in range(first, first + (int(term["count"]) or len(loss.matrix))):
        expected = dot(scores, loss.matrix[action])
        if expected < least:
            unit_cost, least = loss.matrix[action, label], expected
    return unit_cost


@inline
def _prescription_cost(model: Floats, own: Floats, given: int, mean: float, factor: float) -> float:
    """Per unit of weight, for a cell with this treatment and mean outcome."""
    n_treatments, chosen, least, fitted = len(model) // 3, given, np.inf, 0.0
    for treatment in range(n_treatments):
        outcome = dot(model[n_treatments + treatment], own)
        fitted = outcome if treatment == given else fitted
        if outcome < least:
            chosen, least = treatment, outcome
    error = fitted * (fitted - 2.0 * mean)
    return factor * (mean if chosen == given else least) + (1.0 - factor) * error


@kernel
def loss_by_model(
    cells: Cells, loss: Loss, workspace: LeafWorkspace, cell: int, model: Floats
) -> float:
    """A cell's cost in a linear leaf."""
    own, weight, cost = cells.formulas.regressors[cell], cells.weights[cell], 0.0
    for number in range(len(loss.terms)):
        term = loss.terms[number]
        start, stop, kind = term["start"], term["stop"], term["kind"]
        for index in range(len(cells.slots)):
            slot, value = np.int64(cells.slots[index, cell]), cells.values[index, cell]
            if not start <= slot < stop:
                continue
            if kind == SQUARED and slot > start:
                fitted = dot(model[slot], own)
                cost += term["scale"] * fitted * (weight * fitted - 2.0 * value)
            elif kind == PRESCRIPTION and (slot - start) * 3 // (stop - start) == 1:
                given, factor = slot - start - (stop - start) // 3, term["parameter"]
                unit_cost = _prescription_cost(
                    model[start:stop], own, given, value / weight, factor
                )
                cost += term["scale"] * weight * unit_cost
            elif kind <= ENTROPY or kind == COST_MATRIX:
                scores = workspace.scores[: stop - start]
                for label in range(len(scores)):
                    is_absent = model[start + label, 0] == ABSENT
                    scores[label] = ABSENT if is_absent else dot(model[start + label], own)
                cost += term["scale"] * value * _class_cost(loss, number, scores, slot - start)
    return cost


@inline
def _list_members(workspace: LeafWorkspace, node: int, rows: Indices) -> int:
    count = 0
    for cell in rows:
        above = workspace.leaves[cell]
        while above > node:
            above >>= 1
        workspace.within[count] = cell
        count += above == node
    return count


@inline
def _sum_leaves(
    cells: Cells, workspace: LeafWorkspace, tree: Tree, nodes: Ints, rows: Indices
) -> None:
    """Write each cell's leaf. Give each leaf its moments, and each split none."""
    ends, count = workspace.ends, 0
    for node in nodes:
        scale_and_add(workspace.moments[node], 0.0, workspace.moments[node], 0.0)
        ends[node] = count
        count += tree.nodes[node]["size"] * (tree.nodes[node]["feature"] == LEAF)
    for cell in rows:
        leaf = workspace.leaves[cell] = find_leaf(cells, tree, nodes[0], cell)
        workspace.within[ends[leaf]] = cell
        ends[leaf] += 1
    count = 0
    for node in nodes:
        own, count = workspace.within[count : ends[node]], ends[node]
        add_moments(
            cells, workspace, own, workspace.moments[node], not cells.formulas.leaves.is_naive
        )


@kernel
def fit_nodes(
    cells: Cells,
    loss: Loss,
    workspace: LeafWorkspace | None,
    tree: Tree,
    nodes: Ints,
    rows: Indices,
) -> None:
    """If leaves are linear, give each node of a summed subtree its model and its cost."""
    if workspace is None or not tree.models.shape[2]:
        return
    is_naive, is_exact = cells.formulas.leaves.is_naive, True
    for number in range(len(loss.terms)):
        is_exact &= loss.terms[number]["kind"] == SQUARED
    _sum_leaves(cells, workspace, tree, nodes, rows)
    for position in range(len(nodes) - 1, -1, -1):
        node = nodes[position]
        record, model = tree.nodes[node], tree.models[node]
        if position:
            scale_and_add(workspace.moments[node >> 1], 1.0, workspace.moments[node], 1.0)
        scale_and_add(model, 0.0, model, 0.0)
        own = workspace.within[: _list_members(workspace, node, rows) if is_naive else 0]
        estimate, penalty = fit_model(
            cells, loss, workspace, workspace.moments[node], model, SWEEPS, own
        )
        if record["leaf_cost"] < np.inf:
            record["leaf_cost"] = penalty + (estimate if is_exact else 0.0)
    for cell in rows[: 0 if is_exact else len(rows)]:
        node = workspace.leaves[cell]
        while node >= nodes[0]:
            tree.nodes[node]["leaf_cost"] += loss_by_model(
                cells, loss, workspace, cell, tree.models[node]
            )
            node >>= 1
    for node in nodes:
        tree.nodes[node]["cost"] = tree.nodes[node]["leaf_cost"]


@entry
def sum_moments(
    cells: Cells, workspace: LeafWorkspace, members: Indices, starts: Ints, moments: Floats
) -> None:
    """Add the cells `members[starts[i] : starts[i + 1]]` to each `moments[i]`."""
    shared, buffers = by_reference(cells), by_reference(workspace)
    for place in range(len(moments)):
        own = members[starts[place] : starts[place + 1]]
        add_moments(shared, buffers, own, moments[place], True)


@entry
def fit_models(
    cells: Cells,
    loss: Loss,
    workspace: LeafWorkspace,
    moments: Floats,
    models: Floats,
    penalties: Floats,
) -> None:
    """Fit a model to each matrix of moments. Of the cells, only the rules are read."""
    shared, terms, buffers = by_reference(cells), by_reference(loss), by_reference(workspace)
    for node in range(len(moments)):
        own, no_rows = moments[node], workspace.members[:0]
        penalties[node] = fit_model(shared, terms, buffers, own, models[node], SWEEPS, no_rows)[1]


@entry
def cell_losses(
    cells: Cells, loss: Loss, workspace: LeafWorkspace, models: Floats, pairs: Ints, costs: Floats
) -> None:
    """Write the cost of each cell `pairs[0, i]` under the model `pairs[1, i]`."""
    shared, terms, buffers = by_reference(cells), by_reference(loss), by_reference(workspace)
    for index in range(len(costs)):
        costs[index] = loss_by_model(
            shared, terms, buffers, pairs[0, index], models[pairs[1, index]]
        )
