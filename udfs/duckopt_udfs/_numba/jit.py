"""The decorators that compile kernels.

Kernels run without the GIL and without reference counts, so they allocate nothing: callers hand
them every buffer. Division by zero follows IEEE 754. Python can call any of them, and under
`NUMBA_DISABLE_JIT=1` they stay Python functions.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
from numba.core import config, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from duckopt_udfs._numba.cache import DiskCache
from duckopt_udfs._numba.references import mark_references

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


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

        # numba only uses a callee's entry point as a key.
        entry_point = object()
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class _Entry(CPUDispatcher):
    def __init__(self, function: Any, **options: Any) -> None:
        super().__init__(function, targetoptions=_OPTIONS | options)
        self._cache = DiskCache(function)


class _Callee(CPUDispatcher):
    def __init__(self, function: Any, *attributes: str, **options: Any) -> None:
        function.llvm_attributes, self._options = attributes, options
        callee = {"no_cpython_wrapper": True, "forceinline": False, "inline": "never"}
        super().__init__(function, {}, _OPTIONS | callee | options, _CalleeCompiler)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._for_python(*arguments, **named)

    @cached_property
    def _for_python(self) -> Any:
        """A twin with a Python wrapper, which a fit never needs and so never compiles."""
        return self.py_func if "inline" in self._options else _Entry(self.py_func, **self._options)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile once, and not again for each constant that a caller passes."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


def _compile(kind: Any, function: Function, *attributes: str, **options: Any) -> Function:
    if config.DISABLE_JIT:
        # As in compiled code, integers wrap and floats overflow in silence.
        return np.errstate(all="ignore")(function)
    return cast(Function, kind(function, *attributes, **options))


def entry(function: Function) -> Function:
    """Compile a kernel that the product calls, and cache it on disk with all of its callees."""
    return _compile(_Entry, function)


def kernel(function: Function) -> Function:
    """Compile a kernel that other kernels call. Its loops stay as they are written."""
    return _compile(_Callee, function, "noinline", "optsize")


def vectorised(function: Function) -> Function:
    """Compile a callee whose loops are worth the much longer time to vectorise and unroll."""
    return _compile(_Callee, function, "noinline")


def reassociated(function: Function) -> Function:
    """Like `vectorised`, and free to add in any fixed order, so that sums vectorise too."""
    return _compile(_Callee, function, "noinline", fastmath={"reassoc", "contract"})


def inline(function: Function) -> Function:
    """Compile a few lines that sit inside another kernel's hot loop."""
    return _compile(_Callee, function, "alwaysinline")


def view(function: Function) -> Function:
    """Paste a function into its callers: without reference counts, none can return a slice."""
    return _compile(_Callee, function, inline="always")
