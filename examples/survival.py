"""Groups of colon cancer patients by their survival after surgery."""

from pathlib import Path

import duckopt

patients = Path(__file__).with_name("colon.csv")
features = ["treatment", "sex", "age", "obstruction", "nodes", "grade", "extent"]

tree = duckopt.OptimalTreeSurvivalLearner(horizons=[365, 1826])
tree.fit(patients, "died", "days", features=features)
print(tree)
print(tree.rules().to_pandas().to_string())
print(f"Harrell's C on the training rows: {tree.score(patients):.3f}")
