"""CART on a table whose rows are to stay in their engine.

The tree grows on the cells. As for an optimal tree, its upper thresholds and its leaves are then
settled on all rows.
"""

from dataclasses import replace

import numpy as np

from duckopt.fit.finalize.node_statistics import NodeStatistics
from duckopt.fit.finalize.pruning import TOLERANCE, collapse, prune
from duckopt.fit.finalize.refinement import refine
from duckopt.fit.greedy.cart import Grower
from duckopt.fit.optimal.encoding import minimums
from duckopt.fit.settings import FeatureRule, Settings
from duckopt.model.tree import Tree
from duckopt.pushdown.aggregation import cell_budget
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.regression import Tweedie
from duckopt.tasks.task import WEIGHT, Minimum, Task

# About what growing on every row takes: two copies of its codes, and buffers.
_BYTES_PER_VALUE, _BYTES_PER_ROW = 4, 80
_MOST_BYTES = 4 * 2**30
# As a share of the target's spread, a sum below this is rounding.
_LEAST_COUNTED = 1e-6


def stays_in_engine(training: TrainingData, task: Task) -> bool:
    """Whether there are too many rows to fetch from another engine, or to hold from DuckDB."""
    n_rows = training.rows.n_rows
    if training.source.relate is None:
        return n_rows > cell_budget(training, task)
    return n_rows * (_BYTES_PER_VALUE * len(training.features) + _BYTES_PER_ROW) > _MOST_BYTES


def settle(
    training: TrainingData,
    task: Task,
    cells: CellTable,
    grower: Grower,
    rules: tuple[FeatureRule, ...],
    tree: Tree,
) -> tuple[Tree, float]:
    """A tree of the cells as one of all rows, that keeps its limits there, and their impurity."""
    training, wanted = replace(training, features=grower.rows.features), grower.settings
    if min_weight := wanted.min_weight_share:
        min_weight *= training.rows.aggregate(weight=training.rows.total())["weight"]
    least = Settings(rules, minbucket=wanted.min_rows, min_weight=min_weight)
    limits, node_statistics = minimums(task, least), NodeStatistics(training, task, cells)
    if isinstance(task, Tweedie):
        # As in growing, no leaf may hold only zeros.
        limits.append(Minimum(np.eye(task.offsets[-1])[task.searched[1]], _LEAST_COUNTED))
    are_free = not (wanted.growth.is_random or wanted.keeps_bins)
    if cells.is_sampled and are_free and not grower.runner.is_out_of_time():
        grower.runner.stage("Refining")
        tree = refine(training, task, cells, tree, rules, limits)
    summed = node_statistics.repair(node_statistics.sum([tree])[0], limits)
    tree, fewest = node_statistics.annotate(summed), wanted.growth.min_rows_to_split
    tree = collapse(tree, {index for index, one in enumerate(tree.nodes) if one.n_rows < fewest})
    tree = task.exact_leaves(tree, training.rows, training.columns) or tree
    impurity = task.baseline(summed.sums[0]) * grower.impurity.unit / summed.sums[0, WEIGHT]
    if wanted.growth.min_gain and impurity > 0:
        least_gain = wanted.growth.min_gain / impurity - TOLERANCE
        tree = collapse(tree, {i for i, _ in tree.splits() if tree.gain(i) < least_gain})
    is_pruned = wanted.ccp_alpha > 0 and impurity > 0
    return prune(tree, wanted.ccp_alpha / impurity) if is_pruned else tree, float(impurity)
