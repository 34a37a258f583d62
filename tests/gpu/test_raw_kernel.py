import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import bigsafe

cupy = pytest.importorskip("cupy")
CODE = (Path(__file__).parents[1] / "support/raw_samples.cu").read_text()
BLOCK_SIZE = 256


@pytest.fixture(autouse=True)
def _memory_pool_cleanup():
    yield
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture(scope="module")
def module():
    return cupy.RawModule(code=CODE, name_expressions=["fill<int>", "fill<size_t>"])


def launch_per_element(kernel, x):
    kernel((-(-x.size // BLOCK_SIZE),), (BLOCK_SIZE,), (x, x.size))


def is_filled_with(x, value):
    chunks = (torch.from_dlpack(x[start : start + 2**28]) for start in range(0, x.size, 2**28))
    return all(chunk.eq(value).all() for chunk in chunks)


def test_grid_stride_loop_is_refused_with_int_and_runs_with_size_t(events):
    x = cupy.zeros(12 * 10**8, "int8")
    with pytest.raises(bigsafe.IndexOverflowError, match=r"narrow_grid_stride .* line \d+"):
        launch_per_element(cupy.RawKernel(CODE, "narrow_grid_stride"), x)
    assert is_filled_with(x, 0)
    launch_per_element(cupy.RawKernel(CODE, "wide_grid_stride"), x)
    assert is_filled_with(x, 1)
    assert [event.action for event in events] == ["raised"]


@pytest.mark.parametrize(
    ("name", "max_safe_size"),
    [
        ("narrow_grid_stride", 2**30),
        ("narrow_signed", 2**31),
        ("narrow_unsigned", 2**32),
        ("narrow_size", 2**31 - 1),
    ],
)
def test_largest_accepted_launch_is_correct(name, max_safe_size, module):
    x = cupy.zeros(max_safe_size + 1, "int8")
    kernel = module.get_function(name)
    launch_per_element(kernel, x[:-1])
    with pytest.raises(bigsafe.IndexOverflowError):
        launch_per_element(kernel, x)
    assert is_filled_with(x[:-1], 1)
    assert is_filled_with(x[-1:], 0)


def test_gather_through_int32_indices(module):
    rows = 2**21 + 8
    x = cupy.zeros(rows * 1024, "int8")
    table = cupy.array([rows - 1], "int32")
    arguments = (1,), (BLOCK_SIZE,), (x, table, np.int32(rows), np.int32(1024))
    with pytest.raises(bigsafe.IndexOverflowError):
        module.get_function("narrow_gather")(*arguments)
    module.get_function("wide_gather")(*arguments)
    assert is_filled_with(x[-1024:], 1)


def test_template_instances_survive_pickling(module):
    narrow, wide = (module.get_function(f"fill<{index}>") for index in ("int", "size_t"))
    assert type(narrow) is cupy.RawKernel
    x = cupy.zeros(12 * 10**8, "int8")
    with pytest.raises(bigsafe.IndexOverflowError):
        launch_per_element(pickle.loads(pickle.dumps(narrow)), x)
    launch_per_element(pickle.loads(pickle.dumps(wide)), x)
    assert is_filled_with(x, 1)


def test_small_launch_is_unchanged(module, events):
    x = cupy.zeros(1000, "int8")
    module.get_function("narrow_signed")(
        grid=(4,), block=(BLOCK_SIZE,), args=(x, 1000), shared_mem=0
    )
    assert is_filled_with(x, 1)
    assert events == []
