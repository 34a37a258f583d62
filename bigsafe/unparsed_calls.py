"""Calls whose arguments a wrapper does not know, as after a runtime has gained a parameter."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from math import prod
from typing import Any

from bigsafe import guard_status, policy, settings
from bigsafe.planning.calls import Call, Operand, Shape, Target

# Arrays may be arguments, items of an argument, or the values of a dictionary of feeds.
_MAX_NESTING_DEPTH = 3


def run_unparsed(
    guard_name: str, op: str, original: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Run the call unchanged and record it as unchecked, unless an argument is past the limit."""
    current = settings.get_settings()
    if current.mode == "off" or not _accepts_arguments(original, args, kwargs):
        return original(*args, **kwargs)
    shapes = list(_find_shapes([*args, *kwargs.values()], _MAX_NESTING_DEPTH))
    if any(prod(shape) > current.limit for shape in shapes):
        operands = tuple(Operand.create(f"tensor {i}", shape, 1) for i, shape in enumerate(shapes))
        version = guard_status.status().guards[guard_name].version or ""
        call = Call(op, Target(guard_name, version, "this device"), operands, ())
        policy.check_calls(
            [call], current, lambda: None, lambda: "bigsafe cannot parse its arguments."
        )
    result = original(*args, **kwargs)  # Invalid arguments raise here, and leave no record.
    guard_status.record_unchecked(
        guard_name, f"a call of {op} with arguments that bigsafe cannot parse"
    )
    return result


def _find_shapes(value: Any, depth: int) -> Iterator[Shape]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if depth else ():
            yield from _find_shapes(item, depth - 1)
        return
    try:
        shape = tuple(map(int, value.shape() if callable(value.shape) else value.shape))
    except Exception:  # `value` is no array.
        return
    yield shape


def tolerate_unknown_arguments(
    guard_name: str, op: str, original: Callable[..., Any], replacement: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls `replacement` if the arguments fit its signature."""

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(*args, **kwargs)
        except TypeError:
            if _accepts_arguments(replacement, args, kwargs):
                raise
        return run_unparsed(guard_name, op, original, args, kwargs)

    return dispatch


def _accepts_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
