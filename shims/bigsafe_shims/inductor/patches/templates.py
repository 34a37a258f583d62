"""Makes all of a template's addresses 64-bit: matrix products, convolution, flex attention.

For large operands Inductor widens only the program ids. Offsets along an axis that a template loops
over, such as a product's `k` or attention's keys, still wrap.
"""

import re
from typing import Any

import torch

from bigsafe.settings import INT32_MAX

from ..kernel_state import KernelState, compute_spans, get_kernel_state
from ..method_patches import Wrapped, wrap_method
from ..symbolic_bounds import compute_max, expand_size, is_within_limit

_INDEX_TYPE = "INDEX_DTYPE : tl.constexpr = tl.int{}"
_ARANGE_CALL = re.compile(r"tl\.arange\((?:[^()]|\([^()]*\))*\)")
_BLOCK_OFFSETS = re.compile(r"(?<=\boffsets=\()[^()]*(?=\))")


def _check_operands(state: KernelState) -> bool:
    """Add the runtime check for the template's operands. Return whether to widen it."""
    kernel = state.kernel
    if _INDEX_TYPE.format(64) not in kernel.defines and state.limit == INT32_MAX:
        return False  # Inductor recompiles before an operand exceeds the limit.
    spans = compute_spans([*kernel.input_nodes, kernel.output_node])
    span = compute_max([*spans, expand_size(kernel.features.numel)])
    fits = is_within_limit(span, state.limit)
    return not fits and state.add_runtime_check(span, "largest operand")


def _widen_template(wrapped: Wrapped, kernel: Any) -> Any:
    state = get_kernel_state(kernel)
    if state is None or not _check_operands(state):
        return wrapped()
    state.is_widened_template = True
    kernel.defines = kernel.defines.replace(_INDEX_TYPE.format(32), _INDEX_TYPE.format(64))
    # The type of its size arguments: torch 2.11 reads the first of these, 2.13 the other two.
    kernel.features.select_index_dtype = lambda: torch.int64
    kernel._index_dtype, kernel._index_dtype_override = torch.int64, "tl.int64"
    rendered = wrapped()
    code = _ARANGE_CALL.sub(r"\g<0>.to(tl.int64)", rendered._code)
    rendered._code = _BLOCK_OFFSETS.sub(_cast_to_int32, code)
    return rendered


def _cast_to_int32(match: re.Match[str]) -> str:
    """A block pointer takes int32 offsets, and multiplies them by its strides in 64 bits."""
    offsets = filter(None, map(str.strip, match[0].split(",")))
    return "".join(f"tl.cast({offset}, tl.int32), " for offset in offsets)


def _widen_sizes(wrapped: Wrapped, kernel: Any) -> Any:
    code, state = wrapped(), get_kernel_state(kernel)
    if state is None or not state.is_widened_template:
        return code
    # Symbolic sizes are 64-bit already. A 1 stays a literal, which tensor descriptors need.
    sizes = code.split(", ")
    return ", ".join(f"tl.cast({s}, tl.int64)" if s.isdigit() and s != "1" else s for s in sizes)


PATCHES = [
    wrap_method("select_algorithm:TritonTemplateKernel.render", _widen_template),
    wrap_method("select_algorithm:TritonTemplateKernel.size", _widen_sizes),
    wrap_method("select_algorithm:TritonTemplateKernel.stride", _widen_sizes),
]
