"""Random combinations of learner, column types, constraints, grid and warm start."""

import numpy as np
import pandas as pd
import pytest

import duckopt
from duckopt import DuckoptError
from duckopt.model.splits import Hyperplane, Threshold, features_of
from paths import on_all_paths

N_ROWS = 240
OPTIMAL = {
    "Classifier": ["label"],
    "Regressor": ["amount"],
    "MultiClassifier": [["label", "arm"]],
    "MultiRegressor": [["amount", "time"]],
    "SurvivalLearner": ["died", "time"],
    "PrescriptionMinimizer": ["arm", "amount"],
    "PolicyMaximizer": [["amount", "time"]],
}
GREEDY = {
    "DecisionTreeClassifier": ["label"],
    "RandomForestRegressor": ["amount"],
    "GradientBoostingClassifier": ["label"],
}
OTHER_FEATURES = ["single", "count", "text", "flag", "day", "moment", "grade"]


def table(random):
    x, z = random.normal(size=(2, N_ROWS))
    rows = pd.DataFrame(
        {
            "x": x,
            "z": np.where(random.random(N_ROWS) < 0.1, np.nan, z),
            "single": (z + random.normal(size=N_ROWS)).astype("float32"),
            "count": random.integers(-1, 9, N_ROWS),
            "text": random.choice(np.array(["a", "A", "it's", None]), N_ROWS),
            "flag": x + z > 1,
            "day": (np.datetime64("2020-01-01") + (30 * x).astype(int)).tolist(),
            "moment": pd.to_datetime(1.6e9 + 1e6 * z, unit="s").floor("us"),
            "grade": pd.cut(x - z, 4, labels=list("DCBA")),
        }
    )
    signal = np.sin(2 * x) + x + z * (rows.text == "a") + (rows["count"] < 0) + z / 2
    return rows.assign(
        amount=signal + random.normal(size=N_ROWS),
        label=np.where(signal + random.normal(size=N_ROWS) > 0, "yes", "no"),
        arm=random.choice(["p", "q"], N_ROWS),
        time=random.exponential(np.exp(-signal / 2)),
        died=random.random(N_ROWS) < 0.8,
        weight=random.integers(1, 4, N_ROWS),
    )


def constraints(random, name, features):
    options = {
        "split_features": [one for one in features if one != "z"],
        "cut_points": {"x": [-1, 0, 0.5]},
        "missingdatamode": str(random.choice(["always_left", "always_right"])),
        "special_codes": {"count": [-1]} if "count" in features else None,
    }
    if name in GREEDY:
        options |= {"min_samples_leaf": 15, "max_leaf_nodes": 4}
    else:
        options |= {"minbucket": 15, "max_leaf_nodes": 4, "root_feature": "x"}
        options |= {"hyperplane_config": {"sparsity": 2}}
    if name in ("Classifier", "Regressor", "SurvivalLearner"):
        options["monotonic_cst"] = {"x": -1 if name == "SurvivalLearner" else 1}
    return {key: value for key, value in options.items() if random.random() < 0.35}


def fit(random, name, rows, features, options):
    arguments = {"features": features, "sample_weight": random.choice([None, "weight"])}
    if name in GREEDY:
        few = {} if name.startswith("Decision") else {"n_estimators": 3}
        learner, targets = getattr(duckopt, name)(max_depth=3, **few, **options), GREEDY[name]
    else:
        kind, targets = getattr(duckopt, f"OptimalTree{name}"), OPTIMAL[name]
        quick = {"max_depth": 3, "cp": 0.002, "ls_num_tree_restarts": 2}
        if random.random() < 0.4:
            free = kind(**quick | {"max_depth": 4}, hyperplane_config={"sparsity": 2})
            quick["warm_start"] = free.fit(rows, *targets, features=features[::-1])
        elif random.random() < 0.3:
            quick["cp"] = None
        learner = kind(**quick, **options, max_cells=random.choice([None, 100]))
    if random.random() < 0.25:
        search = duckopt.GridSearch(learner, max_depth=[2, 3])
        return search.fit(rows, *targets, validation=0.3, **arguments).best_estimator_
    return learner.fit(rows, *targets, **arguments)


def check_splits(model, options):
    names = [feature.name for feature in model.features]
    for tree in model.trees:
        assert tree.depth() <= 3
        assert len(tree.leaves()) <= options.get("max_leaf_nodes", 8)
        if "root_feature" in options:
            assert names[tree.nodes[0].split.feature] == "x"
        for _, split in tree.splits():
            used = {names[index] for index in features_of(split)}
            assert used <= set(options.get("split_features", names))
            if isinstance(split, Hyperplane):
                assert len(used) <= options["hyperplane_config"]["sparsity"]
                assert "x" not in used or not options.keys() & {"cut_points", "monotonic_cst"}
            elif used == {"x"} and "cut_points" in options and isinstance(split, Threshold):
                assert split.value in options["cut_points"]["x"]
            if "missingdatamode" in options and isinstance(split, Threshold):
                assert split.missing_upper == (options["missingdatamode"] == "always_right")


def check_monotonic(learner, rows, direction):
    column = [name for name in learner.predict_table(rows[:1]).column_names if name != "leaf_id"]
    output = "hazard" if "hazard" in column else column[-1]
    moved = pd.concat([rows.assign(x=value) for value in np.linspace(-3, 3, 25)])
    scores = learner.predict_table(moved)[output].to_numpy().reshape(25, -1)
    assert (direction * np.diff(scores, axis=0) >= -1e-9).all()


def check_objective(learner, rows, name):
    """The squared error of the leaves' own means, which for labels is the Gini impurity."""
    model = learner.model_
    weights = rows.weight if model.summary.weight_column else pd.Series(1.0, rows.index)
    values = rows.amount if name == "Regressor" else (rows.label == "yes") * 1.0

    def loss(leaves):
        means = (weights * values).groupby(leaves).transform("sum")
        means /= weights.groupby(leaves).transform("sum")
        return weights @ (values - means) ** 2

    size = sum(getattr(split, "penalty", 1) for _, split in model.trees[0].splits())
    share = loss(learner.apply(rows)) / loss(np.zeros(N_ROWS))
    assert learner.objective_ == pytest.approx(share + learner.cp_ * size, rel=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_a_fit_keeps_its_constraints_and_scores_alike_on_every_path(seed, con):
    random = np.random.default_rng(seed)
    name, rows = [*OPTIMAL, *GREEDY][seed % 10], table(random)
    features = ["x", "z", *random.choice(OTHER_FEATURES, 3, replace=False).tolist()]
    options = constraints(random, name, features)
    try:
        learner = fit(random, name, rows, features, options)
    except DuckoptError as error:
        # No split of the root's feature may suit the other constraints.
        if "root_feature" not in str(error):
            raise
        return
    check_splits(learner.model_, options)
    if name in OPTIMAL:
        assert min(np.unique(learner.apply(rows), return_counts=True)[1]) >= options.get(
            "minbucket", 1
        )
    if "monotonic_cst" in options:
        check_monotonic(learner, rows, options["monotonic_cst"]["x"])
    if name in ("Classifier", "Regressor"):
        check_objective(learner, rows, name)
    con.from_df(rows).create("rows")
    on_all_paths(learner, con, "rows")
