"""Guards ``CompiledKernel.run``, through which Triton makes every launch.

At that point the grid is three integers and the signature identifies the tensor arguments, so a
small launch only pays for reading the size of each tensor's storage.
"""

from collections.abc import Callable
from functools import cache, cached_property
from types import ModuleType
from typing import Any

from bigsafe import guard_status, settings
from bigsafe.patching import IncompatibleRuntimeError, Patch, Shim
from bigsafe.planning.calls import parse_release
from bigsafe.range_analysis.launch import is_large
from bigsafe.unparsed_calls import run_unparsed
from bigsafe_shims.dynamo import hide_on_torch_import

from .arguments import CompiledKernel, get_storage_size, has_pointer

# A launcher takes the grid, the stream, the function, its metadata, three more, then the arguments.
_STREAM, _METADATA, _ARGUMENTS = 3, 5, 9
_ANY_OP = "triton.launch"
Launcher = Callable[..., Any]


def declare_shim(triton: ModuleType) -> Shim:
    if parse_release(triton.__version__) < (3, 6):
        raise IncompatibleRuntimeError(f"Triton {triton.__version__} is older than 3.6")
    patch = Patch("triton.compiler:CompiledKernel.run", _build_run_property)
    return Shim("Launches of Triton kernels, except those that Inductor generates.", [patch])


def _build_run_property(original: Any) -> cached_property[Launcher]:
    get_launcher = original.fget

    def run(kernel: CompiledKernel) -> Launcher:
        launcher: Launcher = get_launcher(kernel)
        try:
            source = getattr(kernel.src, "fn", None)
            is_inductor = getattr(source, "__module__", "").startswith("torch._inductor")
            return launcher if is_inductor else _wrap_launcher(kernel, launcher, get_launcher)
        except Exception:  # `kernel` lacks an expected attribute.
            return lambda *args, **kwargs: run_unparsed("triton", _ANY_OP, launcher, args, kwargs)

    replacement = cached_property(run)
    replacement.attrname = "run"
    return replacement


def _wrap_launcher(
    kernel: CompiledKernel, launcher: Launcher, get_launcher: Callable[[CompiledKernel], Launcher]
) -> Launcher:
    types, op = enumerate(kernel.src.signature.values(), _ARGUMENTS), f"triton.{kernel.name}"
    pointer_indices = [index for index, type_ in types if has_pointer(type_)]
    argument_count = _ARGUMENTS + len(kernel.src.signature)
    if "tt.int_to_ptr" in kernel.asm.get("ttir", ""):
        guard_status.record_unchecked(
            "triton", f"{op}: memory accessed through pointers cast from integers"
        )

    @cache
    def get_checker() -> Any:
        from .checker import TritonChecker

        return TritonChecker(kernel)

    def guard(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != argument_count:
            return run_unparsed("triton", op, launcher, args, kwargs)
        max_size = 0
        for index in pointer_indices:
            try:
                size = args[index].untyped_storage().nbytes()
            except Exception:  # It is not a plain tensor, or the launcher will reject it.
                size = _get_size_or_record_unchecked(op, args[index])
            if size > max_size:
                max_size = size
        if is_large(max_size):
            grid, arguments = args[:_STREAM], args[_ARGUMENTS:]
            widened = get_checker().check_launch(grid, arguments, settings.get_settings())
            if widened is not None:
                widened_launcher = get_launcher(widened)  # This also loads `widened.function`.
                head = (*args[: _STREAM + 1], widened.function, widened.packed_metadata)
                return widened_launcher(*head, *args[_METADATA + 1 :])
        return launcher(*args)

    hide_on_torch_import("triton", guard)
    guard.__dict__ = getattr(launcher, "__dict__", {})  # Other tools read a launcher's attributes.
    return guard


def _get_size_or_record_unchecked(op: str, argument: object) -> int:
    size = get_storage_size(argument)
    if size is None and argument is not None:
        guard_status.record_unchecked(
            "triton", f"{op}: the size of a {type(argument).__name__} argument"
        )
    return size or 0
