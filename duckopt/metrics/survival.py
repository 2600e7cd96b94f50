"""How well a survival tree predicts, from the life table of each of its leaves."""

import math
from functools import cached_property

import numpy as np

from duckopt.metrics.base import Figures, Metrics, skill
from duckopt.model.heads import SurvivalHead
from duckopt.predict.sql.compiler import TableScorer
from duckopt.tasks.survival import BRIER, GRID_TIMES, LIKELIHOOD, LOCAL
from duckopt.tasks.timeline import Counts, LifeTable, Timeline
from duckopt_udfs.common.layout import Flags, Floats

_BRIER_TIMES = 100
# Later than this share of the follow-up, the weights for censoring are mostly noise.
_BRIER_REACH = 0.9
_LEAST_CHANCE = 1e-15


class SurvivalMetrics(Metrics):
    """The censoring curve and the baseline hazard are those of the rows being measured."""

    def scores(self) -> Figures:
        def brier() -> float:
            return skill(self.integrated_brier(), self.integrated_brier(is_pooled=True))

        return {
            "harrell_c": self.concordance,
            LOCAL: lambda: skill(self._deviance(False), self._deviance(True)),
            LIKELIHOOD: lambda: skill(self._surprise(False), self._surprise(True)),
            BRIER: brier,
        }

    def report(self) -> dict[str, float]:
        figures = {"n_deaths": self._timeline.n_deaths, "harrell_c": self.concordance()}
        if self._head.has_curve:
            figures["integrated_brier"] = self.integrated_brier()
            horizons = self._head.horizons
            briers = self.brier(np.array(horizons, float)).tolist()
            figures |= {f"brier_at_{t}": one for t, one in zip(horizons, briers, strict=True)}
        return figures

    @property
    def _head(self) -> SurvivalHead:
        head = self.model.heads[0]
        assert isinstance(head, SurvivalHead)
        return head

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self.unscored)

    @cached_property
    def _counts(self) -> Counts:
        leaf = TableScorer(self.model, self.unscored.table, self.dialect).leaf_id()
        return self._timeline.count(leaf)

    @cached_property
    def _whole(self) -> LifeTable:
        return self._counts.table()

    @cached_property
    def _leaves(self) -> dict[int, LifeTable]:
        leaves = np.unique(self._counts.groups).tolist()
        return {leaf: self._counts.table(leaf, leaf) for leaf in leaves}

    def _hazards(self) -> Floats:
        """Per entry of the counts."""
        ratios = np.array([node.scores[0] for node in self.model.trees[0].nodes])
        return np.asarray(ratios[self._counts.groups])

    def _survival(self, leaf: int, times: Floats, is_pooled: bool) -> Floats:
        """What a leaf predicts, or if `is_pooled`, the one curve of all the measured rows."""
        self._head.require_curve()
        if is_pooled:
            return self._whole.step(self._whole.survival(), times, 1.0)
        curve = np.array(self.model.trees[0].nodes[leaf].scores[2:])
        return np.asarray(curve[np.searchsorted(self._head.times, times, "right")])

    def concordance(self) -> float:
        """Harrell's C: how often, of two rows, the one known to die first has the higher hazard."""
        counts, hazards = self._counts, self._hazards()

        def outliving(chosen: Flags) -> Floats:
            """Per time, the chosen weight that outlives a death then."""
            deaths, exits = (
                np.bincount(counts.places[chosen], one[chosen], len(counts.times))
                for one in (counts.deaths, counts.exits)
            )
            return np.asarray(np.cumsum(exits[::-1])[::-1] - deaths)

        safer, agreeing = np.zeros(len(counts.times)), 0.0
        for hazard in np.unique(hazards):
            own = hazards == hazard
            tied = outliving(own)
            agreeing += counts.deaths[own] @ (safer + tied / 2)[counts.places[own]]
            safer += tied
        pairs = counts.deaths @ safer[counts.places]
        return float(agreeing / pairs) if pairs > 0 else math.nan

    def brier(self, times: Floats, is_pooled: bool = False) -> Floats:
        """The Brier score at each time, with inverse-censoring weights."""
        whole, errors = self._whole, np.zeros(len(times))
        weights = whole.censoring_weights()
        for leaf, table in self._leaves.items():
            dead = np.cumsum(table.deaths * whole.step(weights, table.times, 1.0))
            alive = table.step(np.r_[table.at_risk[1:], 0.0], times, table.at_risk[0])
            predicted = self._survival(leaf, times, is_pooled)
            errors += table.step(dead, times, 0.0) * predicted**2
            errors += alive * whole.step(weights, times, 1.0) * (1 - predicted) ** 2
        return np.asarray(errors / whole.exits.sum())

    def integrated_brier(self, times: Floats | None = None, is_pooled: bool = False) -> float:
        """The mean Brier score between the first and the last of some rising times."""
        if times is None:
            upto = np.cumsum(self._whole.exits)
            reach = self._whole.times[np.searchsorted(upto, _BRIER_REACH * upto[-1])]
            times = np.linspace(self._whole.times[0], reach, _BRIER_TIMES)
        scores, span = self.brier(times, is_pooled), times[-1] - times[0]
        return float(np.trapezoid(scores, times) / span if span else scores[0])

    def _deviance(self, is_pooled: bool) -> float:
        """Half the deviance of the predicted hazard ratios, or of a ratio of 1."""
        counts = self._counts
        expected = self._whole.hazard()[counts.places] * (1.0 if is_pooled else self._hazards())
        logs = np.log(np.maximum(expected, _LEAST_CHANCE))
        return float(counts.exits @ expected - counts.deaths @ (1 + logs))

    def _surprise(self, is_pooled: bool) -> float:
        """The negative log likelihood of the intervals in which rows died, or through which not."""
        grid, surprise = self._whole.death_quantiles(GRID_TIMES), 0.0
        for leaf, table in self._leaves.items():
            dead, gone = (table.step(np.cumsum(one), grid, 0.0) for one in table[1:])
            died = np.diff(dead, prepend=0)
            lived = table.exits.sum() - gone + np.diff(gone - dead, prepend=0) / 2
            curve = np.r_[1.0, self._survival(leaf, grid, is_pooled)]
            lives = curve[1:] / np.maximum(curve[:-1], _LEAST_CHANCE)
            lives = np.clip(lives, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
            surprise -= died @ np.log1p(-lives) + lived @ np.log(lives)
        return float(surprise)
