"""Follow-up times: counting deaths along them, and looking values up by them in a query."""

from typing import NamedTuple

import ibis
import numpy as np

from duckopt.errors import DuckoptError, UnsupportedTypeError
from duckopt.sqlgen.expressions import is_constant
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows, number, round_off
from duckopt_udfs.common.layout import Floats, Ints

# Ticks are evenly spaced in the square root of time, which suits long tails. This many keep whole
# numbers up to 8,192 apart.
_TICKS = 2**14
# Up to this many rows a query can afford to search a list, and each time is a tick of its own.
_SEARCHED_ROWS = 3_000
# Past this many rows, counts are by tick and not by time, so that their memory stays bounded.
_EXACT_ROWS = 500_000


class LifeTable(NamedTuple):
    """By rising time: the weight that died then, and all the weight that left."""

    times: Floats
    deaths: Floats
    exits: Floats

    @property
    def at_risk(self) -> Floats:
        return np.cumsum(self.exits[::-1])[::-1]

    def hazard(self) -> Floats:
        """Nelson and Aalen's cumulative hazard."""
        return np.cumsum(self.deaths / self.at_risk)

    def survival(self) -> Floats:
        """Kaplan and Meier's chance to outlive each time."""
        return np.asarray(np.cumprod(1 - self.deaths / self.at_risk))

    def censoring_weights(self) -> Floats:
        """One over the chance of staying under observation past each time, or 0 if there is none.

        At a tie, deaths come first.
        """
        censored = self.exits - self.deaths
        later = np.r_[self.at_risk[1:], 0.0]
        stays = np.cumprod(np.where(censored > 0, later / np.maximum(later + censored, 1e-300), 1))
        return np.divide(1, stays, out=np.zeros(len(stays)), where=stays > 0)

    def step(self, values: Floats, times: Floats, start: float) -> Floats:
        """A step function's values at other times. It is `start` before its first step."""
        return np.asarray(np.r_[start, values][np.searchsorted(self.times, times, "right")])

    def death_quantiles(self, count: int) -> Floats:
        """At most `count` times of death, with about equally many deaths up to each."""
        times, deaths = self.times[self.deaths > 0], self.deaths[self.deaths > 0]
        if len(times) <= count:
            return times
        upto = round_off(np.cumsum(deaths))
        return np.unique(times[np.searchsorted(upto, np.arange(1, count + 1) / count * upto[-1])])


class Counts(NamedTuple):
    """The life tables of some groups. Each entry is one group at one of `times`."""

    times: Floats
    groups: Ints
    places: Ints
    deaths: Floats
    exits: Floats

    def table(self, first: float = -np.inf, last: float = np.inf) -> LifeTable:
        """The life table of a range of groups, at the times when any of their rows left."""
        own = slice(
            np.searchsorted(self.groups, first), np.searchsorted(self.groups, last, "right")
        )
        places, merged = np.unique(self.places[own], return_inverse=True)
        deaths, exits = (np.bincount(merged, one[own]) for one in (self.deaths, self.exits))
        return LifeTable(self.times[places], deaths.astype(float), exits.astype(float))


class Timeline:
    """The checked columns `deaths` and `times` of some rows."""

    def __init__(self, rows: Rows) -> None:
        [deaths], [times] = rows.targets["deaths"], rows.targets["times"]
        if not (deaths.column.type().is_numeric() or deaths.column.type().is_boolean()):
            raise UnsupportedTypeError(_not_deaths(deaths.name, f"{deaths.column.type()} values"))
        if not times.column.type().is_numeric():
            raise UnsupportedTypeError(
                f"Column {times.name!r} has type {times.column.type()}, but must hold the length "
                "of each follow-up as a number."
            )
        self.rows, self.died, self.time = rows, number(deaths), number(times)
        sums = rows.aggregate(
            first=self.time.min(),
            last=self.time.max(),
            stray=self.died.max(where=(self.died != 0) & (self.died != 1)),
            n_deaths=self.died.sum(),
        )
        if sums["stray"] is not None:
            raise DuckoptError(_not_deaths(deaths.name, f"{sums['stray']:g}"))
        if sums["first"] < 0:
            raise DuckoptError(f"Column {times.name!r} has a negative time: {sums['first']:g}.")
        if not sums["last"] < 1e150:
            raise DuckoptError(f"Column {times.name!r} contains infinity or a number over 1e150.")
        self.last: float = sums["last"]
        self.n_deaths = round(sums["n_deaths"])

    def _tick(self) -> Expression:
        return (self.time * double(_TICKS**2 / max(self.last, 1e-150))).sqrt().floor()

    def count(self, group: Expression | None = None) -> Counts:
        """The life tables by a whole-number key, in one query."""
        is_exact = self.rows.n_rows <= _EXACT_ROWS
        return self._count(self.time if is_exact else self._tick(), group)[0]

    def _count(self, moment: Expression, group: Expression | None) -> tuple[Counts, Floats]:
        rows, keys = self.rows, [moment.name("moment")]
        if group is not None and not is_constant(group):
            keys.append(group.name("part"))
        metrics = {"time": self.time.max(), "deaths": rows.total(self.died), "exits": rows.total()}
        result = rows.fetch(rows.table.aggregate(by=keys, **metrics))
        sums = {name: result[name].to_numpy().astype(np.float64) for name in result.column_names}
        moments, places = np.unique(sums["moment"], return_inverse=True)
        times = np.zeros(len(moments))
        np.maximum.at(times, places, sums["time"])
        groups = sums.get("part", np.zeros(len(places))).astype(np.int64)
        order = np.lexsort((places, groups))
        deaths, exits = (round_off(sums[name][order]) for name in ("deaths", "exits"))
        return Counts(times, groups[order], places[order], deaths, exits), moments

    def baseline(self) -> "Baseline":
        """The life table of all rows, in a form that queries can read."""
        if self.rows.n_rows <= _SEARCHED_ROWS:
            table = self.count().table()
            places = np.arange(len(table.times))
            return Baseline(table, _array(table.times).index(self.time), places)
        counts, ticks = self._count(self._tick(), None)
        return Baseline(counts.table(), self._tick(), ticks.astype(np.int64))


class Baseline(NamedTuple):
    """A life table with each row's tick, and the tick of each of its times."""

    table: LifeTable
    tick: Expression
    ticks: Ints

    def look_up(self, values: Floats) -> Expression:
        """Each row's value, given one per time of the table."""
        by_tick = np.zeros(self.ticks[-1] + 1)
        by_tick[self.ticks] = values
        return _array(by_tick)[self.tick.cast("int32")]


def array_text(values: Floats | tuple[float, ...]) -> str:
    """Doubles as text for `parse_array`."""
    return ",".join(repr(value) if value else "0" for value in np.asarray(values).tolist())


def parse_array(text: Expression) -> Expression:
    """An array of doubles. As one string it compiles at once, and a literal per value would not."""
    return text.split(",").cast("array<float64>")


def _array(values: Floats) -> Expression:
    return parse_array(ibis.literal(array_text(values)))


def _not_deaths(name: str, sums: str) -> str:
    return (
        f"Column {name!r} must be true or 1 for a death and false or 0 for a censored row, "
        f"but holds {sums}."
    )
