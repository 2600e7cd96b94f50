"""Finding the columns that identify rows or groups of rows, and so are no features."""

import re
from typing import NamedTuple

import ibis

from duckopt.errors import DuckoptError
from duckopt.model.limits import MAX_LEVELS
from duckopt.model.schema import NUMBERS, Feature
from duckopt.predict.sql.columns import TableRows
from duckopt.pushdown.hashing import chance
from duckopt.sqlgen.dialects import builtin
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, Rows

_IDENTIFIER_ROWS = 100
_NEARLY_ALL = 0.9
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]", re.DOTALL)
# Distinct values are counted among about this many rows, so that memory stays bounded.
_COUNTED_ROWS = 500_000
# With fewer values, a column such as `region_id` is more likely a category than a list of subjects.
_LEAST_GROUPS = 30


class Cardinality(NamedTuple):
    """What the number of a column's distinct values says of it."""

    n_values: float
    identifies_rows: bool
    identifies_groups: bool


def has_identifier_name(name: str) -> bool:
    """Whether a name is like `id`, `Customer Id` or `patientID`."""
    return bool(_ID_NAME.fullmatch(name.strip()))


def cardinalities(rows: Rows, columns: TableRows) -> dict[str, Cardinality]:
    """By name, for the text columns and the numbers that are named like identifiers."""
    suspects = {
        index: feature
        for index, feature in enumerate(columns.features)
        if feature.type == "text" or (feature.type in NUMBERS and has_identifier_name(feature.name))
    }
    if rows.n_rows < _IDENTIFIER_ROWS or not suspects:
        return {}
    share = min(1.0, _COUNTED_ROWS / rows.n_rows)
    metrics: dict[str, Expression] = {}
    for index in suspects:
        column = columns.column(index)
        if column.type().is_floating():
            # Missing values and spreadsheets turn whole numbers into doubles.
            column = ibis.ifelse(columns.is_missing(index), ibis.null(), column)
            whole = builtin("floor", ("float64",), "float64")(column)
            metrics[f"fractions{index}"] = column.count(where=whole != column)
        is_counted = chance([column], columns.dialect) < double(share)
        counted = column if share == 1 else ibis.ifelse(is_counted, column, ibis.null())
        metrics |= {f"distinct{index}": counted.nunique(), f"present{index}": column.count()}
        metrics[f"counted{index}"] = counted.count()
    counts, results = rows.aggregate(**metrics), {}
    for index, feature in suspects.items():
        distinct, counted = counts[f"distinct{index}"], counts[f"counted{index}"]
        n_values, is_code = distinct / share, not counts.get(f"fractions{index}")
        is_unique = distinct >= counted * (_NEARLY_ALL if feature.type == "text" else 1)
        is_large = n_values >= max(_IDENTIFIER_ROWS, counts[f"present{index}"]) / 2
        # A mostly empty column, such as the id of a referrer, would put most rows in one group.
        repeats = distinct < counted and counts[f"present{index}"] >= _NEARLY_ALL * rows.n_rows
        has_groups = repeats and n_values >= _LEAST_GROUPS and has_identifier_name(feature.name)
        results[feature.name] = Cardinality(
            n_values, is_code and is_unique and is_large, is_code and has_groups
        )
    return results


def too_many_levels(feature: Feature) -> DuckoptError:
    """The error for a categoric feature past the limit."""
    return DuckoptError(
        f"Column {feature.name!r} has more than {MAX_LEVELS:,} levels. "
        "Group them, or name the features to use."
    )
