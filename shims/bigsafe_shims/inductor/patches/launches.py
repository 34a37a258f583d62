"""Emits a check before the launch of each kernel with a quantity that can exceed the limit."""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from bigsafe import settings

from ..kernel_state import get_kernel_state
from ..method_patches import Wrapped, wrap_method
from ..runtime_checks import check_overflow, is_repair_enabled
from ..symbolic_bounds import Expr, compute_max


def has_python_wrapper() -> bool:
    return not (V.graph.cpp_wrapper or V.graph.fx_wrapper)


def emit_call_above_limit(quantity: Expr, function: Callable[..., None], arguments: str) -> None:
    """The import is inside the branch, so code that stays within the limit runs without bigsafe."""
    name = function.__name__
    call = f"from {function.__module__} import {name}; {name}({arguments})"
    V.graph.wrapper_code.writeline(
        f"if {pexpr(quantity)} > {settings.get_settings().limit}: {call}"
    )


def _check_launch(wrapped: Wrapped, caller: Any) -> Any:
    alternatives = getattr(caller, "kernels", [])  # A MultiKernel's kernels are equivalent.
    for kernel in getattr(caller, "sub_kernels", alternatives[:1] or [caller]):
        if state := get_kernel_state(kernel):
            if counter := getattr(kernel.features, "bigsafe_counter", None):
                state.add_runtime_check(counter, "loop counter")
            device = V.graph.get_current_device_or_throw().type
            emit_overflow_check(state.op, state.runtime_checks, device)
    return wrapped()


def emit_overflow_check(op: str, labels_by_quantity: dict[Expr, str], device: str) -> None:
    """Emit one check for all the quantities of a kernel, with the label of the largest."""
    if not labels_by_quantity:
        return
    get_hint, is_widened = V.graph.sizevars.optimization_hint, is_repair_enabled(op)
    label = labels_by_quantity[max(labels_by_quantity, key=get_hint)]
    quantity = compute_max(labels_by_quantity)
    if has_python_wrapper():
        arguments = f"{op!r}, {device!r}, {label!r}, {pexpr(quantity)}, {is_widened}"
        emit_call_above_limit(quantity, check_overflow, arguments)
    else:
        check_overflow(op, device, label, get_hint(quantity), is_widened)


PATCHES = [
    wrap_method("codegen.triton:TritonKernel.call_kernel", _check_launch),
    wrap_method("select_algorithm:TritonTemplateKernel.call_kernel", _check_launch),
    wrap_method("codegen.triton_combo_kernel:ComboKernel.call_kernel", _check_launch),
    wrap_method("codegen.multi_kernel:MultiKernel.call_kernel", _check_launch),
]
