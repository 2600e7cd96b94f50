"""Giving every node of a finished tree its formulas, fitted to the moments of all its rows."""

import math

import numpy as np
from msgspec.structs import replace

from duckopt.model.tree import Node, Tree
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.moments import sum_moments
from duckopt.pushdown.profile import Profile
from duckopt.scoring.arrays import find_leaves
from duckopt.scoring.compiler import leaf_expression
from duckopt.tasks.linear import shortest_within
from duckopt.tasks.task import COUNT, Task
from duckopt.training.formula_losses import Formulas, formula_losses, with_losses
from duckopt.training.leaf_models import (
    LeafModels,
    Part,
    fit_moments,
    leaf_rules,
    new_moments,
    parts_of,
    regressors_of,
)
from duckopt_udfs import losses
from duckopt_udfs.layout import TINY, Floats

# Rounding may add this share to a leaf's squared error, or move its log-odds by about this much.
_ERROR_SHARE, _LOG_ODDS = 1e-6, 1e-3
# A perfect fit's predictions may move by this much, on the scale of the search.
_LEAST_ERROR = 1e-7


def fit_formulas(
    found: Profile, task: Task, cells: CellTable | None, tree: Tree, sums: Floats
) -> Tree:
    """An annotated tree with formulas and their losses. Without cells, the database sums."""
    assert task.linear is not None
    if cells is None:
        moments, place = new_moments(task, len(tree.nodes)), leaf_expression(found.columns, tree)
        sum_moments(found.rows, task, place, regressors_of(found.columns, task), moments)
    else:
        moments = LeafModels(task, cells).moments(find_leaves(tree, cells.rows), len(tree.nodes))
    for index, _ in reversed(list(tree.splits())):
        moments[index] = moments[index + 1] + moments[tree.nodes[index].upper]
    sources = list(range(len(tree.nodes)))
    for index, _ in tree.splits():
        for child in tree.children(index):
            sources[child] = child if sums[child, COUNT] else sources[index]
    models, rounder = fit_moments(task, moments)[0], _Rounder(task, moments[0])
    fits = {
        index: rounder.fit(moments[index], models[index], sums[index]) for index in set(sources)
    }
    nodes = [
        with_formulas(node, fits[source][0])
        for node, source in zip(tree.nodes, sources, strict=True)
    ]
    tree = replace(tree, nodes=tuple(nodes))
    errors, penalties = np.array(
        [fits[i][1:] if i in fits else (0, 0) for i in range(len(nodes))]
    ).T
    if any(part.term.kind != losses.SQUARED for part in parts_of(task)):
        errors = formula_losses(found, task, cells, Formulas(tree, task.heads, task.linear.inputs))
    return with_losses(tree, task, sums, errors + penalties)


def with_formulas(node: Node, rows: Floats) -> Node:
    """A constant node with a formula per score, each its intercept and then its slopes."""
    details = {"mean": node.scores} | (node.details or {})
    slopes = tuple(map(tuple, rows[:, 1:].tolist())) if rows[:, 1:].any() else ()
    return replace(node, scores=tuple(rows[:, 0].tolist()), slopes=slopes, details=details)


class _Rounder:
    """Turns a kernel's model into short numbers in the user's units."""

    def __init__(self, task: Task, root: Floats) -> None:
        assert task.linear is not None
        self._task, self._linear, self._n_sums = task, task.linear, len(task.searched)
        self._rules = leaf_rules(task, root[self._n_sums, 0])
        self._fills = np.array([term.fill for term in task.linear.inputs])

    def fit(self, moments: Floats, model: Floats, sums: Floats) -> tuple[Floats, float, float]:
        """A node's formulas, their squared error less the omitted loss, and their penalty."""
        parts, rules, formulas, penalty = parts_of(self._task), self._rules, [], 0.0
        weight = moments[self._n_sums, 0]
        error = self._task.omitted_loss(sums[None])[0] + self._error(moments, model)
        for part in parts:
            share = _ERROR_SHARE * max(error, 0) / weight / max(part.error_scale, TINY) / len(parts)
            reach = math.sqrt(share + _LEAST_ERROR**2) if part.is_numeric else _LOG_ODDS
            for slot in part.slots:
                formulas.append(self._round(part, moments, model, slot, reach))
                strength = rules.strengths[slot] * (rules.total_weight or weight)
                penalty += part.error_scale * strength * float(rules.factors @ np.abs(model[slot]))
        return np.array(formulas), self._error(moments, model), penalty

    def _gram(self, moments: Floats, group: int) -> Floats:
        width = moments.shape[1]
        lower = np.tril(moments[self._n_sums + 1 + group * width :][:width])
        return np.asarray(lower + np.tril(lower, -1).T)

    def _error(self, moments: Floats, model: Floats) -> float:
        error = 0.0
        for part in parts_of(self._task):
            for group, slot in enumerate(part.slots if part.is_numeric else ()):
                own = model[slot]
                error += (
                    part.error_scale * own @ (self._gram(moments, group) @ own - 2 * moments[slot])
                )
        return float(error)

    def _round(self, part: Part, moments: Floats, model: Floats, slot: int, reach: float) -> Floats:
        """One formula, whose scores move by at most `reach` in root mean square. Updates `model`.

        Slopes turn about the leaf's mean row, so the intercept makes up for their rounding there.
        """
        own, units, has_intercept = model[slot], self._linear.units, self._linear.has_intercept
        squares = moments[self._n_sums] / moments[self._n_sums, 0]
        # A term's sums start with its weights: one, or one per class or treatment.
        firsts = moments[part.term.start :][: len(part.slots)].sum(axis=0)
        means = firsts[1:] / firsts[0]
        pivot = means if has_intercept else -self._fills / units
        spreads = np.sqrt(np.maximum(squares[1:] - means**2, 0) + (means - pivot) ** 2) * units
        reach *= abs(part.unit) / (1 + np.count_nonzero(own[1:]))
        exact = own[1:] * part.unit / units
        pairs = zip(exact.tolist(), (reach / np.maximum(spreads, 1e-300)).tolist(), strict=True)
        slopes = np.array([shortest_within(slope, room) for slope, room in pairs])
        level = part.centre + part.unit * (own[0] + own[1:] @ pivot)
        intercept = (
            shortest_within(float(level - slopes @ (self._fills + pivot * units)), reach)
            if has_intercept
            else 0.0
        )
        own[0], own[1:] = (
            (intercept + slopes @ self._fills - part.centre) / part.unit,
            slopes * units / part.unit,
        )
        return np.array([intercept, *slopes])
