"""A learner's parameters as the training reads them: checked, and with features resolved."""

from dataclasses import dataclass
from typing import NamedTuple


class FeatureRule(NamedTuple):
    """How the search may use one feature."""

    missing: str = "separate_class"
    can_split: bool = True
    special_codes: tuple[int | float, ...] = ()
    # The only thresholds allowed, rising. None allows any.
    cut_points: tuple[int | float, ...] | None = None
    # 1 if predictions may only rise with the feature, -1 if they may only fall.
    direction: int = 0


@dataclass(frozen=True)
class Settings:
    """One point of a grid. Tuning chooses whatever is None."""

    rules: tuple[FeatureRule, ...]
    max_depth: int | None = None
    cp: float | None = None
    # In rows, and in the weights of `Rows`.
    minbucket: int = 1
    min_weight: float = 0.0
    restarts: int = 100
    categoric_restarts: int = 10
    localsearch: bool = True
    scan_reversed: bool = False
    warm_criterion: str | None = None
    root_feature: int | None = None
    seed: int = 0
