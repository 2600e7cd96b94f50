"""The parameters of hyperplane splits."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.feature_sets import FEATURE_SET, All, select
from duckopt.learners.parameters.declaration import (
    RELATIVE,
    check,
    is_list,
    is_number,
    is_whole,
    json_form,
    structure,
)
from duckopt.model.schema import TIMES, Feature

if TYPE_CHECKING:
    from duckopt.fit.settings import FeatureRule, PlaneFamily


def _is_sparsity(value: Any) -> bool:
    if isinstance(value, str):
        return value in RELATIVE
    return is_number(value) and (0 < value <= 1 or (value > 1 and value == int(value)))


def _are_values(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("continuous", "discrete")
    return is_list(value) and all(map(is_number, value)) and any(value)


def _is_penalty(value: Any) -> bool:
    are_numbers = is_list(value) and all(map(is_number, value))
    return are_numbers and all(0 < b >= a for a, b in pairwise([0, *value]))


_KEYS = {
    "sparsity": structure("a count, a share, 'all', 'sqrt' or 'log2'", _is_sparsity),
    "feature_set": FEATURE_SET,
    "values": structure("'continuous', 'discrete' or some numbers, not all 0", _are_values),
    "penalty": structure("a list of positive numbers that never fall", _is_penalty),
}


def _are_configs(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        isinstance(value, list | tuple) and all(isinstance(one, Mapping) for one in value)
    )


def usable(
    given: Any, features: Sequence[Feature], obstacles: Sequence[str | None], option: str
) -> tuple[int, ...]:
    """The features in a FeatureSet that have no obstacle. Naming one that has is an error."""
    names, form = [feature.name for feature in features], json_form(given)
    named = [
        one for one in (form if isinstance(form, list) else [form]) if not isinstance(one, dict)
    ]
    for index in select(named, names, option):
        if obstacles[index]:
            raise DuckoptError(f"{option} cannot use {names[index]!r}: {obstacles[index]}.")
    return tuple(index for index in select(given, names, option) if not obstacles[index])


def formula_obstacle(feature: Feature, rule: "FeatureRule") -> str | None:
    """Why a feature cannot be a term of any formula."""
    if feature.type in TIMES:
        return "it is a date or a time. Derive a number from it"
    return "its special codes are no amounts" if rule.special_codes else None


def _plane_obstacle(feature: Feature, rule: "FeatureRule") -> str | None:
    reasons = {
        "it is not among split_features": not rule.can_split,
        "it has a monotonic constraint": rule.direction,
        "it may be split only at its cut_points": rule.cut_points is not None,
    }
    reason_given = next((reason for reason, holds in reasons.items() if holds), None)
    return reason_given or formula_obstacle(feature, rule)


HYPERPLANE_CONFIG = structure(
    f"a mapping with keys among {', '.join(_KEYS)}, or a list of those", _are_configs
)


def plane_families(
    given: Any, features: Sequence[Feature], rules: Sequence["FeatureRule"]
) -> tuple["PlaneFamily", ...]:
    """The configurations in a `hyperplane_config`, resolved against the features."""
    configs = [given] if isinstance(given, Mapping) else given or []
    obstacles = list(map(_plane_obstacle, features, rules))
    return tuple(_family(config, features, obstacles) for config in configs)


def _family(
    config: Mapping[str, Any], features: Sequence[Feature], obstacles: Sequence[str | None]
) -> "PlaneFamily":
    from duckopt.fit.settings import PlaneFamily

    for key, value in config.items():
        if key not in _KEYS:
            raise unknown("key in hyperplane_config:", str(key), list(_KEYS))
        check(f"The {key} in hyperplane_config", value, _KEYS[key])
    chosen = usable(config.get("feature_set", All()), features, obstacles, "hyperplane_config")
    most = min(_sparsity(config.get("sparsity", "all"), max(len(chosen), 1)), len(chosen))
    penalty = [float(one) for one in config.get("penalty", range(1, most + 1))]
    if len(penalty) < most:
        raise DuckoptError(
            f"The penalty in hyperplane_config has {len(penalty)} numbers, "
            f"but a hyperplane may have {most} features."
        )
    values = config.get("values", "continuous")
    if not isinstance(values, str):
        values = tuple(sorted({float(one) for one in values if one}, key=lambda v: (abs(v), -v)))
    return PlaneFamily(chosen, tuple(penalty[:most]), values)


def _sparsity(value: Any, n_features: int) -> int:
    """A relative value as a count. The integer 1 is a count, and 1.0 a share."""
    if isinstance(value, str):
        return math.ceil(RELATIVE[value](n_features))
    is_count = is_whole(value) or value > 1
    return int(value) if is_count else math.ceil(round(value * n_features, 9))
