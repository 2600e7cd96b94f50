"""Fitting a single CART tree.

If the rows are to stay in their engine, the tree grows on the cells. As for an optimal tree, its
upper thresholds and its leaves are then computed on all rows.
"""

from dataclasses import replace

import numpy as np

from duckopt.fit.finalize.constraints import leaf_minimums
from duckopt.fit.finalize.node_statistics import NodeStatistics
from duckopt.fit.finalize.pruning import TOLERANCE, collapse, objective, prune
from duckopt.fit.finalize.refinement import refine
from duckopt.fit.greedy.cart import CartGrower, write
from duckopt.fit.greedy.dataset import code_cells, read_rows
from duckopt.fit.greedy.grower import TreeWriter
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.fit.settings import Settings
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.pushdown.aggregation import aggregate, cell_budget
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.hinge import Hinge
from duckopt.tasks.regression import Tweedie
from duckopt.tasks.task import WEIGHT, Minimum, Task

# About what growing on every row takes: two copies of its codes, and buffers.
_BYTES_PER_VALUE, _BYTES_PER_ROW = 4, 80
_MOST_BYTES = 4 * 2**30
# As a share of the target's spread, a sum below this is rounding.
_LEAST_COUNTED = 1e-6


def fit_cart(
    training: TrainingData, settings: GreedySettings, runner: Runner
) -> tuple[Model, float]:
    """The model, and the impurity of all rows."""
    task, cells = settings.task(training), None
    if _stays_in_engine(training, task):
        [target] = training.rows.targets["y"]
        if settings.criterion == "poisson":
            task = Tweedie(training.rows, target, 1.0)
        elif settings.criterion == "absolute_error":
            task = Hinge(training.rows, target, 0.0)
        rows = code_cells(cells := aggregate(training, task), task, settings)
    else:
        rows = read_rows(training, task, settings, runner)
    runner.stage("Growing")
    grower = CartGrower(rows, task, settings, runner)
    grown = grower.grow_alone(settings.seed % 2**64)
    writer = TreeWriter(rows.mappers, cuts_at_codes=False)
    tree = write(writer, grown, training.rows.weight_unit, is_alone=True)
    impurity = float(grown.values.losses[0] / grown.values.weights[0])
    if cells is not None:
        tree, impurity = _finish_on_all_rows(training, task, cells, grower, tree)
    cp = settings.ccp_alpha / impurity if impurity else 0.0
    facts = {
        "objective": objective(tree, cp),
        "cp": cp,
        "sampled": bool(cells and cells.is_sampled),
    }
    model = settings.model(training, rows.features, runner, facts, heads=task.heads, trees=(tree,))
    return model, impurity


def _stays_in_engine(training: TrainingData, task: Task) -> bool:
    """Whether there are too many rows to fetch from another engine, or to hold from DuckDB."""
    n_rows = training.rows.n_rows
    if training.source.relate is None:
        return n_rows > cell_budget(training, task)
    return n_rows * (_BYTES_PER_VALUE * len(training.features) + _BYTES_PER_ROW) > _MOST_BYTES


def _finish_on_all_rows(
    training: TrainingData, task: Task, cells: CellTable, grower: CartGrower, tree: Tree
) -> tuple[Tree, float]:
    """A tree of the cells as one of all rows, that keeps its limits there, and their impurity."""
    training, wanted = replace(training, features=grower.rows.features), grower.settings
    if min_weight := wanted.min_weight_fraction_leaf:
        min_weight *= training.rows.aggregate(weight=training.rows.total())["weight"]
    least = Settings(wanted.rules, minbucket=wanted.min_samples_leaf, min_weight=min_weight)
    limits, node_statistics = leaf_minimums(task, least), NodeStatistics(training, task, cells)
    if wanted.criterion == "poisson":
        # As in growing, no leaf may hold only zeros.
        limits.append(Minimum(np.eye(task.offsets[-1])[task.searched[1]], _LEAST_COUNTED))
    are_free = wanted.splitter == "best" and not wanted.max_bins
    if cells.is_sampled and are_free and not grower.runner.is_out_of_time():
        grower.runner.stage("Refining")
        tree = refine(training, task, cells, tree, wanted.rules, limits)
    summed = node_statistics.repair(node_statistics.sum([tree])[0], limits)
    tree, fewest = node_statistics.annotate(summed), wanted.min_samples_split
    tree = collapse(tree, {index for index, one in enumerate(tree.nodes) if one.n_rows < fewest})
    tree = task.exact_leaves(tree, training.rows, training.columns) or tree
    impurity = task.baseline(summed.sums[0]) * grower.impurity.unit / summed.sums[0, WEIGHT]
    if wanted.min_impurity_decrease and impurity > 0:
        least_gain = wanted.min_impurity_decrease / impurity - TOLERANCE
        tree = collapse(tree, {i for i, _ in tree.splits() if tree.gain(i) < least_gain})
    is_pruned = wanted.ccp_alpha > 0 and impurity > 0
    return prune(tree, wanted.ccp_alpha / impurity) if is_pruned else tree, float(impurity)
