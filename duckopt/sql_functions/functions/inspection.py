"""`duckopt_rules` and `duckopt_importance`."""

import pyarrow as pa

from duckopt.learners.base.learner import Learner
from duckopt.sql_functions.table_function import of_model


def _importance(fitted: Learner) -> pa.Table:
    names = [feature.name for feature in fitted.model_.features]
    table = pa.table({"feature": names, "importance": fitted.feature_importances_})
    return table.sort_by([("importance", "descending")])


FUNCTIONS = [
    of_model("duckopt_rules", lambda fitted: fitted.rules()),
    of_model("duckopt_importance", _importance),
]
