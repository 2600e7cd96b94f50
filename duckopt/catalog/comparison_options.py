"""The options of `compare`, declared once for Python, SQL and the command line."""

from typing import Any

from duckopt.catalog.comparison import HOLDOUT, LEARNERS
from duckopt.catalog.recipe import COLUMNS
from duckopt.learners.base.estimator import learner
from duckopt.learners.parameters.declaration import (
    JOBS,
    PART,
    POSITIVE,
    TEXT,
    one_of,
    parameter,
    whole,
)
from duckopt.model.limits import MAX_OPTIMAL_DEPTH


@learner
class Comparison:
    """In Python, `sample_weight` may also be an array."""

    task: str | None = parameter(None, one_of(*LEARNERS), "What to learn. None: by the target.")
    features: Any = parameter(None, COLUMNS, "The columns to use. None: all the others.")
    sample_weight: str | None = parameter(None, TEXT, "The column of each row's weight.")
    max_depth: int | None = parameter(
        None, whole(0, MAX_OPTIMAL_DEPTH), "The depth limit of the single trees. None: tuned."
    )
    holdout: float = parameter(HOLDOUT, PART, "The share of the rows to score on.")
    time_limit: float | None = parameter(None, POSITIVE, "The most seconds for each learner.")
    random_state: int = parameter(0, whole(0), "The seed of the holdout and of every learner.")
    n_jobs: int | None = parameter(None, JOBS, "Threads. None or -1 uses all cores.")
