"""Exact sums for every node of a tree, and from them its predictions and losses."""

import dataclasses
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.fit.finalize.constraints import conform, leaf_minimums, violations
from duckopt.fit.finalize.linear_leaves import fit_formulas
from duckopt.fit.finalize.monotonic import enforce_monotonicity
from duckopt.fit.finalize.pruning import first_best, prune
from duckopt.fit.settings import Settings
from duckopt.model.schema import Feature
from duckopt.model.tree import Node, Tree
from duckopt.predict.arrays.rows import find_leaves
from duckopt.predict.sql.cases import leaf_parts
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.sums import sum_by
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import integer
from duckopt.tasks.task import COUNT, WEIGHT, Minimum, Task, is_negligible
from duckopt_udfs.common.layout import Floats


class SummedTree(NamedTuple):
    """A tree with the sums of all training rows, by node."""

    tree: Tree
    sums: Floats

    def edit(self, targets: dict[int, int | None]) -> "SummedTree":
        """Make nodes leaves (None), or move descendants up into their places."""
        kept: list[int] = []

        def change(index: int) -> int | Node:
            target = targets.get(index, index)
            if target not in (None, index):
                return target
            kept.append(index)
            node = self.tree.nodes[index]
            return replace(node, split=None) if target is None else node

        return SummedTree(self.tree.edit(change), self.sums[kept])


class NodeStatistics:
    """Sums trees over all rows: from the cells if they are exact, and else in the database."""

    def __init__(self, training: TrainingData, task: Task, cells: CellTable | None = None) -> None:
        self.training, self.task = training, task
        self._cells = cells if cells is not None and cells.is_exact else None

    @classmethod
    def estimated(cls, training: TrainingData, task: Task, cells: CellTable) -> "NodeStatistics":
        """Sums from the cells even if they are a sample, and so without a query."""
        return cls(training, task, dataclasses.replace(cells, is_exact=True))

    def sum(self, trees: Sequence[Tree]) -> list[SummedTree]:
        """The sums of several trees: in at most one query, unless one is too large for that."""
        if self._cells is not None:
            return [sum_cells(self._cells, tree) for tree in trees]
        # The row after the last node takes the sums of other parts.
        by_leaf = [np.zeros((len(tree.nodes) + 1, self.task.offsets[-1])) for tree in trees]
        parts = [leaf_parts(self.training.columns, tree) for tree in trees]
        for keys in zip_longest(*parts, fillvalue=integer(-1)):
            groups, sums = sum_by(self.training.rows, self.task, keys)
            for target, leaves in zip(by_leaf, groups.T, strict=True):
                np.add.at(target, leaves, sums)
        pairs = zip(trees, by_leaf, strict=True)
        return [SummedTree(tree, tree.add_up(sums[:-1])) for tree, sums in pairs]

    def repair(self, summed: SummedTree, limits: Sequence[Minimum]) -> SummedTree:
        """Remove each split that has a child too small for a leaf. Its other child moves up."""
        while True:
            is_valid = summed.sums[:, COUNT] > 0
            for coefficients, least in limits:
                is_valid &= summed.sums @ coefficients >= least
            targets: dict[int, int | None] = {}
            for index, _ in summed.tree.splits():
                children = summed.tree.children(index)
                valid = [child for child in children if is_valid[child]]
                if len(valid) < 2:
                    has_more = valid and summed.tree.nodes[valid[0]].split is not None
                    targets[index] = valid[0] if has_more else None
            if not targets:
                return summed
            # Moving a child up changes no sum if its sibling was empty.
            counts = summed.sums[:, COUNT]
            moves_rows = any(to and counts[to] != counts[at] for at, to in targets.items())
            summed = summed.edit(targets)
            if moves_rows:
                [summed] = self.sum([summed.tree])

    def annotate(self, summed: SummedTree) -> Tree:
        """The tree with each node's counts, loss and prediction. An empty node has its parent's."""
        read = summed.sums[summed.tree.nearest_nonempty((summed.sums[:, COUNT] > 0).tolist())]
        task, unit = self.task, self.training.rows.weight_unit
        nodes = [
            replace(
                task.predict(predicting),
                split=node.split,
                upper=node.upper,
                n_rows=round(sums[COUNT]),
                weight=float(sums[WEIGHT] * unit),
                loss=loss,
            )
            for node, sums, predicting, loss in zip(
                summed.tree.nodes, summed.sums, read, self.losses(summed).tolist(), strict=True
            )
        ]
        tree = Tree(tuple(nodes))
        if task.linear:
            return fit_formulas(self.training, task, self._cells, tree, summed.sums)
        return tree

    def losses(self, summed: SummedTree) -> Floats:
        """Each node's loss as a leaf, on the scale of the objective."""
        baseline = self.task.baseline(summed.sums[0])
        if is_negligible(baseline, summed.sums[0]):
            return np.zeros(len(summed.sums))
        losses = self.task.losses(summed.sums) / baseline
        return np.where(np.abs(losses) < 1e-14, 0.0, losses)


def sum_cells(cells: CellTable, tree: Tree) -> SummedTree:
    """A tree's sums over some cells."""
    by_leaf = cells.sum_by(find_leaves(tree, cells.rows), len(tree.nodes))
    return SummedTree(tree, tree.add_up(by_leaf))


def finish(node_statistics: NodeStatistics, summed: SummedTree, settings: Settings) -> Tree:
    """Give a tree its predictions, and cut it back to its limits on these sums."""
    task, features = node_statistics.task, node_statistics.training.features
    tree = node_statistics.annotate(node_statistics.repair(summed, leaf_minimums(task, settings)))
    return cut_back(tree, features, settings, task.ordered_score)


def cut_back(tree: Tree, features: Sequence[Feature], settings: Settings, score: int) -> Tree:
    """An annotated tree, pruned to its cp and leaf budget, and with its leaves in order."""
    while True:
        pruned = prune(tree, settings.cp or 0.0, settings.kept_nodes, settings.max_leaves)
        tree = enforce_monotonicity(pruned, features, settings.directions, score)
        # A merge can leave a split above it that no longer pays.
        if tree is pruned:
            return tree


def best_valid(
    node_statistics: NodeStatistics,
    trees: Sequence[Tree],
    values: Sequence[float],
    settings: Settings,
    caps: Floats | None = None,
) -> Tree:
    """The finished tree of least value among those that meet every constraint."""
    training, score = node_statistics.training, node_statistics.task.ordered_score
    context = (training.features, settings, score, caps, training.rows.weight_unit)
    pairs = zip(trees, values, strict=True)
    valid = [np.inf if any(violations(tree, *context)) else value for tree, value in pairs]
    return conform(trees[first_best(valid)], *context)
