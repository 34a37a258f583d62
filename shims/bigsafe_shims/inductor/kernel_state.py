"""The code generation state of one Triton kernel, with the quantities that can overflow in it."""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, symbol_is_type

from bigsafe import settings

from . import symbolic_bounds
from .runtime_checks import KERNEL_OP, TEMPLATE_OP, is_repair_enabled
from .symbolic_bounds import Expr, SymbolicBounds, bound_index, expand_size, is_within_limit

_SIZE_TYPES = (SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT, SymT.FLOAT, SymT.UNBACKED_FLOAT)


def is_size(symbol: Expr) -> bool:
    return bool(symbol_is_type(symbol, _SIZE_TYPES))


def compute_spans(nodes: Iterable[Any]) -> list[Expr]:
    """Return the storage span, in elements, of each tensor among the IR `nodes`."""
    tensors = (node for node in nodes if node is not None and node.has_tensor_output())
    return [expand_size(node.get_layout().storage_size()) for node in tensors]


class KernelState:
    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.is_template = isinstance(kernel, TritonTemplateKernel)
        self.op = TEMPLATE_OP if self.is_template else KERNEL_OP
        self.is_repair_enabled = is_repair_enabled(self.op)
        self.limit = settings.get_settings().limit
        self.runtime_checks: dict[Expr, str] = {}  # quantities that can exceed `limit`, labelled
        self.indirect_lengths: dict[Expr, Expr] = {}  # the axis length for each loaded index
        self.is_value_expr = False  # whether the current expression is a value, not an address
        self.is_widened_template = False
        self._fits = cache(lambda quantity: is_within_limit(quantity, self.limit, self._safe_sizes))

    @property
    def is_64_bit(self) -> bool:
        if self.is_template:
            return self.is_widened_template
        return bool(self.kernel.features.select_index_dtype() == torch.int64)

    @cached_property
    def _safe_sizes(self) -> list[Expr]:
        """Inductor recompiles a 32-bit kernel before any of these quantities exceeds the limit."""
        if self.is_64_bit:
            return []
        features = self.kernel.features
        if self.is_template:
            buffers = [*self.kernel.input_nodes, self.kernel.output_node]
        else:
            names = {n for node in features.scheduler_nodes() for n in node.used_buffer_names()}
            buffers = [V.graph.try_get_buffer(name) for name in sorted(names)]
        return [expand_size(features.numel * features.reduction_numel), *compute_spans(buffers)]

    def check_quantity(self, quantity: Expr, label: str) -> bool:
        """Add a runtime check if `quantity` can exceed the limit. Return whether to widen it."""
        return not self._fits(quantity) and self.add_runtime_check(quantity, label)

    def add_runtime_check(self, quantity: Expr, label: str) -> bool:
        """Check `quantity` before each launch. Return whether to widen it."""
        if symbolic_bounds.is_bounded(quantity):
            self.runtime_checks.setdefault(quantity, label)
        return self.is_repair_enabled

    def _find_loop(self, symbol: Expr) -> Any:
        # Templates rename their loop variables, so the keys of this table are out of date.
        entries = self.kernel.range_tree_nodes.values()
        return next((entry for entry in entries if entry.symbol() == symbol), None)

    def is_known_symbol(self, symbol: Expr) -> bool:
        return is_size(symbol) or symbol in self.indirect_lengths or bool(self._find_loop(symbol))

    def _get_symbol_bounds(self, symbol: Expr) -> SymbolicBounds | None:
        if is_size(symbol):
            return None
        if symbol in self.indirect_lengths:
            return bound_index(self.indirect_lengths[symbol])
        loop = self._find_loop(symbol)
        return bound_index(loop.length) if loop else symbolic_bounds.UNBOUNDED

    def compute_bounds(self, expr: Expr) -> SymbolicBounds:
        return symbolic_bounds.compute_bounds(expr, self._get_symbol_bounds)

    def is_int64(self, symbol: Expr) -> bool:
        """Return whether the kernel is certain to hold `symbol` in 64 bits."""
        if is_size(symbol):
            return self.is_64_bit or not (self.is_template or config.triton.use_block_ptr)
        if loop := self._find_loop(symbol):
            sizes = filter(is_size, loop.expr.free_symbols)
            return self.is_64_bit or (not self.is_template and any(map(self.is_int64, sizes)))
        variable = self.kernel.cse.varname_map.get(symbol.name)
        return variable is not None and variable.dtype == torch.int64


def get_kernel_state(kernel: object) -> KernelState | None:
    if not isinstance(kernel, TritonKernel):
        return None
    state: KernelState = vars(kernel).get("bigsafe_state") or KernelState(kernel)
    vars(kernel)["bigsafe_state"] = state
    return state
