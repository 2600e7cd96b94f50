import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt import DuckoptError, OptimalTreeMultiClassifier, OptimalTreeMultiRegressor
from paths import on_all_paths, splits_of

FEATURES = ["a", "b", "kind"]


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    a, b, noise = random.random((3, 400))
    rows = pd.DataFrame({"a": a, "b": b, "kind": random.choice(["u", "v", None], 400)})
    return rows.assign(
        big=1e6 * ((a > 0.5) + noise),
        small=1e-3 * ((b > 0.3) + noise[::-1] / 2),
        label=np.where((a > 0.5) ^ (noise < 0.2), "yes", "no"),
        grade=np.where(noise[::-1] < 0.1, 3, (b > 0.3) + 1),
    )


@pytest.mark.parametrize(
    ("single", "multi", "target", "options"),
    [
        (duckopt.OptimalTreeRegressor, OptimalTreeMultiRegressor, "big", {}),
        (duckopt.OptimalTreeRegressor, OptimalTreeMultiRegressor, "big", {"criterion": "tweedie"}),
        (duckopt.OptimalTreeRegressor, OptimalTreeMultiRegressor, "big", {"criterion": "hinge"}),
        (duckopt.OptimalTreeClassifier, OptimalTreeMultiClassifier, "grade", {}),
        (
            duckopt.OptimalTreeClassifier,
            OptimalTreeMultiClassifier,
            "label",
            {
                "criterion": "misclassification",
                "costs": {"yes": {"no": 3}},
                "max_depth": 3,
                "cp": 0,
            },
        ),
    ],
)
def test_one_task_equals_the_single_task_learner(frame, single, multi, target, options):
    options = options | {"ls_num_tree_restarts": 10}
    one = single(**options).fit(frame, target, features=FEATURES)
    many = multi(**options).fit(frame, [target], features=FEATURES)
    assert many.model_.trees == one.model_.trees
    assert (many.objective_, many.cp_) == (one.objective_, one.cp_)
    assert many.predict_table(frame) == one.predict_table(frame)
    assert many.evaluate(frame) == one.evaluate(frame)


def test_the_loss_is_the_weighted_mean_of_scaled_losses(frame, con):
    tree = OptimalTreeMultiRegressor(max_depth=2, cp=0, task_weights={"small": 3})
    tree.fit(frame, ["big", "small"], features=FEATURES)
    targets = frame[["big", "small"]].to_numpy()
    losses = ((tree.predict(frame) - targets) ** 2).mean(axis=0) / targets.var(axis=0)
    assert tree.objective_ == pytest.approx(losses @ [0.25, 0.75])
    assert tree.score(frame) == pytest.approx(1 - tree.objective_)
    found = dict(zip(*tree.evaluate(frame).to_pydict().values(), strict=True))
    assert [found["big.r2"], found["small.r2"]] == pytest.approx(1 - losses)
    con.from_df(frame).create("rows")
    assert list(on_all_paths(tree, con, "rows")) == ["predicted_big", "predicted_small", "leaf_id"]


@pytest.mark.parametrize(("weights", "feature"), [([9, 1], 0), ([1, 9], 1), ([0, 1], 1)])
def test_task_weights_decide_whom_a_split_serves(frame, weights, feature):
    tree = OptimalTreeMultiRegressor(max_depth=1, cp=0, task_weights=weights)
    tree.fit(frame[["a", "b"]].to_numpy(), frame[["big", "small"]].to_numpy())
    assert splits_of(tree)[0].feature == feature


def test_each_class_target_has_its_own_labels_and_columns(frame, con):
    tree = OptimalTreeMultiClassifier(ls_num_tree_restarts=10)
    tree.fit(frame, ["label", "grade"], features=FEATURES)
    assert [one.tolist() for one in tree.classes_] == [["no", "yes"], [1, 2, 3]]
    assert [one.shape for one in tree.predict_proba(frame)] == [(400, 2), (400, 3)]
    right = tree.predict(frame) == frame[["label", "grade"]].to_numpy()
    assert tree.score(frame) == pytest.approx(right.mean())
    assert right.mean() > 0.8
    con.from_df(frame).create("rows")
    assert {"proba_label_yes", "predicted_grade", "proba_grade_3"} < set(
        on_all_paths(tree, con, "rows")
    )


def test_each_target_pays_its_own_costs(frame):
    costs = {"label": {"yes": {"no": 3}}, "grade": {3: {1: 8, 2: 8}}}
    tree = OptimalTreeMultiClassifier(max_depth=2, cp=0, criterion="misclassification", costs=costs)
    predicted = tree.fit(frame, list(costs), features=FEATURES).predict(frame)
    shares = []
    for index, (name, dear, price) in enumerate([("label", "yes", 3), ("grade", 3, 8)]):
        actual = frame[name].to_numpy()
        prices = np.where(actual == dear, price, 1)
        best_constant = min(prices @ (actual != label) for label in set(actual))
        shares.append(prices @ (actual != predicted[:, index]) / best_constant)
    assert tree.objective_ == pytest.approx(np.mean(shares))


def test_under_the_hinge_loss_each_target_gets_its_median(frame):
    tree = OptimalTreeMultiRegressor(max_depth=2, cp=0, criterion="hinge", ls_num_tree_restarts=5)
    targets = frame[["big", "small"]]
    medians = targets.groupby(tree.fit(frame[FEATURES], targets).apply(frame)).transform("median")
    assert tree.predict(frame) == pytest.approx(medians.to_numpy())
    losses = (targets - medians).abs().sum() / (targets - targets.median()).abs().sum()
    assert tree.objective_ == pytest.approx(losses.mean())
    assert {split.feature for split in splits_of(tree) if split} == {0, 1}


def test_a_constant_target_changes_nothing(frame):
    rows = frame.assign(flat=7.0)
    tree = OptimalTreeMultiRegressor(max_depth=2, cp=0.01).fit(
        rows, ["flat", "big"], features=FEATURES
    )
    alone = duckopt.OptimalTreeRegressor(max_depth=2, cp=0.01).fit(rows, "big", features=FEATURES)
    assert splits_of(tree) == splits_of(alone)
    assert set(tree.predict(rows)[:, 0]) == {7.0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_weights": [1]}, "a weight for each of the 2 targets"),
        ({"task_weights": [0, 0]}, "not all of them 0"),
        ({"task_weights": {"lable": 2}}, "Did you mean 'label'"),
        ({"costs": {"grad": {1: {2: 3}}}}, "Did you mean 'grade'"),
    ],
)
def test_bad_parameters_are_named(frame, options, message):
    with pytest.raises(DuckoptError, match=message):
        OptimalTreeMultiClassifier(**options).fit(frame, ["label", "grade"])
