"""What a type checker tells a user. mypy fails here if one of the ignored errors goes unseen."""

from typing import Any, assert_type

from numpy.typing import NDArray

import duckopt

duckopt.OptimalTreeClasifier()  # type: ignore[attr-defined]
duckopt.OptimalTreeClassifier(max_dept=3)  # type: ignore[call-arg]
duckopt.read_json("model.json").predict_proba([[0]])

tree = duckopt.OptimalTreeClassifier(max_depth=3).fit("rows.csv", "y")
assert_type(tree.predict("rows.csv"), NDArray[Any])
assert_type(tree.predict_proba("rows.csv"), NDArray[Any])
assert_type(tree.score("rows.csv"), float)
