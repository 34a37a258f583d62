"""Keeps int64 values exact that Inductor holds in a kernel's 32-bit index type.

Such a value is "demoted": an `arange`, an `argmax`, a position in flex attention. Its bounds
propagate through ops, and it is cast to int64 before the first op that can exceed the limit.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv

from .. import symbolic_bounds
from ..kernel_state import KernelState, get_kernel_state
from ..method_patches import Wrapped, wrap_method
from ..symbolic_bounds import Expr, SymbolicBounds, bound_index, expand_size
from . import expressions

# From torch 2.13 an expression is cast to the index type, where it used to keep its own.
_CASTS_EXPRESSIONS = "value_expr" in vars(TritonKernelOverrides)
_RANDOM_OPS = ("rand", "randn", "randint64")
_RANDOM_PERIOD = 2**32
_SEED_STEP = 0x1E3779B97F4A7C15
# The operand and axis that bound each position that flex attention passes to a user function.
_POSITION_AXES = {"b": ("Q", 0), "h": ("Q", 1), "m": ("Q", -2), "n": ("K", -2)}


def _annotate_variable(variable: Any, **attributes: object) -> Any:
    """Annotate a copy, because CSE can share `variable` between an int64 value and a true int32."""
    annotated = copy(variable)
    vars(annotated).update(attributes)
    return annotated


def _mark_demoted(variable: Any, bounds: SymbolicBounds) -> Any:
    return _annotate_variable(variable, bigsafe_bounds=bounds, dtype=torch.int32)


def _get_bounds(value: object) -> SymbolicBounds | None:
    return getattr(value, "bigsafe_bounds", None)


def _promote_value(proxy: Any, value: Any) -> Any:
    needs_cast = _get_bounds(value) and value.dtype != torch.int64
    return proxy.to_dtype(value, torch.int64) if needs_cast else value


def _emit_op(wrapped: Wrapped, proxy: Any, *call: Any) -> Any:
    name, args, kwargs = call
    if (state := get_kernel_state(proxy.kernel)) is None:
        return wrapped(*call)
    if name in ("index_expr", "value_expr"):
        return _emit_expr(state, lambda: wrapped(*call), name, *args, **kwargs)
    if name == "masked":
        return _emit_masked(wrapped, state, *args, **kwargs)
    if name in _RANDOM_OPS:
        return wrapped(name, (_extend_seed(state, proxy, *args[:2]), *args[1:]), kwargs)
    # Flex attention is traced with int32 positions, where its eager form has int64 ones.
    if name == "constant" and state.is_template and args[1:] == (torch.int32,):
        return _annotate_variable(wrapped(*call), bigsafe_constant=state.compute_bounds(args[0]))
    if name not in symbolic_bounds.TRANSFER_FUNCTIONS or not any(map(_get_bounds, args)):
        return wrapped(*call)
    operands = args[1:] if name == "where" else args
    operand_bounds = [_get_bounds(a) or getattr(a, "bigsafe_constant", None) for a in operands]
    if not all(operand_bounds):  # The other operand is an int64, a float or a true int32.
        return wrapped(*call)
    bounds = symbolic_bounds.TRANSFER_FUNCTIONS[name](*operand_bounds)
    can_overflow = name in symbolic_bounds.OVERFLOWING_OPS
    if can_overflow and state.check_quantity(bounds.magnitude, f"range of an int64 {name}"):
        args = tuple(_promote_value(proxy, value) for value in args)
    # The bounds are kept after a cast too, so that the runtime check covers the later ops.
    return _annotate_variable(wrapped(name, args, kwargs), bigsafe_bounds=bounds)


def _emit_masked(
    emit: Wrapped, state: KernelState, mask: Any, body: Callable[[], Any], other: Any
) -> Any:
    """The fill value takes the type of the body's result, as in a pad."""
    result_bounds = []

    def checked_body() -> Any:
        result = body()
        if bounds := _get_bounds(getattr(result, "value", result)):
            bounds = symbolic_bounds.compute_union(bounds, state.compute_bounds(other))
            if state.check_quantity(bounds.magnitude, "fill value"):
                return ops.to_dtype(result, torch.int64).value
            result_bounds.append(bounds)
        return result

    checked_body.graph = body.graph  # type: ignore[attr-defined]
    variable = emit("masked", (mask, checked_body, other), {})
    return _mark_demoted(variable, result_bounds[0]) if result_bounds else variable


def _emit_as_value(state: KernelState, emit: Callable[[], Any], widen: bool) -> Any:
    state.is_value_expr = True
    if widen:
        state.kernel.get_index_dtype_as_torch_dtype = lambda: torch.int64
    try:
        return emit()
    finally:
        state.is_value_expr = False
        vars(state.kernel).pop("get_index_dtype_as_torch_dtype", None)


def _emit_expr(
    state: KernelState, emit: Callable[[], Any], name: str, expr: Expr, dtype: torch.dtype
) -> Any:
    expr = sympy.sympify(expr)
    if dtype == torch.int32:
        return _annotate_variable(emit(), bigsafe_expr=expr)
    if dtype != torch.int64 or name == "value_expr":
        return _emit_as_value(state, emit, widen=False)
    bounds, is_int32 = state.compute_bounds(expr), expressions.is_int32_expr(state, expr)
    is_indirect = not state.indirect_lengths.keys().isdisjoint(expr.free_symbols)
    is_truncated = not state.is_64_bit and (_CASTS_EXPRESSIONS or is_indirect)
    can_overflow = not expr.is_Symbol if is_int32 else is_truncated
    widen = can_overflow and state.check_quantity(bounds.magnitude, f"range of {expr}")
    variable = _emit_as_value(state, emit, widen)
    if widen:
        variable = ops.to_dtype(variable, torch.int64).value if is_int32 else variable
        return _annotate_variable(variable, bigsafe_bounds=bounds)
    is_demoted = variable.dtype == torch.int32 if _CASTS_EXPRESSIONS else is_int32 or is_truncated
    return _mark_demoted(variable, bounds) if is_demoted else variable


def _extend_seed(state: KernelState, proxy: Any, seed: Any, offset: Any) -> Any:
    """Inductor truncates the Philox `offset` to 32 bits, so add its high bits to `seed`."""
    position = getattr(offset, "bigsafe_expr", None)
    if position is None or not state.is_64_bit:
        return seed
    max_position = state.compute_bounds(position).magnitude
    fits = symbolic_bounds.is_within_limit(max_position, _RANDOM_PERIOD - 1)
    if fits or not state.add_runtime_check(max_position, "positions of random numbers"):
        return seed
    high_bits = proxy.index_expr(FloorDiv(position, _RANDOM_PERIOD), torch.int64)
    return proxy.add(seed, proxy.mul(high_bits, proxy.constant(_SEED_STEP, torch.int64)))


def _get_reduction_size(state: KernelState) -> Expr:
    return expand_size(state.kernel.features.reduction_numel)


def _widen_for_reduction(state: KernelState, proxy: Any, value: Any, kind: str) -> Any:
    """Return `value` in a type that can hold the sum or product of all its elements."""
    if bounds := _get_bounds(value):
        total = bounds.magnitude * _get_reduction_size(state) if kind == "sum" else sympy.oo
        if state.check_quantity(total, f"range of an int64 {kind}"):
            return _promote_value(proxy, value)
    return value


def _emit_reduction(wrapped: Wrapped, proxy: Any, *args: Any) -> Any:
    if (state := get_kernel_state(proxy.kernel)) is None:
        return wrapped(*args)
    *dtypes, kind, value = args
    # A looped reduction has an int64 accumulator. A persistent one keeps its operand's type.
    keeps_type = state.kernel.persistent_reduction
    if kind in ("sum", "prod") and keeps_type:
        value = _widen_for_reduction(state, proxy, value, kind)
    result, bounds = wrapped(*dtypes, kind, value), _get_bounds(value)
    if kind in ("argmax", "argmin") and not state.is_64_bit:
        return _mark_demoted(result, bound_index(_get_reduction_size(state)))
    if bounds and keeps_type and isinstance(result, CSEVariable):
        factor = SymbolicBounds(0, _get_reduction_size(state))
        return _mark_demoted(result, bounds.multiply(factor) if kind == "sum" else bounds)
    return result


def _emit_scan(wrapped: Wrapped, proxy: Any, dtypes: Any, combine: Any, values: Any) -> Any:
    if state := get_kernel_state(proxy.kernel):  # `combine` is opaque, so nothing bounds it.
        values = tuple(_widen_for_reduction(state, proxy, value, "scan") for value in values)
    return wrapped(dtypes, combine, values)


def _emit_sort(wrapped: Wrapped, proxy: Any, dtypes: Any, values: Any) -> Any:
    results = wrapped(dtypes, values)
    pairs = zip(results, map(_get_bounds, values), strict=True)
    return tuple(_mark_demoted(result, bounds) if bounds else result for result, bounds in pairs)


def _load_position(wrapped: Wrapped, handler: Any, name: str) -> Any:
    variable, state = wrapped(name), get_kernel_state(handler.kernel)
    operand, axis = _POSITION_AXES.get(name, ("", 0))
    node = handler.kernel.named_input_nodes.get(operand)
    if state is None or node is None or name not in handler.fixed_inputs:
        return variable
    sizes = node.get_size()
    # For decoding, the query's heads are split into two axes.
    length = sympy.prod(sizes[1:-2]) if name == "h" else sizes[axis]
    return _annotate_variable(variable, bigsafe_bounds=bound_index(length))


PATCHES = [
    wrap_method("codegen.common:CSEProxy._default", _emit_op, "name args kwargs"),
    wrap_method(
        "codegen.common:CSEProxy.reduction", _emit_reduction, "dtype src_dtype reduction_type value"
    ),
    wrap_method("codegen.common:CSEProxy.scan", _emit_scan, "dtypes combine_fn values"),
    wrap_method("codegen.common:CSEProxy.sort", _emit_sort, "dtypes values"),
    wrap_method("select_algorithm:ModificationWrapper.load", _load_position, "name"),
]
