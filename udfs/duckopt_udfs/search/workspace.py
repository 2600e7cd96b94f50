"""One thread's buffers for the search, and the parameters of a job."""

from typing import NamedTuple

import numpy as np

from duckopt_udfs.common.formula_workspace import new_design_matrix, new_leaf_workspace
from duckopt_udfs.common.layout import (
    THRESHOLD,
    Floats,
    Indices,
    Ints,
    Problem,
    Scratch,
    Tree,
    new_scratch,
    new_tree,
)
from duckopt_udfs.search.depth_two import Grid, new_grid

GREEDY_CUT = -1.0


class Effort(NamedTuple):
    """How much work each move may do."""

    passes: int  # from the top of a subtree to its leaves; 0 only grows a greedy tree
    alternations: int  # between optimising a depth-2 node's split and its children's
    proposals: int  # taken from one depth-2 move
    axes: int  # features in a depth-2 move
    resolution: float  # scales the number of bins in a depth-2 move
    n_perturbations: int
    margin: float  # a trial is dropped early if it is worse by this share of the loss
    noise: float  # and by this many times the loss's standard deviation


class Job(NamedTuple):
    """One call's instructions."""

    seed: int
    feature: int  # of the root's initial split, or NO_FEATURE to start from the workspace's tree
    quantile: float  # of the initial split's cut, or GREEDY_CUT
    warm: Problem  # what greedy splits minimise: the same cells, with no penalty
    effort: Effort
    halt: Ints  # (1,): another thread sets it to end the job early, with a valid tree


class Work(NamedTuple):
    """One thread's trees and buffers. Nothing in them carries over from one job to the next."""

    tree: Tree
    trial: Tree  # a move's candidate, at the same node numbers
    backup: Tree  # the subtree that a perturbation may have to restore
    scratch: Scratch
    lists: Indices  # (use, feature, position): for perturbing, descending and bottom nodes
    middles: Ints  # (use, node): where the upper child's cells start in the first two lists
    knapsack: Ints  # (3, node): for pruning to a leaf budget
    pruned_costs: Floats  # per node, its least cost at each number of splits
    spare: Indices  # (2, cell)
    gradients: Floats  # (node, sum)
    regrets: Floats  # (cell,)
    features: Ints  # (feature,): 0, 1, 2, ...
    shuffled: Ints  # (feature,)


def workspace_shape(problem: Problem) -> tuple[int, ...]:
    """What must be equal for two problems to share a workspace."""
    cells, formulas = problem.cells, problem.cells.formulas
    n_sums = problem.loss.coefficients.shape[1]
    shape = (len(cells.codes), len(cells.slots), n_sums, cells.n_free.max())
    if formulas is None:
        return shape
    return (*shape, formulas.inputs.shape[1], formulas.regressors.shape[1], formulas.leaves.n_grams)


def new_workspace(problem: Problem) -> tuple[Work, Grid | None]:
    """Allocate for a problem, or for any of its shape that has no more cells or depth."""
    cells, depth = problem.cells, problem.rules.max_depth
    n_features, n_cells = cells.codes.shape
    n_sums, n_free = problem.loss.coefficients.shape[1], int(cells.n_free.max(initial=0))
    formulas, scratch, widths = cells.formulas, new_scratch(depth, n_sums, n_free), (0, 0)
    if formulas is not None:
        widths = (formulas.inputs.shape[1] - THRESHOLD, formulas.regressors.shape[1])
        n_grams, n_nodes = formulas.leaves.n_grams, len(scratch.nodes)
        linear = new_leaf_workspace(n_sums, widths[1], n_grams, n_cells, n_nodes)
        scratch = scratch._replace(design=new_design_matrix(*formulas.inputs.shape), linear=linear)
    tree = new_tree(depth, n_sums, n_free, *widths)
    work = Work(
        tree=tree,
        trial=new_tree(depth, n_sums, n_free, *widths),
        backup=new_tree(depth, n_sums, n_free, *widths),
        scratch=scratch,
        lists=np.empty((3, n_features, n_cells), np.uint32),
        middles=np.zeros((2, len(tree.nodes)), np.int64),
        knapsack=np.zeros((3, len(tree.nodes)), np.int64),
        pruned_costs=np.zeros(len(tree.nodes) * (depth + 2)),
        spare=np.empty((2, n_cells + 1), np.uint32),
        gradients=np.zeros(tree.sums.shape),
        regrets=np.empty(n_cells),
        features=np.arange(n_features),
        shuffled=np.arange(n_features),
    )
    return work, new_grid(cells, n_sums, n_free) if formulas is None else None
