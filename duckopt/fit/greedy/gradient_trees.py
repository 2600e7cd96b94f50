"""Fitting one tree to gradients. Two ways give the same tree, and the sizes choose between them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from duckopt.fit.greedy.dataset import CodedRows
from duckopt.fit.greedy.grower import extend, find_leaves, spanned_leaves, start_tree, trimmed
from duckopt.fit.greedy.objectives import Singles
from duckopt.fit.runner import Runner
from duckopt_udfs.common.layout import Floats, Indices, Loss
from duckopt_udfs.greedy.layout import (
    BLOCK,
    NODES,
    Entries,
    GrowerInputs,
    GrowingTree,
    GrowthLimits,
    new_grower_workspace,
    new_growing_tree,
    new_scan,
)
from duckopt_udfs.greedy.shards import (
    GRID_BITS,
    Gradients,
    HistogramPool,
    Shard,
    advance,
    mark_leaves,
    round_gradients,
    work_shard,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

ROWS_PER_SHARD = 16_384
_MAX_SHARDS = 32
_MAX_HISTOGRAM_BYTES = 2**29
# Keeping every leaf's histogram pays from this many rows per leaf on.
_ROWS_PER_LEAF = 200


def spread(runner: Runner, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply a function to each item, on the runner's threads if there are several."""
    return runner.map(work, items) if len(items) > 1 else list(map(work, items))


class GradientFitter(ABC):
    """Grows trees on one table."""

    def __init__(self, rows: CodedRows, loss: Loss, growth: GrowthLimits, runner: Runner) -> None:
        self._rows, self._runner, nothing = rows, runner, np.zeros(0)
        entries = Entries(np.zeros(0, np.uint16), nothing, nothing, nothing)
        self._inputs = GrowerInputs(
            rows.table, entries, loss, growth, np.arange(len(rows.mappers)), 1, 0
        )

    def steps(self, greatest: Floats) -> Floats:
        """The finest grid on which all sums are exact, given the largest hessian and gradient."""
        bits = min(GRID_BITS, 52 - len(self._rows).bit_length())
        return np.array([2.0 ** (math.frexp(max(one, 1e-30))[1] - bits) for one in greatest])

    @abstractmethod
    def fit(
        self,
        gradients: tuple[Singles, Singles, Floats],
        members: Indices,
        seed: int,
        leaves: Indices,
    ) -> GrowingTree:
        """Grow a tree on the rows in `members`, and write their leaves."""

    def route(self, tree: GrowingTree, others: Indices, leaves: Indices) -> None:
        """Write the leaves of rows that the tree did not grow on."""

        def work(part: Indices) -> None:
            leaves[part] = find_leaves(self._rows.table, tree, part)

        if len(others):
            spread(self._runner, work, np.array_split(others, n_shards(len(others), self._runner)))


class NodeFitter(GradientFitter):
    """Searches each node from its own rows, on one thread. It suits small tables and deep trees."""

    def __init__(self, rows: CodedRows, loss: Loss, growth: GrowthLimits, runner: Runner) -> None:
        super().__init__(rows, loss, growth, runner)
        weights, values = np.empty((2, len(rows)))
        entries = self._inputs.entries._replace(weights=weights, values=values)
        self._inputs = self._inputs._replace(entries=entries)
        self._workspace = new_grower_workspace(self._inputs, len(rows))

    def fit(
        self,
        gradients: tuple[Singles, Singles, Floats],
        members: Indices,
        seed: int,
        leaves: Indices,
    ) -> GrowingTree:
        inputs, workspace = self._inputs, self._workspace
        round_gradients(*gradients, inputs.entries.weights, inputs.entries.values)
        tree = start_tree(inputs, workspace, members, seed)
        tree = trimmed(extend(inputs, workspace, tree, self._runner.abort))
        leaves[workspace.rows[: len(members)]] = spanned_leaves(tree.nodes)
        return tree


class ShardFitter(GradientFitter):
    """Keeps each leaf's histogram and subtracts, on many threads. See the kernels in `shards`."""

    def __init__(self, rows: CodedRows, loss: Loss, growth: GrowthLimits, runner: Runner) -> None:
        super().__init__(rows, loss, growth, runner)
        table, count, n_leaves = rows.table, n_shards(len(rows), runner), _most_leaves(growth)
        self._codes, n_codes = np.ascontiguousarray(rows.codes.T), int(table.offsets[-1])
        self._scan = new_scan(table, 3, int(table.n_codes.max()))
        n_lines, size = max(n_leaves // 2, 1), len(rows) // count + 2
        self._pool = HistogramPool(
            histograms=np.empty((n_leaves, n_codes, 3)),
            places=np.zeros(2 * n_leaves, np.int64),
            parts=np.empty((count, n_lines, n_codes, 3)),
            plan=np.zeros((n_lines, 2), np.int64),
        )
        self._shards = [
            Shard(
                rows=np.empty(size, np.uint32),
                spans=np.zeros((2 * n_leaves, 2), np.int64),
                spare=np.empty(size, np.uint32),
                row_sides=np.empty(BLOCK, np.uint8),
                packed=np.zeros((n_codes, 2), np.int64),
                histograms=part,
            )
            for part in self._pool.parts
        ]

    def fit(
        self,
        gradients: tuple[Singles, Singles, Floats],
        members: Indices,
        seed: int,
        leaves: Indices,
    ) -> GrowingTree:
        inputs, pool, shards = self._inputs, self._pool, self._shards
        n_nodes, fitted = len(pool.places), Gradients(self._codes, *gradients)
        tree = new_growing_tree(n_nodes, 3, n_nodes * self._scan.sides.shape[1])
        tree.nodes["seed"][0], tree.sizes[NODES] = seed, 1
        for shard, part in zip(shards, np.array_split(members, len(shards)), strict=True):
            shard.rows[: len(part)], shard.spans[0] = part, (0, len(part))
        pool.plan[0], n_lines = (-1, 0), 1
        while n_lines:
            work = partial(work_shard, inputs.table, fitted, tree, pool.plan[:n_lines])
            spread(self._runner, work, shards)
            n_lines = advance(inputs, self._scan, tree, pool, n_lines)
        spread(self._runner, partial(mark_leaves, tree, leaves), shards)
        return trimmed(tree)


def n_shards(n_rows: int, runner: Runner) -> int:
    """How many threads some rows can keep busy."""
    return max(1, min(runner.n_threads, _MAX_SHARDS, n_rows // ROWS_PER_SHARD))


def _most_leaves(growth: GrowthLimits) -> int:
    return min(growth.max_leaves, 1 << growth.max_depth)


def fitter_for(rows: CodedRows, loss: Loss, growth: GrowthLimits, runner: Runner) -> GradientFitter:
    """The quicker fitter whose memory is within bounds."""
    n_leaves, n_codes = _most_leaves(growth), int(rows.table.offsets[-1])
    size = 24 * n_codes * n_leaves * (2 + n_shards(len(rows), runner)) // 2
    is_worth = 0 < size <= _MAX_HISTOGRAM_BYTES and len(rows) >= _ROWS_PER_LEAF * n_leaves
    uses_all = growth.max_features >= len(rows.mappers)
    return (ShardFitter if is_worth and uses_all else NodeFitter)(rows, loss, growth, runner)
