"""Interpreted kernels, small random problems for them, and plain readings of their trees.

Compiling each kernel alone would take minutes. `test_jit.py` ties these to the compiled ones.
"""

import importlib
import itertools
import sys
from unittest import mock

import numpy as np
from numba.core import config

import naive
from duckopt_udfs.common import layout, losses
from duckopt_udfs.common.layout import LEAF, PLANE, ROOT, THRESHOLD
from duckopt_udfs.search import local_search, workspace

KINDS = {
    "misclassification": losses.MISCLASSIFICATION,
    "gini": losses.GINI,
    "entropy": losses.ENTROPY,
    "mse": losses.SQUARED,
}
EFFORT = workspace.Effort(3, 2, 1, axes=4, resolution=1.0, n_perturbations=0, margin=0.1, noise=1.0)


def _import_without_jit():
    with mock.patch.dict(sys.modules), mock.patch.object(config, "DISABLE_JIT", True):
        for name in [name for name in sys.modules if name.startswith("duckopt_udfs")]:
            del sys.modules[name]
        importlib.import_module(local_search.__name__)
        return dict(sys.modules)


_MODULES = _import_without_jit()


def interpreted(*names):
    """Second copies of some kernel modules, as `NUMBA_DISABLE_JIT=1` would import them."""
    return [_MODULES[f"duckopt_udfs.{name}"] for name in names]


(trees,) = interpreted("search.trees")


def loss_of(terms, n_sums, matrix=None):
    """A loss with no minimums."""
    none = np.zeros((0, n_sums))
    matrix = none if matrix is None else matrix
    return layout.Loss(np.array(terms, layout.TERM), matrix, none, np.zeros(0), none)


class Case:
    """Three numeric features, the second with missing values, and a categorical one."""

    def __init__(self, seed, criterion="gini", size=40, n_codes=(5, 5, 4, 3), **options):
        random = self.random = np.random.default_rng(seed)
        self.criterion, self.min_weight = criterion, options.pop("min_weight", 0.0)
        self.codes = np.array([random.integers(0, n, size) for n in n_codes], np.uint32)
        self.n_free = np.array([0, 1, 0, n_codes[3]])
        self.y = (self.codes[0] // 2 + random.integers(0, 2, size)) % 3.0
        self.weights, self.rows = random.uniform(0.5, 1.5, size), np.arange(size, dtype=np.uint32)
        if criterion == "mse":
            self.y += random.normal(size=size)
            slots, values = np.indices((2, size))[0], self.weights * [np.ones(size), self.y]
            alone, counted = -self.weights * self.y**2, [1.0, 0.0]
        else:
            slots, values, alone, counted = self.y[None], self.weights[None], 0 * self.y, [1.0] * 3
        # The kernels leave out the part of the loss that no tree changes.
        self.omitted = -alone
        order = self.codes.argsort(kind="stable").astype(np.uint32)
        coded = (self.codes, order, self.n_free, np.array(n_codes), slots.astype(np.uint32))
        cells = layout.Cells(*coded, values, self.weights, alone, options.pop("formulas", None))
        loss = loss_of([(KINDS[criterion], 0, len(counted), 1, 0, 0)], len(counted))._replace(
            coefficients=np.array([counted]), minimums=np.array([self.min_weight])
        )
        if "directions" in options:
            loss = loss._replace(ratio=np.eye(2)[::-1].copy())
        rules = layout.Rules(4, 16, 1e-6, 1e-9, 1.0, layout.NO_FEATURE, 3, True, np.zeros(4, int))
        self.problem = layout.Problem(cells, loss, rules._replace(**options))
        self.work, self.grid = workspace.new_workspace(self.problem)
        self.tree, self.scratch = self.work.tree, self.work.scratch
        self.scratch.random[0] = seed
        self.span = layout.Span(order, 0, size)
        warm = self.problem._replace(rules=self.problem.rules._replace(penalty=2e-9))
        self.job = workspace.Job(seed, layout.NO_FEATURE, 0.0, warm, EFFORT, np.zeros(1, np.int64))
        self.plant(0)

    def plant(self, depth):
        """Make the tree a random one, with no leaf empty, and sum it."""

        def grow(node, rows, depth):
            trees.make_leaf(self.tree, node)
            for _ in range(10 if depth else 0):
                feature = self.random.integers(4)
                self.tree.nodes[node]["feature"] = feature
                self.tree.nodes[node]["cut"] = self.random.choice(self.codes[feature])
                self.tree.sides[node] = self.random.integers(0, 2, self.tree.sides.shape[1])
                upper = self.is_upper(node)
                if min((rows & upper).sum(), (rows & ~upper).sum()) > 1:
                    grow(2 * node, rows & ~upper, depth - 1)
                    return grow(2 * node + 1, rows & upper, depth - 1)
            return trees.make_leaf(self.tree, node)

        grow(ROOT, self.rows >= 0, depth)
        self.sum()
        return self

    def sum(self):
        trees.sum_nodes(*self.problem[:2], self.scratch, self.tree, ROOT, self.rows)

    def is_upper(self, node, codes=None):
        """Whether a node's split sends each cell to the upper child."""
        feature = self.tree.nodes[node]["feature"]
        if feature == PLANE:
            inputs, plane = self.problem.cells.formulas.inputs, self.tree.planes[node]
            return inputs @ plane[:THRESHOLD] > plane[THRESHOLD]
        own = (self.codes if codes is None else codes)[feature]
        free = self.tree.sides[node].take(own, mode="clip") == 1
        return np.where(own < self.n_free[feature], free, own > self.tree.nodes[node]["cut"])

    def leaves(self, node=ROOT, codes=None):
        """The leaf that each cell would reach from a node."""
        if self.tree.nodes[node]["feature"] == LEAF:
            return np.full((self.codes if codes is None else codes).shape[1], node)
        lower, upper = (self.leaves(2 * node + side, codes) for side in (0, 1))
        return np.where(self.is_upper(node, codes), upper, lower)

    def nodes(self, node=ROOT):
        if self.tree.nodes[node]["feature"] == LEAF:
            return [node]
        return [node, *self.nodes(2 * node), *self.nodes(2 * node + 1)]

    def leaf_cost(self, rows):
        """Of the cells in a mask."""
        if not rows.any() or self.weights[rows].sum() < self.min_weight:
            return np.inf
        loss = naive.leaf_loss(self.criterion, self.y[rows], self.weights[rows])
        return loss - self.omitted[rows].sum()

    def cost(self):
        """Of the tree, from the rows."""
        leaves, penalty = self.leaves(), self.problem.rules.penalty
        ends = [node for node in self.nodes() if self.tree.nodes[node]["feature"] == LEAF]
        return sum(self.leaf_cost(leaves == leaf) for leaf in ends) + penalty * (len(ends) - 1)

    def all_splits(self, features=range(4)):
        """Every split, as the mask of its upper side."""
        for feature in features:
            codes, n_free = self.codes[feature].astype(int), self.n_free[feature]
            for sides in itertools.product([False, True], repeat=n_free):
                free = np.array([*sides, False]).take(codes, mode="clip")
                for cut in range(n_free - 1, max(codes.max() + 1, n_free)):
                    yield np.where(codes < n_free, free, codes > cut)

    def best_cost(self, rows, depth, features=range(4)):
        """The least cost of any tree on the cells in a mask."""
        costs = [self.leaf_cost(rows)]
        for upper in self.all_splits(features) if depth and costs[0] < np.inf else ():
            sides = (self.best_cost(rows & side, depth - 1, features) for side in (upper, ~upper))
            costs.append(sum(sides) + self.problem.rules.penalty)
        return min(costs)
