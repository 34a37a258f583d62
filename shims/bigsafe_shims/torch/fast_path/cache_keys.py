"""Generates, for one overload, the function that builds the cache key of a call.

Straight-line code takes half the time of a loop that tests the type of each argument.
"""

from collections.abc import Callable, Hashable

from torch import Tensor

from bigsafe.codegen import Source, define_function, format_parameter, format_source, join_source

from ..overloads import Overload

_BODY = """try:
    return {backend}, {limit}, {parts}
except AttributeError:  # A number was passed as a tensor.
    return None"""


def _format_key_part(parameter: Source, type_name: str) -> Source:
    if "List" in type_name:
        items = "map(get_metadata, {0})" if "Tensor" in type_name else "{0}"
        return format_source("{0} is None or tuple(" + items + ")", parameter)
    if "Tensor" in type_name:  # A required tensor can still be undefined.
        return format_source("{0} is None or ({0}.shape, {0}.stride(), {0}.dtype)", parameter)
    # 1 and 1.0 can mean different calls.
    return format_source("type({0}), {0}", parameter) if "number" in type_name else parameter


def _get_metadata(value: object) -> object:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def build_cache_key_function(overload: Overload) -> Callable[..., Hashable | None]:
    """Return a function of the backend, the limit and then the arguments of `overload`."""
    arguments = overload.op._schema.arguments
    backend, limit, *parameters = map(format_parameter, range(2 + len(arguments)))
    parts = map(_format_key_part, parameters, (str(argument.type) for argument in arguments))
    body = format_source(_BODY, backend=backend, limit=limit, parts=join_source(", ", parts))
    names = ["bigsafe_backend", "bigsafe_limit", *(argument.name for argument in arguments)]
    build_key = define_function(names, [body], {"get_metadata": _get_metadata})
    build_key.__defaults__ = tuple(argument.default_value for argument in arguments)
    return build_key
