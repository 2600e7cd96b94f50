"""Two machine instructions that LLVM does not choose by itself."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _add_pair(typing: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add two numbers to the int64 items at a flat index and after it, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(64), 2)
        pair = ir.Constant(vector, ir.Undefined)
        for lane in range(2):
            pair = builder.insert_element(pair, arguments[2 + lane], ir.IntType(32)(lane))
        address = _address(context, builder, array, arguments[0], arguments[1])
        address = builder.bitcast(address, vector.as_pointer())
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)

    return types.void(array, types.int64, types.int64, types.int64), generate


def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading the item at a flat index into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        # For reading, into every level of the cache, as data.
        builder.call(function, [address, word(0), word(3), word(1)])

    return types.void(array, types.int64), generate


add_pair, prefetch = intrinsic(_add_pair), intrinsic(_prefetch)
