"""Fitting an optimal tree: search the cells, refine the result on all rows, and set its status."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckopt.fit.finalize.constraints import leaf_minimums
from duckopt.fit.finalize.node_statistics import NodeStatistics, best_valid, finish
from duckopt.fit.finalize.pruning import TOLERANCE, objective
from duckopt.fit.finalize.refinement import refine
from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.jobs import JobRunner
from duckopt.fit.optimal.multi_start import MultiStartSearch
from duckopt.fit.optimal.warm_start import PreviousTree, WarmStart
from duckopt.fit.settings import Settings
from duckopt.model.model import Status
from duckopt.model.tree import Tree
from duckopt.pushdown.training_data import TrainingData
from duckopt_udfs.search.split_selection import MAX_LEVELS_ENUMERATED

# Beyond this size, compiling a second tree takes longer than the query that sums it.
_RUNNER_UP_NODES = 256
_ALTERNATIVES = 9


class SearchResult(NamedTuple):
    """A finished tree. `alternatives` are the next best, summed over the cells."""

    tree: Tree
    status: Status
    objective: float
    cp: float
    alternatives: tuple[Tree, ...]


def fit_tree(
    training: TrainingData,
    encoding: Encoding,
    settings: Settings,
    job_runner: JobRunner,
    starts: Sequence[CandidateTree] = (),
    warm: WarmStart | None = None,
) -> SearchResult:
    """The best tree for settings whose depth and cp are known."""
    assert settings.cp is not None
    cells, task = encoding.table, encoding.task
    training = replace(training, features=encoding.features)
    job_runner.runner.stage("Searching")
    with job_runner.runner.time_share(1.0 if cells.is_exact else 0.7):
        ranking = MultiStartSearch(encoding, settings, job_runner).run(starts)
    trees, node_statistics = [encoding.tree(ranking[0])], NodeStatistics(training, task, cells)
    if cells.is_sampled:
        job_runner.runner.stage("Refining")
        trees += map(encoding.tree, _runner_up(ranking))
        if not job_runner.runner.is_out_of_time() and not (encoding.is_monotone or task.linear):
            limits = leaf_minimums(task, settings)
            trees[0] = refine(training, task, cells, trees[0], settings.rules, limits)
    estimates = NodeStatistics.estimated(training, task, cells)
    previous = None if warm is None else PreviousTree(warm, estimates, encoding, settings)
    if previous is not None:
        trees = previous.candidates(trees[0], job_runner)
    finished = [
        finish(node_statistics, summed, previous.settings if previous else settings)
        for summed in node_statistics.sum(list(dict.fromkeys(trees)))
    ]
    values = [
        objective(t, settings.cp) + (previous.penalty(t) if previous else 0) for t in finished
    ]
    best = best_valid(node_statistics, finished, values, settings)
    value = objective(best, settings.cp)
    status = search_status(settings, job_runner)
    if status == "local_optimum" and not previous and _is_proved(encoding, settings, best, value):
        status = "optimal"
    others = estimates.sum([encoding.tree(one) for one in ranking[1 : 1 + _ALTERNATIVES]])
    return SearchResult(best, status, value, settings.cp, tuple(map(estimates.annotate, others)))


def _runner_up(ranking: Sequence[CandidateTree]) -> list[CandidateTree]:
    """The second-best tree, to be scored on all rows too, unless its top splits are the best's."""
    tops = [candidate.nodes["feature"][:3].tolist() for candidate in ranking[:2]]
    return [one for one in ranking[1:2] if tops[0] != tops[1] and len(one.ids) <= _RUNNER_UP_NODES]


def search_status(settings: Settings, job_runner: JobRunner) -> Status:
    """How a search ended, short of any proof."""
    if job_runner.runner.was_cut_short:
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
    if baseline <= 0 or not encoding.mappers:
        return True
    # No tree does better than a leaf per cell, and any other than one leaf pays cp at least once.
    floor = (encoding.cells.lower_bounds.sum() + task.omitted_loss(table.total[None])[0]) / baseline
    if encoding.has_formulas:
        return bool(value <= floor + TOLERANCE) and task.is_concave
    if value <= min(tree.nodes[0].loss, floor + settings.cp) + TOLERANCE:
        return True
    has_one_order = len(task.searched) <= 2 and not leaf_minimums(task, settings)
    is_exhaustive = has_one_order or bool(np.all(encoding.cells.n_free <= MAX_LEVELS_ENUMERATED))
    return settings.max_depth == 1 and is_exhaustive and task.is_concave
