"""The search against brute force, and what must not change its result."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import naive
from duckopt import OptimalTreeClassifier, OptimalTreeRegressor
from duckopt_udfs.common.sorting import filter_order, sort_cells
from paths import splits_of

CRITERIA = ["gini", "misclassification", "entropy", "mse"]
VALUES = {
    pa.float64(): [-1.0, 0.0, 0.5, 2.0, float("nan"), None],
    pa.int64(): [-1, 0, 3, 4, None],
    pa.string(): ["a", "b", "c", "", None],
}


def learner(criterion, **parameters):
    kind = OptimalTreeRegressor if criterion == "mse" else OptimalTreeClassifier
    return kind(criterion=criterion, **{"cp": 0, **parameters})


@st.composite
def tiny_tables(draw):
    size = draw(st.integers(3, 14))

    def column(values):
        return draw(st.lists(st.sampled_from(values), min_size=size, max_size=size))

    kinds = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=3))
    table = pa.table({f"x{i}": pa.array(column(VALUES[k]), k) for i, k in enumerate(kinds)})
    return (
        table,
        np.array(column([-1, 0, 2])),
        np.array(column(draw(st.sampled_from([[1.0], [0.5, 1, 7]])))),
    )


@settings(max_examples=200)
@given(
    tiny_tables(),
    st.sampled_from(CRITERIA),
    st.integers(1, 3),
    st.sampled_from([0, 0.03, 0.2]),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from(["separate_class", "always_left", "always_right"]),
)
def test_tiny_tables_reach_the_brute_force_optimum(data, criterion, depth, cp, minbucket, mode):
    table, y, weights = data
    tree = learner(
        criterion, max_depth=depth, cp=cp, minbucket=minbucket, missingdatamode=mode, n_jobs=1
    )
    leaves = tree.fit(table, y, weights).apply(table)
    columns = table.to_pydict().values()
    best = naive.best_objective(columns, y, weights, criterion, depth, cp, minbucket, mode)
    assert tree.objective_ == pytest.approx(
        naive.rescored_objective(leaves, y, weights, criterion, cp), abs=1e-9
    )
    assert tree.objective_ == pytest.approx(best, abs=1e-9)
    assert min(np.unique(leaves, return_counts=True)[1]) >= minbucket
    assert depth > 1 or tree.status_ == "optimal"
    if mode != "separate_class":
        assert all(s.missing_upper == (mode == "always_right") for s in splits_of(tree) if s)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("seed", range(3))
def test_the_block_scan_finds_the_best_of_all_thresholds(criterion, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(500, 2)).round(seed + 1)
    x[random.random(x.shape) < 0.1 * seed] = np.nan
    y, weights = random.integers(0, 3, 500), random.uniform(0.5, 2, 500)
    tree = learner(criterion, max_depth=1, minbucket=1 + 20 * seed).fit(x, y, weights)
    best = naive.best_objective(x.T.tolist(), y, weights, criterion, 1, minbucket=1 + 20 * seed)
    assert tree.objective_ == pytest.approx(best, abs=1e-12)


@pytest.mark.parametrize(("criterion", "n_classes"), [("gini", 2), ("mse", 5), ("gini", 4)])
def test_many_levels_are_split_into_the_best_subset(criterion, n_classes):
    random = np.random.default_rng(1)
    levels = [f"level {level}" for level in random.integers(0, 10, 200)]
    y = random.integers(0, n_classes, 200)
    tree = learner(criterion, max_depth=1).fit({"x": levels}, y)
    assert tree.objective_ == pytest.approx(
        naive.best_objective([levels], y, np.ones(200), criterion, 1)
    )
    assert (tree.status_ == "optimal") == (n_classes != 4)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_depth_two_is_solved_on_a_table_too_large_for_one_grid(criterion):
    random = np.random.default_rng(0)
    x = random.integers(0, 25, (300, 2))
    y = ((x[:, 0] > 8) ^ (x[:, 1] > 15) ^ (random.random(300) < 0.3)).astype(int)
    best = naive.best_objective(x.T.tolist(), y, np.ones(300), criterion, 2)
    assert learner(criterion, max_depth=2).fit(x, y).objective_ == pytest.approx(best)


@pytest.fixture(scope="module")
def noisy():
    random = np.random.default_rng(0)
    x = random.normal(size=(800, 4)).round(2)
    x[random.random(800) < 0.1, 1] = np.nan
    kinds = random.integers(0, 12, 800)
    y = ((x[:, 0] * x[:, 2] > 0) ^ (kinds % 5 == 0) ^ (random.random(800) < 0.1)) + (
        x[:, 3] > 1
    ) * 1
    return pa.table({f"x{i}": x[:, i] for i in range(4)} | {"kind": kinds.astype(str), "y": y})


@pytest.mark.parametrize("criterion", ["misclassification", "mse"])
@pytest.mark.parametrize("parameters", [{"max_depth": 5}, {"cp": None, "max_depth": 3}])
def test_threads_and_row_order_change_nothing(noisy, criterion, parameters):
    shuffled = noisy.take(np.random.default_rng(1).permutation(len(noisy)))
    trees = [
        learner(criterion, n_jobs=jobs, ls_num_tree_restarts=20, **parameters).fit(table, "y")
        for jobs, table in [(1, noisy), (2, shuffled), (5, noisy)]
    ]
    assert len({tree.to_json() for tree in trees}) == 1


@pytest.mark.parametrize("criterion", ["gini", "mse"])
def test_a_weight_of_two_equals_a_repeated_row(noisy, criterion):
    counts = np.random.default_rng(2).integers(0, 4, len(noisy))
    weighted = learner(criterion, max_depth=4).fit(noisy, "y", counts)
    repeated = learner(criterion, max_depth=4).fit(
        noisy.take(np.repeat(np.arange(800), counts)), "y"
    )
    assert splits_of(weighted) == splits_of(repeated)
    assert weighted.objective_ == pytest.approx(repeated.objective_)


def test_weights_give_the_tree_of_the_raw_rows_and_zero_changes_nothing():
    table = {"x": list("aabbc"), "y": [0, 1, 0, 1, 2], "w": [30, 70, 90, 10, 0]}
    tree = learner("gini", max_depth=1).fit(table, "y", "w")
    assert tree.predict_proba({"x": ["a", "b"]}).tolist() == [[0.3, 0.7], [0.9, 0.1]]


@pytest.mark.parametrize("offset", [1e9, 1e15])
def test_a_large_offset_does_not_hide_a_split(offset):
    x, y = np.arange(4)[:, None], offset + np.array([0, 0, 1, 1])
    assert learner("mse", max_depth=1).fit(x, y).predict(x).tolist() == y.tolist()


@pytest.mark.parametrize("criterion", CRITERIA)
def test_the_search_is_never_worse_than_the_greedy_tree(noisy, criterion):
    greedy = learner(criterion, max_depth=4, localsearch=False).fit(noisy, "y")
    searched = learner(criterion, max_depth=4, ls_num_tree_restarts=1).fit(noisy, "y")
    assert (greedy.status_, searched.status_) == ("greedy", "local_optimum")
    assert searched.objective_ < greedy.objective_


def test_greedy_splits_ignore_the_lower_bounds_of_another_loss():
    x = np.random.default_rng(0).normal(size=(100, 2))
    tree = OptimalTreeRegressor(criterion="hinge", max_depth=2, cp=0, localsearch=False)
    assert tree.fit(x, 2.0 * (x[:, 0] > 0) + (x[:, 1] > 0)).objective_ == pytest.approx(0)


def test_the_greedy_tree_is_that_of_cart():
    from sklearn.tree import DecisionTreeRegressor

    random = np.random.default_rng(0)
    x, y = random.random((300, 3), np.float32), random.random(300)
    ours = learner("mse", max_depth=4, localsearch=False).fit(x, y)
    assert ours.predict(x) == pytest.approx(DecisionTreeRegressor(max_depth=4).fit(x, y).predict(x))


def test_a_greedy_monotonic_tree_is_as_good_as_that_of_cart():
    from sklearn.tree import DecisionTreeRegressor

    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 4))
    y = x.sum(axis=1) + random.normal(size=1000)
    ours = learner("mse", max_depth=8, localsearch=False, monotonic_cst={range(4): 1}).fit(x, y)
    cart = DecisionTreeRegressor(max_depth=8, monotonic_cst=[1] * 4, random_state=0).fit(x, y)
    assert ours.score(x, y) > cart.score(x, y)


def test_depth_twelve_fits_random_labels():
    random = np.random.default_rng(0)
    x, y = random.random((1500, 3)), random.integers(0, 2, 1500)
    tree = learner("gini", max_depth=12, ls_num_tree_restarts=3).fit(x, y)
    assert tree.get_depth() == 12
    assert tree.score(x, y) > 0.95
    assert tree.objective_ == pytest.approx(
        naive.rescored_objective(tree.apply(x), y, np.ones(1500), "gini")
    )


def test_cells_are_ordered_and_thinned_as_a_stable_sort_would():
    random = np.random.default_rng(0)
    codes, is_kept = random.integers(0, 9, (3, 200), np.uint32), random.random(200) < 0.3
    order, thinned = np.empty_like(codes), np.empty(3 * is_kept.sum() + 1, np.uint32)
    sort_cells(codes, np.full(3, 9), np.empty(10, np.uint32), order)
    filter_order(order, np.cumsum(is_kept, dtype=np.uint32) * is_kept, thinned)
    assert np.array_equal(order, codes.argsort(kind="stable"))
    assert np.array_equal(thinned[:-1], codes[:, is_kept].argsort(kind="stable").ravel())
