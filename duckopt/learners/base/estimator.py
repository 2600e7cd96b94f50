"""scikit-learn's estimator protocol, without importing it: that alone can take seconds."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base.docstrings import document
from duckopt.learners.parameters.declaration import check, declared, json_form

Class = TypeVar("Class", bound=type)


@dataclass_transform(kw_only_default=True, eq_default=False)
def learner(cls: Class) -> Class:
    """Turn a class's declared parameters into its keyword arguments, and document them."""
    document(dataclass(kw_only=True, eq=False, repr=False)(cls))
    return cls


class UnknownParameterError(DuckoptError, TypeError):
    """A learner was given a parameter that it does not have."""


@learner
class Estimator:
    """An object with declared parameters."""

    # "classifier" or "regressor", for scikit-learn's tools.
    estimator_type: ClassVar[str | None] = None

    def __new__(cls, *arguments: Any, **parameters: Any) -> Self:
        cls._refuse_unknown(parameters)
        return super().__new__(cls)

    @classmethod
    def _refuse_unknown(cls, parameters: dict[str, Any]) -> None:
        names = [one.name for one in declared(cls)]
        for name in parameters:
            if name not in names:
                raise UnknownParameterError(
                    *unknown(f"parameter of {cls.__name__}:", name, names).args
                )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With `deep`, also those of a parameter that is an estimator."""
        values = {one.name: getattr(self, one.name) for one in declared(self)}
        for name, value in list(values.items()) if deep else ():
            if hasattr(value, "get_params") and not isinstance(value, type):
                values |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return values

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters. They take effect at the next fit."""
        self._refuse_unknown({name.partition("__")[0]: None for name in parameters})
        for name, value in parameters.items():
            owner, _, inner = name.partition("__")
            if inner:
                getattr(self, owner).set_params(**{inner: value})
            else:
                setattr(self, name, value)
        return self

    def with_params(self, **parameters: Any) -> Self:
        """An unfitted copy, with some parameters changed."""
        return type(self)(**self.get_params(deep=False) | parameters)

    def check_params(self) -> None:
        """Raise if a parameter has a value that it cannot take."""
        for one in declared(self):
            value = getattr(self, one.name)
            if value is not None or one.default is not None:
                check(one.name, value, one.kind)

    def stored_params(self) -> dict[str, Any]:
        """The parameters that can change the model, in their JSON form."""
        return {p.name: json_form(getattr(self, p.name)) for p in declared(self) if p.is_stored}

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
