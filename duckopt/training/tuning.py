"""Choosing depth and cp, and comparing any other settings, on held-out cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckopt.training.curves import Choice, Curve, average, choose_cp, evaluate, validation_curve
from duckopt.training.drafts import Draft
from duckopt.training.encoding import Encoding
from duckopt.training.folds import Fold, Validation, make_folds
from duckopt.training.jobs import Crew
from duckopt.training.restarts import Race
from duckopt.training.settings import Settings

MAX_TUNED_DEPTH = 10
# With no depths given, deepening stops after this many levels that bring nothing.
_PATIENCE = 2
_CURVE_POINTS = 60


class Trial(NamedTuple):
    """A point of a grid, with its depth and cp filled in, and how it validated."""

    encoding: Encoding
    settings: Settings
    choice: Choice
    curve: Curve | None
    # The best tree of each fold, for the final search to start from.
    drafts: list[Draft]


class Tuner:
    """Validates settings that share an encoding. Deeper searches start from shallower results."""

    def __init__(self, encoding: Encoding, plan: Validation, crew: Crew) -> None:
        self._encoding, self._plan, self._crew = encoding, plan, crew
        self._folds = make_folds(encoding.table, plan)
        self._criterion = plan.criterion or encoding.task.validation_criterion

    def trials(self, settings: Settings, depths: Sequence[int] | None) -> list[Trial]:
        """A trial per depth, rising: those given, or as many as keep paying."""
        if not self._folds:
            # With a single row there is nothing to hold out, and nothing to split.
            settled = replace(settings, max_depth=min(depths or [1]), cp=settings.cp or 0.0)
            return [Trial(self._encoding, settled, Choice(settled.cp or 0.0, 0.0, 0.0), None, [])]
        trials: list[Trial] = []
        fields: list[list[Draft]] = [[] for _ in self._folds]
        for depth in sorted(depths or range(1, MAX_TUNED_DEPTH + 1)):
            self._crew.runner.stage(f"Tuning depth {depth}")
            trial, fields = self._validate(replace(settings, max_depth=depth), fields)
            trials.append(trial)
            is_flat = depth - (best_trial(trials).settings.max_depth or 0) >= _PATIENCE
            if (is_flat and not depths) or self._crew.runner.is_out_of_time():
                break
        return trials

    def _validate(
        self, settings: Settings, starts: list[list[Draft]]
    ) -> tuple[Trial, list[list[Draft]]]:
        # The folds share one fit's worth of restarts, since they only compare settings.
        restarts = math.ceil(settings.restarts * 0.4 / len(self._folds) ** 0.5)
        lighter = replace(settings, cp=settings.cp or 0.0, restarts=restarts)
        fields, curves = [], []
        for index, fold in enumerate(self._folds):
            field, own = self._fit_fold(
                replace(lighter, seed=settings.seed + index), fold, starts[index]
            )
            fields.append(field)
            curves.append(own)
        curve = average(curves)
        if settings.cp is None:
            choice = choose_cp(curve, self._plan.se_tolerance)
        else:
            choice = evaluate(curve, settings.cp)
        drafts = [field[0] for field in fields]
        return Trial(self._encoding, replace(settings, cp=choice.cp), choice, curve, drafts), fields

    def _fit_fold(
        self, settings: Settings, fold: Fold, starts: list[Draft]
    ) -> tuple[list[Draft], list[Curve]]:
        race = Race(self._encoding, settings, self._crew, fold.fit)
        field = race.run(starts)[: max(settings.restarts // 10, 3)]
        problem = race.problems[0]
        return field, [
            validation_curve(self._encoding, problem, fold, draft, self._criterion)
            for draft in field
        ]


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
