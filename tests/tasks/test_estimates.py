"""Standard errors and intervals on simulated groups of rows."""

from dataclasses import replace

import numpy as np
import pytest

from duckopt.io.inputs import open_inputs
from duckopt.metrics.intervals import student_interval, wilson_interval
from duckopt.pushdown.training_data import usable_rows
from duckopt.tasks.estimates import estimate


def estimates(table, is_grouped=True):
    """By `trial`, those of `y` with `unit` as the group."""
    with open_inputs(table, {"y": "y"}) as inputs:
        rows = usable_rows(inputs)
        rows = replace(rows, group=rows.table.unit if is_grouped else None)
        return list(estimate(rows, [rows.table.y], [0.0], rows.table.trial).values())


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_intervals_cover_the_truth_at_any_correlation_within_groups(correlation):
    rng, n_trials, n_groups = np.random.default_rng(0), 600, 40
    unit = np.repeat(np.arange(n_trials * n_groups), rng.integers(2, 12, n_trials * n_groups))
    shared, own = rng.normal(size=n_trials * n_groups)[unit], rng.normal(size=len(unit))
    y = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own
    table = {"trial": unit // n_groups, "unit": unit}
    means = [
        student_interval(one.means[0], one.errors[0], one.size, 0.975)
        for one in estimates(table | {"y": y})
    ]
    shares = [
        wilson_interval(one.means[0], one.errors[0], one.size, one.n_rows, 0.975)
        for one in estimates(table | {"y": (y > 0) * 1.0})
    ]
    for intervals, truth in ((means, 0), (shares, 0.5)):
        assert 0.93 < np.mean([low < truth < high for _, low, high in intervals]) < 0.985


def test_copies_in_one_group_add_nothing_and_rows_with_no_group_are_independent():
    y = np.random.default_rng(0).normal(size=30)
    [plain] = estimates({"trial": [0] * 30, "y": y}, is_grouped=False)
    [copied] = estimates({"trial": [0] * 90, "unit": [*range(30)] * 3, "y": np.tile(y, 3)})
    [ungrouped] = estimates({"trial": [0] * 30, "unit": [1] + [None] * 29, "y": y})
    for other in (copied, ungrouped):
        assert (other.errors[0], other.size) == pytest.approx((plain.errors[0], 30))
