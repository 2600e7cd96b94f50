"""Giving every node of a finished tree its formulas, fitted to the moments of all its rows."""

import numpy as np
from msgspec.structs import replace

from duckopt.fit.finalize.formula_losses import FormulaTree, formula_losses, with_losses
from duckopt.fit.optimal.leaf_models import (
    LeafModels,
    Part,
    fit_moments,
    leaf_rules,
    new_moments,
    parts_of,
    regressors_of,
)
from duckopt.model.tree import Node, Tree
from duckopt.predict.arrays.rows import find_leaves
from duckopt.predict.sql.cases import leaf_expression
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.moments import sum_moments
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.linear import shortest_within
from duckopt.tasks.task import COUNT, Task
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import TINY, Floats

# Rounding may add this share to a leaf's squared error, or move its log-odds by about this much.
_ERROR_SHARE, _LOG_ODDS = 1e-6, 1e-3
# A perfect fit's predictions may move by this much, on the scale of the search.
_LEAST_ERROR = 1e-7


def fit_formulas(
    training: TrainingData, task: Task, cells: CellTable | None, tree: Tree, sums: Floats
) -> Tree:
    """An annotated tree with formulas and their losses. Without cells, the database sums."""
    assert task.linear is not None
    if cells is None:
        moments, place = new_moments(task, len(tree.nodes)), leaf_expression(training.columns, tree)
        sum_moments(training.rows, task, place, regressors_of(training.columns, task), moments)
    else:
        moments = LeafModels(task, cells).moments(find_leaves(tree, cells.rows), len(tree.nodes))
    is_filled = sums[:, COUNT] > 0
    read = tree.nearest_nonempty(is_filled.tolist())
    models = _Models(task, tree.add_up(moments)[read])
    rows = models.rounded(task.omitted_loss(sums[read]))
    tree = replace(tree, nodes=tuple(map(with_formulas, tree.nodes, rows)))
    errors, penalties = models.errors() * is_filled, models.penalties() * is_filled
    if any(part.term.kind != losses.SQUARED for part in parts_of(task)):
        errors = formula_losses(
            training, task, cells, FormulaTree(tree, task.heads, task.linear.inputs)
        )
    return with_losses(tree, task, sums, errors + penalties)


def with_formulas(node: Node, rows: Floats) -> Node:
    """A constant node with a formula per score, each its intercept and then its slopes."""
    details = {"mean": node.scores} | (node.details or {})
    slopes = tuple(map(tuple, rows[:, 1:].tolist())) if rows[:, 1:].any() else ()
    return replace(node, scores=tuple(rows[:, 0].tolist()), slopes=slopes, details=details)


class _Models:
    """Every node's model, as the kernels have it. Results have a row per node."""

    def __init__(self, task: Task, moments: Floats) -> None:
        assert task.linear is not None
        self._linear, self._parts, self._moments = task.linear, parts_of(task), moments
        self._models, n_sums = fit_moments(task, moments)[0], len(task.searched)
        self._squares, self._weights = moments[:, n_sums], moments[:, n_sums, 0]
        self._rules = leaf_rules(task, self._weights[0])
        size, width = len(moments), moments.shape[2]
        lower = np.tril(moments[:, n_sums + 1 :].reshape(size, self._rules.n_grams, width, width))
        self._grams = lower + np.tril(lower, -1).swapaxes(2, 3)

    def errors(self) -> Floats:
        """The squared error, less the task's omitted loss."""
        errors = np.zeros(len(self._models))
        for part in (one for one in self._parts if one.is_numeric):
            own = self._models[:, part.slots]
            fitted = np.einsum("ngij,ngj->ngi", self._grams, own)
            squares = own * (fitted - 2 * self._moments[:, part.slots])
            errors += part.error_scale * squares.sum(axis=(1, 2))
        return errors

    def penalties(self) -> Floats:
        """The lasso's penalty."""
        sizes = np.abs(self._models) @ self._rules.factors * self._rules.strengths
        total = sum(part.error_scale * sizes[:, part.slots].sum(axis=1) for part in self._parts)
        return np.asarray(total * (self._rules.total_weight or self._weights))

    def rounded(self, omitted: Floats) -> Floats:
        """Round the models, and give them in the user's units: (node, score, 1 + input)."""
        spare = _ERROR_SHARE * np.maximum(omitted + self.errors(), 0) / self._weights
        formulas = []
        for part in self._parts:
            share = spare / max(part.error_scale, TINY) / len(self._parts)
            tolerance = (
                np.sqrt(share + _LEAST_ERROR**2) if part.is_numeric else 0 * spare + _LOG_ODDS
            )
            formulas += [self._round(part, slot, tolerance * abs(part.unit)) for slot in part.slots]
        return np.stack(formulas, axis=1)

    def _round(self, part: Part, slot: int, tolerance: Floats) -> Floats:
        """One formula, whose scores move by at most `tolerance` in root mean square.

        Slopes turn about the node's mean row, so the intercept makes up for their rounding there.
        """
        own, weights = self._models[:, slot], self._weights[:, None]
        units, has_intercept = self._linear.units, self._linear.has_intercept
        fills = np.array([term.fill for term in self._linear.inputs])
        # A term's sums start with its weights: one, or one per class or treatment.
        means = self._moments[:, part.term.start :][:, : len(part.slots), 1:].sum(axis=1) / weights
        pivot = means if has_intercept else -fills / units
        variances = np.maximum(self._squares[:, 1:] / weights - means**2, 0)
        spreads = np.maximum(np.sqrt(variances + (means - pivot) ** 2) * units, 1e-150)
        tolerance = tolerance / (1 + np.count_nonzero(own[:, 1:], axis=1))
        slopes = shortest_within(own[:, 1:] * part.unit / units, tolerance[:, None] / spreads)
        level = part.centre + part.unit * (own[:, 0] + (own[:, 1:] * pivot).sum(axis=1))
        exact = level - (slopes * (fills + pivot * units)).sum(axis=1)
        intercepts = shortest_within(exact * has_intercept, tolerance)
        own[:, 0] = (intercepts + slopes @ fills - part.centre) / part.unit
        own[:, 1:] = slopes * units / part.unit
        return np.column_stack([intercepts, slopes])
