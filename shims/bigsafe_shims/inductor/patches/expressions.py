"""Prints an index expression in 64 bits where its 32-bit arithmetic can overflow."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy
from torch._inductor.codegen.triton import IndexingOptions
from torch.utils._sympy import functions

from bigsafe.settings import INT32_MAX

from ..kernel_state import KernelState, get_kernel_state, is_size
from ..method_patches import Wrapped, wrap_method
from ..symbolic_bounds import Expr

# Inductor casts the result of each of these to the kernel's index type.
_ROUNDINGS = (
    sympy.floor,
    sympy.ceiling,
    functions.FloorToInt,
    functions.CeilToInt,
    functions.TruncToInt,
    functions.RoundToInt,
)


def is_int32_expr(state: KernelState, expr: Expr) -> bool:
    """Return whether Triton computes `expr` in 32 bits. One 64-bit operand promotes the others."""
    if isinstance(expr, _ROUNDINGS):
        return not state.is_64_bit
    if expr.is_Symbol:
        return not state.is_int64(expr)
    if isinstance(expr, sympy.Expr) and expr.is_integer is False:
        return False
    args = expr.args[1:] if isinstance(expr, functions.Where) else expr.args
    return not isinstance(expr, functions.ToFloat | sympy.Float) and all(
        is_int32_expr(state, arg) for arg in args
    )


def _find_int32_terms(state: KernelState, expr: Expr, may_wrap: bool) -> Iterator[Expr]:
    """Yield the subexpressions of `expr` that are computed in 32 bits and must not wrap.

    If `expr` is known to fit, or is meant to wrap, its sums and products `may_wrap`: modular
    arithmetic gives the same result. The operands of a division or a comparison must not.
    """
    if expr.is_Atom:
        return
    if expr.is_Add or expr.is_Mul or expr.is_Pow:
        int32_args = [arg for arg in expr.args if is_int32_expr(state, arg)]
        # A product is printed with its sizes first, so a 64-bit one promotes the product.
        is_promoted = expr.is_Mul and any(
            arg.is_Symbol and is_size(arg) and arg not in int32_args for arg in expr.args
        )
        if len(int32_args) > 1 and not (may_wrap or is_promoted):
            yield expr.func(*int32_args)
    elif not isinstance(expr, functions.Identity):
        may_wrap = False
        if isinstance(expr, _ROUNDINGS) and is_int32_expr(state, expr):
            yield expr
    for arg in expr.args:
        if arg.is_Integer and abs(arg) > INT32_MAX and is_int32_expr(state, expr):
            yield arg  # Triton rejects such a literal in an int32 expression.
        yield from _find_int32_terms(state, arg, may_wrap)


def _check_expr(state: KernelState, expr: Expr, may_wrap: bool) -> bool:
    """Add the runtime checks for `expr`. Return whether to widen it."""
    # Inductor prints a constant expression as an int32, even in a 64-bit kernel.
    terms = [expr] if expr.is_Integer else _find_int32_terms(state, expr, may_wrap)
    widen = False
    for term in terms:
        widen |= state.check_quantity(state.compute_bounds(term).magnitude, f"range of {term}")
    return widen


def _cast_to_int64(state: KernelState, expr: Expr, code: str) -> str:
    for symbol in expr.free_symbols:
        if symbol.is_integer and not state.is_int64(symbol):
            name = state.kernel.rename_indexing(symbol)
            code = re.sub(rf"(?<![\w.]){name}\b", f"tl.cast({name}, tl.int64)", code)
    return code.replace("tl.int32", "tl.int64")


def _widen_index(wrapped: Wrapped, kernel: Any) -> Any:
    options, state = wrapped(), get_kernel_state(kernel)
    if state is None or not isinstance(options, IndexingOptions):
        return options
    expr = options.index
    if state.is_template and not all(map(state.is_known_symbol, expr.free_symbols)):
        return options  # The template's own addresses are widened with the rest of its source.
    # Inductor picks a kernel's index type from all its buffers, a template's from its main ones.
    may_wrap = not (state.is_value_expr or state.is_64_bit or state.is_template)
    if not _check_expr(state, expr, may_wrap):
        return options
    code = _cast_to_int64(state, expr, options.index_str)
    return replace(options, index_str=f"({code}).to(tl.int32)" if may_wrap else code)


def _emit_load(wrapped: Wrapped, kernel: Any, name: str, index: Expr) -> Any:
    """A load from a constant address uses a plain literal, not the output of `indexing`."""
    state = get_kernel_state(kernel)
    if state is None or not sympy.sympify(index).is_Integer:
        return wrapped(name, index)
    saved_checks = dict(state.runtime_checks)
    variable = wrapped(name, index)
    state.runtime_checks = saved_checks
    return variable


def _widen_captured_index(wrapped: Wrapped, handler: Any, index: Expr) -> Any:
    """Widen an index into a tensor that flex attention's `score_mod` or `mask_mod` reads."""
    code, state = wrapped(index), get_kernel_state(handler.kernel)
    expr = sympy.sympify(index)
    if state and not expr.is_Integer and _check_expr(state, expr, may_wrap=False):
        return _cast_to_int64(state, expr, code)
    return code


def _record_length(wrapped: Wrapped, handler: Any, variable: Any, size: Expr) -> Expr:
    symbol = wrapped(variable, size)
    if state := get_kernel_state(handler.kernel):
        state.indirect_lengths[symbol] = size
    return symbol


PATCHES = [
    wrap_method("codegen.triton:TritonKernel.indexing", _widen_index),
    wrap_method("codegen.triton:TritonKernel.load", _emit_load, "name index"),
    wrap_method(
        "select_algorithm:ModificationWrapper._process_indexing", _widen_captured_index, "index"
    ),
    wrap_method("codegen.common:CSEProxy.indirect_indexing", _record_length, "var size"),
    wrap_method(
        "select_algorithm:ModificationWrapper.indirect_indexing", _record_length, "index_var size"
    ),
]
