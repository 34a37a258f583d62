"""Checks the large launches of one RawKernel by analysing its PTX."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import compiler

from bigsafe import guard_status
from bigsafe.planning.calls import Operand, get_element_strides
from bigsafe.range_analysis.ir import Graph
from bigsafe.range_analysis.kernel_checker import IRUnavailableError, KernelChecker
from bigsafe.range_analysis.launch import Buffer, Input, Launch, describe_operand
from bigsafe.settings import Settings

from . import ptx
from .lowering import LoweredKernel

# Debug builds keep every variable in memory, where its value cannot be tracked.
_DEBUG_OPTIONS = ("-G", "--device-debug")


class Source(NamedTuple):
    """The compilation inputs of a RawKernel. The fields are keys of its pickled state."""

    code: str | None
    file_path: str | None = None
    options: tuple[str, ...] = ()
    backend: str = "nvrtc"
    name_expressions: tuple[str, ...] | None = None


@lru_cache(maxsize=64)
def compile_ptx(source: Source, arch: str) -> str:
    """CuPy keeps only machine code, so `source` is compiled again."""
    if source.code is None:
        content = Path(str(source.file_path)).read_bytes()
        if b"\0" in content.rstrip(b"\0"):
            raise IRUnavailableError("it was loaded as machine code")
        return content.decode()
    options = tuple(option for option in source.options if option not in _DEBUG_OPTIONS)
    options = (*cupy._core.core.assemble_cupy_compiler_options(options), "-lineinfo")
    try:
        if source.backend == "nvcc":
            text = compiler.compile_using_nvcc(source.code, options, arch, "source.cu", "ptx")
        else:
            names = source.name_expressions
            program = compiler._NVRTCProgram(source.code, "source.cu", name_expressions=names)
            options += ("--device-as-default-execution-space", f"-arch=compute_{arch}")
            text, _ = program.compile(options)
    except compiler.CompileException as error:
        reason = str(error).splitlines()[0]
        raise IRUnavailableError(f"it does not compile to PTX: {reason}") from None
    return str(text.decode())


class RawKernelChecker(KernelChecker[None]):
    guard_name = "cupy.RawKernel"
    fix_hint = (
        "Use size_t or long long for sizes and indices, and cast blockIdx before multiplying."
    )

    def __init__(self, name: str, source: Source, arch: str | None = None) -> None:
        super().__init__(name)
        self._name, self._source, self._arch = name, source, arch

    def check_launch(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], settings: Settings
    ) -> None:
        def describe_launch() -> tuple[Launch, list[Operand]]:
            operands: list[Operand] = []
            inputs: list[Input] = [max(index(n), 1) for s in (grid, block) for n in (*s, 1, 1)[:3]]
            for i, arg in enumerate(args):
                if isinstance(arg, cupy.ndarray):
                    layout = arg.shape, get_element_strides(arg), arg.itemsize
                    operand, buffer = describe_operand(f"argument {i}", *layout, arg.data.mem.size)
                    operands.append(operand)
                    inputs.append(buffer)
                else:
                    inputs.append(_describe_scalar(arg))
            return Launch(tuple(inputs), settings.limit), operands

        def build_key() -> Hashable:
            key: list[Hashable] = [tuple(map(index, grid)), tuple(map(index, block))]
            for arg in args:
                if isinstance(arg, cupy.ndarray):
                    key.append((arg.shape, arg.strides, arg.itemsize, arg.data.mem.size))
                else:
                    key.append(_describe_scalar(arg))
            return tuple(key)

        self.check_cached(describe_launch, build_key, settings)

    def load_graph(self) -> Graph:
        text = compile_ptx(self._source, self._arch or compiler._get_arch())
        kernel = ptx.parse_kernel(text, self._name)
        for callee in sorted(kernel.callees):
            guard_status.record_unchecked(
                self.guard_name, f"{self.op}: the non-inlined function {callee}"
            )
        return LoweredKernel(kernel).graph


def get_checker(kernel: cupy.RawKernel) -> RawKernelChecker:
    state = cupy.RawKernel.__getstate__(kernel)
    return _create_checker(state["name"], *map(state.get, Source._fields))


@lru_cache(maxsize=1024)
def _create_checker(name: str, *source_fields: Any) -> RawKernelChecker:
    return RawKernelChecker(name, Source(*source_fields))


def _describe_scalar(argument: object) -> Input:
    if isinstance(argument, cupy.cuda.MemoryPointer):
        return Buffer(argument.mem.size, argument.mem.size, 1)
    return int(argument) if isinstance(argument, (int, np.integer)) else None
