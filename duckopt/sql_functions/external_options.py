"""The parameters that reach outside a fit: an earlier model, and a folder for checkpoints.

SQL may touch only what its connection may, and each group has its own of both.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.sql_functions.calls import Call
from duckopt.sql_functions.models import Values, learners_in, read_models

_EARLIER, _FOLDER = "warm_start", "checkpoint_dir"


def with_earlier_models(call: Call, group_by: Sequence[str]) -> tuple[Call, Callable[[str], str]]:
    """The call with the models that `warm_start` names in its place, and their `Models.guard`."""
    if call.arguments.get(_EARLIER, "null") == "null":
        return call, lambda query: query
    models = read_models(call, _EARLIER)
    names = [key.name for key in models.keys]
    if names and [name.lower() for name in names] != [name.lower() for name in group_by]:
        raise DuckoptError(
            f"The models in {_EARLIER} are grouped by {', '.join(names)}, and this fit is not."
        )
    pairs = list(zip(models.values, models.texts, strict=True))
    return call._replace(arguments=call.arguments | {_EARLIER: pairs}), models.guard


def take_outside_options(call: Call, options: dict[str, Any]) -> Callable[[Values], dict[str, Any]]:
    """Remove these parameters from `options`, and return what gives them for a group."""
    grid = options.get("grid")
    for name in (_EARLIER, _FOLDER):
        if isinstance(grid, dict) and name in grid:
            raise DuckoptError(f"{name} cannot be in the grid.")
    pairs, folder = options.pop(_EARLIER, None) or [], options.pop(_FOLDER, None)
    fits = learners_in(tuple(text for _, text in pairs))
    earlier = {tuple(values): one for (values, _), one in zip(pairs, fits, strict=True)}
    if folder is not None:
        folder = call.text(_FOLDER)
        with call.cursor() as cursor:
            [(is_open,)] = cursor.sql("SELECT current_setting('enable_external_access')").fetchall()
        if not is_open:
            raise DuckoptError(f"{_FOLDER} writes files, and enable_external_access is false.")

    def for_group(values: Values) -> dict[str, Any]:
        found: dict[str, Any] = {_EARLIER: earlier.get(values, earlier.get(()))} if earlier else {}
        if folder is not None:
            digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
            found[_FOLDER] = os.path.join(folder, digest) if values else folder
        return found

    return for_group
