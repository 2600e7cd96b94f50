"""What to suggest for a misspelt argument of training."""

import difflib
from collections.abc import Iterable

from duckopt.catalog.storage import learner_classes
from duckopt.errors import DuckoptError, unknown
from duckopt.learners.parameters.declaration import declared


def unknown_argument(
    what: str, name: str, known: Iterable[str], family: str | None, task: str | None
) -> DuckoptError:
    """As `unknown`, but it suggests no parameter that the chosen learner would refuse.

    `known` may have dashes for underscores. `family` and `task` are the user's choices, if any.
    """
    classes = list(learner_classes().values())
    chosen = [one for one in classes if one.family == (family or "optimal")] or classes
    chosen = [one for one in chosen if one.task == task] or chosen
    # By parameter, the tasks for which the chosen learner has it.
    tasks: dict[str, set[str]] = {}
    for cls in classes:
        for one in declared(cls):
            tasks.setdefault(one.name.lower(), set()).update([cls.task] * (cls in chosen))
    every_task = {one.task for one in chosen}
    able = {one: tasks.get(one.replace("-", "_").lower(), every_task) for one in known}
    accepted = [one for one in able if able[one]]
    close = difflib.get_close_matches(name, accepted, n=1, cutoff=0.7)
    if close and able[close[0]] != every_task:
        listed = " or ".join(sorted(able[close[0]]))
        return DuckoptError(f"Unknown {what} {name!r}. For {listed}, did you mean {close[0]!r}?")
    return unknown(what, name, accepted)
