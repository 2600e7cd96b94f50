"""Opening a saved model as the learner that fitted it."""

from importlib import import_module
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.files import PathLike
from duckopt.learners import LEARNERS
from duckopt.learners.base.learner import Learner
from duckopt.model.model import Model
from duckopt.model.serial import decode
from duckopt.model.storage import read_model


def learner_classes() -> dict[str, type[Learner]]:
    """Every public learner, by name."""
    return {name: getattr(import_module(module), name) for name, module in LEARNERS.items()}


def from_model(model: Model) -> Learner:
    """The fitted learner that holds a model."""
    cls = learner_classes().get(model.learner)
    try:
        if cls is None:
            raise DuckoptError(f"it has the unknown learner {model.learner!r}.")
        targets = model.summary.targets
        has_heads = {type(head) for head in model.heads} == {cls.head_type}
        if not targets.keys() >= cls.roles.keys() or not all(targets.values()) or not has_heads:
            raise DuckoptError(f"its targets or heads are not those of {model.learner}.")
        fitted = cls(**model.parameters)
        fitted.check_params()
    except DuckoptError as error:
        raise DuckoptError(f"This is not a valid duckopt model: {error}") from None
    return fitted._adopt(model)


def from_json(text: str | bytes) -> Any:
    """The fitted learner in the text that `to_json` gave."""
    if not isinstance(text, str | bytes):
        raise DuckoptError(f"A model is JSON text, but this is a {type(text).__name__}.")
    return from_model(decode(text))


def read_json(path: PathLike) -> Any:
    """The fitted learner in a file that `write_json` wrote."""
    return from_model(read_model(path))
