"""The parameters that say how each feature may be split."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.learner import Learner
from duckopt.learners.feature_sets import FEATURE_SET, by_feature, feature_mapping, select
from duckopt.learners.parameters.declaration import is_list, is_number, json_form, parameter, whole
from duckopt.model.limits import MAX_SPECIAL_CODES
from duckopt.model.schema import NUMBERS, TIMES, Feature
from duckopt.model.spellings import warn_of_markers

if TYPE_CHECKING:
    from duckopt.fit.settings import FeatureRule
    from duckopt.pushdown.training_data import TrainingData

_MODES = ("separate_class", "always_left", "always_right", "none")


def _are_codes(codes: Any) -> bool:
    return is_list(codes) and len(codes) <= MAX_SPECIAL_CODES and all(map(is_number, codes))


def _are_cuts(cuts: Any) -> bool:
    return is_list(cuts) and all(is_number(cut) or isinstance(cut, str | date) for cut in cuts)


@learner
class SplittingLearner(Learner):
    """A learner whose splits follow per-feature rules."""

    missingdatamode: Any = parameter(
        "separate_class",
        feature_mapping(
            f"one of {', '.join(map(repr, _MODES))}",
            lambda mode: isinstance(mode, str) and mode in _MODES,
            or_one=True,
        ),
        "Where a split sends missing values: the better side, a fixed side, or none (an error).",
    )
    split_features: Any = parameter(None, FEATURE_SET, "The features to split on. None: all.")
    special_codes: Any = parameter(
        None,
        feature_mapping(f"lists of at most {MAX_SPECIAL_CODES} numbers", _are_codes),
        "Values of a numeric feature that are codes, not amounts. Each takes a side of its own.",
    )
    cut_points: Any = parameter(
        None,
        feature_mapping("lists of numbers or dates", _are_cuts),
        "The only thresholds that a feature may be split at.",
    )
    max_categoric_levels_before_warning: int = parameter(
        100, whole(0), "Warn of a categoric feature with more levels: subsets of many overfit."
    )

    def _feature_rules(self, training: "TrainingData") -> tuple["FeatureRule", ...]:
        """A rule per feature. Raises if one that may have no missing value has some."""
        from duckopt.fit.settings import FeatureRule
        from duckopt.pushdown.training_data import refuse_missing

        features, names = training.features, [feature.name for feature in training.features]
        mode = self.missingdatamode
        modes = by_feature(
            {range(len(names)): mode} if isinstance(mode, str) else mode, names, "missingdatamode"
        )
        chosen = range(len(names)) if self.split_features is None else self.split_features
        allowed = set(select(chosen, names, "split_features"))
        codes = by_feature(self.special_codes, names, "special_codes")
        cuts = by_feature(self.cut_points, names, "cut_points")
        refuse_missing(training, [index for index, mode in modes.items() if mode == "none"])
        return tuple(
            FeatureRule(
                missing=modes.get(index, "separate_class"),
                can_split=index in allowed,
                special_codes=_values(feature, codes.get(index), "special_codes", NUMBERS) or (),
                cut_points=_values(feature, cuts.get(index), "cut_points", NUMBERS + TIMES),
            )
            for index, feature in enumerate(features)
        )

    def _warn_of_levels(self, features: Sequence[Feature], rules: Sequence["FeatureRule"]) -> None:
        import warnings

        for feature, rule in zip(features, rules, strict=True):
            count = len(feature.levels) if feature.scale == "categoric" and rule.can_split else 0
            if count:
                warn_of_markers(feature)
            if count > self.max_categoric_levels_before_warning:
                warnings.warn(
                    f"Column {feature.name!r} has {count:,} levels, and splits on that many "
                    "overfit easily. Group them, or raise max_categoric_levels_before_warning.",
                    stacklevel=2,
                )


def _values(
    feature: Feature, given: Any, option: str, types: tuple[str, ...]
) -> tuple[int | float, ...] | None:
    """Codes or cut points as sorted values of the feature's own type."""
    if given is None:
        return None
    if feature.scale != "numeric" or feature.type not in types:
        raise DuckoptError(f"{option} cannot apply to {feature.name!r}, which is not numeric.")
    values = json_form(given)
    if feature.type in TIMES:
        return tuple(sorted({_count(feature, value) for value in values}))
    if not all(map(is_number, values)):
        raise DuckoptError(f"{option} for {feature.name!r} must be numbers.")
    if feature.type == "float32":
        import numpy as np

        # The column holds 0.1 as the nearest float32, and users mean that value.
        is_code = option == "special_codes"
        values = [float(np.float32(value)) if is_code else value for value in values]
    is_whole = feature.type == "integer"
    return tuple(sorted({int(v) if is_whole and v == int(v) else float(v) for v in values}))


def _count(feature: Feature, text: Any) -> int:
    """A date or time as a threshold. A time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise DuckoptError(f"Cut point {text!r} for {feature.name!r} is no ISO date.") from None
    unit = timedelta(days=1) if feature.type == "date" else timedelta(microseconds=1)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // unit
