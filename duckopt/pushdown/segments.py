"""The columns of `by=`, whose values divide rows into segments, such as months."""

from collections.abc import Mapping, Sequence
from typing import Any

import ibis
import pyarrow as pa

from duckopt.errors import DuckoptError, UnsupportedTypeError
from duckopt.io.inputs import column_named
from duckopt.io.sources import Source
from duckopt.sqlgen.dialects import exact_text
from duckopt.sqlgen.types import feature_type, is_missing
from duckopt.tasks.rows import Expression, Target

# The role of the columns among the targets of some rows, which keeps them beside those rows.
BY_ROLE = "by"
MAX_SEGMENTS = 10_000

# A value for each of the columns. With no columns, the one segment is ().
Segment = tuple[Any, ...]


def by_columns(source: Source, table: Expression, by: Any) -> tuple[Target, ...]:
    """The columns that a user named, in a table of the source. NaN counts as NULL."""
    names = [] if by is None else [by] if isinstance(by, str) else by
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise DuckoptError(f"by must be a column's name or a list of them, but is {by!r}.")
    targets = []
    for name in dict.fromkeys(column_named(source, name) for name in names):
        column, kind = table[name], feature_type(table[name].type())
        if kind is None:
            raise UnsupportedTypeError(f"by cannot use {name!r}, which has type {column.type()}.")
        if kind == "text":
            column = exact_text(column.cast("string"), source.dialect)
        elif column.type().is_floating():
            column = is_missing(column, source.dialect).ifelse(ibis.null(column.type()), column)
        targets.append(Target(name, column))
    return tuple(targets)


def named_keys(targets: Sequence[Target]) -> dict[str, Expression]:
    """The columns under names that no other column of a query has."""
    return {f"__duckopt_by{index}": target.column for index, target in enumerate(targets)}


def split_result(result: pa.Table, names: Sequence[str]) -> dict[Segment, pa.Table]:
    """The rows of a grouped query by segment, in rising order with NULL last."""
    if not names:
        return {(): result}
    result = result.sort_by([(name, "ascending") for name in names])
    starts: dict[Segment, int] = {}
    for index, segment in enumerate(zip(*(result[n].to_pylist() for n in names), strict=True)):
        starts.setdefault(segment, index)
    if len(starts) > MAX_SEGMENTS:
        raise DuckoptError(f"by gives over {MAX_SEGMENTS:,} segments. Round or band its columns.")
    ends = [*starts.values(), len(result)][1:]
    return {key: result[start:end] for (key, start), end in zip(starts.items(), ends, strict=True)}


def stacked(targets: Sequence[Target], tables: Mapping[Segment, pa.Table]) -> pa.Table:
    """A table per segment as one, with the segment's values first."""
    table = pa.concat_tables(tables.values())
    for index, target in enumerate(targets):
        if target.name.lower() in map(str.lower, table.column_names[index:]):
            raise DuckoptError(f"by cannot use {target.name!r}: the result has such a column.")
        values = [segment[index] for segment, own in tables.items() for _ in range(len(own))]
        column = pa.array(values, target.column.type().to_pyarrow())
        table = table.add_column(index, target.name, column)
    return table
