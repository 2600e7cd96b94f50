"""Hyperplane splits: what is found, what the configuration allows, and that all paths agree."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt.model.splits import Hyperplane
from paths import assert_rules_select_their_leaves, on_all_paths

ALL = {"sparsity": "all"}


def classifier(config=ALL, **parameters):
    defaults = {"max_depth": 1, "cp": 0, "ls_num_tree_restarts": 20}
    return duckopt.OptimalTreeClassifier(hyperplane_config=config, **defaults | parameters)


def table(n_rows=600, seed=0):
    """`y` is whether 2 a - 3 b + c is positive. The other columns are noise."""
    values = np.random.default_rng(seed).normal(size=(n_rows, 6))
    frame = pd.DataFrame(values, columns=list("abcdef"))
    return frame.assign(y=(2 * frame.a - 3 * frame.b + frame.c > 0.5).astype(int))


def planes_of(learner):
    splits = learner.model_.trees[0].splits()
    return [split for _, split in splits if isinstance(split, Hyperplane)]


def weights_of(learner, plane):
    names = [learner.model_.features[term.feature].name for term in plane.inputs]
    return dict(zip(names, plane.weights, strict=True))


def scored_on_all_paths(learner, frame):
    with duckdb.connect() as con:
        con.register("frame", frame)
        con.execute("CREATE TABLE rows AS FROM frame")
        assert_rules_select_their_leaves(learner, con, "rows")
        return on_all_paths(learner, con, "rows")


def test_a_planted_plane_is_found_with_its_features_in_the_users_units():
    frame = table().assign(b=lambda frame: 1000 * frame.b + 1e6)
    learner = classifier().fit(frame, "y")
    weights = weights_of(learner, *planes_of(learner))
    assert weights == pytest.approx({"a": -2000 / 3, "b": 1, "c": -1000 / 3}, rel=0.05)
    assert all(float(f"{weight:.3g}") == weight for weight in weights.values())
    assert learner.score(frame, "y") == 1
    assert learner.status_ == "optimal"
    assert learner.feature_importances_ == pytest.approx([1 / 3, 1 / 2, 1 / 6, 0, 0, 0], abs=0.03)


def test_rows_on_and_next_to_a_plane_reach_one_leaf_on_all_paths():
    learner = classifier().fit(table(), "y")
    [plane] = planes_of(learner)
    weights, rows = weights_of(learner, plane), table(300, seed=1)
    on_it = (plane.value - weights["a"] * rows.a - weights["c"] * rows.c) / weights["b"]
    near = [on_it, np.nextafter(on_it, np.inf), np.nextafter(on_it, -np.inf)]
    odd = [np.nan, np.inf, -np.inf]
    rows = pd.concat([rows.assign(b=b) for b in near + odd] + [rows.assign(a=np.inf, b=np.inf)])
    assert set(scored_on_all_paths(learner, rows)["leaf_id"][:300]) == {1, 2}


@pytest.mark.parametrize(("sparsity", "most"), [(2, 2), (0.3, 2), ("sqrt", 3), ("log2", 3), (1, 0)])
def test_sparsity_limits_the_features_of_a_plane(sparsity, most):
    frame = table().assign(y=lambda frame: frame[list("abcdef")].sum(axis=1) > 0)
    learner = classifier({"sparsity": sparsity}, max_depth=2).fit(frame, "y")
    assert max((len(plane.inputs) for plane in planes_of(learner)), default=0) == most


def test_each_plane_keeps_to_one_configuration():
    frame = table(1500)
    frame["y"] = 2 * (0.7 * frame.a + frame.b > 0) + (2 * frame.d - frame.e > 0)
    config = [{"feature_set": ["a", "b", "c"]}, {"feature_set": [3, 4, 5], "values": "discrete"}]
    learner = classifier(config, max_depth=2).fit(frame, "y")
    found = [weights_of(learner, plane) for plane in planes_of(learner)]
    assert {frozenset(weights) for weights in found} == {frozenset("ab"), frozenset("de")}
    assert {"d": 2, "e": -1} in found or {"d": -2, "e": 1} in found
    assert learner.score(frame, "y") == 1


@pytest.mark.parametrize(
    ("values", "sign"), [("discrete", None), ([2, -3, 1, 7], 1), ({-0.2, 0.3, -0.1}, -0.1)]
)
def test_weights_take_the_allowed_values_in_the_users_units(values, sign):
    frame = table()
    learner = classifier({"values": values}).fit(frame, "y")
    weights = weights_of(learner, *planes_of(learner))
    sign = sign or weights["c"]
    assert weights == pytest.approx({"a": 2 * sign, "b": -3 * sign, "c": sign}, abs=1e-12)
    assert values == "discrete" or set(weights.values()) <= set(values)
    assert learner.score(frame, "y") == 1


@pytest.mark.parametrize(
    ("penalty", "size"), [(None, 3), ([1, 1.5, 50, 50, 50, 50], 2), ([1, 50, 50, 50, 50, 50], 0)]
)
def test_the_penalty_prices_a_plane_by_its_features(penalty, size):
    frame, config = table(), {"penalty": penalty} if penalty else ALL
    learner = classifier(config, cp=0.02, criterion="misclassification").fit(frame, "y")
    assert sum(len(plane.inputs) for plane in planes_of(learner)) == size
    loss = (1 - learner.score(frame, "y")) / min(frame.y.mean(), 1 - frame.y.mean())
    complexity = {3: 3, 2: 1.5, 0: 1}[size]
    assert learner.objective_ == pytest.approx(loss + 0.02 * complexity)


@pytest.mark.parametrize("side", [0, 1])
def test_a_row_with_a_missing_input_goes_to_a_learned_side(side):
    frame = table()
    frame.loc[::9, "y"] = side
    frame.loc[::18, "a"] = frame.loc[9::18, "c"] = np.nan
    learner = classifier().fit(frame, "y")
    assert scored_on_all_paths(learner, frame)["predicted_y"] == frame.y.tolist()


def test_levels_enter_a_plane_one_hot():
    frame = table().assign(region=np.resize(["north", "o'st", "south", None], 600))
    shifts = frame.region.map({"north": 2.0, "south": -2.0}).fillna(0)
    frame["y"] = (frame.a + shifts > 0).astype(int)
    learner = classifier({"sparsity": 2}).fit(frame, "y")
    assert {"north", "south"} <= {term.level for term in planes_of(learner)[0].inputs}
    assert scored_on_all_paths(learner, frame)["predicted_y"] == frame.y.tolist()
    assert len(scored_on_all_paths(learner, frame.assign(region="new"))["leaf_id"]) == 600


def test_every_task_finds_the_plane():
    frame, random = table(), np.random.default_rng(2)
    side, features = frame.pop("y"), frame.copy()
    given = random.integers(2, size=len(frame))
    fits = {
        duckopt.OptimalTreeRegressor: (5.0 * side,),
        duckopt.OptimalTreeMultiRegressor: (np.c_[side, -2.0 * side],),
        duckopt.OptimalTreeMultiClassifier: (np.c_[side, 1 - side],),
        duckopt.OptimalTreeSurvivalLearner: (side >= 0, 1 + 20 * side + random.random(len(frame))),
        duckopt.OptimalTreePrescriptionMinimizer: (given, 1.0 * (given != side)),
        duckopt.OptimalTreePolicyMaximizer: (np.c_[side, 1 - side],),
    }
    for kind, targets in fits.items():
        learner = kind(max_depth=1, cp=0.001, hyperplane_config=ALL, ls_num_tree_restarts=20)
        agreement = np.mean(learner.fit(features, *targets).apply(features) == 1 + side)
        assert max(agreement, 1 - agreement) > (0.8 if "Survival" in kind.__name__ else 0.99), kind
        assert planes_of(learner), kind


def noisy():
    frame = table(800)
    noise = np.random.default_rng(3).normal(size=len(frame))
    return frame.assign(y=((frame.a + frame.b) * (frame.c - frame.d) + 0.5 * noise > 0) * 1)


def test_planes_beat_parallel_splits_and_keep_minbucket():
    frame, parameters = noisy(), {"max_depth": 2, "minbucket": 60, "criterion": "misclassification"}
    learner = classifier(**parameters).fit(frame, "y")
    assert learner.objective_ < 0.7 * classifier(None, **parameters).fit(frame, "y").objective_
    assert np.unique(learner.apply(frame), return_counts=True)[1].min() >= 60
    errors = (learner.predict(frame) != frame.y).sum()
    assert learner.objective_ == pytest.approx(errors / frame.y.value_counts().min())
    assert learner.status_ == "local_optimum"


def test_threads_and_row_order_change_nothing_and_the_restarts_do():
    frame = noisy()
    one = classifier(max_depth=3, n_jobs=1).fit(frame, "y")
    other = classifier(max_depth=3, n_jobs=3).fit(frame.sample(frac=1, random_state=0), "y")
    assert one.model_.trees == other.model_.trees
    fewer = classifier(max_depth=3, ls_num_hyper_restarts=1).fit(frame, "y")
    assert fewer.model_.trees != one.model_.trees


def test_without_normalize_x_a_narrow_feature_is_held_back():
    frame = table().assign(a=lambda frame: frame.a * 1e-7)
    assert classifier().fit(frame, "y").score(frame, "y") == 1
    assert classifier(normalize_X=False).fit(frame, "y").score(frame, "y") < 0.95


def test_tuning_settles_on_one_plane():
    learner = classifier(max_depth=None, cp=None).fit(table(), "y")
    assert learner.get_n_leaves() == 2
    assert learner.score(table(seed=5), "y") > 0.98


def test_a_sampled_plane_is_refined_on_all_rows():
    frame = table(30_000)
    learner = classifier(max_cells=2000, criterion="misclassification").fit(frame, "y")
    assert learner.model_.summary.sampled
    assert set(weights_of(learner, *planes_of(learner))) == set("abc")
    errors = (learner.predict(frame) != frame.y).sum()
    assert errors < 90
    assert learner.objective_ == pytest.approx(errors / frame.y.value_counts().min())


@pytest.mark.parametrize(
    "rule",
    [
        {"monotonic_cst": {"c": 1}},
        {"cut_points": {"c": [0]}},
        {"special_codes": {"c": [-9]}},
        {"split_features": duckopt.Not("c")},
    ],
)
def test_a_feature_with_a_rule_of_its_own_stays_out_of_planes(rule):
    frame = table()
    learner = classifier(max_depth=3, cp=0.005, **rule).fit(frame, "y")
    assert planes_of(learner)
    assert all("c" not in weights_of(learner, plane) for plane in planes_of(learner))
    if "monotonic_cst" in rule:
        shares = [learner.predict_proba(frame.assign(c=c))[:, 1] for c in np.linspace(-3, 3, 13)]
        assert np.diff(shares, axis=0).min() >= 0
    with pytest.raises(duckopt.DuckoptError, match="cannot use 'c'"):
        classifier({"feature_set": ["a", "c"]}, **rule).fit(frame, "y")


def test_odd_columns_stay_out_of_planes():
    frame = table().assign(day=pd.Timestamp("2024-01-01"), same=1.0, empty=np.nan)
    frame.loc[0, "d"] = np.inf
    frame["day"] += pd.to_timedelta(np.arange(len(frame)), "D")
    learner = classifier(root_feature="e", max_depth=2).fit(frame, "y")
    assert learner.model_.trees[0].nodes[0].split.feature == 4
    assert {name for p in planes_of(learner) for name in weights_of(learner, p)} <= set("abcef")
    assert learner.score(frame, "y") == 1


def test_a_plane_has_the_features_that_matter_among_hundreds():
    values = np.random.default_rng(0).normal(size=(1500, 200))
    labels = values[:, 7] + values[:, 150] - values[:, 199] > 0
    learner = classifier(cp=0.01, ls_num_tree_restarts=3).fit(values, labels)
    assert set(weights_of(learner, *planes_of(learner))) == {"x7", "x150", "x199"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("all", "hyperplane_config must be a mapping"),
        ({"sparsty": 2}, "sparsity"),
        ({"sparsity": 0}, "sparsity in hyperplane_config must be"),
        ({"values": [0]}, "values in hyperplane_config must be"),
        ({"penalty": [2, 1]}, "never fall"),
        ({"penalty": [1, 2]}, "has 2 numbers, but a hyperplane may have 6"),
        ({"feature_set": ["z"]}, "'z'"),
    ],
)
def test_a_bad_configuration_is_named(config, message):
    with pytest.raises(duckopt.DuckoptError, match=message):
        classifier(config).fit(table(50), "y")


def test_sql_trains_a_plane():
    with duckopt.connect() as con:
        con.register("frame", table())
        [(model,)] = con.sql(
            "SELECT model FROM duckopt_train('frame', 'y', max_depth := 1, cp := 0, "
            "hyperplane_config := {'sparsity': 'all', 'values': 'discrete'})"
        ).fetchall()
    assert sorted(map(abs, planes_of(duckopt.from_json(model))[0].weights)) == [1, 2, 3]
