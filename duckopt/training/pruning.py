"""Cutting back a tree whose nodes carry their losses."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from duckopt.model.splits import complexity_of
from duckopt.model.tree import Tree

# Gains below this share of a single leaf's loss are rounding noise.
TOLERANCE = 1e-11


def objective(tree: Tree, cp: float) -> float:
    """The scaled loss of an annotated tree, plus cp times its complexity."""
    loss = sum(tree.nodes[leaf].loss for leaf in tree.leaves())
    return loss + cp * sum(complexity_of(split) for _, split in tree.splits())


def first_best(objectives: Sequence[float]) -> int:
    """The position of the least objective. Among those equal but for rounding, the first."""
    least = min(objectives)
    return next(index for index, value in enumerate(objectives) if value <= least + TOLERANCE)


def prune(tree: Tree, cp: float, keeps_root: bool = False) -> Tree:
    """The best subtree of an annotated tree for this cp."""
    costs, dropped = [node.loss for node in tree.nodes], set()
    for index, split in reversed(list(tree.splits())):
        cost = sum(costs[child] for child in tree.children(index)) + cp * complexity_of(split)
        if cost < costs[index] - TOLERANCE or (keeps_root and not index):
            costs[index] = cost
        else:
            dropped.add(index)
    return collapse(tree, dropped)


def collapse(tree: Tree, dropped: Container[int]) -> Tree:
    """The tree with some splits made leaves."""
    nodes = tree.nodes
    return tree.edit(lambda i: replace(nodes[i], split=None) if i in dropped else nodes[i])


def pruning_path(tree: Tree) -> list[float]:
    """The values of cp at which the best subtree shrinks, rising."""
    path = []
    while splits := list(tree.splits()):
        losses, sizes = [node.loss for node in tree.nodes], [0.0] * len(tree.nodes)
        for index, split in reversed(splits):
            losses[index] = sum(losses[child] for child in tree.children(index))
            sizes[index] = sum(sizes[child] for child in tree.children(index)) + complexity_of(
                split
            )
        path.append(min((tree.nodes[i].loss - losses[i]) / sizes[i] for i, _ in splits))
        tree = prune(tree, path[-1])
    return path
