"""Reading a model's file."""

from pathlib import Path

from duckopt.errors import DuckoptError
from duckopt.files import PathLike
from duckopt.model.limits import MAX_MODEL_BYTES
from duckopt.model.model import Model
from duckopt.model.serial import decode


def read_model(path: PathLike) -> Model:
    """The model in a JSON file."""
    try:
        if Path(path).stat().st_size > MAX_MODEL_BYTES:
            raise DuckoptError(f"A model can take at most {MAX_MODEL_BYTES:,} bytes.")
        return decode(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DuckoptError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DuckoptError(f"Cannot read {path}. {error}") from None
