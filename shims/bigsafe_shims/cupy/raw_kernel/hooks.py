"""Guards ``cupy.RawKernel.__call__``, and with it the kernels of a ``RawModule``."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from bigsafe import settings
from bigsafe.patching import Patch, Shim
from bigsafe.range_analysis.launch import is_large
from bigsafe.unparsed_calls import tolerate_unknown_arguments
from bigsafe_shims.dynamo import hide_on_torch_import

_GUARD_NAME = "cupy.RawKernel"
_IMMUTABLE_TYPE_FLAG = 1 << 8
_INTEGER_MATMUL = "_tensordot_core_int"  # CuPy's own kernel, which the matmul guard checks
_WORDS_BEFORE_FLAGS = 21  # in a PyTypeObject
_SEQUENCE_TYPES = tuple, list
_WIDE_INT_TYPES = frozenset({int, np.int64, np.uint64, np.longlong, np.ulonglong, np.uint32})


def declare_shim(cupy: ModuleType) -> Shim:
    build_guard = partial(_build_guard, cupy)
    patch = Patch("cupy:RawKernel.__call__", build_guard, set_attribute=_set_on_immutable)
    return Shim("Calls of RawKernel objects, including those of a RawModule.", [patch])


def _build_guard(cupy: ModuleType, call: Callable[..., Any]) -> Callable[..., Any]:
    ndarray, pointer_type = cupy.ndarray, cupy.cuda.MemoryPointer

    def guard(kernel: Any, grid: Any, block: Any, args: Any, **options: Any) -> Any:
        try:
            max_size = prod(grid + block, start=1.0)  # A float cannot overflow, unlike np.int32.
            for argument in args if isinstance(args, _SEQUENCE_TYPES) else ():
                if isinstance(argument, ndarray):
                    # Unowned memory may have no size.
                    size = argument.data.mem.size or argument.nbytes
                elif type(argument) in _WIDE_INT_TYPES:
                    size = int(argument) >> 1  # An integer matters only above the full limit.
                elif isinstance(argument, pointer_type):
                    size = argument.mem.size
                else:
                    continue
                if size > max_size:
                    max_size = size
        except (TypeError, ValueError):  # CuPy raises its own error for such a call.
            max_size = 0
        if is_large(max_size) and _INTEGER_MATMUL not in kernel.name:
            checker = _import_checker().get_checker(kernel)
            checker.check_launch(grid, block, args, settings.get_settings())
        return call(kernel, grid, block, args, **options)

    dispatch = tolerate_unknown_arguments(_GUARD_NAME, "cupy.RawKernel.call", call, guard)
    hide_on_torch_import(_GUARD_NAME, dispatch)
    return dispatch


@cache
def _import_checker() -> ModuleType:
    """Most processes have no large launch, so this import is deferred."""
    from . import checker

    return checker


def _set_on_immutable(cls: type, name: str, value: object) -> None:
    """A subclass would miss the kernels that exist already, or that CuPy makes or unpickles."""
    offset = _WORDS_BEFORE_FLAGS * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(id(cls) + offset)
    if flags.value != cls.__flags__:
        raise RuntimeError("tp_flags is not at the expected offset in PyTypeObject")
    immutable_bit = flags.value & _IMMUTABLE_TYPE_FLAG
    flags.value ^= immutable_bit
    try:
        setattr(cls, name, value)
    finally:
        flags.value |= immutable_bit
