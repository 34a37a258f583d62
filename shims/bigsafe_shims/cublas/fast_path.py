"""Generates the fast path of a binding, as a function with the binding's own parameters.

Collecting some twenty arguments in a tuple would cost more than the size checks do.
"""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from bigsafe import headroom, settings
from bigsafe.codegen import Source, define_function, format_parameter, format_source, join_source

Binding = Callable[..., Any]
_BODY = """try:
    is_small = settings.min_configured_limit == {default_limit} and {coarse_check}
    if not is_small:
        limit = 0 if headroom.is_tracking_enabled else settings.get_settings().limit
        is_small = {span_check}
except TypeError:
    is_small = False
return original({parameters}) if is_small else slow_path({parameters})"""
_MAX_DIMENSION = 2**15


def add_fast_path(original: Binding, names: Mapping[str, str], slow_path: Binding) -> Binding:
    """`names` maps each normalized parameter name, in order, to its name in `original`."""
    parameters = {name: format_parameter(index) for index, name in enumerate(names)}
    body = format_source(
        _BODY,
        parameters=join_source(", ", parameters.values()),
        default_limit=settings.INT32_MAX,
        coarse_check="groupcount" not in names and format_coarse_check(parameters),
        span_check="groupcount" not in names and format_span_check(parameters),
    )
    scope: dict[str, Any] = {"__name__": __name__, "settings": settings, "headroom": headroom}
    scope |= {"original": original, "slow_path": slow_path}
    return wraps(original)(define_function(list(names.values()), [body], scope))


def format_coarse_check(names: Mapping[str, Source]) -> Source:
    """Check that one matrix and the batch's strides each span under half of the default limit."""
    dimensions, strides = (
        join_source(" | ", (names[name] for name in names if re.fullmatch(pattern, name)))
        for pattern in ("[mnk]|ld.|inc.", "stride.")
    )
    check = format_source("0 <= {} < {}", dimensions, _MAX_DIMENSION)
    if not strides:
        return check
    fields = check, strides, _MAX_DIMENSION**2, names["batchcount"]
    return format_source("{} and 0 <= {} < {} // ({} | 1)", *fields)


def format_span_check(names: Mapping[str, Source]) -> Source:
    """Check that each operand's span is within `limit`. As floats, NumPy integers cannot wrap.

    The 16 is the largest itemsize, for the limit on a leading dimension in bytes.
    """
    if "incx" in names:
        x_size, y_size = "({m} if {trans} else {n})", "({n} if {trans} else {m})"
        axes = {"a": ("{lda}", "{n}"), "x": ("abs({incx})", x_size), "y": ("abs({incy})", y_size)}
    else:
        axes = {"a": ("{lda}", "({m} if {transa} else {k})"), "c": ("{ldc}", "{n}")}
        axes["b"] = "{ldb}", "({k} if {transb} else {n})"
    spans = (
        f"{stride} * ({extent} + 16.0)"
        + (f" + abs({{stride{x}}}) * ({{batchcount}} - 1.0)" if f"stride{x}" in names else "")
        for x, (stride, extent) in axes.items()
    )
    return format_source(" and ".join(f"{span} <= limit" for span in spans), **names)
