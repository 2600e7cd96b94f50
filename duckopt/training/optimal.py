"""Fitting an optimal tree: search the cells, settle the result on all rows, and grade it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckopt.model.model import Status
from duckopt.model.tree import Tree
from duckopt.pushdown.profile import Profile
from duckopt.training.drafts import Draft
from duckopt.training.encoding import Encoding, minimums
from duckopt.training.jobs import Crew
from duckopt.training.leaves import Ledger, finish, sum_cells
from duckopt.training.pruning import TOLERANCE, first_best, objective
from duckopt.training.refinement import refine
from duckopt.training.restarts import Race
from duckopt.training.settings import Settings
from duckopt.training.warm_start import Anchor, WarmStart
from duckopt_udfs.cuts import MAX_LEVELS_ENUMERATED

# Beyond this size, compiling a second tree takes longer than the pass that it rides on.
_RIVAL_NODES = 256
_ALTERNATIVES = 9


class Fitted(NamedTuple):
    """A finished tree. `alternatives` are the next best, summed over the cells."""

    tree: Tree
    status: Status
    objective: float
    cp: float
    alternatives: tuple[Tree, ...]


def fit_tree(
    found: Profile,
    encoding: Encoding,
    settings: Settings,
    crew: Crew,
    starts: Sequence[Draft] = (),
    warm: WarmStart | None = None,
) -> Fitted:
    """The best tree for settings whose depth and cp are known."""
    assert settings.cp is not None
    cells, task = encoding.table, encoding.task
    found = replace(found, features=encoding.features)
    crew.runner.stage("Searching")
    with crew.runner.sparing(1.0 if cells.is_exact else 0.7):
        field = Race(encoding, settings, crew).run(starts)
    trees, ledger = [encoding.tree(field[0])], Ledger(found, task, cells)
    if cells.is_sampled:
        crew.runner.stage("Refining")
        trees += map(encoding.tree, _rivals(field))
        if not crew.runner.is_out_of_time() and not (encoding.is_monotone or task.linear):
            limits = minimums(task, settings)
            trees[0] = refine(found, task, cells, trees[0], settings.rules, limits)
    anchor = None if warm is None else Anchor(warm, ledger, encoding, settings)
    if anchor is not None:
        trees = anchor.candidates(trees[0], crew)
    finished = [
        finish(ledger, summed, anchor.settings if anchor else settings)
        for summed in ledger.sum(list(dict.fromkeys(trees)))
    ]
    values = [objective(t, settings.cp) + (anchor.charge(t) if anchor else 0) for t in finished]
    best = finished[first_best(values)]
    value = objective(best, settings.cp)
    status = search_status(settings, crew)
    if status == "local_optimum" and not anchor and _is_proved(encoding, settings, best, value):
        status = "optimal"
    return Fitted(best, status, value, settings.cp, _alternatives(ledger, encoding, field))


def _rivals(field: Sequence[Draft]) -> list[Draft]:
    """The runner-up, for all rows to judge too, if it is more than a variant of the leader."""
    tops = [draft.nodes["feature"][:3].tolist() for draft in field[:2]]
    return [one for one in field[1:2] if tops[0] != tops[1] and len(one.ids) <= _RIVAL_NODES]


def _alternatives(ledger: Ledger, encoding: Encoding, field: Sequence[Draft]) -> tuple[Tree, ...]:
    ledger = Ledger(ledger.found, ledger.task, replace(encoding.table, is_exact=True))
    trees = map(encoding.tree, field[1 : 1 + _ALTERNATIVES])
    return tuple(ledger.annotate(sum_cells(encoding.table, tree)) for tree in trees)


def search_status(settings: Settings, crew: Crew) -> Status:
    """How a search ended, short of any proof."""
    if crew.runner.was_cut_short:
        return "time_limit"
    return "local_optimum" if settings.localsearch else "greedy"


def _is_proved(encoding: Encoding, settings: Settings, tree: Tree, value: float) -> bool:
    """Whether the tree meets a lower bound, or was the best of an exhaustive scan."""
    assert settings.cp is not None
    table, task = encoding.table, encoding.task
    if not settings.max_depth:
        return True
    if table.is_sampled:
        return False
    baseline = task.baseline(table.total)
    if baseline <= 0 or not encoding.books:
        return True
    # No tree does better than a leaf per cell, and any other than one leaf pays cp at least once.
    floor = (encoding.cells.floors.sum() + task.omitted_loss(table.total[None])[0]) / baseline
    if encoding.has_formulas:
        return bool(value <= floor + TOLERANCE) and task.is_concave
    if value <= min(tree.nodes[0].loss, floor + settings.cp) + TOLERANCE:
        return True
    has_one_order = len(task.searched) <= 2 and not minimums(task, settings)
    is_exhaustive = has_one_order or bool(np.all(encoding.cells.n_free <= MAX_LEVELS_ENUMERATED))
    return settings.max_depth == 1 and is_exhaustive and task.is_concave
