"""The final search on the teacher's predictions, whose tree is then summed over the real rows."""

from collections.abc import Sequence
from dataclasses import replace

from duckopt.fit.finalize.node_statistics import NodeStatistics, best_valid, finish
from duckopt.fit.finalize.pruning import objective
from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.jobs import JobRunner
from duckopt.fit.optimal.multi_start import MultiStartSearch
from duckopt.fit.optimal.search import SearchResult, search_status
from duckopt.fit.settings import Settings
from duckopt.pushdown.training_data import TrainingData

# The share of the restarts that a search on predictions gets. They have few local optima.
TAUGHT_EFFORT = 0.4
_ALTERNATIVES = 9


def fit_taught_tree(
    training: TrainingData,
    encoding: Encoding,
    taught: Encoding,
    settings: Settings,
    jobs: JobRunner,
    starts: Sequence[CandidateTree] = (),
) -> SearchResult:
    """The best tree for the `taught` cells, with the counts and losses of the real ones."""
    assert settings.cp is not None
    training, task = replace(training, features=encoding.features), encoding.task
    jobs.runner.stage("Searching")
    lighter = replace(settings, restarts=max(round(settings.restarts * TAUGHT_EFFORT), 1))
    with jobs.runner.time_share(1.0 if encoding.table.is_exact else 0.7):
        ranking = MultiStartSearch(taught, lighter, jobs).run(starts)
    best, *others = map(taught.tree, ranking[: 1 + _ALTERNATIVES])
    statistics = NodeStatistics(training, task, encoding.table)
    # The splits have paid cp on the predictions, so the noisy labels prune none of them.
    tree = finish(statistics, statistics.sum([best])[0], replace(settings, cp=0.0))
    tree = best_valid(statistics, [tree], [0.0], settings)
    estimates = NodeStatistics.estimated(training, task, encoding.table)
    return SearchResult(
        tree=tree,
        status=search_status(settings, jobs),
        objective=objective(tree, settings.cp),
        cp=settings.cp,
        max_depth=settings.max_depth,
        alternatives=tuple(map(estimates.annotate, estimates.sum(others))),
    )
