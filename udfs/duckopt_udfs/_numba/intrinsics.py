"""Two machine instructions that LLVM does not choose by itself."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, type_callable


def add_pair(array: Any, index: Any, first: Any, second: Any) -> None:
    """Add two numbers to the int64 items at a flat index and after it, as one vector."""
    array.flat[index] += first
    array.flat[index + 1] += second


def prefetch(array: Any, index: Any) -> None:
    """Start loading the item at a flat index into the cache."""


type_callable(add_pair)(lambda context: lambda array, index, first, second: types.void)
type_callable(prefetch)(lambda context: lambda array, index: types.void)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(array.data, [index])


@lower_builtin(add_pair, types.Array, types.Integer, types.int64, types.int64)
def _add_pair(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    vector = ir.VectorType(ir.IntType(64), 2)
    pair = ir.Constant(vector, ir.Undefined)
    for lane in range(2):
        pair = builder.insert_element(pair, arguments[2 + lane], ir.IntType(32)(lane))
    address = builder.bitcast(_address(context, builder, signature, arguments), vector.as_pointer())
    builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)


@lower_builtin(prefetch, types.Array, types.Integer)
def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
    # For reading, into every level of the cache, as data.
    builder.call(function, [address, word(0), word(3), word(1)])
