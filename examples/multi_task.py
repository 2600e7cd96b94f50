"""One tree for a penguin's species and sex, and one for its weight and flipper length."""

from pathlib import Path

import duckopt

penguins = Path(__file__).with_name("penguins.csv")

kinds = duckopt.OptimalTreeMultiClassifier(max_depth=3).fit(penguins, ["species", "sex"])
print(kinds)

sizes = duckopt.OptimalTreeMultiRegressor(max_depth=2, task_weights={"body_mass_g": 2})
print(sizes.fit(penguins, ["body_mass_g", "flipper_length_mm"]))
