"""The race of restarts: many cheap starts, of which ever fewer get ever more work.

On a large table the early rounds run on samples of the cells, which grow as the field narrows.
Trees pass between jobs only at the end of a round, so threads change nothing.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.jobs import JobRunner, JobSpec, Problems
from duckopt.fit.settings import Settings
from duckopt_udfs.common.layout import Floats
from duckopt_udfs.search.workspace import GREEDY_CUT, Effort

GREEDY = Effort(0, 0, 0, axes=0, resolution=0.0, n_perturbations=0, margin=0.0, noise=0.0)
QUICK = Effort(1, 1, 1, axes=12, resolution=0.3, n_perturbations=0, margin=0.1, noise=0.0)
FULL = Effort(20, 5, 1, axes=10, resolution=0.25, n_perturbations=0, margin=0.02, noise=1.0)
# For leaders that move to more cells. Beyond this many values, only thresholds and stumps adapt.
_SETTLE, _POLISH = FULL._replace(passes=3), FULL._replace(passes=1, polishes=2, proposals=0)
_LARGE_TABLE, _WIDE_TABLE = 2_000_000, 400_000

# The share of the restarts that go on after their first pass.
_KEPT = 0.2
# Trees to shake in each round, and how often, at 100 restarts.
_SHAKES = ((8, 4), (4, 8), (2, 12))
# A table with fewer values than this gets more shakes, up to a limit.
_SMALL_TABLE, _MOST_BOOST = 100_000, 8
# Cells for the restarts' first pass, and for the shakes. Later samples grow by the factor.
_OPENING_CELLS, _MAIN_CELLS, _GROWTH = 4_000, 16_000, 4
# With formulas: the efforts, the cells for the restarts, and the shares of restarts and of shakes.
_QUICK_FORMULAS, _FULL_FORMULAS = FULL._replace(passes=3), FULL._replace(passes=6)
_FORMULA_CELLS, _FORMULA_RESTARTS, _FORMULA_SHAKES = 2_000, 0.4, 0.3
# Linear leaves make up for much of a misplaced parallel split, so their search is lighter still.
_LINEAR_CELLS, _LINEAR_SHARE = 4_000, 0.5
_GOLDEN = (math.sqrt(5) - 1) / 2


def ranked(candidates: Iterable[CandidateTree], problems: Problems) -> list[CandidateTree]:
    """The different drafts, best first. Among equals the earliest leads."""
    tolerance, distinct = problems[0].rules.tolerance, dict[bytes, CandidateTree]()
    for candidate in sorted(candidates, key=lambda candidate: np.rint(candidate.cost / tolerance)):
        distinct.setdefault(candidate.partition(), candidate)
    return list(distinct.values())


class MultiStartSearch:
    """One search, for one depth and cp, on all cells or on a share of each."""

    def __init__(
        self,
        encoding: Encoding,
        settings: Settings,
        job_runner: JobRunner,
        shares: Floats | None = None,
    ) -> None:
        self._encoding, self._settings, self._job_runner = encoding, settings, job_runner
        self._shares = np.ones(len(encoding.table)) if shares is None else shares
        self._given_shares = shares
        self._random = np.random.default_rng(settings.seed)
        self._leaf = CandidateTree.leaf(encoding.n_free)
        self.problems = encoding.problems(settings, shares)

    def run(self, starts: Sequence[CandidateTree] = ()) -> list[CandidateTree]:
        """The best trees found, best first. `starts` join the restarts."""
        settings, whole = self._settings, self.problems
        if not settings.max_depth or not self._encoding.mappers:
            return [self._leaf]
        greedy = JobSpec(self._leaf, GREEDY, 0, is_essential=True)
        if not settings.localsearch:
            return self._round(whole, [greedy])
        if self._encoding.has_formulas:
            return self._run_with_formulas(greedy, starts)
        if settings.max_depth == 1:
            return self._round(whole, [greedy._replace(effort=FULL)])
        problems = self._sample(_MAIN_CELLS)
        field = self._round(problems, [greedy])
        first = self._sample(_OPENING_CELLS)
        opened = self._round(first, self._openings(settings.restarts, QUICK))
        # The greedy tree always goes on, so that no result is worse than it.
        leaders = [*field, *starts, *opened[: math.ceil(settings.restarts * _KEPT)]]
        field = self._settle(problems, leaders, FULL) or field
        # The last few rows that shakes win on a sample are chance.
        field = self._perturb(problems, field, share=1.0 if problems is whole else 0.5)
        # Shallow trees all settle into the best, which would leave no runners-up.
        field = ranked([*field, *opened], whole) if first is whole else field
        return self._grow_samples(problems, field, _MAIN_CELLS, 2)

    def _run_with_formulas(
        self, greedy: JobSpec, starts: Sequence[CandidateTree]
    ) -> list[CandidateTree]:
        """Each move costs more, so the field is smaller. Parallel trees lead the way for planes."""
        settings, parallel = self._settings, []
        size, share = _MAIN_CELLS, min((settings.max_depth or 0) / 3, 1)
        if self._encoding.planes.inputs:
            with self._job_runner.runner.time_share(0.3):
                plain = self._encoding.without_planes()
                parallel = MultiStartSearch(
                    plain, settings, self._job_runner, self._given_shares
                ).run()[:2]
        else:
            size, share = _LINEAR_CELLS, share * _LINEAR_SHARE
        problems = self._sample(size)
        field = self._round(problems, [greedy])
        count = math.ceil(settings.restarts * _FORMULA_RESTARTS * share)
        opened = self._round(self._sample(_FORMULA_CELLS), self._openings(count, _QUICK_FORMULAS))
        leaders = [*field, *parallel, *starts, *opened[: math.ceil(count * _KEPT)]]
        field = self._settle(problems, leaders, _FULL_FORMULAS) or field
        field = self._perturb(problems, field, _FULL_FORMULAS, _FORMULA_SHAKES * share)
        field = self._grow_samples(problems, field, size, 1)
        return ranked([*parallel[:1], *field], self.problems)

    def _grow_samples(
        self, problems: Problems, field: list[CandidateTree], size: int, n_last: int
    ) -> list[CandidateTree]:
        """Settle ever fewer leaders on ever more of the cells, and `n_last` on all."""
        whole = self.problems
        while problems is not whole:
            problems = self._sample(size := size * _GROWTH)
            leaders = field[: n_last if problems is whole else 2 * n_last]
            # Out of time, the leaders stay as the last sample left them.
            is_large = problems[0].cells.codes.size > _LARGE_TABLE
            field = self._settle(problems, leaders, _POLISH if is_large else _SETTLE) or field
        return field

    def _openings(self, count: int, effort: Effort) -> list[JobSpec]:
        """Each feature's greedy split at the root, and then cuts spread evenly over its range."""
        n_features, root = len(self._encoding.mappers), self.problems[0].rules.root_feature
        features = self._random.permutation(n_features).tolist() if root < 0 else [root]
        phases = self._random.random(len(features)).tolist()
        orders = []
        for index in range(count):
            lap, place = divmod(index, len(features))
            quantile = (phases[place] + lap * _GOLDEN) % 1 if lap else GREEDY_CUT
            order = self._order(self._leaf, effort)
            orders.append(order._replace(feature=features[place], quantile=quantile))
        return orders

    def _settle(
        self, problems: Problems, candidates: Sequence[CandidateTree], effort: Effort
    ) -> list[CandidateTree]:
        return self._round(
            problems, [self._order(candidate.reopened(), effort) for candidate in candidates]
        )

    def _perturb(
        self,
        problems: Problems,
        field: list[CandidateTree],
        base: Effort = FULL,
        share: float = 1.0,
    ) -> list[CandidateTree]:
        """Shake the leaders, in rounds of fewer trees and more shakes."""
        # Shakes are cheap on a small table, and there a few cells decide which tree is best.
        cells = problems[0].cells
        entries = 1 if self._encoding.has_formulas else len(cells.slots)
        boost = (_SMALL_TABLE / (cells.codes.size * entries)) ** 0.7
        # Each entry of a cell is another pass over it, so tasks with many get fewer shakes.
        boost = min(max(boost, entries**-0.7), _MOST_BOOST)
        # On a very wide one, the same number would take most of the fit.
        boost *= min(_WIDE_TABLE / cells.codes.size, 1) ** 0.7
        work = share * boost * self._settings.restarts / 100
        for size, n_perturbations in _SHAKES:
            # At depth 2 every tree is shaken into the same few.
            count = math.ceil(size * work**0.5 / (4 if self._settings.max_depth == 2 else 1))
            effort = base._replace(n_perturbations=math.ceil(n_perturbations * work**0.5))
            results = self._job_runner.run(
                problems, [self._order(one, effort) for one in field[:count]]
            )
            field = ranked([*results, *field], problems)
        return field

    def _round(self, problems: Problems, orders: list[JobSpec]) -> list[CandidateTree]:
        return ranked(self._job_runner.run(problems, orders), problems)

    def _order(self, candidate: CandidateTree, effort: Effort) -> JobSpec:
        return JobSpec(candidate, effort, int(self._random.integers(2**62)))

    def _sample(self, size: int) -> Problems:
        """About `size` cells, drawn half by weight and half by their loss in a single leaf."""
        if self.problems[0].cells.codes.shape[1] <= 1.5 * size:
            return self.problems
        table, task, shares = self._encoding.table, self._encoding.task, self._shares
        gradients = task.gradients(table.total[None])[0]
        losses = (gradients[table.slots] * table.values).sum(
            axis=0
        ) - self._encoding.cells.lower_bounds
        parts = [part * shares for part in (np.maximum(losses, 0) + 1e-12, table.weights)]
        chances = np.minimum(size / 2 * sum(part / part.sum() for part in parts), 1)
        is_drawn = np.random.default_rng(self._settings.seed).random(len(table)) < chances
        drawn = np.divide(shares, chances, out=np.zeros(len(table)), where=is_drawn)
        return self._encoding.problems(self._settings, drawn)
