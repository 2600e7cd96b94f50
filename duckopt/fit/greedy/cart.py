"""Growing and pruning one CART tree, alone or as a part of a forest or of AdaBoost."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.finalize.pruning import collapse_points
from duckopt.fit.greedy.dataset import WORTH_THREADS, CodedRows
from duckopt.fit.greedy.grower import (
    NodeValues,
    TreeWriter,
    extend,
    spanned_leaves,
    start_tree,
    trimmed,
)
from duckopt.fit.greedy.impurities import IMPURITIES
from duckopt.fit.greedy.parallel import grow_in_parallel
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.greedy.surrogates import grow_with_surrogates
from duckopt.fit.runner import Runner
from duckopt.model.splits import Surrogate
from duckopt.model.tree import Tree
from duckopt.tasks.task import Task
from duckopt_udfs.common.layout import Floats, Indices, Records
from duckopt_udfs.greedy.layout import GrowerInputs, GrowingTree, new_grower_workspace


class GrownTree(NamedTuple):
    """A tree, the rows that it grew on, and their leaves."""

    tree: GrowingTree
    values: NodeValues
    rows: Indices
    leaves: Indices
    surrogates: dict[int, tuple[Surrogate, ...]]


class CartGrower:
    """Grows trees on one table under any weights. Several threads may call it at once."""

    def __init__(
        self, rows: CodedRows, task: Task, settings: GreedySettings, runner: Runner
    ) -> None:
        self.rows, self.settings, self.runner = rows, settings, runner
        self.impurity = IMPURITIES[settings.criterion](rows, task)
        self._growth = settings.growth(len(rows.mappers))
        self._table, self._local = rows.table, threading.local()
        if settings.max_surrogates and (rows.table.forced >= 0).any():
            raise DuckoptError(
                "max_surrogates cannot go with a missingdatamode that fixes the side of missing "
                "values. Leave one of them out."
            )

    def grow_alone(self, seed: int) -> GrownTree:
        """The one tree of a fit, on all threads unless the order of its splits matters."""
        weights, runner = self.rows.weights_or_ones(), self.runner
        is_best_first = runner.has_time_limit or self._growth.max_leaves < len(self.rows)
        is_large = self.rows.codes.size >= WORTH_THREADS and runner.n_threads > 1
        if is_large and not (is_best_first or self.settings.max_surrogates):
            return self.grow(weights, seed, is_parallel=True)
        return runner.map(partial(self.grow, weights), [seed])[0]

    def grow(
        self, weights: Floats, seed: int, is_essential: bool = False, is_parallel: bool = False
    ) -> GrownTree:
        """A tree on the rows with a positive weight. An essential one outlasts the time limit."""
        impurity, settings, total = self.impurity, self.settings, float(weights.sum())
        min_weight = settings.min_weight_fraction_leaf * total
        inputs = GrowerInputs(
            table=self._table,
            entries=impurity.entries(weights)._replace(counts=self.rows.counts),
            loss=impurity.loss(settings.min_samples_leaf, min_weight),
            growth=self._growth._replace(min_gain=self._growth.min_gain * total / impurity.unit),
            features=np.arange(len(self.rows.mappers)),
            n_slots=impurity.n_slots,
            shift=(impurity.n_slots - 1).bit_length(),
        )
        if not hasattr(self._local, "workspace"):
            self._local.workspace = new_grower_workspace(inputs, len(self.rows))
        workspace, chosen = self._local.workspace, np.flatnonzero(weights > 0).astype(np.uint32)
        tree = start_tree(inputs, workspace, chosen, seed)
        halt = self.runner.abort if is_essential else self.runner.halt
        if settings.max_surrogates:
            tree, surrogates = grow_with_surrogates(
                self.rows, inputs, workspace, tree, settings.max_surrogates, halt
            )
        elif is_parallel:
            tree, surrogates = grow_in_parallel(inputs, workspace, tree, self.runner), {}
        else:
            tree, surrogates = extend(inputs, workspace, tree, halt), {}
        tree, chosen = trimmed(tree), workspace.rows[: len(chosen)].copy()
        leaves = spanned_leaves(tree.nodes)
        values = impurity.node_values(tree, chosen, leaves, weights)
        if settings.ccp_alpha:
            # A tree of cells is pruned again on all rows, which decide the close calls.
            penalty = settings.ccp_alpha * total / (2 if len(self.rows.counts) else 1)
            leaves = _prune(tree.nodes, values.losses, penalty)[leaves]
        return GrownTree(tree, values, chosen, leaves, surrogates)


def write(writer: TreeWriter, grown: GrownTree, weight_unit: float, is_alone: bool = False) -> Tree:
    """A grown tree for a model, with losses as shares of the root's."""
    scores, weights, losses, choices = grown.values
    values = NodeValues(
        scores, weights * weight_unit, losses / (losses[0] or 1.0), choices if is_alone else None
    )
    return writer.tree(grown.tree, values, surrogates=grown.surrogates)


def _prune(nodes: Records, losses: Floats, penalty: float) -> Indices:
    """Keep the splits that save more than the penalty. Returns the node that stands for each."""
    children, is_split = nodes["lower"][:, None] + np.arange(2), nodes["lower"] > 0
    gains = losses - losses.take(children, mode="clip").sum(axis=1)
    is_kept = collapse_points(children, gains, is_split.astype(float)) > penalty + 1e-12 * losses
    targets = np.arange(len(nodes), dtype=np.uint32)
    for node in np.flatnonzero(is_split).tolist():
        if targets[node] != node or not is_kept[node]:
            targets[children[node]], nodes["lower"][node] = targets[node], 0
    return targets
