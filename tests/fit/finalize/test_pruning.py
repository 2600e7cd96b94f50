"""The pruner, against every subtree of small random trees."""

import numpy as np
import pytest

from duckopt.fit.finalize.pruning import objective, prune
from duckopt.model.splits import Threshold
from duckopt.model.tree import Node, Tree, assemble


def random_tree(seed):
    """Some splits save nothing by themselves, as above an interaction."""
    random = np.random.default_rng(seed)

    def visit(key):
        depth, loss = key
        is_leaf = depth == 4 or (depth and random.random() < 0.2)
        left, share = loss * random.choice([1, random.uniform(0.6, 1)]), random.random()
        children = (depth + 1, left * share), (depth + 1, left * (1 - share))
        return Node(None if is_leaf else Threshold(0, 0.0, False), loss=loss), children

    return Tree(assemble((0, 1.0), visit))


def subtrees(tree, index=0):
    """The loss and the leaves of each."""
    options = [(tree.nodes[index].loss, 1)]
    if tree.nodes[index].split is not None:
        lower, upper = (subtrees(tree, child) for child in tree.children(index))
        options += [(a + b, m + n) for a, m in lower for b, n in upper]
    return options


@pytest.mark.parametrize("keeps_root", [False, True])
@pytest.mark.parametrize("max_leaves", [None, 2, 3, 5, 8])
def test_pruning_gives_the_best_subtree(keeps_root, max_leaves):
    for seed in range(10):
        tree = random_tree(seed)
        allowed = [(a, n) for a, n in subtrees(tree) if 1 + keeps_root <= n <= (max_leaves or 99)]
        for cp in (0, 0.003, 0.03, 0.3):
            pruned = prune(tree, cp, keeps_root, max_leaves)
            assert 1 + keeps_root <= len(pruned.leaves()) <= (max_leaves or 99)
            best = min(loss + cp * (n - 1) for loss, n in allowed)
            assert objective(pruned, cp) == pytest.approx(best, abs=1e-12)
