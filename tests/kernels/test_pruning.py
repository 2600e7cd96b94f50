"""Pruning and monotonic bounds against enumeration."""

import itertools

import numpy as np
import pytest

from duckopt_udfs.common.layout import LEAF, ROOT
from kernels.support import Case, interpreted

trees, leaf_budget, monotone = interpreted("search.trees", "search.leaf_budget", "search.monotone")


def all_prunings(case, node=ROOT):
    """The number of leaves and the cost of each."""
    yield 1, case.tree.nodes[node]["leaf_cost"]
    if case.tree.nodes[node]["feature"] != LEAF:
        sides = (all_prunings(case, 2 * node + side) for side in (0, 1))
        for (n, lower), (m, upper) in itertools.product(*sides):
            yield n + m, lower + upper + case.problem.rules.penalty


@pytest.mark.parametrize("seed", range(6))
def test_pruning_is_the_cheapest(seed):
    case = Case(seed, "mse", 80, penalty=0.5 * seed).plant(4)
    least = min(cost for _, cost in all_prunings(case))
    trees.prune(case.problem.rules, case.scratch, case.tree, ROOT)
    assert [case.cost(), case.tree.nodes[ROOT]["cost"]] == pytest.approx([least] * 2)


@pytest.mark.parametrize("budget", range(1, 12))
def test_pruning_to_a_budget_is_the_cheapest_within_it(budget):
    case = Case(budget, "mse", 80, max_leaves=budget, penalty=0.3 * (budget % 2)).plant(4)
    least = min(cost for size, cost in all_prunings(case) if size <= budget)
    leaf_budget.prune_to_budget(case.problem, case.work)
    assert len(case.nodes()) < 2 * budget
    assert [case.cost(), case.tree.nodes[ROOT]["cost"]] == pytest.approx([least] * 2)


def ordered_pairs(case):
    """Pairs of leaves (low, high) that a step in one constrained feature leads between."""
    codes = np.indices(case.problem.cells.n_codes).reshape(4, -1)
    leaves, pairs = case.leaves(codes=codes), set()
    for feature, step in itertools.product(np.flatnonzero(case.problem.rules.directions), range(5)):
        moved = codes.copy()
        moved[feature] += step * case.problem.rules.directions[feature]
        is_valid = (moved[feature] >= 0) & (moved[feature] < case.problem.cells.n_codes[feature])
        pairs |= set(zip(leaves[is_valid], case.leaves(codes=moved)[is_valid], strict=True))
    return {(low, high) for low, high in pairs if low != high}


def mean(case, leaf):
    return case.tree.sums[leaf, 1] / case.tree.sums[leaf, 0]


@pytest.mark.parametrize("seed", range(8))
def test_the_bounds_of_a_leaf_are_the_means_of_its_neighbours(seed):
    case = Case(seed, "mse", 80, directions=np.array([1, 0, -1, 0])).plant(3)
    pairs = ordered_pairs(case)
    for leaf in np.unique(case.leaves()):
        bounds = monotone.find_bounds(case.problem, case.scratch, case.tree, case.tree, ROOT, leaf)
        lowest = max((mean(case, low) for low, high in pairs if high == leaf), default=-np.inf)
        highest = min((mean(case, high) for low, high in pairs if low == leaf), default=np.inf)
        assert bounds == pytest.approx((lowest, highest))


@pytest.mark.parametrize("seed", range(8))
def test_merging_leaves_makes_a_tree_monotone(seed):
    case = Case(seed, "mse", 80, directions=np.array([1, 0, -1, 0])).plant(4)
    monotone.prune_monotone(case.problem, case.scratch, case.tree, case.tree, ROOT, case.rows)
    assert all(mean(case, low) <= mean(case, high) for low, high in ordered_pairs(case))
    assert case.tree.nodes[ROOT]["cost"] == pytest.approx(case.cost())
