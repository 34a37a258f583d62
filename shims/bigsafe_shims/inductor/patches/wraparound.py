"""Keeps int32 arithmetic that wraps out of Inductor's index expressions.

Inductor folds `(arange(n, dtype=int32) * k).long()` into one int64 expression. Widening that would
undo a wraparound that eager mode has and that the user may want, as in a hash.
"""

from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V

from bigsafe.settings import INT32_MAX

from ..kernel_state import is_size
from ..method_patches import Wrapped, wrap_method
from ..runtime_checks import is_repair_enabled
from ..symbolic_bounds import Expr, bound_index, compute_bounds, is_bounded

# A dynamic size counts as at least this, so that a graph first run on tiny inputs is covered.
_MIN_ASSUMED_SIZE = 2**15


def _save_ranges(wrapped: Wrapped, handler: Any, inner: Any, iter_ranges: Any) -> None:
    wrapped(inner, iter_ranges)
    handler.bigsafe_iter_ranges = iter_ranges


def _is_likely_to_wrap(handler: Any, expr: Expr) -> bool:
    lengths = {**handler.bigsafe_iter_ranges, **handler.indirect_var_ranges}
    bounds = compute_bounds(expr, lambda s: bound_index(lengths[s]) if s in lengths else None)
    maximum = bounds.magnitude
    if not is_bounded(maximum) or not all(map(is_size, maximum.free_symbols)):
        return False
    get_hint = V.graph.sizevars.optimization_hint
    sizes = {s: sympy.Integer(max(get_hint(s), _MIN_ASSUMED_SIZE)) for s in maximum.free_symbols}
    return bool(maximum.xreplace(sizes) > INT32_MAX)


def _propagate_op(wrapped: Wrapped, handler: Any, *call: Any) -> Any:
    result = wrapped(*call)
    if (
        call[0] in ("add", "sub", "mul", "square", "to_dtype")
        and getattr(result, "is_symbolic", False)
        and result.value.dtype == torch.int32
        and not result.value.is_constant()
        and is_repair_enabled()
        and _is_likely_to_wrap(handler, result.value.expr)
    ):
        return handler.fallback(*call)
    return result


PATCHES = [
    wrap_method("index_propagation:IndexPropagation.__init__", _save_ranges, "inner iter_ranges"),
    wrap_method(
        "index_propagation:IndexPropagation.propagate_sympy", _propagate_op, "name args kwargs"
    ),
]
