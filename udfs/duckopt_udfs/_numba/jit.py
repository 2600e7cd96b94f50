"""The decorators that compile kernels, and the disk cache behind them.

Kernels run without the GIL and without reference counts, so they allocate nothing: callers hand
them every buffer. Division by zero follows IEEE 754.
"""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba.core import types
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from duckopt_udfs._numba.references import mark_references

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


class _DigestCache(FunctionCache):
    """Keys code by all kernel sources. numba alone misses a change to a callee in another file."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return (str(sig), codegen.magic_tuple(), _DIGEST)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        result = None
        # numba would first import all that it can compile, which takes longer than a small fit.
        with self._guard_against_spurious_io_errors():
            result = self._load_overload(sig, target_context)
        if result is None:
            _announce_compiling()
        return result


@cache
def _announce_compiling() -> None:
    print("duckopt: compiling its kernels. This happens once per installation.", file=sys.stderr)


class _CalleeLibrary(JITCodeLibrary):
    """Holds a callee's code as it was written. Its entry point optimises and compiles it, once.

    numba would do both for every callee, and again in each of its callers.
    """

    attributes: tuple[str, ...] = ()

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and "duckopt_udfs" in function.name:
                mark_references(function, self.codegen.target_data)
                for attribute in self.attributes:
                    function.attributes.add(attribute)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CalleeCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _CalleeLibrary(context.codegen(), function.__qualname__)
        self.state.library.attributes = function.llvm_attributes
        result = super().compile_extra(function)

        def entry_point(*arguments: Any) -> None:
            raise TypeError(f"Only kernels can call {function.__name__}.")

        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class _Callee(CPUDispatcher):
    def __init__(self, function: Any, *attributes: str, inline: str = "never", **more: Any) -> None:
        function.llvm_attributes = attributes
        options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": False, "inline": inline}
        super().__init__(function, targetoptions=options | more, pipeline_class=_CalleeCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile once, and not again for each constant that a caller passes."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


def entry(function: Function) -> Function:
    """Compile a kernel that Python calls, and cache it on disk with all of its callees."""
    dispatcher = CPUDispatcher(function, targetoptions=dict(_OPTIONS))
    dispatcher._cache = _DigestCache(function)
    return cast(Function, dispatcher)


def kernel(function: Function) -> Function:
    """Compile a kernel that only other kernels may call. Its loops stay as they are written."""
    return cast(Function, _Callee(function, "noinline", "optsize"))


def vectorised(function: Function) -> Function:
    """Compile a callee whose loops are worth the much longer time to vectorise and unroll."""
    return cast(Function, _Callee(function, "noinline"))


def reassociated(function: Function) -> Function:
    """Like `vectorised`, and free to add in any fixed order, so that sums vectorise too."""
    return cast(Function, _Callee(function, "noinline", fastmath={"reassoc", "contract"}))


def inline(function: Function) -> Function:
    """Compile a few lines that sit inside another kernel's hot loop."""
    return cast(Function, _Callee(function, "alwaysinline"))


def view(function: Function) -> Function:
    """Paste a function into its callers: without reference counts, none can return a slice."""
    return cast(Function, _Callee(function, inline="always"))
