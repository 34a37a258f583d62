"""Declares what a shim patches, and applies all of its patches or none."""

import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import wrapt

# Takes the original callable, the instance that it is bound to, and the call's args and kwargs.
Wrapper = Callable[[Callable[..., Any], Any, Any, Any], Any]


class IncompatibleRuntimeError(Exception):
    """The runtime lacks a name that a shim uses, or has another signature for it."""


class Patch(NamedTuple):
    """One replacement of an attribute of a runtime, or of an item of one of its dictionaries."""

    target: str  # "package.module:Class.attribute"
    # Takes the original. It must have no side effect, and raises if the original is unsuitable.
    build_replacement: Callable[[Any], Any]
    # The leading parameters that the replacement reads, separated by spaces, without "self".
    parameters: str = ""
    key: Hashable = None  # If given, `target` is a dictionary and this item is replaced.
    set_attribute: Callable[[Any, str, Any], None] = setattr

    def __str__(self) -> str:
        return self.target if self.key is None else f"{self.target}[{self.key}]"


class Shim(NamedTuple):
    """What a shim module's `declare_shim(runtime_module)` returns, with nothing changed yet."""

    description: str
    patches: Sequence[Patch]
    # Private names that the shim uses without patching them, in the notation of `Patch.target`.
    required_names: Sequence[str] = ()
    # Runs last, for steps that cannot be undone. If it raises, the patches are rolled back.
    activate: Callable[[], None] = lambda: None


class _CopiedByReference:
    """Functions are pickled and copied by name, and wrapt's proxies refuse both."""

    __wrapped__: Any

    def __reduce_ex__(self, protocol: object) -> Any:
        function = self.__wrapped__
        if inspect.ismethod(function):
            return function.__reduce__()
        return resolve_name, (f"{function.__module__}:{function.__qualname__}",)

    def __copy__(self, memo: object = None) -> Self:
        return self

    __deepcopy__ = __copy__


class _BoundProxy(_CopiedByReference, wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    pass


class _Proxy(_CopiedByReference, wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundProxy


def wrap_callable(
    target: str, wrapper: Wrapper, parameters: str = "", key: Hashable = None
) -> Patch:
    """Return a patch that sends each call of `target` through `wrapper`."""
    return Patch(target, lambda original: _Proxy(original, wrapper), parameters, key)


def install_shim(shim: Shim) -> None:
    """Check every name and signature, then patch. After an exception nothing is patched."""
    for name in shim.required_names:
        resolve_required(name)
    steps = [_prepare_patch(patch) for patch in shim.patches]
    with ExitStack() as rollback:
        for apply, undo in steps:
            apply()
            rollback.callback(undo)
        shim.activate()
        rollback.pop_all()


def resolve_owner(patch: Patch) -> tuple[Any, Any]:
    """Return the object that holds the target of `patch`, and the attribute name or the key."""
    if patch.key is not None:
        return resolve_required(patch.target), patch.key
    module_name, _, path = patch.target.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    return resolve_required(f"{module_name}:{owner_path}"), attribute


def resolve_required(name: str) -> Any:
    try:
        return resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise IncompatibleRuntimeError(f"{name} does not exist") from error


def _prepare_patch(patch: Patch) -> tuple[Callable[[], None], Callable[[], None]]:
    """Return the functions that apply and undo `patch`."""
    owner, name = resolve_owner(patch)
    is_class = isinstance(owner, type)
    read: Callable[[Any, Any], Any] = inspect.getattr_static if is_class else getattr
    write: Callable[[Any, Any, Any], None] = patch.set_attribute
    if patch.key is not None:
        read, write = operator.getitem, operator.setitem
    try:
        original = read(owner, name)
    except (AttributeError, KeyError):
        raise IncompatibleRuntimeError(f"{patch} does not exist") from None
    _check_signature(patch, original)
    apply = partial(write, owner, name, patch.build_replacement(original))
    if is_class and name not in vars(owner):
        return apply, partial(delattr, owner, name)
    return apply, partial(write, owner, name, original)


def _check_signature(patch: Patch, original: Any) -> None:
    if not (expected := patch.parameters.split()):
        return
    if not callable(original):
        raise IncompatibleRuntimeError(f"{patch} is not callable")
    # Another tool's wrapper may name its parameters as it likes.
    defining_module = getattr(inspect.unwrap(original), "__module__", None) or ""
    if _get_package(defining_module) != _get_package(patch.target):
        return
    try:
        signature = inspect.signature(original)
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return
    parameters = signature.parameters.values()
    actual = ["*" if p.kind is p.VAR_POSITIONAL else p.name for p in parameters if p.name != "self"]
    if actual[: len(expected)] != expected and "*" not in actual[: len(expected)]:
        raise IncompatibleRuntimeError(
            f"{patch} has the parameters {signature}, where ({', '.join(expected)}) was expected"
        )


def _get_package(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]
