"""Declares wrappers on Inductor's methods, which gain parameters from release to release."""

from collections.abc import Callable, Hashable
from typing import Any

from bigsafe.patching import Patch, wrap_callable
from bigsafe.unparsed_calls import run_unparsed

from .hooks import GUARD_NAME

Wrapped = Callable[..., Any]


def wrap_method(
    target: str, wrapper: Callable[..., Any], parameters: str = "", key: Hashable = None
) -> Patch:
    """Call `wrapper(wrapped, instance, *values)` with the values of the leading `parameters`.

    `wrapped` takes those values, and passes every other argument through unchanged.
    """
    names = parameters.split()

    def dispatch(original: Wrapped, instance: Any, args: Any, kwargs: Any) -> Any:
        other_kwargs = dict(kwargs)
        try:
            values = [*args[: len(names)], *map(other_kwargs.pop, names[len(args) :])]
        except KeyError:
            return run_unparsed(GUARD_NAME, target, original, args, kwargs)

        def wrapped(*leading: Any) -> Any:
            return original(*leading, *args[len(names) :], **other_kwargs)

        return wrapper(wrapped, instance, *values)

    return wrap_callable(f"torch._inductor.{target}", dispatch, parameters, key)
