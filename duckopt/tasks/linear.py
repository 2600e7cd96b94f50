"""What a task needs to have a formula in each leaf, in place of a constant."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from duckopt.model.heads import ClassHead, Head, ValueHead
from duckopt.model.schema import Input
from duckopt_udfs.layout import Floats

# A formula has an input for each of this many of a feature's commonest levels.
MAX_FORMULA_LEVELS = 50


class LinearLeaves(NamedTuple):
    """The inputs of the formulas, and how they are fitted. An input's `fill` is its mean."""

    inputs: tuple[Input, ...]
    # Per input, its standard deviation.
    units: Floats
    # Per numeric target, its standard deviation on the scale of the search.
    deviations: Floats
    strength: float = 0.0
    is_weighted: bool = False
    has_intercept: bool = True
    is_naive: bool = False
    normalises_inputs: bool = True
    normalises_targets: bool = True
    # The rows that a leaf needs of every treatment, since any may be prescribed to one of its rows.
    treatment_rows: int = 0


def shortest_within(value: float, reach: float) -> float:
    """The decimal with the fewest digits that is at most `reach` from a value."""
    if abs(value) <= reach:
        return 0.0
    first = -math.floor(math.log10(abs(value))) - 1
    rounded = (round(value, digits) for digits in range(first, first + 18))
    return next((one for one in rounded if abs(one - value) <= reach), value)


def linked(head: Head, is_logarithmic: bool = False) -> Head:
    """A head whose scores are formulas: of the log-odds of classes, or of a value's logarithm."""
    if isinstance(head, ClassHead):
        return replace(head, link="softmax")
    return replace(head, link="exp") if is_logarithmic and isinstance(head, ValueHead) else head
