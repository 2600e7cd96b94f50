"""Linear leaves in the kernels' terms: standardised regressors, moments and models.

`duckopt_udfs.linear.leaf_models` describes the layout of moments and models.
"""

from typing import NamedTuple

import numpy as np

from duckopt.fit.optimal.discriminant import ridge_discriminants
from duckopt.predict import formulas
from duckopt.predict.formulas import Algebra, Vector
from duckopt.pushdown.cells import CellTable
from duckopt.tasks.task import Task, Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.formula_workspace import new_leaf_workspace
from duckopt_udfs.common.layout import Cells, Floats, Formulas, Ints, LeafRules, no_planes
from duckopt_udfs.linear.leaf_models import cell_losses, fit_models, sum_moments


class Part(NamedTuple):
    """One of a task's terms, which is also one of its heads, with the rows of its formulas."""

    term: Term
    # The searched sums that have a formula: one per score of the head.
    slots: range
    is_numeric: bool
    # For a numeric target, what turns the search's scale into the user's.
    centre: float = 0.0
    unit: float = 1.0

    @property
    def error_scale(self) -> float:
        """What the loss multiplies this part's squared error and penalty by."""
        is_shared = self.term.kind == losses.PRESCRIPTION
        return self.term.scale * (1 - self.term.parameter if is_shared else 1)


def parts_of(task: Task) -> list[Part]:
    """The parts of a task that can have linear leaves."""
    parts, scales = [], iter(task.target_scales())
    for term in task.terms(task.criterion):
        if term.kind in (losses.SQUARED, losses.TWEEDIE, losses.PRESCRIPTION):
            size = (term.stop - term.start) // 3 if term.kind == losses.PRESCRIPTION else 1
            slots = range(term.start + size, term.start + 2 * size)
            parts.append(Part(term, slots, True, *next(scales)))
        else:
            parts.append(Part(term, range(term.start, term.stop), False))
    return parts


def leaf_rules(task: Task, total_weight: float, for_search: bool = False) -> LeafRules:
    """The kernels' rules, for rows of this weight."""
    linear, empty = task.linear, np.zeros(0)
    if linear is None:
        return LeafRules(empty, empty, 0.0, empty, 0, False)
    numeric = [part for part in parts_of(task) if part.is_numeric]
    strengths, zeros = np.zeros((2, len(task.searched)))
    for part, deviation in zip(numeric, linear.deviations, strict=True):
        size = deviation if linear.normalises_targets else deviation**2 * abs(part.unit)
        strengths[part.slots], zeros[part.slots] = linear.strength * size, -part.centre / part.unit
    origin = np.r_[1.0, -np.array([term.fill for term in linear.inputs]) / linear.units, zeros]
    has_gram = linear.has_ridge and not for_search
    return LeafRules(
        strengths=strengths,
        factors=np.r_[
            0.0, np.ones(len(linear.units)) if linear.normalises_inputs else 1 / linear.units
        ],
        total_weight=0.0 if linear.is_weighted else float(total_weight),
        origin=empty if linear.has_intercept else origin,
        n_grams=max((len(part.slots) for part in numeric), default=int(has_gram)),
        is_naive=linear.is_naive,
    )


def regressors_of(rows: Algebra, task: Task) -> list[Vector]:
    """The task's inputs, filled in and standardised."""
    assert task.linear is not None
    regressors = []
    for term, unit in zip(task.linear.inputs, task.linear.units.tolist(), strict=True):
        value = (formulas.input_value(rows, term) - rows.number(term.fill)) * rows.number(1 / unit)
        gaps = [(rows.is_missing(term.feature), rows.number(0))] if term.level is None else []
        regressors.append(rows.cases(gaps, value))
    return regressors


def new_moments(task: Task, n_places: int) -> Floats:
    """Empty moments."""
    rules = leaf_rules(task, 0.0)
    width = len(rules.factors)
    return np.zeros((n_places, len(task.searched) + 1 + rules.n_grams * width, width))


def fit_moments(task: Task, moments: Floats) -> tuple[Floats, Floats]:
    """Each node's model and its penalty. The first node is the root."""
    n_sums, width = len(task.searched), moments.shape[2]
    rules = leaf_rules(task, moments[0, n_sums, 0])
    cells = _cells(rules, np.zeros((0, width)), np.zeros((0, 0), np.int64), np.zeros((1, 0)))
    models, penalties = np.zeros((len(moments), n_sums, width)), np.zeros(len(moments))
    fit_models(
        cells, task.kernel_loss(), new_leaf_workspace(n_sums, width, 0), moments, models, penalties
    )
    if task.linear and task.linear.has_ridge:
        for part in (one for one in parts_of(task) if not one.is_numeric):
            firsts, grams = moments[:, part.slots], moments[:, n_sums + 1 :]
            models[:, part.slots] = ridge_discriminants(firsts, grams)
    return models, penalties


def _cells(rules: LeafRules, regressors: Floats, slots: Ints, values: Floats) -> Cells:
    """Cells with no features to split on. The last row of `values` is their weight."""
    codes, counts, weights = np.zeros((0, 0), np.uint32), np.zeros(0, np.int64), values[-1]
    own = Formulas(np.zeros((0, 0)), regressors, no_planes(), rules)
    return Cells(
        codes, codes, counts, counts, slots.astype(np.uint32), values[:-1], weights, weights, own
    )


class LeafModels:
    """A table's cells, for a task with linear leaves."""

    def __init__(self, task: Task, table: CellTable) -> None:
        self._task, self.table = task, table
        self.regressors = np.column_stack([np.ones(len(table)), *regressors_of(table.rows, task)])
        is_searched = [one.is_searched for one in task.all_statistics]
        self._slots = np.searchsorted(task.searched, table.slots[is_searched])
        self._values = np.vstack([table.values[is_searched], table.weights])

    def _cells(self, shares: Floats | float = 1.0) -> Cells:
        rules = leaf_rules(self._task, 0.0)
        return _cells(rules, self.regressors, self._slots, self._values * shares)

    def moments(self, places: Ints, n_places: int, shares: Floats | float = 1.0) -> Floats:
        """The moments of each place, given each cell's and the share of it that counts."""
        moments = new_moments(self._task, n_places)
        members = np.argsort(places, kind="stable").astype(np.uint32)
        starts = np.r_[0, np.cumsum(np.bincount(places, minlength=n_places))]
        workspace = new_leaf_workspace(0, moments.shape[2], 0)
        sum_moments(self._cells(shares), workspace, members, starts, moments)
        return moments

    def costs(self, models: Floats, cells: Ints, places: Ints, criterion: str) -> Floats:
        """What some cells cost, each under the model of its place."""
        costs, loss = np.zeros(len(cells)), self._task.kernel_loss(criterion)
        workspace = new_leaf_workspace(models.shape[1], models.shape[2], 0)
        cell_losses(self._cells(), loss, workspace, models, np.array([cells, places]), costs)
        return costs

    def class_shares(self, models: Floats, places: Ints) -> Floats:
        """Per cell, sums whose class weights are the probabilities under its place's model."""
        sums = np.ones((len(places), self.table.n_sums))
        for place in np.unique(places):
            picks = np.flatnonzero(places == place)
            for part in parts_of(self._task):
                scores = self.regressors[picks] @ models[place, part.slots].T
                odds = np.exp(scores - scores.max(axis=1, keepdims=True))
                sums[np.ix_(picks, self._task.searched[part.slots])] = odds
        return sums
