"""Fitting the best of several optimal learners. A plain fit is the case of one."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from duckopt.errors import DuckoptError
from duckopt.learners.optimal import OptimalTreeLearner
from duckopt.model.model import Model
from duckopt.pushdown.aggregation import aggregate
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.profile import Profile
from duckopt.tasks.task import Task
from duckopt.training.encoding import Encoding, minimums
from duckopt.training.folds import Validation
from duckopt.training.jobs import Crew
from duckopt.training.runner import Runner
from duckopt.training.settings import Settings
from duckopt.training.tuning import Trial, Tuner, best_trial

# Under a time limit, tuning leaves the rest to the final search.
_TUNING_SHARE = 0.6


class Outcome(NamedTuple):
    """The winner's model, and each validated candidate with its trial."""

    model: Model
    winner: OptimalTreeLearner
    trials: list[tuple[OptimalTreeLearner, Trial]]


class _Aggregates:
    """Encodings of one table. Candidates whose tasks sum the same statistics share the cells."""

    def __init__(self, found: Profile, crew: Crew) -> None:
        self._found, self._crew = found, crew
        self._cells: dict[Hashable, CellTable] = {}

    def encode(self, candidate: OptimalTreeLearner) -> tuple[Encoding, Settings]:
        task, settings = candidate._task(self._found.rows), candidate._settings(self._found)
        key = (candidate.max_cells, _statistics_key(task))
        if key not in self._cells:
            self._cells[key] = aggregate(self._found, task, candidate.max_cells)
        cells = self._cells[key]
        if not cells.is_sampled and any(t @ cells.total < n for t, n in minimums(task, settings)):
            raise DuckoptError(
                "Even a single leaf with all the rows is smaller than minbucket, "
                "or than another minimum for a leaf."
            )
        return candidate._encode(cells, task, settings, self._crew), settings


def _statistics_key(task: Task) -> Hashable:
    return tuple(
        tuple(None if part is None else part.op() for part in (one.value, one.key))
        for one in task.statistics
    )


def fit_candidates(
    candidates: Sequence[OptimalTreeLearner],
    found: Profile,
    runner: Runner,
    plan: Validation | None = None,
) -> Outcome:
    """Validate the candidates, tuning what they leave open, and fit the best on all rows.

    With no `plan`, a lone candidate that leaves nothing open is not validated.
    """
    crew, winner = Crew(runner), candidates[0]
    aggregates = _Aggregates(found, crew)
    trials: list[tuple[OptimalTreeLearner, Trial]] = []
    if plan is None and winner.max_depth is not None and winner.cp is not None:
        encoding, settings = aggregates.encode(winner)
        starts = []
    else:
        with runner.sparing(_TUNING_SHARE):
            trials = _validate(candidates, aggregates, crew, plan or Validation())
        best = best_trial([trial for _, trial in trials])
        winner = next(candidate for candidate, trial in trials if trial is best)
        encoding, settings, starts = best.encoding, best.settings, best.drafts
    winner._warn_of_levels(encoding.features, settings.rules)
    fitted = winner._fit_tree(found, encoding, settings, crew, starts)
    facts = {
        "status": fitted.status,
        "objective": fitted.objective,
        "cp": fitted.cp,
        "max_depth": settings.max_depth,
        "minbucket": settings.minbucket,
        "sampled": encoding.table.is_sampled,
    }
    model = winner._assemble(
        found,
        encoding.features,
        facts,
        heads=encoding.task.heads,
        trees=(fitted.tree,),
        alternatives=fitted.alternatives,
    )
    return Outcome(winner._finish(model, found, encoding.task), winner, trials)


def _validate(
    candidates: Sequence[OptimalTreeLearner], aggregates: _Aggregates, crew: Crew, plan: Validation
) -> list[tuple[OptimalTreeLearner, Trial]]:
    """Candidates that differ only in depth form a family, which deepens one search."""
    families: dict[str, dict[int | None, OptimalTreeLearner]] = {}
    for candidate in candidates:
        others = candidate.stored_params() | {"max_depth": candidate.max_depth is None}
        families.setdefault(repr(others), {})[candidate.max_depth] = candidate
    trials = []
    for family in families.values():
        head = next(iter(family.values()))
        encoding, settings = aggregates.encode(head)
        # Losses compare only under one criterion, so the first candidate's holds for all.
        plan = plan._replace(criterion=plan.criterion or encoding.task.validation_criterion)
        own = plan._replace(
            se_tolerance=head.cp_tuning_se_tolerance, seed=candidates[0].random_state
        )
        depths = [depth for depth in family if depth is not None]
        for trial in Tuner(encoding, own, crew).trials(settings, depths or None):
            trials.append((family.get(trial.settings.max_depth, head), trial))
        if crew.runner.is_out_of_time():
            break
    return trials
