"""Save a model of each learner, with its scores and pickle. Never rewrite old ones."""

import json
import pickle
from pathlib import Path

import duckdb

import duckopt
from duckopt.model.serial import FORMAT_VERSION

HERE = Path(__file__).parent
FOLDER = HERE / f"v{FORMAT_VERSION}"
PENGUINS = duckdb.read_csv(str(HERE.parent.parent / "examples" / "penguins.csv")).to_arrow_table()
ROWS = duckdb.sql("""
    SELECT *, sex = 'male' AS died, year - 2006 AS years, coalesce(bill_length_mm, 44) - 42 AS long
    FROM PENGUINS
""")
FEATURES = ["island", "bill_length_mm", "flipper_length_mm"]
SMALL = {"max_depth": 2, "cp": 0.01, "ls_num_tree_restarts": 1}
FEW = {"max_depth": 2, "n_estimators": 2}
AMOUNTS = ["body_mass_g", "bill_depth_mm"]
PLANES = SMALL | {"hyperplane_config": {"sparsity": 2}}
LINEAR = SMALL | {"regression_features": ["bill_length_mm"]}

FITS = {
    "classifier": (duckopt.OptimalTreeClassifier(**SMALL), "species"),
    "special_codes": (duckopt.OptimalTreeClassifier(**SMALL, special_codes={2: [190]}), "sex"),
    "hyperplanes": (duckopt.OptimalTreeClassifier(**PLANES), "species"),
    "lda": (duckopt.OptimalTreeClassifier(**LINEAR), "species"),
    "regressor": (duckopt.OptimalTreeRegressor(**SMALL), "body_mass_g"),
    "lasso": (duckopt.OptimalTreeRegressor(**LINEAR), "body_mass_g"),
    "multi_classifier": (duckopt.OptimalTreeMultiClassifier(**SMALL), ["species", "sex"]),
    "multi_regressor": (duckopt.OptimalTreeMultiRegressor(**SMALL), AMOUNTS),
    "survival": (duckopt.OptimalTreeSurvivalLearner(**SMALL), "died", "years"),
    "prescription_min": (duckopt.OptimalTreePrescriptionMinimizer(**SMALL), "sex", "body_mass_g"),
    "prescription_max": (duckopt.OptimalTreePrescriptionMaximizer(**SMALL), "year", "body_mass_g"),
    "policy_min": (duckopt.OptimalTreePolicyMinimizer(**SMALL), ["years", "long"]),
    "policy_max": (duckopt.OptimalTreePolicyMaximizer(**SMALL), ["years", "long"]),
    "cart_classifier": (duckopt.DecisionTreeClassifier(max_depth=2, max_surrogates=1), "species"),
    "cart_regressor": (duckopt.DecisionTreeRegressor(max_depth=2), "body_mass_g"),
    "forest_classifier": (duckopt.RandomForestClassifier(**FEW), "species"),
    "forest_regressor": (duckopt.RandomForestRegressor(**FEW), "body_mass_g"),
    "boosting_classifier": (duckopt.GradientBoostingClassifier(**FEW), "sex"),
    "boosting_regressor": (duckopt.GradientBoostingRegressor(**FEW, loss="poisson"), "body_mass_g"),
    "adaboost": (duckopt.AdaBoostClassifier(**FEW), "species"),
}


def save(learner, path):
    path.write_text(json.dumps(json.loads(learner.to_json())) + "\n")
    scored = learner.predict_table(PENGUINS[::43]).drop_columns(PENGUINS.column_names)
    path.with_suffix(".scores").write_text(json.dumps(scored.to_pydict()) + "\n")
    path.with_suffix(".pickle").write_bytes(pickle.dumps(duckopt.read_json(path)))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (learner, *targets) in FITS.items():
        path = FOLDER / f"{name}.json"
        if not path.exists():
            save(learner.fit(ROWS, *targets, features=FEATURES), path)
    if not (path := HERE / "v2" / "graded.json").exists():
        path.parent.mkdir(exist_ok=True)
        graded = duckopt.OptimalTreeClassifier(**SMALL).fit(ROWS, "sex", features=FEATURES)
        save(graded.set_grades(2), path)
    if not (path := FOLDER / "others.pickle").exists():
        chosen = [duckopt.Between("island", "bill_length_mm"), duckopt.Not(duckopt.All())]
        tree = duckopt.OptimalTreeClassifier(**SMALL, split_features=chosen)
        grid = duckopt.GridSearch(tree, minbucket=[5, 50]).fit(ROWS, "species", features=FEATURES)
        rewards = duckopt.RewardEstimator(outcome_estimator=duckopt.DecisionTreeRegressor())
        path.write_bytes(pickle.dumps({"grid": grid, "rewards": rewards}))
