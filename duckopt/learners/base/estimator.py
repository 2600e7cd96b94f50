"""scikit-learn's estimator protocol, without importing it: that alone can take seconds."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base.docstrings import document
from duckopt.learners.parameters.declaration import check, declared, is_whole, json_form

Class = TypeVar("Class", bound=type)


@dataclass_transform(kw_only_default=True, eq_default=False)
def learner(cls: Class) -> Class:
    """Turn a class's declared parameters into its keyword arguments, and document them."""
    document(dataclass(kw_only=True, eq=False, repr=False)(cls))
    return accepting_x(cls)


def accepting_x(cls: Class) -> Class:
    """Let the public methods take their `data` by scikit-learn's name for it, `X`."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **named: Any) -> Any:
            return method(self, *([named.pop("X")] if "X" in named else []), *arguments, **named)

        return call

    for name, method in list(vars(cls).items()):
        is_public = inspect.isfunction(method) and not name.startswith("_")
        if is_public and method.__code__.co_varnames[1:2] == ("data",):
            setattr(cls, name, wrap(method))
    return cls


class UnknownParameterError(DuckoptError, TypeError):
    """A learner was given a parameter that it does not have."""


@learner
class Estimator:
    """An object with declared parameters."""

    # "classifier" or "regressor", for scikit-learn's tools.
    estimator_type: ClassVar[str | None] = None

    def __new__(cls, *arguments: Any, **parameters: Any) -> Self:
        _refuse_unknown(cls, parameters)
        return super().__new__(cls)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With `deep`, also those of a parameter that is an estimator."""
        values = {name: getattr(self, name) for name in _argument_names(type(self))}
        for name, value in list(values.items()) if deep else ():
            if hasattr(value, "get_params") and not isinstance(value, type):
                values |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return values

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters. They take effect at the next fit."""
        _refuse_unknown(type(self), [name.partition("__")[0] for name in parameters])
        for name, value in parameters.items():
            owner, _, inner = name.partition("__")
            if inner:
                getattr(self, owner).set_params(**{inner: value})
            else:
                setattr(self, name, value)
        return self

    def with_params(self, **parameters: Any) -> Self:
        """An unfitted copy, with some parameters changed."""
        _refuse_unknown(type(self), parameters)
        copied = type(self)(**self.get_params(deep=False))
        own = {one.name: getattr(self, one.name) for one in declared(self)}
        return copied.set_params(**own | parameters)

    def check_params(self) -> None:
        """Raise if a parameter has a value that it cannot take."""
        for one in declared(self):
            value = getattr(self, one.name)
            if value is not None or one.default is not None:
                check(one.name, value, one.kind)

    def stored_params(self) -> dict[str, Any]:
        """The parameters that can change the model, in their JSON form."""
        names = [one.name for one in declared(self) if one.is_stored]
        return {
            n: self._seed if n == "random_state" else json_form(getattr(self, n)) for n in names
        }

    @property
    def _seed(self) -> int:
        """`random_state` as a number. A generator is left as it is, so that fits repeat."""
        state = getattr(self, "random_state", None)
        if state is None or is_whole(state):
            return int(state or 0)
        return int.from_bytes(copy.deepcopy(state).bytes(3))

    def __sklearn_clone__(self) -> Self:
        """scikit-learn would clone a `warm_start` learner too, which forgets its model."""
        from sklearn.base import clone

        parameters = self.get_params(deep=False).items()
        cloned = type(self)(
            **{n: v if n == "warm_start" else clone(v, safe=False) for n, v in parameters}
        )
        vars(cloned).update({name: v for name, v in vars(self).items() if name == "_requests"})
        return cloned

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        return Tags(
            estimator_type=self.estimator_type,
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags() if self.estimator_type == "classifier" else None,
            regressor_tags=RegressorTags() if self.estimator_type == "regressor" else None,
            input_tags=InputTags(allow_nan=True, string=True),
        )

    def __repr__(self) -> str:
        values = [(one, repr(getattr(self, one.name))) for one in declared(self)]
        changed = [f"{one.name}={text}" for one, text in values if text != repr(one.default)]
        return f"{type(self).__name__}({', '.join(changed)})"


def _argument_names(cls: type) -> list[str]:
    """What a class's constructor takes. A user's subclass may have one of its own."""
    arguments = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    names = [one.name for one in arguments if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    passes_on = any(one.kind is one.VAR_KEYWORD for one in arguments)
    return list(dict.fromkeys(names + [one.name for one in declared(cls) if passes_on]))


def _refuse_unknown(cls: type, given: Iterable[str]) -> None:
    known = dict.fromkeys([*(one.name for one in declared(cls)), *_argument_names(cls)])
    for name in given:
        if name not in known:
            raise UnknownParameterError(*unknown(f"parameter of {cls.__name__}:", name, known).args)
