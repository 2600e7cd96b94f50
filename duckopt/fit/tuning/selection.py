"""Fitting the best of several optimal learners. A plain fit is the case of one."""

import warnings
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

from duckopt.catalog.resume import RESUMING
from duckopt.errors import DuckoptError
from duckopt.fit.assembly import assemble_model
from duckopt.fit.optimal.checkpoints import Checkpoint
from duckopt.fit.optimal.encoding import Encoding, minimums
from duckopt.fit.optimal.jobs import JobRunner
from duckopt.fit.runner import Runner
from duckopt.fit.settings import Settings
from duckopt.fit.tuning.folds import Validation
from duckopt.fit.tuning.tuner import Trial, Tuner, best_trial, gain, tuning_curves
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.model.model import Model
from duckopt.model.serial import encode
from duckopt.pushdown.aggregation import aggregate
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.holdouts import with_numbered_folds
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.task import Task

# Under a time limit, tuning leaves the rest to the final search.
_TUNING_SHARE = 0.6
# Automatic tuning also tries doing without the features that have more levels than this.
_MANY_LEVELS = 12
# Where a tree saves less than this share of a single leaf's held-out loss, small leaves are mostly
# chance. Much larger ones are then preferred, if they keep this share of the saving.
_NOISY, _NEARLY_AS_GOOD = 0.3, 0.9

Trials = list[tuple[OptimalTreeLearner, Trial]]


class Outcome(NamedTuple):
    """The winner's model, and each validated candidate with its trial."""

    model: Model
    winner: OptimalTreeLearner
    trials: Trials


class _Aggregates:
    """Encodings of one table. Candidates whose tasks sum the same statistics share the cells."""

    def __init__(self, training: TrainingData, job_runner: JobRunner) -> None:
        self._training, self._job_runner = training, job_runner
        self._cells: dict[Hashable, CellTable] = {}
        self.encode = cache(self._encode)

    def _encode(self, candidate: OptimalTreeLearner) -> tuple[Encoding, Settings]:
        task, settings = candidate._leaf_task(self._training), candidate._settings(self._training)
        key = (candidate.max_cells, _statistics_key(task))
        if key not in self._cells:
            self._cells[key] = aggregate(self._training, task, candidate.max_cells)
        cells = self._cells[key]
        if self._job_runner.checkpoint:
            self._job_runner.checkpoint.open(cells)
        if not cells.is_sampled and any(t @ cells.total < n for t, n in minimums(task, settings)):
            raise DuckoptError(
                "Even a single leaf with all the rows is smaller than minbucket, "
                "or than another minimum for a leaf."
            )
        return candidate._encode(cells, task, settings, self._job_runner), settings


def _statistics_key(task: Task) -> Hashable:
    return tuple(
        tuple(None if part is None else part.op() for part in (one.value, one.key))
        for one in task.statistics
    )


def fit_candidates(
    candidates: Sequence[OptimalTreeLearner],
    training: TrainingData,
    runner: Runner,
    plan: Validation | None = None,
    search: dict[str, Any] | None = None,
) -> Outcome:
    """Validate the candidates, tuning what they leave open, and fit the best on all rows.

    With no `plan`, a lone candidate that leaves nothing open is not validated. `search` is what a
    checkpoint needs to know of a grid.
    """
    winner, training = candidates[0], with_numbered_folds(training)
    job_runner = JobRunner(runner, _checkpoint(winner, training, search), winner.ls_ignore_errors)
    aggregates = _Aggregates(training, job_runner)
    encoding, settings = aggregates.encode(winner)
    trials: Trials = []
    best: Trial | None = None
    notes: list[str] = []
    with runner.time_share(_TUNING_SHARE):
        if plan is not None:
            trials = _validate(candidates, aggregates, job_runner, plan)
            winner, best = _best_of(trials)
        elif settings.max_depth is None or settings.cp is None:
            trials, best, notes = _tune_alone(winner, aggregates, job_runner)
    if best is not None:
        encoding, settings = best.encoding, best.settings
    starts = best.candidates if best else []
    winner._warn_of_levels(encoding.features, settings.rules)
    fitted = winner._fit_tree(training, encoding, settings, job_runner, starts)
    if job_runner.checkpoint:
        job_runner.checkpoint.finish()
    facts = {
        "status": fitted.status,
        "objective": fitted.objective,
        "cp": fitted.cp,
        "max_depth": settings.max_depth,
        "minbucket": settings.minbucket,
        "sampled": encoding.table.is_sampled,
        "notes": (*notes, *_report(job_runner.failures)),
        "curves": tuning_curves(best, [trial for _, trial in trials]) if best else None,
    }
    model = assemble_model(
        training,
        encoding.features,
        facts,
        heads=encoding.task.heads,
        trees=(fitted.tree,),
        alternatives=fitted.alternatives,
    )
    return Outcome(winner._stamp(winner._finish(model, training, encoding.task)), winner, trials)


def _best_of(trials: Trials) -> tuple[OptimalTreeLearner, Trial]:
    best = best_trial([trial for _, trial in trials])
    return next(pair for pair in trials if pair[1] is best)


def _tune_alone(
    learner: OptimalTreeLearner, aggregates: _Aggregates, job_runner: JobRunner
) -> tuple[Trials, Trial, list[str]]:
    """Automatic tuning, with its notes. With cp open, it also tries two guards on overfitting."""
    encoding, settings = aggregates.encode(learner)
    candidates, wide = [learner], _wide_features(encoding, settings)
    if wide and settings.cp is None:
        kept = [mapper.index for mapper in encoding.mappers if mapper.feature.name not in wide]
        candidates.append(learner.with_params(split_features=kept))
    trials = _validate(candidates, aggregates, job_runner, Validation())
    winner, best = _best_of(trials)
    notes = [f"Not used, since their many levels overfit: {', '.join(wide)}"]
    n_rows, saved = encoding.table.counts.sum(), gain(best.curve) if best.curve else 1.0
    large = round(min(2 * n_rows**0.5, n_rows / 20))
    is_open = settings.cp is None and learner.minbucket is None and learner.estimator_type
    if is_open and saved < _NOISY and large > settings.minbucket and not job_runner.runner.halt[0]:
        others = _validate(
            [winner.with_params(minbucket=large)], aggregates, job_runner, Validation()
        )
        sturdy = _best_of(others)[1]
        if sturdy.curve and gain(sturdy.curve) >= _NEARLY_AS_GOOD * saved:
            trials, best = others, sturdy
    return trials, best, [] if winner is learner else notes


def _wide_features(encoding: Encoding, settings: Settings) -> list[str]:
    """Features with so many subsets that a chance fit to one can outbid every real split."""
    return [
        mapper.feature.name
        for mapper in encoding.mappers
        if mapper.feature.scale == "categoric"
        and len(mapper.feature.levels) > _MANY_LEVELS
        and mapper.index != settings.root_feature
    ]


def _checkpoint(
    learner: OptimalTreeLearner, training: TrainingData, search: Any
) -> Checkpoint | None:
    if learner.checkpoint_dir is None:
        return None
    earlier = learner._earlier_model()
    call = {
        "learner": type(learner).__name__,
        "parameters": learner.stored_params() | {"warm_start": earlier and encode(earlier)},
        "targets": {
            role: [one.name for one in ones] for role, ones in training.rows.targets.items()
        },
        "search": search,
    }
    return Checkpoint(learner.checkpoint_dir, learner.checkpoint_interval, call, RESUMING.get())


def _report(failures: Sequence[str]) -> tuple[str, ...]:
    if not failures:
        return ()
    note = f"Skipped {len(failures)} of the search's restarts, which failed with {min(failures)}"
    warnings.warn(note, stacklevel=2)
    return (note,)


def _validate(
    candidates: Sequence[OptimalTreeLearner],
    aggregates: _Aggregates,
    job_runner: JobRunner,
    plan: Validation,
) -> Trials:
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
        depths = depths or ([] if settings.max_depth is None else [settings.max_depth])
        for trial in Tuner(encoding, own, job_runner).trials(settings, depths or None):
            trials.append((family.get(trial.settings.max_depth, head), trial))
        if job_runner.runner.is_out_of_time():
            break
    return trials
