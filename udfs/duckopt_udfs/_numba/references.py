"""Passing NamedTuples to kernels by address.

numba passes a tuple as one argument per scalar, and an array is eight scalars. The search's tuples
hold dozens of arrays, so passing them by value took most of the time to compile it. A reference
has the fields of its tuple, and its nested NamedTuples are references too.
"""

from typing import Any, TypeVar

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

Fields = TypeVar("Fields", bound=tuple[Any, ...] | None)


class _Reference(types.Type):
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"reference({target})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"{self.target.instance_class.__name__}{self.target._code}", ()


@register_model(_Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: _Reference) -> None:
        pointer = manager.lookup(reference.target).get_value_type().as_pointer()
        super().__init__(manager, reference, pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        if name not in reference.target.fields:
            return None
        field = reference.target[reference.target.fields.index(name)]
        return _Reference(field) if isinstance(field, types.BaseNamedTuple) else field


@lower_getattr_generic(_Reference)
def _read_field(context: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    index = reference.target.fields.index(name)
    field = cgutils.gep_inbounds(builder, pointer, 0, index)
    is_nested = isinstance(reference.target[index], types.BaseNamedTuple)
    return field if is_nested else builder.load(field)


def by_reference(fields: Fields) -> Fields:
    """In a kernel, a reference to the tuple, valid until that kernel returns. None stays None."""
    return fields


@type_callable(by_reference)
def _type_reference(context: Any) -> Any:
    return lambda fields: fields if fields == types.none else _Reference(fields)


@lower_builtin(by_reference, types.Any)
def _take_reference(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    is_none = signature.args[0] == types.none
    return arguments[0] if is_none else cgutils.alloca_once_value(builder, arguments[0])


def mark_references(function: ir.Function, data_layout: Any) -> None:
    """Tell LLVM that a function's references are constant, so that loops read each field once."""
    # The first two arguments are where numba returns a value or an exception.
    for argument in function.args[2:]:
        pointee = getattr(argument.type, "pointee", None)
        if isinstance(pointee, ir.LiteralStructType):
            argument.add_attribute("noalias")
            argument.attributes.dereferenceable = pointee.get_abi_size(data_layout)
