"""CuPy concatenates many small arrays in one kernel, whose byte strides are 32-bit."""

from collections.abc import Callable, Iterable
from typing import Any

import cupy

from bigsafe import settings
from bigsafe.planning.calls import Operand, get_element_strides
from bigsafe.settings import INT32_MAX

from .describe import Array, Original, check_call, describe_call

# Up to this array count, or from this mean size on, CuPy copies each array separately.
_SEPARATE_COPY_COUNT, _SEPARATE_COPY_BYTES = 8, 2**21
_SEQUENCE_TYPES = list, tuple
_ALIASES = "append", "array", "asarray", "hstack", "stack", "vstack"


def check_concatenate(original: Original, arrays: Any, *args: Any, **kwargs: Any) -> Array:
    if type(arrays) not in _SEQUENCE_TYPES and isinstance(arrays, Iterable):
        arrays = list(arrays)
    if type(arrays) not in _SEQUENCE_TYPES or len(arrays) <= _SEPARATE_COPY_COUNT:
        return original(arrays, *args, **kwargs)
    return _check_strides(lambda inputs: original(inputs, *args, **kwargs), arrays)


def check_array(original: Original, obj: Any, *args: Any, **kwargs: Any) -> Array:
    """`cupy.array` concatenates nested lists of arrays."""
    first = obj
    while type(first) in _SEQUENCE_TYPES and first:
        first = first[0]
    if first is obj or not isinstance(first, cupy.ndarray):
        return original(obj, *args, **kwargs)
    return _check_strides(lambda inputs: original(inputs, *args, **kwargs), obj)


def _flatten_arrays(nested: object) -> list[Array]:
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in _flatten_arrays(item)]
    return [nested] if isinstance(nested, cupy.ndarray) else []


def _is_oversized(x: Array) -> bool:
    axes = zip(x.shape, x.strides, strict=True)
    return not x._index_32_bits and any(n > 1 and max(n, abs(s)) > INT32_MAX for n, s in axes)


def _copy_oversized(nested: object) -> object:
    if isinstance(nested, list | tuple):
        return list(map(_copy_oversized, nested))
    return nested.copy() if isinstance(nested, cupy.ndarray) and _is_oversized(nested) else nested


def _check_strides(concatenate: Callable[[object], Array], nested: object) -> Array:
    arrays = _flatten_arrays(nested)
    oversized = list(filter(_is_oversized, arrays))
    if (
        not oversized
        or settings.get_settings().mode == "off"
        or len(arrays) <= _SEPARATE_COPY_COUNT
        or sum(x.nbytes for x in arrays) >= _SEPARATE_COPY_BYTES * len(arrays)
    ):
        return concatenate(nested)
    first = oversized[0]
    operand = Operand.create("array", first.shape, first.itemsize, get_element_strides(first))
    call = describe_call("concatenate", [operand], limits=("span in bytes",), aliases=_ALIASES)
    copies_fit = all(x.nbytes <= INT32_MAX for x in oversized)
    repair = (lambda: concatenate(_copy_oversized(nested))) if copies_fit else None
    return check_call(call, lambda: concatenate(nested), "chunked", lambda: repair)
