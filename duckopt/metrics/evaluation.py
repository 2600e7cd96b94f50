"""The table of `evaluate`, for all rows or by segment."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from operator import and_

import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Metrics
from duckopt.pushdown.segments import BY_ROLE, MAX_SEGMENTS, named_keys, split_result, stacked
from duckopt.tasks.rows import Rows

# Survival and treatment metrics take their own queries for each segment.
_MAX_QUERIED_SEGMENTS = 200


def evaluation(rows: Rows, measure: Callable[[Rows], AbstractContextManager[Metrics]]) -> pa.Table:
    """`metric` and `value`, after the columns that divide the rows into segments."""
    by = rows.targets.get(BY_ROLE, ())
    keys = named_keys(by)
    whole = replace(rows, targets={k: v for k, v in rows.targets.items() if k != BY_ROLE})
    if not by:
        with measure(whole) as metrics:
            return _table({"n_rows": metrics.unscored.n_rows, **metrics.report()})
    named = [key.name(name) for name, key in keys.items()]
    counted = rows.table.aggregate(by=named, n=rows.table.count()).limit(MAX_SEGMENTS + 1)
    segments = split_result(rows.fetch(counted), list(keys))
    counts = {segment: own["n"][0].as_py() for segment, own in segments.items()}
    if "y" in rows.targets:
        with measure(rows) as metrics:
            reports = {segment: metrics.segment_report(segment) for segment in counts}
    elif len(counts) > _MAX_QUERIED_SEGMENTS:
        raise DuckoptError(
            f"by gives {len(counts):,} segments, but this task takes {_MAX_QUERIED_SEGMENTS}."
        )
    else:
        reports = {}
        for segment in counts:
            tests = (
                key.isnull() if value is None else key == value
                for key, value in zip(keys.values(), segment, strict=True)
            )
            with measure(whole.where(reduce(and_, tests))) as metrics:
                reports[segment] = metrics.report()
    return stacked(by, {one: _table({"n_rows": counts[one], **reports[one]}) for one in counts})


def _table(metrics: dict[str, float]) -> pa.Table:
    values = pa.array(map(float, metrics.values()), pa.float64(), from_pandas=True)
    return pa.table({"metric": list(metrics), "value": values})
