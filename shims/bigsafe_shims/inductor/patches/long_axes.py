"""Fixes two overflows on an axis of about 2^31 elements: a reduction loop, and `x[i] = value`."""

from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from bigsafe.settings import INT32_MAX

from ..method_patches import Wrapped, wrap_method
from ..runtime_checks import KERNEL_OP, check_overflow, is_repair_enabled
from ..symbolic_bounds import Expr, expand_size, is_within_limit

# A reduction loop adds its block size to its counter before it tests the counter.
_MAX_BLOCK_SIZE = 2**16
_SELECT_SCATTER = torch.ops.aten.select_scatter.default


def _widen_counter(wrapped: Wrapped, features: Any) -> torch.dtype:
    dtype: torch.dtype = wrapped()
    # With two rows or more, the row length of a 32-bit kernel is far below the limit.
    if dtype != torch.int32 or features.numel != 1 or features.reduction_numel == 1:
        return dtype
    if "bigsafe_counter" not in vars(features):
        counter = expand_size(features.reduction_numel) + _MAX_BLOCK_SIZE
        features.bigsafe_counter = counter if _can_overflow(counter) else None
    return torch.int64 if features.bigsafe_counter and is_repair_enabled() else dtype


def _can_overflow(counter: Expr) -> bool:
    if is_within_limit(counter, INT32_MAX):
        return False
    if _has_declared_ranges():  # Dynamo rejects a guard that narrows a declared range.
        return True
    # Inductor has just guarded on this length. That guard only becomes slightly tighter.
    return not V.graph.sizevars.guard_or_false(sympy.Le(counter, INT32_MAX))


def _has_declared_ranges() -> bool:
    context = TracingContext.try_get()
    inputs = context.tensor_to_context.values() if context else ()
    constraints = (c for shape in inputs for c in getattr(shape, "constraint_sizes", None) or ())
    return any(isinstance(constraint, StrictMinMaxConstraint) for constraint in constraints)


def _lower_select_scatter(wrapped: Wrapped, _: object, *args: Any) -> Any:
    """Inductor's lowering compares indices as int32. That of `slice_scatter` uses int64."""
    target, source, axis, index = args
    sizevars, length = V.graph.sizevars, target.get_size()[axis]
    if (hint := sizevars.optimization_hint(length)) <= INT32_MAX:
        return wrapped(*args)
    check_overflow(KERNEL_OP, target.get_device().type, "assigned axis", hint, is_repair_enabled())
    if not is_repair_enabled():
        return wrapped(*args)
    axis %= len(target.get_size())
    start = index + length if sizevars.guard_or_false(sympy.Lt(index, 0)) else index
    return lowering.slice_scatter(target, lowering.unsqueeze(source, axis), axis, start, start + 1)


PATCHES = [
    wrap_method(
        "codegen.simd_kernel_features:SIMDKernelFeatures.select_index_dtype", _widen_counter
    ),
    wrap_method("lowering:lowerings", _lower_select_scatter, "x src dim index", _SELECT_SCATTER),
]
