"""Growing and pruning one CART tree, alone or as a part of a forest or of AdaBoost."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from duckopt.fit.greedy.dataset import WORTH_THREADS, CodedRows
from duckopt.fit.greedy.grower import Figures, Writer, extend, plant, spanned_leaves, trimmed
from duckopt.fit.greedy.impurities import Impurity
from duckopt.fit.greedy.parallel import spread
from duckopt.fit.greedy.surrogates import grow_with_surrogates
from duckopt.fit.runner import Runner
from duckopt.model.splits import Surrogate
from duckopt.model.tree import Tree
from duckopt_udfs.common.layout import Floats, Indices, Records
from duckopt_udfs.greedy.layout import GrowerInputs, GrowingTree, Growth, new_grower_workspace


@dataclass(frozen=True)
class CartSettings:
    """A tree's parameters. Gains and `ccp_alpha` are impurities, as in scikit-learn."""

    growth: Growth
    min_rows: int = 1
    min_weight_share: float = 0.0
    ccp_alpha: float = 0.0
    max_surrogates: int = 0
    # Whether the user has limited the bins, so that thresholds must stay on their edges.
    keeps_bins: bool = False


class Grown(NamedTuple):
    """A tree, the rows that it grew on, and their leaves."""

    tree: GrowingTree
    figures: Figures
    rows: Indices
    leaves: Indices
    surrogates: dict[int, tuple[Surrogate, ...]]


class Grower:
    """Grows trees on one table under any weights. Several threads may call it at once."""

    def __init__(
        self, rows: CodedRows, impurity: Impurity, settings: CartSettings, runner: Runner
    ) -> None:
        self.rows, self.impurity, self.settings, self.runner = rows, impurity, settings, runner
        self._table, self._plots = rows.table, threading.local()

    def grow_alone(self, seed: int) -> Grown:
        """The one tree of a fit, on all threads unless the order of its splits matters."""
        weights, runner, settings = self.rows.weights_or_ones(), self.runner, self.settings
        is_rationed = runner.has_time_limit or settings.growth.max_leaves < len(self.rows)
        is_large = self.rows.codes.size >= WORTH_THREADS and runner.n_threads > 1
        if is_large and not (is_rationed or settings.max_surrogates):
            return self.grow(weights, seed, is_spread=True)
        return runner.map(partial(self.grow, weights), [seed])[0]

    def grow(
        self, weights: Floats, seed: int, is_essential: bool = False, is_spread: bool = False
    ) -> Grown:
        """A tree on the rows with a positive weight. An essential one outlasts the time limit."""
        impurity, settings, total = self.impurity, self.settings, float(weights.sum())
        inputs = GrowerInputs(
            table=self._table,
            entries=impurity.entries(weights)._replace(counts=self.rows.counts),
            loss=impurity.loss(settings.min_rows, settings.min_weight_share * total),
            growth=settings.growth._replace(
                min_gain=settings.growth.min_gain * total / impurity.unit,
                skips_missing=settings.max_surrogates > 0,
            ),
            features=np.arange(len(self.rows.mappers)),
            n_slots=impurity.n_slots,
            shift=(impurity.n_slots - 1).bit_length(),
        )
        if not hasattr(self._plots, "plot"):
            self._plots.workspace = new_grower_workspace(inputs, len(self.rows))
        workspace, chosen = self._plots.workspace, np.flatnonzero(weights > 0).astype(np.uint32)
        tree = plant(inputs, workspace, chosen, seed)
        halt = self.runner.abort if is_essential else self.runner.halt
        if settings.max_surrogates:
            tree, surrogates = grow_with_surrogates(
                self.rows, inputs, workspace, tree, settings.max_surrogates, halt
            )
        elif is_spread:
            tree, surrogates = spread(inputs, workspace, tree, self.runner), {}
        else:
            tree, surrogates = extend(inputs, workspace, tree, halt), {}
        tree, chosen = trimmed(tree), workspace.rows[: len(chosen)].copy()
        leaves = spanned_leaves(tree.nodes)
        figures = impurity.figures(tree, chosen, leaves, weights)
        if settings.ccp_alpha:
            # A tree of cells is pruned again on all rows, which decide the close calls.
            price = settings.ccp_alpha * total / (2 if len(self.rows.counts) else 1)
            leaves = _prune(tree.nodes, figures.losses, price)[leaves]
        return Grown(tree, figures, chosen, leaves, surrogates)


def write(writer: Writer, grown: Grown, weight_unit: float, is_alone: bool = False) -> Tree:
    """A grown tree for a model, with losses as shares of the root's."""
    scores, weights, losses, choices = grown.figures
    figures = Figures(
        scores, weights * weight_unit, losses / (losses[0] or 1.0), choices if is_alone else None
    )
    return writer.tree(grown.tree, figures, surrogates=grown.surrogates)


def _prune(nodes: Records, losses: Floats, price: float) -> Indices:
    """Keep the splits that are worth their price. Returns the node that now stands for each."""
    costs, lowers = losses.tolist(), nodes["lower"].tolist()
    forks = np.flatnonzero(nodes["lower"]).tolist()
    for node in reversed(forks):
        cost = costs[lowers[node]] + costs[lowers[node] + 1] + price
        if cost < costs[node] * (1 - 1e-12):
            costs[node] = cost
        else:
            nodes["lower"][node] = 0
    heirs = np.arange(len(nodes), dtype=np.uint32)
    for node in forks:
        if heirs[node] != node or not nodes["lower"][node]:
            heirs[lowers[node] : lowers[node] + 2] = heirs[node]
            nodes["lower"][node] = 0
    return heirs
