"""Checks the large launches of one compiled Triton kernel, and recompiles it in 64 bits."""

import copy
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from bigsafe.planning.calls import Operand
from bigsafe.range_analysis.backward import find_overflows
from bigsafe.range_analysis.forward import Ranges
from bigsafe.range_analysis.ir import Graph
from bigsafe.range_analysis.kernel_checker import IRUnavailableError, KernelChecker, WideningError
from bigsafe.range_analysis.launch import Launch
from bigsafe.settings import Settings

from . import mlir
from .arguments import CompiledKernel, FlatArguments, build_cache_key_function
from .lowering import LoweredKernel
from .widening import widen_ir


class TritonChecker(KernelChecker[CompiledKernel]):
    guard_name = "triton"
    fix_hint = "Convert the index with .to(tl.int64) before it is multiplied."

    def __init__(self, kernel: CompiledKernel) -> None:
        super().__init__(kernel.name)
        self._kernel, self._build_key = kernel, build_cache_key_function(kernel.src.signature)
        self._widened_by_ir: dict[str, tuple[CompiledKernel, Graph]] = {}
        self._widened_by_size_class: dict[Launch, CompiledKernel | None] = {}

    def check_launch(
        self, grid: Sequence[int], args: Sequence[Any], settings: Settings
    ) -> CompiledKernel | None:
        def describe_launch() -> tuple[Launch, list[Operand]]:
            uses_tma = bool(getattr(self._kernel.metadata, "tensordesc_meta", None))
            flat = FlatArguments(self._kernel.src.signature, args, uses_tma)
            if len(flat.inputs) != len(self._lowered.parameters):
                raise IRUnavailableError("its arguments do not match the parameters in its IR")
            return Launch((*map(int, grid), 1, 1, 1, *flat.inputs), settings.limit), flat.operands

        return self.check_cached(describe_launch, lambda: self._build_key(grid, args), settings)

    @cached_property
    def _lowered(self) -> LoweredKernel:
        if "ttir" not in self._kernel.asm:
            raise IRUnavailableError("it has no Triton IR (Gluon or TRITON_STORE_BINARY_ONLY)")
        return LoweredKernel(mlir.get_generic_ir(self._kernel))

    def load_graph(self) -> Graph:
        return self._lowered.graph

    def widen_kernel(self, launch: Launch) -> CompiledKernel:
        size_class = launch.size_class
        if (kernel := self._widened_by_size_class.get(size_class)) is not None:
            return kernel
        text = widen_ir(self._lowered.generic_ir, launch)
        if text not in self._widened_by_ir:
            kernel = self._compile_ir(text)
            self._widened_by_ir[text] = kernel, LoweredKernel(mlir.get_generic_ir(kernel)).graph
        kernel, graph = self._widened_by_ir[text]
        if sites := find_overflows(Ranges(graph, launch)):
            raise WideningError(f"After widening, it could still overflow at {sites[0].line}.")
        if size_class not in self._widened_by_size_class:  # A server's next size skips widening.
            try:
                is_same_ir = widen_ir(self._lowered.generic_ir, size_class) == text
            except WideningError:
                is_same_ir = False
            is_reusable = is_same_ir and not find_overflows(Ranges(graph, size_class))
            self._widened_by_size_class[size_class] = kernel if is_reusable else None
        return kernel

    def _compile_ir(self, text: str) -> CompiledKernel:
        import triton

        # The source keeps its signature, so the widened kernel takes the same arguments.
        source, metadata = copy.copy(self._kernel.src), self._kernel.metadata
        key = hashlib.sha256((source.hash() + text).encode()).hexdigest()
        source.hash = lambda: key
        source.make_ir = lambda *arguments: mlir.load_module(text, context=arguments[-1])
        options = {name: _freeze_lists(value) for name, value in metadata._asdict().items()}
        return triton.compile(source, target=metadata.target, options=options)


def _freeze_lists(value: object) -> object:
    """Triton's options hold tuples, which its metadata stores as lists."""
    return tuple(map(_freeze_lists, value)) if isinstance(value, list) else value
