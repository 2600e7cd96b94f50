"""Tests and intervals for treatment effects that allow for the search having chosen the leaves."""

import math
from collections.abc import Callable, Container, Sequence
from functools import cache
from statistics import NormalDist

from duckopt.model.model import Model
from duckopt.model.splits import Subset, complexity_of

# About how many independent tests the thresholds of one feature amount to.
_TESTS_PER_FEATURE = 10
# A split's search has less to choose from once it is known that the best treatment varies.
_LATER_SHARE = 0.6


def _search_penalty(model: Model) -> float:
    """The chi-squared statistic that the best of all single splits seldom reaches by chance."""
    rivals = min(len(model.heads[0].labels) - 1, 4)
    return 2 * math.log(_TESTS_PER_FEATURE * max(len(model.features), 1) * rivals) + 1.5


def uniform_nodes(
    model: Model,
    choices: Sequence[int],
    statistic: Callable[[int, int], float],
    kept: Container[int] = (),
) -> list[int]:
    """The highest splits below which no subgroup does significantly better on another treatment.

    `choices` has each node's best single treatment, and `statistic(node, other)` the squared
    z-score of its advantage over another. Their sum over subgroups is Gail and Simon's statistic
    for a qualitative interaction, and each split that defines those subgroups is charged for.
    The splits in `kept` stay whatever their evidence.
    """
    tree, penalty = model.trees[0], _search_penalty(model)

    def divided(node: int, common: int) -> float:
        if (split := tree.nodes[node].split) is None:
            return -math.inf
        n_levels = len(model.features[split.feature].levels) if isinstance(split, Subset) else 2
        charge = _LATER_SHARE * (penalty * complexity_of(split) + max(n_levels - 2, 0))
        return sum(best(child, common) for child in tree.children(node)) - charge

    @cache
    def best(node: int, common: int) -> float:
        return max(0 if choices[node] == common else statistic(node, common), divided(node, common))

    uniform, stack = [], [(0, (1 - _LATER_SHARE) * penalty)]
    while stack:
        node, bar = stack.pop()
        is_significant = divided(node, choices[node]) > bar
        if is_significant or node in kept:
            stack += [(child, 0.0 if is_significant else bar) for child in tree.children(node)]
        elif tree.nodes[node].split is not None:
            uniform.append(node)
    return uniform


def advantage_interval(
    model: Model, advantage: float, error: float, size: float, depth: int | None
) -> tuple[float | None, ...]:
    """An advantage and its 95% limits. On training rows they widen with the leaf's `depth`."""
    from scipy.special import stdtrit

    if not (size >= 2 and math.isfinite(error)):
        return advantage, None, None
    square = NormalDist().inv_cdf(0.975) ** 2
    if depth is not None:
        square += 2 * math.log(math.comb(len(model.heads[0].labels), 2))
        square += depth * _LATER_SHARE * _search_penalty(model)
    margin = float(-stdtrit(size - 1, math.erfc(math.sqrt(square / 2)) / 2) * error)
    return advantage, advantage - margin, advantage + margin


def runner_up(costs: Sequence[float], may_compare: Sequence[bool], chosen: int) -> int | None:
    """The cheapest treatment but the chosen one, of those that can be compared."""
    rivals = [index for index, flag in enumerate(may_compare) if flag and index != chosen]
    return min(rivals, key=costs.__getitem__, default=None)
