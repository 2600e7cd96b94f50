"""One feature's values as the codes that kernels read, and a kernel's split as a model's."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.fit.settings import FeatureRule
from duckopt.fit.thresholds import threshold
from duckopt.model.schema import Feature
from duckopt.model.splits import MissingOnly, Split, Subset, Threshold
from duckopt.predict.arrays.rows import Array
from duckopt_udfs.common.layout import Bytes, Floats, Indices
from duckopt_udfs.greedy.layout import NO_CODE_ABOVE


class Observed(NamedTuple):
    """A kernel's split, with what it saw of the training cells. See `NodeCodes`."""

    sides: Bytes
    seen: Floats
    highest_lower: int
    lowest_upper: int
    upper_is_heavier: bool


class BinMapper:
    """Free codes come first: missing, then levels or special codes. Ordered values follow.

    Missing is the first or the last ordered code instead, if it must always go left or right.
    """

    def __init__(
        self,
        index: int,
        feature: Feature,
        rule: FeatureRule,
        distinct: Array,
        has_missing: bool,
        n_special: int | None = None,
    ) -> None:
        """With `n_special`, only that many values at the start of `distinct` are special codes."""
        self.index, self.feature, self.rule = index, feature, rule
        self._forced = rule.forced_upper
        if feature.scale == "categoric":
            is_free = np.ones(len(distinct), bool)
        elif n_special is not None:
            is_free = np.arange(len(distinct)) < n_special
        elif rule.special_codes:
            is_free = np.isin(distinct, rule.special_codes)
        else:
            is_free = np.zeros(len(distinct), bool)
        self.values = distinct[~is_free]
        is_ordered = has_missing and self._forced is not None and feature.scale != "categoric"
        self._missing_is_free = has_missing and not is_ordered
        self._free = distinct[is_free].tolist()
        self.n_free = self._missing_is_free + len(self._free)
        self.first = self.n_free + (is_ordered and not self._forced)
        steps = np.arange(len(self.values))
        if rule.cut_points is not None:
            steps = np.searchsorted(rule.cut_points, self.values)
        self._end = self.first + int(steps.max(initial=-1)) + 1
        self.n_codes = self._end + (is_ordered and bool(self._forced))
        # By rank: see `CellTable.ranks`.
        self.codes: Indices = np.zeros(len(distinct) + 1, np.uint32)
        self.codes[0] = (self._end if self._forced else self.n_free) if is_ordered else 0
        self.codes[1:][is_free] = self._missing_is_free + np.arange(len(self._free))
        self.codes[1:][~is_free] = self.first + steps

    def split(self, observed: Observed) -> tuple[Split, bool]:
        """The model's split, and whether its children are the other way round."""
        sides, seen, low, high, missing_upper = observed
        if self._missing_is_free and seen[0]:
            missing_upper = bool(sides[0])
        elif self._forced is not None:
            # As the first or the last ordered code, missing goes with its nearest neighbour.
            has_codes = low >= 0 or high < NO_CODE_ABOVE
            nearest = high < NO_CODE_ABOVE if self._forced else low < 0
            missing_upper = nearest if has_codes else self._forced
        apart = tuple(
            level
            for code, level in enumerate(self._free, self._missing_is_free)
            if seen[code] and bool(sides[code]) != missing_upper
        )
        has_lower, has_upper = low >= self.first, high < self._end
        if has_lower and has_upper:
            return self._threshold(low, high, missing_upper, apart), False
        split: Subset | MissingOnly
        if (has_lower or has_upper) and has_upper != missing_upper:
            if self.feature.scale == "ordinal":
                split = Subset(self.index, self.feature.levels, missing_upper)
            else:
                codes = tuple(code for code in self.rule.special_codes if code not in apart)
                split = MissingOnly(self.index, missing_upper, codes)
        else:
            split = Subset(self.index, apart, missing_upper)
        if self._forced in (None, missing_upper):
            return split, False
        return replace(split, missing_upper=not missing_upper), True

    def _threshold(
        self, low: int, high: int, missing_upper: bool, apart: tuple[float, ...]
    ) -> Split:
        low, high = low - self.first, high - self.first
        if self.feature.scale == "ordinal":
            middle, levels = (low + high + 1) // 2, self.feature.levels
            return Subset(
                self.index, levels[:middle] if missing_upper else levels[middle:], missing_upper
            )
        if self.rule.cut_points is None:
            value = threshold(self.feature, *self._gap(low, high))
        else:
            value = self.rule.cut_points[(low + high - 1) // 2]
        exceptions = tuple(
            code
            for code in self.rule.special_codes
            if (code > value) != (missing_upper != (code in apart))
        )
        return Threshold(self.index, value, missing_upper, exceptions)

    def _gap(self, low: int, high: int) -> tuple[float, float]:
        """The greatest value of one ordered code and the least of another, counted from `first`."""
        return self.values[low], self.values[high]
