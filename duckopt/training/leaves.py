"""The last pass: exact sums for every leaf, and the repairs that they call for."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.model.splits import complexity_of
from duckopt.model.tree import Node, Tree
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.profile import Profile
from duckopt.pushdown.sums import sum_by
from duckopt.scoring.arrays import find_leaves
from duckopt.scoring.compiler import leaf_expression
from duckopt.tasks.task import COUNT, WEIGHT, Minimum, Task
from duckopt.training.encoding import TOLERANCE
from duckopt_udfs.layout import Floats


class Summed(NamedTuple):
    """A tree with the sums of all training rows, by node."""

    tree: Tree
    sums: Floats

    def edit(self, targets: dict[int, int | None]) -> "Summed":
        """Make nodes leaves (None), or move descendants up into their places."""
        kept: list[int] = []

        def change(index: int) -> int | Node:
            target = targets.get(index, index)
            if target not in (None, index):
                return target
            kept.append(index)
            node = self.tree.nodes[index]
            return replace(node, split=None) if target is None else node

        return Summed(self.tree.edit(change), self.sums[kept])


class Ledger:
    """Sums trees over all rows: from the cells if they are exact, and else in the database."""

    def __init__(self, found: Profile, task: Task, cells: CellTable | None = None) -> None:
        self.found, self.task = found, task
        self._cells = cells if cells is not None and cells.is_exact else None

    def sum(self, trees: Sequence[Tree]) -> list[Summed]:
        """The sums of several trees, in at most one query."""
        if self._cells is not None:
            return [sum_cells(self._cells, tree) for tree in trees]
        keys = [leaf_expression(self.found.columns, tree) for tree in trees]
        groups, sums = sum_by(self.found.rows, self.task, keys)
        by_leaf = [np.zeros((len(tree.nodes), sums.shape[1])) for tree in trees]
        for target, leaves in zip(by_leaf, groups.T, strict=True):
            np.add.at(target, leaves, sums)
        return [Summed(tree, add_up(tree, sums)) for tree, sums in zip(trees, by_leaf, strict=True)]

    def repair(self, summed: Summed, minimums: Sequence[Minimum]) -> Summed:
        """Remove each split that has a child too small for a leaf. Its other child moves up."""
        while True:
            is_valid = summed.sums[:, COUNT] > 0
            for tally, least in minimums:
                is_valid &= summed.sums @ tally >= least
            targets: dict[int, int | None] = {}
            for index, _ in summed.tree.splits():
                children = summed.tree.children(index)
                valid = [child for child in children if is_valid[child]]
                if len(valid) < 2:
                    has_more = valid and summed.tree.nodes[valid[0]].split is not None
                    targets[index] = valid[0] if has_more else None
            if not targets:
                return summed
            summed = summed.edit(targets)
            if any(target is not None for target in targets.values()):
                [summed] = self.sum([summed.tree])

    def annotate(self, summed: Summed) -> Tree:
        """The tree with each node's counts, loss and prediction."""
        task, unit = self.task, self.found.rows.weight_unit
        nodes = [
            replace(
                task.predict(sums),
                split=node.split,
                upper=node.upper,
                n_rows=round(sums[COUNT]),
                weight=float(sums[WEIGHT] * unit),
                loss=loss,
            )
            for node, sums, loss in zip(
                summed.tree.nodes, summed.sums, self.losses(summed).tolist(), strict=True
            )
        ]
        return Tree(tuple(nodes))

    def losses(self, summed: Summed) -> Floats:
        """Each node's loss as a leaf, on the scale of the objective."""
        baseline = self.task.baseline(summed.sums[0])
        if is_negligible(baseline, summed.sums[0]):
            return np.zeros(len(summed.sums))
        losses = self.task.losses(summed.sums) / baseline
        return np.where(np.abs(losses) < 1e-14, 0.0, losses)


def sum_cells(cells: CellTable, tree: Tree) -> Summed:
    """A tree's sums over some cells."""
    by_leaf = cells.sum_by(find_leaves(tree, cells.rows), len(tree.nodes))
    return Summed(tree, add_up(tree, by_leaf))


def is_negligible(loss: float, sums: Floats) -> bool:
    """Whether a loss is zero but for rounding."""
    return bool(loss <= 1e-14 * sums[WEIGHT])


def add_up(tree: Tree, sums: Floats) -> Floats:
    """Give each split the sum of its children's rows, in place."""
    for index, _ in reversed(list(tree.splits())):
        sums[index] = sums[index + 1] + sums[tree.nodes[index].upper]
    return sums


def objective(tree: Tree, cp: float) -> float:
    """The scaled loss of an annotated tree, plus cp times its complexity."""
    loss = sum(tree.nodes[leaf].loss for leaf in tree.leaves())
    return loss + cp * sum(complexity_of(split) for _, split in tree.splits())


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
