"""Who should get the strongest therapy, if only 40% of patients can."""

from pathlib import Path

import duckopt

patients = Path(__file__).with_name("colon.csv")
features = ["sex", "age", "obstruction", "nodes", "grade", "extent"]

policy = duckopt.OptimalTreePolicyMaximizer(
    max_depth=2, cp=0.01, minbucket=50, max_treatment_share={"Lev+5FU": 0.4}, estimation_share=0.3
)
policy.fit(patients, "lived_5_years", treatments="treatment", features=features)
print(policy)
print(policy.treatment_ranking().to_pandas().to_string())
