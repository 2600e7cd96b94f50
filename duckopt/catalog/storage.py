"""Opening a saved model as the learner that fitted it."""

from pathlib import Path

import duckopt
from duckopt.errors import DuckoptError
from duckopt.files import PathLike
from duckopt.learners.base.learner import Learner
from duckopt.model.limits import MAX_MODEL_BYTES
from duckopt.model.model import Model
from duckopt.model.serial import decode


def learner_classes() -> dict[str, type[Learner]]:
    """Every public learner, by name."""
    names = [name for name, module in duckopt._MODULES.items() if module.startswith("learners.")]
    found = {name: getattr(duckopt, name) for name in names}
    return {
        n: cls for n, cls in found.items() if isinstance(cls, type) and issubclass(cls, Learner)
    }


def from_model(model: Model) -> Learner:
    """The fitted learner that holds a model."""
    cls = learner_classes().get(model.learner)
    try:
        if cls is None:
            raise DuckoptError(f"it has the unknown learner {model.learner!r}.")
        if model.summary.targets.keys() != cls.roles.keys() or not cls.fits_heads(model):
            raise DuckoptError(f"its targets or heads are not those of {model.learner}.")
        fitted = cls(**model.parameters)
        fitted.check_params()
    except DuckoptError as error:
        raise DuckoptError(f"This is not a valid duckopt model: {error}") from None
    return fitted._adopt(model)


def from_json(text: str | bytes) -> Learner:
    """The fitted learner in the text that `to_json` gave."""
    if not isinstance(text, str | bytes):
        raise DuckoptError(f"A model is JSON text, but this is a {type(text).__name__}.")
    return from_model(decode(text))


def read_json(path: PathLike) -> Learner:
    """The fitted learner in a file that `write_json` wrote."""
    try:
        if Path(path).stat().st_size > MAX_MODEL_BYTES:
            raise DuckoptError(f"A model can take at most {MAX_MODEL_BYTES:,} bytes.")
        return from_json(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DuckoptError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DuckoptError(f"Cannot read {path}. {error}") from None
