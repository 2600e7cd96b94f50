"""Choosing depth and cp, and comparing any other settings, on held-out cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.jobs import JobRunner
from duckopt.fit.optimal.multi_start import MultiStartSearch
from duckopt.fit.settings import Settings
from duckopt.fit.tuning.cp_path import Choice, Curve, average, choose_cp, evaluate, validation_curve
from duckopt.fit.tuning.folds import Fold, Validation, make_folds

MAX_TUNED_DEPTH = 10
# With no depths given, deepening stops after this many levels that bring nothing.
_PATIENCE = 2
# A depth is enough if it has all but this share of the gain of the best.
_NEARLY = 0.003
# With no depths given, a split must save this much of a single leaf's loss, or else this share of
# what the whole tree saves. Trees would grow to hundreds of leaves that nobody can read.
_LEAST_CP, _LEAST_SHARE = 0.003, 0.01
# Pruning a deep tree that was fitted at cp 0 says little about a small one, and takes long. So
# each depth searches at this share of the least cp that validated best at the depth before.
_SEARCH = 0.7
# The share of one fit's restarts that the folds have between them. They only compare settings.
_EFFORT = 0.4
_CURVE_POINTS = 60


class Trial(NamedTuple):
    """A point of a grid, with its depth and cp filled in, and how it validated."""

    encoding: Encoding
    settings: Settings
    choice: Choice
    curve: Curve | None
    # The best tree of each fold, for the final search to start from.
    candidates: list[CandidateTree]


class Tuner:
    """Validates settings that share an encoding. Deeper searches start from shallower results."""

    def __init__(self, encoding: Encoding, plan: Validation, job_runner: JobRunner) -> None:
        self._encoding, self._plan, self._job_runner = encoding, plan, job_runner
        self._folds = make_folds(encoding.table, plan)
        self._criterion = plan.criterion or encoding.task.validation_criterion

    def trials(self, settings: Settings, depths: Sequence[int] | None) -> list[Trial]:
        """A trial per depth, rising: those given, or as many as keep paying."""
        if not self._folds:
            # With a single row there is nothing to hold out, and nothing to split.
            settled = replace(settings, max_depth=min(depths or [1]), cp=settings.cp or 0.0)
            return [Trial(self._encoding, settled, Choice(settled.cp or 0.0, 0.0, 0.0), None, [])]
        trials: list[Trial] = []
        fields: list[list[CandidateTree]] = [[] for _ in self._folds]
        search_cp = settings.cp or 0.0
        for depth in sorted(depths or range(1, MAX_TUNED_DEPTH + 1)):
            self._job_runner.runner.stage(f"Tuning depth {depth}")
            at_depth = replace(settings, max_depth=depth)
            curve, fields = self._validate(replace(at_depth, cp=search_cp), fields)
            if settings.cp is None:
                least = 0.0 if depths else least_cp(gain(curve))
                # The curve knows nothing of a cp below that of the search.
                least = max(least, search_cp)
                choice = self._choose(curve, least)
                start = float(curve.steps[curve.steps <= choice.cp].max(initial=least))
                search_cp = _SEARCH * max(start, least)
            else:
                choice = evaluate(curve, settings.cp)
            candidates = [field[0] for field in fields]
            trials.append(
                Trial(self._encoding, replace(at_depth, cp=choice.cp), choice, curve, candidates)
            )
            if self._job_runner.runner.is_out_of_time():
                break
            if not depths and depth - _enough(trials) >= _PATIENCE:
                break
        return trials if depths else trials[: _enough(trials)]

    def _choose(self, curve: Curve, least: float) -> Choice:
        """The best cp that is at least `least`."""
        dropped = int(np.searchsorted(curve.steps, least, "right"))
        above = Curve(curve.steps[dropped:] - least, curve.losses[dropped:])
        choice = choose_cp(above, self._plan.se_tolerance)
        return choice._replace(cp=choice.cp + least)

    def _validate(
        self, settings: Settings, starts: list[list[CandidateTree]]
    ) -> tuple[Curve, list[list[CandidateTree]]]:
        restarts = math.ceil(settings.restarts * _EFFORT / len(self._folds))
        fields, curves = [], []
        for index, fold in enumerate(self._folds):
            own = replace(settings, restarts=restarts, seed=settings.seed + index)
            field, found = self._fit_fold(own, fold, starts[index])
            fields.append(field)
            curves.append(found)
        return average(curves), fields

    def _fit_fold(
        self, settings: Settings, fold: Fold, starts: list[CandidateTree]
    ) -> tuple[list[CandidateTree], list[Curve]]:
        race = MultiStartSearch(self._encoding, settings, self._job_runner, fold.fit)
        field = race.run(starts)[: max(settings.restarts // 10, 3)]
        problem = race.problems[0]
        return field, [
            validation_curve(self._encoding, problem, fold, candidate, self._criterion)
            for candidate in field
        ]


def least_cp(saved: float) -> float:
    """The cp below which a tree that saves this share of the loss grows too large to read."""
    return min(_LEAST_CP, _LEAST_SHARE * saved)


def gain(curve: Curve) -> float:
    """The share of a single leaf's validation loss that the best cp saves."""
    means = curve.losses.mean(axis=1)
    return float(min((means[-1] - means.min()) / abs(means[-1]), 1)) if means[-1] else 0.0


def _enough(trials: Sequence[Trial]) -> int:
    """The least depth that has nearly all of the gain of any."""
    losses = np.array([trial.choice.loss for trial in trials])
    single = trials[0].curve.losses[-1].mean() if trials[0].curve else 0.0
    return 1 + int(np.argmax(losses <= losses.min() + _NEARLY * max(single - losses.min(), 0)))


def best_trial(trials: Sequence[Trial]) -> Trial:
    """The trial that validated best. Among equals the shallowest wins, and then the first."""
    least = min(trial.choice.loss for trial in trials)
    equals = [trial for trial in trials if trial.choice.loss <= least + 1e-9 * abs(least)]
    return min(equals, key=lambda trial: trial.settings.max_depth or 0)


def tuning_curves(best: Trial, trials: Sequence[Trial]) -> dict[str, tuple[float, ...]] | None:
    """The winner's validation loss from each cp on, and the least loss at each depth."""
    if best.curve is None:
        return None
    cps = np.r_[0.0, best.curve.steps]
    # Every step would make the model file long, and add nothing to a picture.
    cps = cps[np.unique(np.linspace(0, len(cps) - 1, _CURVE_POINTS).round().astype(int))]
    by_depth: dict[float, float] = {}
    for trial in sorted(trials, key=lambda trial: -trial.choice.loss):
        by_depth[trial.settings.max_depth or 0] = trial.choice.loss
    return {
        "cp": tuple(cps.tolist()),
        "validation_loss": tuple(best.curve.at(cps).mean(axis=1).tolist()),
        "depth": tuple(map(float, sorted(by_depth))),
        "depth_validation_loss": tuple(by_depth[depth] for depth in sorted(by_depth)),
    }
