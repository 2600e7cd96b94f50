"""The arguments of `fit`: each target and the weight is a column's name or an array."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from duckopt.errors import DuckoptError, unknown
from duckopt.io import frames
from duckopt.io.sources import Source, Types, is_in_memory, open_source
from duckopt.model.schema import find_column


class MultiColumn(NamedTuple):
    """An argument that stands for several columns: a list of names, a frame or a matrix."""

    value: Any


class Argument(NamedTuple):
    """A column of the source that an argument gave. `name` is what users call it."""

    name: str
    column: str
    is_named: bool = True


@dataclass(frozen=True)
class Inputs:
    """A source, with the columns that play each role."""

    source: Source
    roles: Mapping[str, tuple[Argument, ...]]
    has_names: bool = True

    def other_columns(self) -> list[str]:
        """The columns that play no role. One that shares a series' name is not among them."""
        taken = {one.column for arguments in self.roles.values() for one in arguments}
        taken |= self._namesakes().keys()
        return [name for name in self.source.table.columns if name not in taken]

    def mere_namesakes(self) -> list[str]:
        """The columns that have the name of a series among the arguments, but other values."""
        table, own = self.source.table, {one.column for ones in self.roles.values() for one in ones}
        pairs = {n: (table[n], table[s]) for n, s in self._namesakes().items() if n not in own}
        sames = {
            name: column.identical_to(series).all()
            for name, (column, series) in pairs.items()
            if column.type().castable(series.type()) or series.type().castable(column.type())
        }
        found = self.source.fetch(table.aggregate(**sames)).to_pylist()[0] if sames else {}
        return [name for name in pairs if not found.get(name)]

    def _namesakes(self) -> dict[str, str]:
        arguments = [one for ones in self.roles.values() for one in ones if one.is_named]
        columns = self.source.table.columns
        return {a.name: a.column for a in arguments if a.name != a.column and a.name in columns}


def column_named(source: Source, name: str) -> str:
    """The column that a user means by a name."""
    columns = [one for one in source.table.columns if not one.startswith("__duckopt")]
    found = find_column(columns, name)
    if found is None:
        raise unknown("column", name, columns)
    return found


@contextmanager
def open_inputs(
    data: Any, roles: Mapping[str, Any], types: Types | None = None
) -> Iterator[Inputs]:
    """Open the data with the arguments that are not None, by role."""
    given = {role: _spread(role, value) for role, value in roles.items() if value is not None}
    arrays: dict[str, pa.Array] = {}
    for role, parts in given.items():
        for index, (_, value, _) in enumerate(parts):
            if not isinstance(value, str):
                arrays[f"__duckopt_{role}_{index}"] = value
    with open_source(data, arrays, types) as source:
        resolved = {
            role: tuple(
                Argument(*[column_named(source, value)] * 2)  # type: ignore[arg-type]
                if isinstance(value, str)
                else Argument(name, f"__duckopt_{role}_{index}", is_named)
                for index, (name, value, is_named) in enumerate(parts)
            )
            for role, parts in given.items()
        }
        yield Inputs(source, resolved, not is_in_memory(data) or frames.is_frame(data))


def _spread(role: str, value: Any) -> list[tuple[str, Any, bool]]:
    """An argument's columns: what to call each, its name or values, and whether users named it."""
    if not isinstance(value, MultiColumn):
        if isinstance(value, str):
            return [(value, value, True)]
        if frames.is_frame(value) and len(columns := _spread(role, MultiColumn(value))) == 1:
            return columns
        name = getattr(value, "name", None)
        is_named = isinstance(name, str) and bool(name)
        return [(str(name) if is_named else role, frames.to_vector(value, role), is_named)]
    several = [value.value] if isinstance(value.value, str) else value.value
    if isinstance(several, Sequence) and all(isinstance(name, str) for name in several):
        if not several or len(set(several)) < len(several):
            raise DuckoptError(f"{role} must name one or more different columns.")
        return [(name, name, True) for name in several]
    table, is_named = frames.to_arrow(several), frames.is_frame(several)
    return [
        (name if is_named else f"{role}{index}", table.column(index), is_named)
        for index, name in enumerate(table.column_names)
    ]
