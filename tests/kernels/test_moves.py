"""Each move of the search against an exhaustive one."""

import itertools

import numpy as np
import pytest

from duckopt_udfs.common.layout import LEAF, ROOT
from kernels.support import EFFORT, KINDS, Case, interpreted

moves, node_move, depth_two = interpreted("search.moves", "search.node_move", "search.depth_two")
perturbations, local_search = interpreted("search.perturbations", "search.local_search")
spans, trees = interpreted("search.spans", "search.trees")
each_case = pytest.mark.parametrize(
    ("seed", "criterion"), list(enumerate([*KINDS, *KINDS])), ids=str
)


@each_case
def test_the_stump_is_the_best_of_all_splits(seed, criterion):
    case = Case(seed, criterion, 150, (60, 30, 4, 5), min_weight=40.0 * (seed > 3))
    moves.fit_stump(case.problem, case.scratch, case.tree, ROOT, case.span, case.work.features)
    assert case.cost() == pytest.approx(case.best_cost(case.rows >= 0, 1), abs=1e-8)


@each_case
def test_the_node_move_has_the_least_regret_of_all_splits(seed, criterion):
    case = Case(seed, criterion).plant(3)
    regrets = case.random.normal(size=40) * (case.random.random(40) < 0.7)
    least = node_move.split_by_regret(case.problem, case.tree, ROOT, case.span, regrets, 1.0, 99.0)
    assert least == pytest.approx(min(regrets[~upper].sum() for upper in case.all_splits()))
    assert least == pytest.approx(regrets[~case.is_upper(ROOT)].sum())


def test_a_regret_is_the_difference_in_error_between_the_two_sides():
    case = Case(0, "mse").plant(3)
    node_move.fill_leaf_gradients(case.problem, case.scratch, case.tree, ROOT, case.work.gradients)
    node_move.fill_regrets(case.problem, case.work, case.tree, ROOT, case.rows)
    lower, upper = (
        (case.y - sums[:, 1] / sums[:, 0]) ** 2
        for sums in case.tree.sums[[*map(case.leaves, (2, 3))]]
    )
    assert case.work.regrets == pytest.approx(case.weights * (lower - upper), abs=1e-4)


@each_case
def test_the_depth_two_move_is_exact_where_each_code_has_a_bin(seed, criterion):
    # The features with free codes are constant, since the bins of levels come in a random order.
    case = Case(seed, criterion, 60, (5, 1, 5, 1), penalty=0.2, min_weight=6.0 * (seed > 3))
    n_axes = moves.rank_splits(case.problem, case.work, case.grid, EFFORT, ROOT, case.span)
    cost = depth_two.take_proposal(case.problem.cells, case.grid, n_axes, case.tree, ROOT)

    def best_below(upper):
        return case.best_cost(upper, 1, [0, 2]) + case.best_cost(~upper, 1, [0, 2])

    assert cost == pytest.approx(min(map(best_below, case.all_splits([0, 2]))))
    assert cost == pytest.approx(best_below(case.is_upper(ROOT)))


@pytest.mark.parametrize("seed", range(12))
def test_a_perturbation_leaves_a_tree_with_the_right_sums(seed):
    case = Case(seed, "mse").plant(3)
    trees.copy_subtree(case.tree, ROOT, case.work.backup, ROOT, case.scratch.nodes)
    before = case.tree.nodes[["feature", "cut"]].copy(), case.tree.sides.copy()
    perturbations.perturb(case.problem, case.work, case.job, ROOT, case.span)
    leaves = case.leaves()
    assert (case.tree.nodes[["feature", "cut"]] != before[0]).any() or (
        case.tree.sides != before[1]
    ).any()
    for node in case.nodes():
        rows = leaves >> np.maximum(np.frexp(leaves)[1] - node.bit_length(), 0) == node
        assert node < 2**5
        assert case.tree.nodes[node]["leaf_cost"] == pytest.approx(case.leaf_cost(rows))


def test_swapping_children_swaps_their_leaves():
    case = Case(1).plant(4)
    before = [case.leaves(child) for child in (2, 3)]
    trees.swap_children(case.tree, ROOT, case.scratch.nodes)
    for child, old in zip((3, 2), before, strict=True):
        assert np.array_equal(case.leaves(child), old ^ 1 << np.frexp(old)[1] - 2)


def test_a_span_holds_the_cells_of_its_node_in_the_order_of_each_feature():
    case = Case(0, size=80).plant(3)
    leaves = case.leaves()
    for use, top in ((spans.OUTER, ROOT), (spans.INNER, 2)):
        spans.forget_spans(case.work, use, top)
    # Going back up asks for nodes that have since been partitioned in place.
    for node in [*case.nodes(), 3, 2]:
        lists, start, stop = spans.span_of(case.problem, case.work, 2, node)
        rows = leaves >> np.maximum(np.frexp(leaves)[1] - node.bit_length(), 0) == node
        assert lists[:, start:stop].tolist() == [o[rows[o]].tolist() for o in case.span.lists]


RULES = [
    {},
    {"min_weight": 5.0, "penalty": 0.3},
    {"max_leaves": 5},
    {"max_leaves": 4, "root_feature": 2, "min_weight": 3.0},
]


@pytest.mark.parametrize(("criterion", "rules"), list(itertools.product(KINDS, RULES)), ids=str)
def test_a_move_never_raises_the_objective(criterion, rules):
    case = Case(len(criterion), criterion, **rules).plant(0 if "root_feature" in rules else 3)
    problem, work, grid = case.problem, case.work, case.grid
    job = case.job._replace(effort=EFFORT._replace(passes=1))
    local_search.improve(problem, work, grid, job)
    for step in range(8):
        before, node = case.cost(), int(case.random.choice(case.nodes()[:4]))
        spans.forget_spans(work, spans.OUTER, ROOT)
        if step % 2:
            local_search._descend(problem, work, grid, job, ROOT, np.inf, np.inf)
        elif node < 2**4:
            local_search._try_perturbation(problem, work, grid, job, node)
        trees.prune(problem.rules, case.scratch, case.tree, ROOT)
        assert case.cost() <= before + 1e-9
        assert case.tree.nodes[ROOT]["cost"] == pytest.approx(case.cost())
        assert len(case.nodes()) < 2 * problem.rules.max_leaves
    assert case.tree.nodes[ROOT]["feature"] != LEAF
