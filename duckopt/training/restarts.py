"""The race of restarts: many cheap starts, of which ever fewer get ever more work.

On a large table the early rounds run on samples of the cells, which grow as the field narrows.
Trees pass between jobs only at the end of a round, so threads change nothing.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from duckopt.training.drafts import Draft
from duckopt.training.encoding import Encoding
from duckopt.training.jobs import Crew, Order
from duckopt.training.settings import Settings
from duckopt_udfs.layout import Floats, Problem
from duckopt_udfs.search import GREEDY_CUT
from duckopt_udfs.workspace import Effort

GREEDY = Effort(passes=0, polishes=0, proposals=0, axes=0, resolution=0.0, shakes=0, margin=0.0)
QUICK = Effort(passes=1, polishes=1, proposals=1, axes=12, resolution=0.3, shakes=0, margin=0.1)
FULL = Effort(passes=20, polishes=5, proposals=2, axes=16, resolution=0.5, shakes=0, margin=0.1)

_FIRST_SAMPLE = 16_000
_SAMPLE_GROWTH = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def ranked(drafts: Iterable[Draft], tolerance: float) -> list[Draft]:
    """The different drafts, best first. Among equals the earliest leads."""
    distinct: dict[bytes, Draft] = {}
    for draft in sorted(drafts, key=lambda draft: round(draft.cost / tolerance)):
        distinct.setdefault(draft.partition(), draft)
    return list(distinct.values())


class Race:
    """One search, for one depth and cp, on all cells or on a share of each."""

    def __init__(
        self, encoding: Encoding, settings: Settings, crew: Crew, shares: Floats | None = None
    ) -> None:
        self._encoding, self._settings, self._crew, self._shares = encoding, settings, crew, shares
        self._random = np.random.default_rng(settings.seed)
        self._leaf = Draft.leaf(encoding.n_free)
        self.problems = encoding.problems(settings, shares)

    def run(self, starts: Sequence[Draft] = ()) -> list[Draft]:
        """The best trees found, best first. `starts` join the restarts."""
        settings, whole = self._settings, self.problems
        if not settings.max_depth or not self._encoding.books:
            return [self._leaf]
        greedy = Order(self._leaf, GREEDY, 0, is_essential=True)
        if not settings.localsearch:
            return self._round(whole, [greedy])
        if settings.max_depth == 1:
            return self._round(whole, [greedy._replace(effort=FULL)])
        first, *later = [*map(self._sample, self._sample_sizes()), whole]
        carried = [self._order(start.reopened(), QUICK) for start in starts]
        opened = self._crew.run(first, [greedy, *carried, *self._openings()])
        field = ranked(opened, first[0].rules.tolerance)
        # The greedy tree always goes on, so that no result is worse than it.
        leaders = [opened[0], *field[: math.ceil(settings.restarts / 5)]]
        field = self._advance(first, field, [draft.reopened() for draft in leaders], FULL)
        field = self._perturb(first, field)
        for problems in later:
            leaders = [draft.reopened() for draft in field[: 2 if problems is whole else 4]]
            orders = [self._order(draft, FULL._replace(passes=3)) for draft in leaders]
            field = self._round(
                problems, [orders[0]._replace(is_essential=False), *orders[1:]]
            ) or self._round(problems, [greedy._replace(draft=leaders[0])])
        return field

    def _openings(self) -> list[Order]:
        """Each feature's greedy split at the root, and then cuts spread evenly over its range."""
        n_features, root = len(self._encoding.books), self.problems[0].rules.root_feature
        features = self._random.permutation(n_features).tolist() if root < 0 else [root]
        phases = self._random.random(len(features)).tolist()
        count = self._settings.restarts
        count = math.ceil(count / 10) if self._settings.max_depth == 2 else count
        orders = []
        for index in range(count):
            lap, place = divmod(index, len(features))
            quantile = (phases[place] + lap * _GOLDEN) % 1 if lap else GREEDY_CUT
            order = self._order(self._leaf, QUICK)
            orders.append(order._replace(feature=features[place], quantile=quantile))
        return orders

    def _perturb(self, problems: tuple[Problem, Problem], field: list[Draft]) -> list[Draft]:
        """Shake the leaders, in rounds of fewer trees and more shakes."""
        scale = self._settings.restarts / 100
        for size, shakes in ((8, 4), (4, 8), (2, 12)):
            leaders = field[: math.ceil(size * scale)]
            field = self._advance(problems, field, leaders, FULL._replace(shakes=shakes))
        return field

    def _advance(
        self,
        problems: tuple[Problem, Problem],
        field: list[Draft],
        leaders: list[Draft],
        effort: Effort,
    ) -> list[Draft]:
        results = self._crew.run(problems, [self._order(draft, effort) for draft in leaders])
        rest = field[len(results) :] if len(results) == len(leaders) else field
        return ranked([*results, field[0], *rest], problems[0].rules.tolerance)

    def _round(self, problems: tuple[Problem, Problem], orders: list[Order]) -> list[Draft]:
        return ranked(self._crew.run(problems, orders), problems[0].rules.tolerance)

    def _order(self, draft: Draft, effort: Effort) -> Order:
        return Order(draft, effort, int(self._random.integers(2**62)))

    def _sample_sizes(self) -> list[int]:
        sizes, n_cells = [_FIRST_SAMPLE], self.problems[0].cells.codes.shape[1]
        while 1.5 * sizes[-1] < n_cells:
            sizes.append(_SAMPLE_GROWTH * sizes[-1])
        return sizes[:-1]

    def _sample(self, size: int) -> tuple[Problem, Problem]:
        """About `size` cells, drawn half by weight and half by their loss in a single leaf."""
        table, task = self._encoding.table, self._encoding.task
        shares = np.ones(len(table)) if self._shares is None else self._shares
        prices = task.prices(table.total[None])[0]
        losses = (prices[table.slots] * table.values).sum(axis=0) - self._encoding.cells.floors
        parts = [part * shares for part in (np.maximum(losses, 0) + 1e-12, table.weights)]
        chances = np.minimum(size / 2 * sum(part / part.sum() for part in parts), 1)
        is_drawn = np.random.default_rng(self._settings.seed).random(len(table)) < chances
        drawn = np.divide(shares, chances, out=np.zeros(len(table)), where=is_drawn)
        return self._encoding.problems(self._settings, drawn)
