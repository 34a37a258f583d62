"""Triton kernels in typical styles, each with a launch and a reference in torch.

Every kernel maps an int8 matrix `x` to an int8 `y`, and may also read a small index table.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bigsafe.planning.calls import parse_release

COLUMNS = 1024
BLOCK = tl.constexpr(COLUMNS)
TILE = tl.constexpr(32)
PROGRAM_COUNT = 1024


class Sample(NamedTuple):
    kernel: object
    grid: Callable  # takes the row count
    expected: Callable  # takes rows of x and the int64 indices of their elements
    action: str | None  # the guard's action past the limit

    def launch_kernel(self, x, y, table):
        return self.kernel[self.grid(len(x))](x, y, table, len(x), x.stride(0), x.numel())


SAMPLES = {}
HAS_BLOCK_POINTERS = parse_release(triton.__version__) < (3, 9)


def register_sample(
    expected=lambda x, i: x + 1, grid=lambda rows: (rows,), action="rerouted", decorator=None
):
    def register_function(function):
        kernel = triton.jit(function)
        if HAS_BLOCK_POINTERS or "block_pointer" not in function.__name__:
            SAMPLES[function.__name__] = Sample(
                decorator(kernel) if decorator else kernel, grid, expected, action
            )
        return kernel

    return register_function


def create_operands(rows, device):
    """`table` holds the row indices in descending order."""
    x = torch.empty(rows, COLUMNS, dtype=torch.int8, device=device)
    table = torch.arange(rows, dtype=torch.int32, device=device).flip(0)
    return x, torch.empty_like(x), table


def get_persistent_grid(rows):
    return (PROGRAM_COUNT,)


def get_tiled_grid(rows):
    return (rows // TILE.value, COLUMNS // TILE.value)


@triton.jit
def increment_elements(x, y, offsets):
    tl.store(y + offsets, tl.load(x + offsets) + 1)


@register_sample()
def row_stride(x, y, table, rows, stride, n):
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.load(x + offsets) + 1)


@register_sample(grid=lambda rows: (rows + 3,))
def masked(x, y, table, rows, stride, n):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n, other=0) + 1, mask=i < n)


@register_sample()
def widened_too_late(x, y, table, rows, stride, n):
    increment_elements(x, y, (tl.program_id(0) * stride).to(tl.int64) + tl.arange(0, BLOCK))


@register_sample()
def narrowed_again(x, y, table, rows, stride, n):
    increment_elements(
        x, y, (tl.program_id(0).to(tl.int64) * stride).to(tl.int32) + tl.arange(0, BLOCK)
    )


@register_sample()
def gather(x, y, table, rows, stride, n):
    increment_elements(x, y, tl.load(table + tl.program_id(0)) * stride + tl.arange(0, BLOCK))


@register_sample(grid=get_tiled_grid)
def tiled(x, y, table, rows, stride, n):
    r = tl.program_id(0) * TILE + tl.arange(0, TILE)
    c = tl.program_id(1) * TILE + tl.arange(0, TILE)
    increment_elements(x, y, r[:, None] * stride + c[None, :])


@register_sample()
def column_loop(x, y, table, rows, stride, n):
    for start in range(0, stride, 256):
        increment_elements(x, y, tl.program_id(0) * stride + start + tl.arange(0, 256))


@register_sample(grid=get_persistent_grid)
def row_loop(x, y, table, rows, stride, n):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        increment_elements(x, y, row * stride + tl.arange(0, BLOCK))


@register_sample(grid=get_persistent_grid)
def carried_offsets(x, y, table, rows, stride, n):
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    for _ in range(tl.program_id(0), rows, tl.num_programs(0)):
        increment_elements(x, y, offsets)
        offsets += tl.num_programs(0) * stride


@register_sample(grid=get_persistent_grid)
def while_loop(x, y, table, rows, stride, n):
    start = tl.program_id(0) * BLOCK
    while start < n:
        increment_elements(x, y, start + tl.arange(0, BLOCK))
        start += tl.num_programs(0) * BLOCK


@register_sample()
def loop_over_offsets(x, y, table, rows, stride, n):
    first = tl.program_id(0) * stride
    for start in range(first, first + stride, 512):
        increment_elements(x, y, start + tl.arange(0, 512))


@register_sample()
def branches(x, y, table, rows, stride, n):
    row = tl.program_id(0)
    if row % 2 == 0:
        start = (rows - 2 - row) * stride
        tl.debug_barrier()  # It prevents the branch from becoming a select.
    else:
        start = row * stride
    increment_elements(x, y, start + tl.arange(0, BLOCK))


@register_sample(grid=lambda rows: (rows + 7,))
def early_return(x, y, table, rows, stride, n):
    start = tl.program_id(0) * stride
    if start >= n:
        return
    increment_elements(x, y, start + tl.arange(0, BLOCK))


@register_sample()
def div_and_mod(x, y, table, rows, stride, n):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    increment_elements(x, y, (i // stride).to(tl.int64) * stride + i % stride)


@register_sample()
def clamped(x, y, table, rows, stride, n):
    increment_elements(x, y, tl.minimum(tl.program_id(0) * stride + tl.arange(0, BLOCK), n - 1))


@register_sample()
def scanned_offsets(x, y, table, rows, stride, n):
    steps = tl.where(tl.arange(0, BLOCK) == 0, tl.program_id(0) * stride, 1)
    increment_elements(x, y, tl.cumsum(steps, 0))


@register_sample()
def block_pointer(x, y, table, rows, stride, n):
    start = tl.program_id(0) * stride
    source = tl.make_block_ptr(x + start, (stride,), (1,), (0,), (512,), (0,))
    target = tl.make_block_ptr(y + start, (stride,), (1,), (0,), (512,), (0,))
    for _ in range(2):
        tl.store(target, tl.load(source, boundary_check=(0,)) + 1, boundary_check=(0,))
        source, target = tl.advance(source, (512,)), tl.advance(target, (512,))


@register_sample()
def atomic(x, y, table, rows, stride, n):
    words = (tl.program_id(0) * stride + 4 * tl.arange(0, BLOCK // 4)) // 4
    loaded = tl.load(x.to(tl.pointer_type(tl.int32)) + words)
    # No byte of x is large enough to carry into the next.
    tl.atomic_xchg(y.to(tl.pointer_type(tl.int32)) + words, loaded + 0x01010101, sem="relaxed")


@register_sample(lambda x, i: x - x.amax(1, keepdim=True))
def row_maximum(x, y, table, rows, stride, n):
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    row = tl.load(x + offsets)
    tl.store(y + offsets, (row - tl.max(row, 0)).to(tl.int8))


@register_sample(lambda x, i: x, get_tiled_grid)
def times_identity(x, y, table, rows, stride, n):
    k = tl.arange(0, TILE)
    offsets = (tl.program_id(0) * TILE + k)[:, None] * stride + tl.program_id(1) * TILE + k[None, :]
    identity = (k[:, None] == k[None, :]).to(tl.float16)
    tl.store(y + offsets, tl.dot(tl.load(x + offsets).to(tl.float16), identity).to(tl.int8))


@register_sample(lambda x, i: x + i % 7)
def index_as_data(x, y, table, rows, stride, n):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i) + (i % 7).to(tl.int8))


def compute_reference_hash(i):
    h = i * 0x45D9F3B & 0xFFFFFFFF
    return (h ^ h >> 16) % 61


@triton.jit
def compute_hash(i):
    h = i.to(tl.uint32) * 0x45D9F3B
    return ((h ^ (h >> 16)) % 61).to(tl.int8)


@register_sample(lambda x, i: x + compute_reference_hash(i))
def wrapping_hash(x, y, table, rows, stride, n):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i) + compute_hash(i))


def autotune_kernel(kernel):
    configs = [triton.Config({"STEP": step}) for step in (512, 1024)]

    def benchmark_once(call, quantiles):  # Any ranking is valid, and this one needs no device.
        call()
        return [1.0] * len(quantiles)

    return triton.autotune(configs, key=["n"], do_bench=benchmark_once)(kernel)


@register_sample(
    grid=lambda rows: lambda meta: (meta["n"] // meta["STEP"],), decorator=autotune_kernel
)
def autotuned(x, y, table, rows, stride, n, STEP: tl.constexpr):
    increment_elements(x, y, tl.program_id(0) * STEP + tl.arange(0, STEP))


@register_sample(decorator=triton.heuristics({"WIDTH": lambda arguments: arguments["stride"]}))
def with_heuristics(x, y, table, rows, stride, n, WIDTH: tl.constexpr):
    increment_elements(x, y, tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))


@register_sample(action=None)
def already_wide(x, y, table, rows, stride, n):
    increment_elements(x, y, tl.program_id(0).to(tl.int64) * stride + tl.arange(0, BLOCK))


@register_sample(action=None)
def expanded_remainder(x, y, table, rows, stride, n):
    row = tl.load(table + tl.program_id(0))
    page = row // 4
    increment_elements(
        x, y, page.to(tl.int64) * 4 * stride + (row - page * 4) * stride + tl.arange(0, BLOCK)
    )


@register_sample(action=None)
def wide_gather(x, y, table, rows, stride, n):
    increment_elements(
        x, y, tl.load(table + tl.program_id(0)).to(tl.int64) * stride + tl.arange(0, BLOCK)
    )


@register_sample(lambda x, i: x + compute_reference_hash(i), action=None)
def wide_with_hash(x, y, table, rows, stride, n):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i) + compute_hash(i), mask=compute_hash(i) < 61)


@register_sample(grid=get_tiled_grid, action=None)
def full_tensor_block_pointer(x, y, table, rows, stride, n):
    origin = (tl.program_id(0) * TILE, tl.program_id(1) * TILE)
    source = tl.make_block_ptr(x, (rows, stride), (stride, 1), origin, (TILE, TILE), (1, 0))
    target = tl.make_block_ptr(y, (rows, stride), (stride, 1), origin, (TILE, TILE), (1, 0))
    tl.store(target, tl.load(source) + 1)


@register_sample(lambda x, i: x + ((i * 31).int() >> 28), action="raised")
def ambiguous_wraparound(x, y, table, rows, stride, n):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i) + (i * 31 >> 28).to(tl.int8))


@triton.jit(noinline=True)
def increment_row(x, y, start):
    increment_elements(x, y, start + tl.arange(0, BLOCK))


@register_sample(action="raised")
def not_inlined(x, y, table, rows, stride, n):
    increment_row(x, y, tl.program_id(0) * stride)


@triton.jit
def paged_attention(
    out, q, keys, values, pages, lengths, max_pages, PAGE: tl.constexpr, D: tl.constexpr
):
    """One query for each sequence and head, over caches of [page, token, head, D]."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    d, t = tl.arange(0, D), tl.arange(0, PAGE)
    query_offsets = (sequence * heads + head) * D + d
    query, length = tl.load(q + query_offsets).to(tl.float32), tl.load(lengths + sequence)
    running_max, total, weighted = float("-inf"), 0.0, tl.zeros((D,), tl.float32)
    for k in range(tl.cdiv(length, PAGE)):
        page = tl.load(pages + sequence * max_pages + k).to(tl.int64)
        offsets = page * (PAGE * heads * D) + (t[:, None] * heads + head) * D + d[None, :]
        mask = k * PAGE + t < length
        scores = tl.sum(tl.load(keys + offsets, mask[:, None], 0.0) * query[None, :], 1)
        scores = tl.where(mask, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 0))
        weights, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
        rows = tl.load(values + offsets, mask[:, None], 0.0)
        weighted = weighted * rescale + tl.sum(weights[:, None] * rows, 0)
        running_max, total = new_max, total * rescale + tl.sum(weights, 0)
    tl.store(out + query_offsets, weighted / total)
