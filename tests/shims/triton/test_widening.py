"""The Triton guard, on the IR of kernels compiled for an H100. None of this needs a device."""

import inspect
import mmap
import pickle

import pytest
import torch

import bigsafe
from bigsafe import settings

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from bigsafe_shims.triton.checker import TritonChecker  # noqa: E402
from tests.support.triton_interpreter import Interpreter, OutOfBoundsError  # noqa: E402
from tests.support.triton_samples import (  # noqa: E402
    COLUMNS,
    HAS_BLOCK_POINTERS,
    SAMPLES,
    create_operands,
    paged_attention,
)

LARGE_ROW_COUNT = 2**21 + 4096
CONSTANTS = {"autotuned": {"STEP": COLUMNS}, "with_heuristics": {"WIDTH": COLUMNS}}
WIDENED_SAMPLES = [name for name, sample in SAMPLES.items() if sample.action == "rerouted"]


def compile_and_check(function, grid, *arguments, capability=90, **constants):
    """Return the compiled kernel, and the widened kernel that the guard would launch or None."""
    types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
    signature = dict(zip(function.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(function, signature, constants)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    values = (*arguments, *constants.values())
    return kernel, TritonChecker(kernel).check_launch(
        (*grid, 1, 1)[:3], values, settings.get_settings()
    )


def check_sample(name, x, y, table):
    sample, constants = SAMPLES[name], CONSTANTS.get(name, {})
    grid = sample.grid(len(x))
    grid = grid({"n": x.numel(), **constants}) if callable(grid) else grid
    arguments = x, y, table, len(x), COLUMNS, x.numel()
    function = sample.kernel.fn if constants else sample.kernel
    return *compile_and_check(function, grid, *arguments, **constants), grid, arguments


def get_action(name, rows, events):
    try:
        check_sample(name, *create_operands(rows, "meta"))
    except bigsafe.IndexOverflowError as error:
        assert events == [error.event]  # noqa: PT017
    return events[0].action if events else None


@pytest.fixture(autouse=True)
def _unchanged_guard_status():
    before = bigsafe.status().guards["triton"]
    yield
    assert bigsafe.status().guards["triton"] == before


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("rows", [LARGE_ROW_COUNT, 2 * LARGE_ROW_COUNT])
def test_action_past_the_limit(name, rows, events):
    assert get_action(name, rows, events) == SAMPLES[name].action


@pytest.mark.parametrize("name", SAMPLES)
def test_no_action_when_grid_and_arguments_bound_the_indices(name, events):
    # A running sum is bounded as if each term were the largest.
    rows = 1024 if name == "scanned_offsets" else 2**21 - 4096
    assert get_action(name, rows, events) is None


def allocate_lazy_zeros(rows):
    """Return zeros whose pages are allocated only when they are expected_value."""
    pages = mmap.mmap(-1, rows * COLUMNS, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.int8).view(rows, COLUMNS)


@pytest.mark.parametrize("name", WIDENED_SAMPLES)
def test_only_the_widened_kernel_computes_the_last_rows_correctly(name):
    x, y = allocate_lazy_zeros(LARGE_ROW_COUNT), allocate_lazy_zeros(LARGE_ROW_COUNT)
    table = torch.arange(LARGE_ROW_COUNT, dtype=torch.int32).flip(0)
    x[-32:] = torch.randint(1, 60, (32, COLUMNS))
    kernel, widened, grid, arguments = check_sample(name, x, y, table)
    is_tiled = len(grid) == 2
    program = (0,) if name == "gather" else (min(grid[0], LARGE_ROW_COUNT) - 1,)
    slices = (slice(-32, None), slice(32)) if is_tiled else (slice(-1, None), slice(None))
    indices = torch.arange((LARGE_ROW_COUNT - 32) * COLUMNS, LARGE_ROW_COUNT * COLUMNS).view(
        32, COLUMNS
    )
    expected = SAMPLES[name].expected(x[-32:], indices)[slices].to(torch.int8)

    def is_correct(compiled):
        y[-32:] = -128
        try:
            Interpreter(compiled, grid, arguments).run_program(program)
        except OutOfBoundsError:
            return False
        return torch.equal(y[slices], expected)

    assert is_correct(widened)
    assert not is_correct(kernel)


@pytest.mark.parametrize("name", SAMPLES)
def test_lowered_limit_takes_the_same_path(name, events):
    with bigsafe.override(limit=4096):
        assert get_action(name, 64, events) == SAMPLES[name].action


def test_paged_attention_over_20_gb_runs_unchanged(events):
    cache = torch.empty(305_176, 16, 8, 128, dtype=torch.float16, device="meta")
    q = torch.empty(64, 8, 128, dtype=torch.float16, device="meta")
    pages = torch.empty(64, 2048, dtype=torch.int32, device="meta")
    arguments = q, q, cache, cache, pages, pages[:, 0].contiguous(), 2048
    assert compile_and_check(paged_attention, (64, 8), *arguments, PAGE=16, D=128)[1] is None
    assert events == []


@pytest.mark.parametrize("capability", [80, 90])
def test_descriptors_and_tuples(capability):
    @triton.jit
    def copy_row(source, target):
        row = tl.program_id(0)
        values = source.load([row, 0])
        tl.store(target[0] + row * target[1] + tl.arange(0, 1024)[None, :], values)

    for rows in 2**20, LARGE_ROW_COUNT:
        x = create_operands(rows, "meta")[0]
        source = TensorDescriptor.from_tensor(x, [1, COLUMNS])
        _, widened = compile_and_check(
            copy_row, (rows,), source, (x, COLUMNS), capability=capability
        )
        assert (widened is not None) == (rows == LARGE_ROW_COUNT)


def test_mask_alone_is_widened():
    @triton.jit
    def fill_rows(x, n):
        lanes = tl.arange(0, 1024)
        tl.store(x + tl.program_id(0).to(tl.int64) * 1024 + lanes, 1, tl.program_id(0) * 1024 < n)

    x = allocate_lazy_zeros(LARGE_ROW_COUNT)
    kernel, widened = compile_and_check(fill_rows, (LARGE_ROW_COUNT,), x, 1024)
    for compiled, expected_value in (widened, 0), (kernel, 1):
        Interpreter(compiled, (LARGE_ROW_COUNT,), (x, 1024)).run_program((LARGE_ROW_COUNT - 1,))
        assert x[-1, 0] == expected_value


def test_hash_into_a_large_table_is_not_widened():
    @triton.jit
    def count_keys(keys, table, slots):
        slot = (tl.load(keys + tl.program_id(0)).to(tl.uint32) * 2654435761 >> 3) % slots.to(
            tl.uint32
        )
        tl.atomic_add(table + slot.to(tl.int64) * 8, 1)

    keys = torch.empty(1000, dtype=torch.int32, device="meta")
    table = torch.empty(2**32, dtype=torch.int32, device="meta")
    assert compile_and_check(count_keys, (1000,), keys, table, 2**29)[1] is None


def test_index_that_is_stored_in_32_bits_is_refused():
    @triton.jit
    def store_indices(out):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + i, i)

    out = torch.empty(LARGE_ROW_COUNT * 1024, dtype=torch.int64, device="meta")
    assert compile_and_check(store_indices, (LARGE_ROW_COUNT,), out)[1] is not None
    with pytest.raises(bigsafe.IndexOverflowError, match=r"tt\.store at .* needs 32 bits"):
        compile_and_check(store_indices, (LARGE_ROW_COUNT,), out.int())


@triton.jit
def ragged_rows(x, table, columns):
    start = tl.load(table)
    for row in range(start, tl.load(table + 1), 4):
        tl.store(x + row * columns + tl.arange(0, 1024), 1)


@triton.jit
def recorded_slot(x, table, columns):
    slot = tl.load(table + 2) * 4 + 3
    tl.store(table + 3, slot)
    tl.store(x + slot * columns + tl.arange(0, 1024), 1)


@triton.jit
def nibble_offsets(x, table, columns):
    nibbles = tl.load(table) * columns * 2 + tl.arange(0, 2048)
    tl.store(x + (nibbles >> 1), 1)


@triton.jit
def divmod_offsets(x, table, columns):
    i = tl.load(table) * columns + tl.arange(0, 1024)
    tl.store(x + (i // columns).to(tl.int64) * columns + i % columns, 1)


@pytest.mark.parametrize("function", [ragged_rows, recorded_slot, nibble_offsets, divmod_offsets])
def test_loaded_index_with_other_uses_is_widened(function):
    x = allocate_lazy_zeros(LARGE_ROW_COUNT)
    table = torch.tensor(
        [LARGE_ROW_COUNT - 1, LARGE_ROW_COUNT, LARGE_ROW_COUNT // 4 - 1, 0], dtype=torch.int32
    )
    _, widened = compile_and_check(function, (1,), x, table, COLUMNS)
    Interpreter(widened, (1,), (x, table, COLUMNS)).run_program((0,))
    assert x[-1].eq(1).all()
    assert table[3] == (LARGE_ROW_COUNT - 1 if function is recorded_slot else 0)


def test_large_odd_stride_is_not_treated_as_a_hash():
    x = torch.empty(4096, 2**20 + 1, dtype=torch.int8, device="meta")
    table = torch.empty(4, dtype=torch.int32, device="meta")
    assert compile_and_check(nibble_offsets, (1,), x, table, 2**20 + 1)[1] is not None


@pytest.mark.skipif(not HAS_BLOCK_POINTERS, reason="Triton 3.9 has no block pointers")
def test_block_pointer_over_loaded_lengths_is_widened():
    @triton.jit
    def fill_tile(x, starts, columns):
        start = tl.load(starts).to(tl.int32)
        shape = tl.load(starts + 1).to(tl.int32) - start, columns
        tile = tl.make_block_ptr(x + start * columns, shape, (columns, 1), (0, 0), (4, 32), (1, 0))
        tl.store(tile, tl.full((4, 32), 1, tl.int8), boundary_check=(0,))

    x = allocate_lazy_zeros(LARGE_ROW_COUNT)
    starts = torch.tensor([LARGE_ROW_COUNT - 3, LARGE_ROW_COUNT - 1])
    _, widened = compile_and_check(fill_tile, (1,), x, starts, COLUMNS)
    Interpreter(widened, (1,), (x, starts, COLUMNS)).run_program((0,))
    assert x[-4:, 0].tolist() == [0, 1, 1, 0]


def test_size_class_reuses_the_widened_kernel(monkeypatch):
    kernel, _, grid, arguments = check_sample(
        "row_stride", *create_operands(LARGE_ROW_COUNT, "meta")
    )
    checker = TritonChecker(kernel)
    widened = checker.check_launch((*grid, 1, 1), arguments, settings.get_settings())
    monkeypatch.setattr("bigsafe_shims.triton.checker.widen_ir", None)
    assert (
        checker.check_launch((LARGE_ROW_COUNT - 1, 1, 1), arguments, settings.get_settings())
        is widened
    )


def test_safe_launch_cache_does_not_match_other_launches(monkeypatch):
    kernel, _, _, small = check_sample("row_stride", *create_operands(2**20, "meta"))
    checker, large = TritonChecker(kernel), (*create_operands(LARGE_ROW_COUNT, "meta"), *small[3:])

    def is_widened(program_count, arguments):
        return (
            checker.check_launch((program_count, 1, 1), arguments, settings.get_settings())
            is not None
        )

    assert not is_widened(2**20, small)
    assert not is_widened(2**20, large)
    assert is_widened(LARGE_ROW_COUNT, large)
    assert is_widened(2**20, (*large[:4], 2 * COLUMNS + 1, large[5]))
    with bigsafe.override(limit=2**20):
        assert is_widened(2**20, small)
    monkeypatch.setattr("bigsafe_shims.triton.checker.FlatArguments", None)
    assert not is_widened(2**20, small)


def test_safe_launch_cache_does_not_match_a_larger_table():
    kernel, _, grid, small = check_sample("gather", *create_operands(2**20, "meta"))
    checker, x = TritonChecker(kernel), create_operands(LARGE_ROW_COUNT, "meta")[0]
    for arguments in (small, (x, *small[1:]), (x[: 2**20], *small[1:])):
        values = (*grid, 1, 1), arguments, settings.get_settings()
        assert (checker.check_launch(*values) is None) == (
            TritonChecker(kernel).check_launch(*values) is None
        )
    assert checker.check_launch((*grid, 1, 1), (x, *small[1:]), settings.get_settings()) is not None


def test_strict_mode_names_the_kernel_and_line():
    _, first_line = inspect.getsourcelines(SAMPLES["row_stride"].kernel.fn)
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError) as error_info:
        check_sample("row_stride", *create_operands(LARGE_ROW_COUNT, "meta"))
    message = str(pickle.loads(pickle.dumps(error_info.value)))
    assert (
        f"triton_samples.py:{first_line + 2} can reach {LARGE_ROW_COUNT * COLUMNS - 1:,}" in message
    )
    assert "BIGSAFE_MODE=repair would repair it" in message
    assert "BIGSAFE_ALLOW=triton.row_stride " in message


@pytest.mark.parametrize(
    ("overrides", "actions"),
    [({"mode": "report"}, ["reported"]), ({"mode": "off"}, []), ({"allow": "triton.row_*"}, [])],
)
def test_settings_that_allow_the_launch(overrides, actions, events):
    with bigsafe.override(**overrides):
        assert check_sample("row_stride", *create_operands(LARGE_ROW_COUNT, "meta"))[1] is None
    assert [event.action for event in events] == actions


@pytest.mark.parametrize("imports", ["bigsafe, triton", "triton, bigsafe"])
def test_guard_is_installed_in_either_import_order(python, imports):
    script = f"import {imports}; print(bigsafe.status().guards['triton'].state)"
    assert python(script).stdout == "guarded\n"
