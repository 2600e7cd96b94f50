"""Enforcing monotonic constraints on a finished tree's exact leaves.

The search meets them already. Leaves can still fall out of order when they are summed over more
rows than it saw, over new rows, or after pruning.
"""

from collections.abc import Mapping, Sequence

from duckopt.fit.finalize.pruning import collapse
from duckopt.model.schema import Feature
from duckopt.model.splits import Hyperplane
from duckopt.model.tree import Tree
from duckopt.predict.conditions import Region, merge, steps_to

_ROUNDING = 1e-11


def enforce_monotonicity(
    tree: Tree, features: Sequence[Feature], directions: Mapping[int, int], score: int
) -> Tree:
    """Merge leaves, cheapest first, until none has its `score` out of order with another's."""
    while directions and (parents := _parents_of_violations(tree, features, directions, score)):
        below = tree.add_up([node.loss for node in tree.nodes])
        gains = {parent: tree.nodes[parent].loss - below[parent] for parent in parents}
        tree = collapse(tree, {min(gains, key=gains.__getitem__)})
    return tree


def _parents_of_violations(
    tree: Tree, features: Sequence[Feature], directions: Mapping[int, int], score: int
) -> list[int]:
    paths, steps, leaves = tree.paths(), steps_to(tree), tree.leaves()
    regions = {
        leaf: {
            one.feature.name: one for one in merge(features, steps[leaf]) if isinstance(one, Region)
        }
        for leaf in leaves
    }
    values = {leaf: tree.nodes[leaf].scores[score] for leaf in leaves}
    slack, parents = _ROUNDING * (max(values.values()) - min(values.values())), set()
    for place, lower in enumerate(leaves):
        for upper in leaves[place + 1 :]:
            fork = next(a for a, b in zip(paths[lower], paths[upper], strict=False) if a != b)[0]
            split = tree.nodes[fork].split
            assert split is not None
            if isinstance(split, Hyperplane) or split.feature not in directions:
                continue
            feature = features[split.feature]
            rises = directions[split.feature] * (values[upper] - values[lower]) >= -slack
            if not rises and _are_neighbours(regions[lower], regions[upper], feature):
                parents |= {paths[lower][-1][0], paths[upper][-1][0]}
    return sorted(parents)


def _are_neighbours(one: dict[str, Region], other: dict[str, Region], along: Feature) -> bool:
    """Whether a row can pass between two leaves by a change in one feature's value alone."""
    ends = (one[along.name], other[along.name])
    has_values = all(end.numbers if along.scale == "numeric" else end.levels for end in ends)
    shared = (one.keys() & other.keys()) - {along.name}
    return has_values and all(_overlap(one[name], other[name]) for name in shared)


def _overlap(one: Region, other: Region) -> bool:
    if (one.missing and other.missing) or set(one.levels) & set(other.levels):
        return True
    if one.feature.scale != "numeric" or not (one.numbers and other.numbers):
        return False
    lows = [end for end in (one.low, other.low) if end is not None]
    highs = [end for end in (one.high, other.high) if end is not None]
    return not lows or not highs or max(lows) < min(highs)
