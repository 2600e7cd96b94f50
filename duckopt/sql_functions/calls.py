"""One use of a table function: its arguments, and a way into the database that it came from."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import duckdb

from duckopt.errors import DuckoptError
from duckopt.learners.parameters.declaration import Form, Parameter
from duckopt.model.schema import Feature
from duckopt.sqlgen.quoting import string

# DuckDB tells a UDF nothing of its caller, so each connection's macros carry a key to this.
_CONNECTIONS: WeakValueDictionary[str, duckdb.DuckDBPyConnection] = WeakValueDictionary()


class Call(NamedTuple):
    """It travels through SQL as JSON, so nothing is kept between binding and running."""

    function: str
    connection: str
    search_path: str
    # Those that are NULL are left out.
    arguments: dict[str, Any]
    # A model's features by name, for reading a CSV file.
    types: Mapping[str, Feature] | None = None

    @contextmanager
    def cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """A snapshot of what is committed. It has none of the caller's TEMP tables or CTEs."""
        connection = _CONNECTIONS.get(self.connection)
        if connection is None:
            raise DuckoptError("The connection that duckopt was registered on no longer exists.")
        with connection.cursor() as cursor:
            cursor.execute(
                "SET enable_progress_bar = false; SET python_enable_replacements = false; "
                f"SET search_path = {string(self.search_path)}; BEGIN"
            ).fetchall()
            yield cursor

    def text(self, name: str) -> str:
        """An argument that must be text."""
        value = self.arguments.get(name)
        if not isinstance(value, str) or not value:
            shown = "NULL" if value is None else repr(value)
            raise DuckoptError(f"The {name} of {self.function} must be text, but is {shown}.")
        return value

    def options(self, forms: Mapping[str, Form]) -> dict[str, Any]:
        """Those of some named arguments that were given, as Python takes them."""
        given = [name for name in forms if name in self.arguments]
        return {name: _decode(name, self.arguments[name], forms[name]) for name in given}


def key_for(connection: duckdb.DuckDBPyConnection) -> str:
    """A key by which calls find a connection for as long as it lives."""
    key = uuid.uuid4().hex
    _CONNECTIONS[key] = connection
    return key


def forms_of(parameters: Mapping[str, list[Parameter]]) -> dict[str, Form]:
    """The form of each parameter. One that learners declare in several forms is JSON."""
    forms = {name: {one.kind.form for one in ones} for name, ones in parameters.items()}
    return {name: own.pop() if len(own) == 1 else "json" for name, own in forms.items()}


def _decode(name: str, value: Any, form: Form) -> Any:
    """SQL's own lists, structs and maps arrive decoded. Text may hold JSON too.

    NULL leaves a parameter at its default, so Python's None is written 'null'.
    """
    if value == "null":
        return None
    if form == "text" or not isinstance(value, str):
        return value
    is_structure = value.lstrip().startswith(("{", "["))
    if form == "json" and not is_structure:
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        if is_structure:
            raise DuckoptError(f"{name} is not valid JSON: {error}.") from None
        return value
