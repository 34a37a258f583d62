"""Checks shared by the GPU tests."""

import pytest
import torch

import bigsafe
from bigsafe.kernels.view import View
from bigsafe_shims.torch.describe import list_tensors
from tests.support.torch_samples import as_tuple

ABOVE_2_31 = int(1.04 * 2**31)
ABOVE_2_32 = 2**32 + 2**25


def create_random_tensor(*shape, dtype=torch.float16):
    return torch.randn(*shape, dtype=dtype, device="cuda")


def create_view(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype)


def poison_memory(nbytes):
    """Fill with NaN the `nbytes` that torch's allocator will reuse next."""
    torch.cuda.empty_cache()
    torch.full((nbytes,), 255, dtype=torch.uint8, device="cuda")


def run_within_memory_budget(function, *arguments):
    """Call `function`, and assert that its peak temporary memory is at most 1 GiB."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    results = function(*arguments)
    inputs = list_tensors([arguments, getattr(function, "__self__", 0)])
    input_pointers = {tensor.data_ptr() for tensor in inputs}
    output_bytes = sum(
        t.nbytes for t in list_tensors(results) if t.data_ptr() not in input_pointers
    )
    retained_bytes = max(output_bytes, torch.cuda.memory_allocated() - initial_bytes)
    temporary_bytes = torch.cuda.max_memory_allocated() - initial_bytes - retained_bytes
    assert temporary_bytes <= 2**30, f"{temporary_bytes / 2**30:.2f} GiB of temporary memory"
    return results


def count_repairs():
    counts = bigsafe.status().counts
    return sum(count for (_, action), count in counts.items() if action in ("chunked", "rerouted"))


def run_and_assert_repaired(function, *arguments):
    """Call `function` at real size with evidence disabled, and assert that it was repaired."""
    initial_count = count_repairs()
    with bigsafe.override(limit=2**31 - 2):
        results = run_within_memory_budget(function, *arguments)
    assert count_repairs() > initial_count, "the call recorded no chunked or rerouted event"
    return results


def assert_rows_match(results, function, *inputs, tolerance=2e-3):
    """Compare every element of `results` with the unguarded `function` on chunks of rows."""
    chunk_rows = max(2**26 // max(t[0].numel() for t in (*inputs, *as_tuple(results))), 1)
    with bigsafe.override(mode="off"):
        for start in range(0, len(inputs[0]), chunk_rows):
            rows = slice(start, start + chunk_rows)
            expected = as_tuple(function(*(t[rows].contiguous() for t in inputs)))
            actual = tuple(result[rows] for result in as_tuple(results))
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_refused_before_any_launch(function):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
            function()
        torch.ones(1, device="cuda")  # Verifies that the profiler records launches.
        torch.cuda.synchronize()
    launches = [e.name for e in profile.events() if e.device_type.name == "CUDA"]
    assert len(launches) == 1, launches
