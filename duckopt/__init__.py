"""Optimal decision trees, trained and scored inside the database."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from duckopt.learners import LEARNERS

if TYPE_CHECKING:
    from duckopt.catalog.comparison import compare as compare
    from duckopt.catalog.resume import resume_from_checkpoint as resume_from_checkpoint
    from duckopt.catalog.storage import from_json as from_json
    from duckopt.catalog.storage import read_json as read_json
    from duckopt.errors import DuckoptError as DuckoptError
    from duckopt.io.csv.options import CsvFile as CsvFile
    from duckopt.learners.adaboost import AdaBoostClassifier as AdaBoostClassifier
    from duckopt.learners.boosting import GradientBoostingClassifier as GradientBoostingClassifier
    from duckopt.learners.boosting import GradientBoostingRegressor as GradientBoostingRegressor
    from duckopt.learners.cart import DecisionTreeClassifier as DecisionTreeClassifier
    from duckopt.learners.cart import DecisionTreeRegressor as DecisionTreeRegressor
    from duckopt.learners.feature_sets import All as All
    from duckopt.learners.feature_sets import Between as Between
    from duckopt.learners.feature_sets import Not as Not
    from duckopt.learners.forest import RandomForestClassifier as RandomForestClassifier
    from duckopt.learners.forest import RandomForestRegressor as RandomForestRegressor
    from duckopt.learners.grid import GridSearch as GridSearch
    from duckopt.learners.optimal_classifier import OptimalTreeClassifier as OptimalTreeClassifier
    from duckopt.learners.optimal_multi import (
        OptimalTreeMultiClassifier as OptimalTreeMultiClassifier,
    )
    from duckopt.learners.optimal_multi import (
        OptimalTreeMultiRegressor as OptimalTreeMultiRegressor,
    )
    from duckopt.learners.optimal_policy import (
        OptimalTreePolicyMaximizer as OptimalTreePolicyMaximizer,
    )
    from duckopt.learners.optimal_policy import (
        OptimalTreePolicyMinimizer as OptimalTreePolicyMinimizer,
    )
    from duckopt.learners.optimal_prescription import (
        OptimalTreePrescriptionMaximizer as OptimalTreePrescriptionMaximizer,
    )
    from duckopt.learners.optimal_prescription import (
        OptimalTreePrescriptionMinimizer as OptimalTreePrescriptionMinimizer,
    )
    from duckopt.learners.optimal_regressor import OptimalTreeRegressor as OptimalTreeRegressor
    from duckopt.learners.optimal_survival import (
        OptimalTreeSurvivalLearner as OptimalTreeSurvivalLearner,
    )
    from duckopt.learners.rewards import RewardEstimator as RewardEstimator
    from duckopt.sql_functions.connection import connect as connect
    from duckopt.sql_functions.connection import register as register

__version__ = "0.1.0"

# Each public name's module, imported on first use so that `import duckopt` is instant.
_MODULES = LEARNERS | {
    "DuckoptError": "duckopt.errors",
    "All": "duckopt.learners.feature_sets",
    "Between": "duckopt.learners.feature_sets",
    "Not": "duckopt.learners.feature_sets",
    "RewardEstimator": "duckopt.learners.rewards",
    "compare": "duckopt.catalog.comparison",
    "GridSearch": "duckopt.learners.grid",
    "resume_from_checkpoint": "duckopt.catalog.resume",
    "CsvFile": "duckopt.io.csv.options",
    "connect": "duckopt.sql_functions.connection",
    "register": "duckopt.sql_functions.connection",
    "from_json": "duckopt.catalog.storage",
    "read_json": "duckopt.catalog.storage",
}


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'duckopt' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
