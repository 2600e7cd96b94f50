"""The constraints that every finished tree must meet."""

import numpy as np

from duckopt.fit.settings import Settings
from duckopt.tasks.task import COUNT, WEIGHT, Minimum, Task
from duckopt_udfs.common.layout import Floats, Ints

# Sums of weights that reach a minimum may fall short of it in their last digits.
SLACK = 1 - 1e-9


def leaf_minimums(task: Task, settings: Settings) -> list[Minimum]:
    """What every leaf needs, with a coefficient for each of the task's sums."""

    def on(places: int | Ints, coefficients: float | Floats = 1.0) -> Floats:
        spread = np.zeros(task.offsets[-1])
        spread[places] = coefficients
        return spread

    minimums = [Minimum(on(COUNT), settings.minbucket)] if settings.minbucket > 1 else []
    minimums += [Minimum(on(WEIGHT), settings.min_weight)] if settings.min_weight else []
    minimums += [Minimum(on(task.searched, own), least) for own, least in task.minimums()]
    if task.linear and task.linear.treatment_rows:
        counts = range(task.offsets[2], task.offsets[3])
        minimums += [Minimum(on(count), task.linear.treatment_rows) for count in counts]
    return [Minimum(coefficients, least * SLACK) for coefficients, least in minimums]
