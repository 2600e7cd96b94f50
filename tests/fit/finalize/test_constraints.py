"""The one check of all constraints, and the fits that must pass it."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import duckopt
from duckopt import DuckoptError
from duckopt.fit.finalize.constraints import conform, violations
from duckopt.fit.settings import FeatureRule, PlaneFamily, PlaneSettings, Settings
from duckopt.model.schema import Feature, Input
from duckopt.model.splits import Hyperplane, Threshold, features_of
from duckopt.model.tree import Node, Tree

FEATURES = [Feature(name, "float") for name in "abc"]
FREE = FeatureRule()
PLANES = PlaneSettings((PlaneFamily((0, 1, 2), (1.0, 2.0)),))


def leaf(score, choice=0):
    return Node(n_rows=10, weight=10.0, scores=(score,), choices=(choice,))


PLANE = Hyperplane((Input(1), Input(2)), (1.0, 0.5), 0.0, False, 2.0, (0.5, 0.5))
TREE = Tree(
    (
        replace(leaf(1), split=Threshold(0, 0.5, False), upper=2),
        leaf(0, 1),
        replace(leaf(1.5), split=PLANE, upper=4),
        leaf(1),
        leaf(2),
    )
)


def rule_for(feature, **fields):
    return {"rules": tuple(FeatureRule(**fields) if i == feature else FREE for i in range(3))}


def family(*arguments):
    return {"planes": PlaneSettings((PlaneFamily(*arguments),))}


@pytest.mark.parametrize(
    ("option", "changes"),
    [
        ("max_depth", {"max_depth": 1}),
        ("max_leaf_nodes", {"max_leaves": 2}),
        ("minbucket", {"minbucket": 11}),
        ("weighted_minbucket", {"min_weight": 10.5}),
        ("root_feature", {"root_feature": 1}),
        ("split_features", rule_for(0, can_split=False)),
        ("split_features", rule_for(2, can_split=False)),
        ("cut_points", rule_for(0, cut_points=(0.25,))),
        ("cut_points", rule_for(1, cut_points=(0.0,))),
        ("missingdatamode", rule_for(0, missing="always_right")),
        ("missingdatamode", rule_for(1, missing="always_right")),
        ("special_codes", rule_for(1, special_codes=(-9,))),
        ("monotonic_cst", rule_for(0, direction=-1)),
        ("monotonic_cst", rule_for(1, direction=1)),
        ("hyperplane_config", {"planes": PlaneSettings()}),
        ("hyperplane_config", family((0, 1), (1.0, 2.0))),
        ("hyperplane_config", family((0, 1, 2), (1.0,))),
        ("hyperplane_config", family((0, 1, 2), (1.0, 2.0), "discrete")),
        ("hyperplane_config", family((0, 1, 2), (1.0, 2.0), (1.0, -1.0))),
    ],
)
def test_each_broken_constraint_is_named(option, changes):
    settings = Settings(**{"rules": (FREE,) * 3, "planes": PLANES} | changes)
    [breach] = violations(TREE, FEATURES, settings)
    assert breach.startswith(option)


def test_a_tree_at_all_its_limits_passes():
    rules = (FeatureRule("always_left", cut_points=(0.5,), direction=1), FREE, FREE)
    limits = {"max_depth": 2, "max_leaves": 3, "minbucket": 10, "min_weight": 10.0}
    settings = Settings(rules, root_feature=0, planes=PLANES, **limits)
    assert conform(TREE, FEATURES, settings, caps=np.array([1, 1 / 3])) == TREE
    with pytest.raises(DuckoptError, match="max_treatment_share"):
        conform(TREE, FEATURES, settings, caps=np.array([1, 0.33]))


@pytest.fixture(scope="module")
def diagonal():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 3)), columns=list("abc"))
    y = (frame.a + frame.b > 0).to_numpy()
    return frame, y, classifier().fit(frame, y)


def classifier(**options):
    shared = {"max_depth": 2, "cp": 0.001, "ls_num_tree_restarts": 3}
    return duckopt.OptimalTreeClassifier(
        **shared | {"hyperplane_config": {"sparsity": 2}} | options
    )


def splits_of(learner):
    return [split for _, split in learner.model_.trees[0].splits()]


@pytest.mark.parametrize(
    "options",
    [
        {"monotonic_cst": {"a": -1}},
        {"split_features": ["a", "c"]},
        {"cut_points": {"a": [0.5]}},
        {"special_codes": {"a": [-9]}},
        {"hyperplane_config": None},
        {"hyperplane_config": {"feature_set": ["b", "c"]}},
    ],
)
def test_a_warm_start_drops_a_plane_that_is_no_longer_allowed(diagonal, options):
    frame, y, old = diagonal
    assert features_of(splits_of(old)[0]) == (0, 1)
    new = classifier(warm_start=old, warm_start_penalty=0.2, **options).fit(frame, y)
    assert (0, 1) not in map(features_of, splits_of(new))


def test_a_warm_start_keeps_an_allowed_plane_when_the_columns_move(diagonal):
    frame, y, old = diagonal
    config = {"sparsity": 2, "penalty": [1, 1.5]}
    new = classifier(warm_start=old, hyperplane_config=config).fit(frame[["c", "a", "b"]], y)
    assert splits_of(new) == [replace(splits_of(old)[0], inputs=(Input(1), Input(2)), penalty=1.5)]
    rooted = classifier(warm_start=old, root_feature="c").fit(frame, y)
    assert features_of(splits_of(rooted)[0]) == (2,)


def test_a_warm_start_from_cart_brings_no_surrogates(diagonal):
    frame, y, _ = diagonal
    frame = frame.assign(c=frame.a + 0.1 * frame.c)
    cart = duckopt.DecisionTreeClassifier(max_depth=2, max_surrogates=2).fit(frame, y)
    options = {"split_features": ["a", "b"], "hyperplane_config": None, "warm_start_penalty": 0.2}
    new = classifier(warm_start=cart, **options).fit(frame, y)
    assert {features_of(split) for split in splits_of(new)} == {(0,), (1,)}


@pytest.mark.parametrize("mode", ["always_left", "always_right"])
def test_a_plane_sends_missing_numbers_the_forced_way(diagonal, mode):
    frame, y, _ = diagonal
    [plane] = splits_of(classifier(missingdatamode=mode).fit(frame, y))
    assert plane.missing_upper == (mode == "always_right")


@pytest.mark.parametrize(
    "options",
    [
        {"monotonic_cst": {"a": -1}},
        {"minbucket": 101},
        {"cut_points": {"a": [5]}, "minbucket": 20},
        {"max_depth": 0},
        {"monotonic_cst": {"a": -1}, "max_cells": 100},
    ],
)
def test_a_root_feature_that_cannot_come_first_is_an_error(options):
    frame = pd.DataFrame({"a": np.arange(200.0), "b": np.random.default_rng(0).normal(size=200)})
    tree = duckopt.OptimalTreeRegressor(**{"max_depth": 2, "cp": 0, "root_feature": "a"} | options)
    with pytest.raises(DuckoptError, match="root_feature='a'"):
        tree.fit(frame, 10 * frame.a + 50 * (frame.b > 0))
