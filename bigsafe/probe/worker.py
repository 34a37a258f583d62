"""Runs one case in a worker process."""

import os
import re
import resource
import signal
import warnings
from contextlib import suppress
from copy import copy
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

import bigsafe
from bigsafe.planning.calls import Call, Target
from bigsafe.planning.limits import compute_float32_grid
from bigsafe.probe.call_capture import describe_case
from bigsafe.probe.cases import Case, Spec
from bigsafe.probe.differential_test import DifferentialTest, Runner, run_torch

_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|OutOfMemory|MemoryError|(can't|cannot|failed to|unable to) allocate"
    r"|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)
_LOST_CONTEXT = re.compile(
    r"illegal (memory|address|instruction)|ILLEGAL_ADDRESS|misaligned|device-side assert triggered"
    r"|launch failure",
    re.IGNORECASE,
)
# A case puts 4% of its elements past the boundary, so an overflow corrupts far more than this.
_NOISE_FRACTION = 1e-5


class MemoryRequest(NamedTuple):
    """Sent before the large run. The reply is the number of bytes that the run may use."""

    call: Call
    nbytes: int  # of its inputs and outputs
    spec: Spec
    n: int


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    out_of_memory: bool = False


def _get_runner(runtime: str, provider: str) -> Runner:
    if runtime == "onnxruntime":
        from bigsafe.probe.run_onnx import run_onnx

        return partial(run_onnx, provider)
    if runtime == "cupy":
        from bigsafe.probe.run_cupy import run_cupy

        return run_cupy
    return run_torch


def run_worker(case: Case, target: Target, provider: str, guarded: bool, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C would be recorded as a crash.
    for stream in (1, 2):  # A failing kernel can print unbounded output.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A context with one hardware queue starts sooner.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    warnings.simplefilter("ignore")
    bigsafe.configure(mode="off")
    try:
        outcome = _run_case(case, target, _get_runner(case.runtime, provider), guarded, pipe)
    except Exception as error:
        out_of_memory = bool(_OUT_OF_MEMORY.search(repr(error)))
        outcome = Outcome("skipped", _summarize_error(error), out_of_memory)
    pipe.send(outcome)
    os._exit(0)  # Tearing down a broken CUDA context can hang.


def _run_case(case: Case, target: Target, run: Runner, guarded: bool, pipe: Connection) -> Outcome:
    test, skip_reason = _select_dtype(case, run)
    if test and "stride" in test.spec:
        if _depends_on_stride(test, case.n):
            return Outcome("skipped", "a small stride changes its result too")
        skip_reason = None
    # Chunks of a row are often not a valid reference, but a crash or an error is still evidence.
    if test is None or (skip_reason and test.split_dim == "N"):
        return Outcome("skipped", skip_reason or "")
    n = case.n or _compute_size(test, case.element_count)
    if test.spec.get("rounded"):
        n = _find_short_grid_size(test, n)
    tensors = test.get_input_layouts(n, strided=True) + test.get_output_layouts(n)
    storage_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    # The host commits only the pages that are touched.
    nbytes = sum(tensor.nbytes for tensor in tensors) if test.device == "cpu" else storage_bytes
    pipe.send(MemoryRequest(describe_case(case.op, target, test, n), nbytes, test.spec, n))
    _limit_memory(case, test.device, pipe.recv() + storage_bytes - nbytes)
    is_bulk_overflow = case.element_count and not test.spec.get("rounded")
    # Ties, saturated sums and the order of atomics differ at any size. This check runs first,
    # because the large run may corrupt memory.
    if is_bulk_overflow and test.split_dim == "N":
        control_size = max(n // 8 // test.unit, 2) * test.unit
        with suppress(Exception):
            if test.check_outputs(*test.run_large(control_size), control_size):
                skip_reason = "chunks differ at an eighth of the size too"
        if not _is_device_usable(test.device):
            # That run was unguarded, as the reference chunks of a guarded run would be.
            if guarded:
                return Outcome("skipped", "there is no reference: an eighth of the size crashes")
            return Outcome("crash", "already at an eighth of the size")
        torch.cuda.empty_cache()
    try:
        with bigsafe.override(mode="repair" if guarded else "off"):
            inputs, outputs = test.run_large(n)
    except bigsafe.IndexOverflowError as error:
        return Outcome("refused", _summarize_error(error))
    except Exception as error:
        if _OUT_OF_MEMORY.search(repr(error)):
            raise
        is_context_lost = _LOST_CONTEXT.search(str(error)) or not _is_device_usable(test.device)
        return Outcome("crash" if is_context_lost else "loud", _summarize_error(error))
    if skip_reason:
        return Outcome("skipped", f"it ran, but there is no valid reference: {skip_reason}")
    mismatch_count, total = test.check_outputs(inputs, outputs, n), sum(map(torch.numel, outputs))
    detail = f"{mismatch_count:,} of {total:,} elements are wrong"
    if is_bulk_overflow and 0 < mismatch_count < total * _NOISE_FRACTION:
        return Outcome("skipped", f"{detail}, too few to distinguish from rounding")
    repair = next((event.action for event in bigsafe.events()), "")
    return Outcome("silent", detail) if mismatch_count else Outcome("right", repair)


def _depends_on_stride(test: DifferentialTest, n: int) -> bool:
    """The reference for a large stride is a contiguous copy, but some ops mishandle any stride."""
    stride = max(layout.numel() for layout in test.get_input_layouts(n)) + 64
    control = copy(test)
    control.spec = test.spec | {"stride": stride}
    return bool(control.check_outputs(*control.run_large(n), n))


def _select_dtype(case: Case, run: Runner) -> tuple[DifferentialTest | None, str | None]:
    """Return the test for the first dtype that passes a small run, or else the failure reason."""
    result = None
    for dtype in case.dtypes:
        test = DifferentialTest(case.spec | {"dtype": dtype}, run)
        try:
            mismatch_count = test.run_small()
        except Exception as error:
            reason = _summarize_error(error)
            continue
        if not mismatch_count:
            return test, None
        result = result or (test, "chunks differ even when small")
    return result or (None, f"it fails even when small: {reason}")


def _compute_size(test: DifferentialTest, element_count: int) -> int:
    """Return the size at which the fastest-growing tensor has `element_count` elements."""
    sizes = test.unit, 2 * test.unit
    small, large = (test.get_input_layouts(n) + test.get_output_layouts(n) for n in sizes)
    growth = max(b.numel() - a.numel() for a, b in zip(small, large, strict=True))
    return int(-(-element_count // growth) * test.unit)


def _find_short_grid_size(test: DifferentialTest, n: int) -> int:
    """Return the next size at which a grid computed in float32 omits the output's last block."""
    row_length = test.prototypes[0].numel() // test.unit if any(test.growth[0]) else 0
    for size in range(n, n + 1024):
        element_count = size * row_length
        if compute_float32_grid(element_count) <= element_count // 1024 * 1024 < element_count:
            return size
    raise ValueError("no size of its output is rounded down")


def _limit_memory(case: Case, device: str, nbytes: int) -> None:
    if device == "cpu":
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = pages * resource.getpagesize() + nbytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
    if case.runtime == "cupy":
        import cupy

        cupy.get_default_memory_pool().set_limit(size=nbytes)


def _is_device_usable(device: str) -> bool:
    """A pending launch error is raised once. A lost context fails every time."""
    for _ in range(2):
        with suppress(Exception):
            return bool(torch.ones(1, device=device).item())
    return False


def _summarize_error(error: Exception) -> str:
    """Return the first line of `error`, without directories or the host name."""
    line = re.sub(r"\S*/([\w.]+)", r"\1", str(error).strip().partition("\n")[0])
    # ONNX Runtime gives the cause last, after C++ signatures.
    line = re.sub(r".*(Status Message: |(?=CUDA failure)|(?=CUDNN failure))", "", line)
    line = line.partition(" ; GPU=")[0]
    return f"{type(error).__name__}: {line}"[:240]
