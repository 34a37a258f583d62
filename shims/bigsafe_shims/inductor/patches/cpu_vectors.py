"""Gives a vectorized `arange` in a C++ kernel a 64-bit step.

These kernels index in 64 bits, but the step is an `int` literal, so it is multiplied by each lane
index in 32 bits.
"""

from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Min

from bigsafe import settings
from bigsafe.settings import INT32_MAX

from ..method_patches import Wrapped, wrap_method
from ..runtime_checks import KERNEL_OP, is_repair_enabled
from ..symbolic_bounds import Expr, expand_size, is_within_limit
from .launches import emit_overflow_check


def _widen_arange(wrapped: Wrapped, kernel: Any, start: Any, stride: Expr) -> Any:
    step = sympy.sympify(stride)
    # A size or a larger literal is 64-bit already, and an int32 is meant to wrap.
    if not step.is_Integer or abs(step) > INT32_MAX or start.dtype == torch.int32:
        return wrapped(start, stride)
    limit, lanes = settings.get_settings().limit, kernel.tiling_factor
    if abs(step) * (lanes - 1) <= limit:
        return wrapped(start, stride)
    length = expand_size(kernel.ranges[kernel.tiling_idx])
    maximum = abs(step) * ((lanes if free_unbacked_symbols(length) else Min(length, lanes)) - 1)
    if not is_within_limit(maximum, limit):
        # A loop is generated once per vectorization, and several loops share one launch.
        checks = vars(V.graph).setdefault("bigsafe_checks", {})
        checks[maximum] = f"range of a vector with step {step}"
        step = f"int64_t({step})" if is_repair_enabled() else step
    return wrapped(start, step)


def _check_launch(wrapped: Wrapped, _: object) -> Any:
    emit_overflow_check(KERNEL_OP, vars(V.graph).pop("bigsafe_checks", {}), "cpu")
    return wrapped()


PATCHES = [
    wrap_method("codegen.cpp:CppVecKernel.arange", _widen_arange, "index stride"),
    wrap_method("codegen.cpp:KernelGroup.call_kernel", _check_launch),
    wrap_method("codegen.cpp_template_kernel:CppTemplateKernel.call_kernel", _check_launch),
]
