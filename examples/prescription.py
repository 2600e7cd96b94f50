"""A therapy for each group of colon cancer patients, from a randomised trial."""

from pathlib import Path

import duckopt

patients = Path(__file__).with_name("colon.csv")
features = ["sex", "age", "obstruction", "nodes", "grade", "extent"]

tree = duckopt.OptimalTreePrescriptionMaximizer(max_depth=2, cp=0.01, treatment_minbucket=30)
tree.fit(patients, "treatment", "lived_5_years", features=features)
print(tree)
print(tree.rules().to_pandas().to_string())
