"""Runs calls that really overflow, without the guards and with them."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

import bigsafe
from bigsafe.settings import INT32_MAX

_MIN_GPU_BYTES = 30 * 2**30


class Case(NamedTuple):
    title: str
    run: Callable[[], list[float]]  # the last few values of the result
    expected: list[float]
    mode: str = "repair"


def _build_torch_cases() -> Iterator[Case]:
    import torch

    strided = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)  # Two pages are touched.
    strided[0], strided[1] = 1, 2
    title = "torch CPU: cummax of [1, 2], stride 2^32"
    yield Case(title, lambda: strided.cummax(0)[0].tolist(), [1, 2])

    def run_norm(name: str, rows: torch.Tensor) -> list[float]:
        return list(getattr(torch.nn.functional, name)(rows, (1024,))[-1, -2:].tolist())

    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < _MIN_GPU_BYTES:
        return
    x = torch.randn(2**22 + 8, 1024, dtype=torch.float16, device="cuda")
    for name in ("layer_norm", "rms_norm"):
        torch.full_like(x, torch.nan)  # Poison the memory that the next output reuses.
        title = f"torch CUDA: {name} of {x.numel():,} values"
        yield Case(title, partial(run_norm, name, x), run_norm(name, x[-1:]))


def _build_ort_cases() -> Iterator[Case]:
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        norm (float[N, 1] x) => (float[N, 1] y) <float[1] scale = {1}, float[1] bias = {0.5}> {
            y = LayerNormalization(x, scale, bias)
        }""").SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feeds = {"x": np.zeros((2**31, 1), np.float32)}
    # The repair would take a minute and 8 GB.
    title = "ONNX Runtime CPU: LayerNormalization of 2^31 rows, strict mode"
    yield Case(title, lambda: session.run(None, feeds)[0][-2:, 0].tolist(), [0.5, 0.5], "strict")


def _build_cupy_cases() -> Iterator[Case]:
    import cupy

    if not cupy.cuda.is_available() or cupy.cuda.runtime.memGetInfo()[0] < _MIN_GPU_BYTES:
        return
    ones = cupy.ones((2**22 + 8, 1024), np.int8)
    title = f"CuPy: cumsum of {ones.size:,} ones, in rows of 1,024"
    yield Case(title, lambda: ones.cumsum(axis=1, dtype=np.int16)[-1, -2:].tolist(), [1023, 1024])


def _format_values(values: list[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)


def _run_case(case: Case, mode: str) -> tuple[Text, bool]:
    """Return the table cell for `case` in `mode`, and whether it was correct or refused."""
    try:
        with bigsafe.override(mode=mode, limit=INT32_MAX, allow=()):
            values = case.run()
    except bigsafe.IndexOverflowError:
        return Text("refused", "yellow"), True
    except Exception as error:
        return Text(f"failed: {type(error).__name__}", "red"), False
    if not np.allclose(values, case.expected, rtol=0.01, atol=0.01):
        return Text(f"{_format_values(values)} WRONG", "bold red"), False
    repair = f" ({bigsafe.events()[-1].action})" if mode != "off" and bigsafe.events() else ""
    return Text(f"{_format_values(values)} right{repair}", "green"), True


def run_command(parser: ArgumentParser, argv: Sequence[str]) -> int:
    parser.parse_args(argv)
    console = Console()
    builders = _build_torch_cases, _build_ort_cases, _build_cupy_cases
    runtimes = zip(("torch", "onnxruntime", "cupy"), builders, strict=True)
    cases = (case for runtime, build in runtimes if find_spec(runtime) for case in build())
    table = Table("Call", "Expected", "Unguarded", "With bigsafe")
    all_safe = True
    with console.status("Running"):
        for case in cases:
            unguarded, _ = _run_case(case, "off")
            guarded, is_safe = _run_case(case, case.mode)
            table.add_row(case.title, _format_values(case.expected), unguarded, guarded)
            all_safe &= is_safe
    if not table.rows:
        console.print("The demo needs torch, onnxruntime, or CuPy with 30 GiB of GPU memory.")
        return 1
    console.print(table)
    return 0 if all_safe else 1
