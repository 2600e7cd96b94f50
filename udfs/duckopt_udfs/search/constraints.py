"""The user's constraints on which split may stand at a node."""

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.layout import NO_FEATURE, PLANE, ROOT, Problem, Rules, Tree


@inline
def has_budget(rules: Rules) -> bool:
    """Whether the depth allows more leaves than the budget does."""
    return rules.max_leaves < 1 << rules.max_depth


@inline
def is_best_first(problem: Problem, is_greedy: bool) -> bool:
    """Whether leaves are split in order of gain, each within its monotonic bounds.

    Depth-first, the first branch of a monotonic tree would take all the room from the second.
    """
    return has_budget(problem.rules) or (is_greedy and len(problem.loss.ratio) > 0)


@inline
def is_fixed(rules: Rules, node: int) -> bool:
    """Whether a node is one of `rules.fixed`, which no move may prune or displace."""
    return node < len(rules.fixed) and rules.fixed[node]["feature"] != NO_FEATURE


@inline
def is_frozen(rules: Rules, node: int) -> bool:
    """Whether the user chose this node's whole split."""
    return is_fixed(rules, node) and rules.fixed[node]["is_frozen"]


@inline
def forced_feature(rules: Rules, node: int) -> int:
    """The feature that the user chose for this node, or NO_FEATURE."""
    if is_fixed(rules, node):
        return int(rules.fixed[node]["feature"])
    return rules.root_feature if node == ROOT else NO_FEATURE


@inline
def is_forced(rules: Rules, node: int) -> bool:
    """Whether the user chose this node's feature."""
    return forced_feature(rules, node) != NO_FEATURE


@kernel
def may_interact(rules: Rules, tree: Tree, node: int, feature: int) -> bool:
    """Whether one group holds a feature and all above a node. PLANE stands for the node's own."""
    n_features = len(rules.directions)
    for group in rules.interactions:
        above, fits = node if feature == PLANE else node >> 1, feature == PLANE or group[feature]
        while above and fits:
            used = tree.nodes[above]["feature"]
            fits = used == PLANE or group[used]
            for index in range(len(group) - n_features if used == PLANE else 0):
                fits &= tree.planes[above, index] == 0.0 or group[n_features + index]
            above >>= 1
        if fits:
            return True
    return len(rules.interactions) == 0


@inline
def may_split(rules: Rules, tree: Tree, node: int, feature: int) -> bool:
    """Whether a node may split on a feature."""
    if is_forced(rules, node):
        return feature == forced_feature(rules, node)
    return len(rules.interactions) == 0 or may_interact(rules, tree, node, feature)
