"""ONNX attention at batch 1: a run with scores past 2^32, against the largest safe run."""

import gc
import math
import threading
from collections.abc import Callable

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import bigsafe
from benchmarks.timing import measure_medians
from tests.support import onnx_models
from tests.support.onnx_cuda import CUDA, bind_tensors

HEAD_COUNT = 16
# Multiples of 8, so that the runtime's own GEMMs are aligned.
LENGTHS = math.isqrt(2**31 // HEAD_COUNT) // 8 * 8, 16_896, 24_000


def prepare_run(length: int) -> tuple[Callable[[], object], int]:
    """Return the call, and the peak device memory of its first two runs, in bytes."""
    gc.collect()
    x = torch.randn(1, length, 128, dtype=torch.half, device="cuda")
    run, y = bind_tensors(
        onnx_models.create_session(onnx_models.build_long_attention(np.float16), [CUDA]), x
    )
    free_bytes, stop_polling = [torch.cuda.mem_get_info()[0]], threading.Event()

    def poll_free_memory() -> None:
        while not stop_polling.wait(0.0005):
            free_bytes.append(torch.cuda.mem_get_info()[0])

    polling_thread = threading.Thread(target=poll_free_memory)
    polling_thread.start()
    run(), run()
    stop_polling.set()
    polling_thread.join()
    return lambda: (run(), x, y), free_bytes[0] - min(*free_bytes, torch.cuda.mem_get_info()[0])


def main() -> None:
    prepare_run(128)  # Loads the libraries' kernels.
    calls, peaks = zip(*map(prepare_run, LENGTHS), strict=True)
    assert len(bigsafe.events()) == 2 * len(LENGTHS[1:])
    seconds = measure_medians(dict(enumerate(calls)), rounds=7, synchronize=torch.cuda.synchronize)
    table = Table("Length", "Scores", "ms", "Throughput relative to the safe run", "Peak GiB")
    for length, duration, peak in zip(LENGTHS, seconds.values(), peaks, strict=True):
        throughput = length**2 / duration / (LENGTHS[0] ** 2 / seconds[0])
        cells = (
            f"{HEAD_COUNT * length**2:.2e}",
            f"{1000 * duration:.1f}",
            f"{throughput:.2f}",
            f"{peak / 2**30:.1f}",
        )
        table.add_row(f"{length:,}", *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
