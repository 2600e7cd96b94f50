"""Choosing and fitting a learner from plain options, as SQL, dbt and the command line do."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base import Learner
from duckopt.learners.parameters import Parameter, declared
from duckopt.learners.storage import learner_classes

if TYPE_CHECKING:
    from duckopt.pushdown.sources import Source

_CLASSES = {
    (cls.family, cls.task): cls for cls in learner_classes().values() if not any(cls.roles.values())
}
LEARNERS = tuple(dict.fromkeys(learner for learner, _ in _CLASSES))
TASKS = tuple(dict.fromkeys(task for _, task in _CLASSES))


def all_parameters() -> dict[str, list[Parameter]]:
    """Each parameter of any learner, with its different declarations."""
    found: dict[str, dict[str, Parameter]] = {}
    for cls in learner_classes().values():
        for one in declared(cls):
            found.setdefault(one.name, {}).setdefault(one.kind.description, one)
    return {name: list(declarations.values()) for name, declarations in found.items()}


def infer_task(source: "Source", target: str) -> str:
    """Classification for text, booleans and two values; regression for other fractions."""
    from duckopt.pushdown.inputs import column_named
    from duckopt.scoring.columns import is_missing

    column = source.table[column_named(source, target)]
    if not column.type().is_numeric():
        return "classification"
    present = source.table.filter(~is_missing(column, source.dialect))
    if len(source.fetch(present.select(column.get_name()).distinct().limit(3))) <= 2:
        return "classification"
    if column.type().is_integer():
        raise DuckoptError(
            f"The target {target!r} holds whole numbers, which could be classes or amounts. "
            "Set task to 'classification' or 'regression'."
        )
    return "regression"


def train(
    source: "Source",
    target: str,
    parameters: Mapping[str, Any],
    *,
    learner: str = "optimal",
    task: str | None = None,
    features: Sequence[str] | None = None,
    sample_weight: Any = None,
) -> Learner:
    """Fit the learner that the options name."""
    if learner not in LEARNERS:
        raise unknown("learner", learner, LEARNERS)
    task = task or infer_task(source, target)
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    chosen = _CLASSES[learner, task](**parameters)
    return chosen.fit(source, target, sample_weight, features=features)
