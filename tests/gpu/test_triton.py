import pytest
import torch

import bigsafe

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tests.support.triton_samples import COLUMNS, SAMPLES, create_operands, paged_attention  # noqa: E402

LARGE_ROW_COUNT = 2**21 + 4096
CHUNK_ROWS = 2**16
ROW_STRIDE = SAMPLES["row_stride"]


def create_random_operands(rows):
    x, y, table = create_operands(rows, "cuda")
    for chunk in x.split(CHUNK_ROWS):
        chunk.random_(1, 60)
    return x, y.fill_(-128), table


def assert_correct(sample, x, y):
    for start in range(0, len(x), CHUNK_ROWS):
        rows = x[start : start + CHUNK_ROWS]
        indices = torch.arange(rows.numel(), device="cuda").view_as(rows) + start * COLUMNS
        expected = sample.expected(rows, indices).to(torch.int8)
        assert torch.equal(y[start : start + CHUNK_ROWS], expected), f"from row {start}"


def get_actions(events):
    return {event.action for event in events if event.op.startswith("triton.")}


@pytest.mark.parametrize("name", SAMPLES)
def test_unchanged_when_small_and_correct_or_refused_when_large(name, events):
    sample = SAMPLES[name]
    x, y, table = create_random_operands(2048)
    unguarded = y.clone()
    sample.launch_kernel(x, y, table)
    with bigsafe.override(mode="off"):
        sample.launch_kernel(x, unguarded, table)
    assert torch.equal(y, unguarded)
    assert_correct(sample, x, y)
    assert not get_actions(events)

    x, y, table = create_random_operands(LARGE_ROW_COUNT)
    if sample.action == "raised":
        with pytest.raises(bigsafe.IndexOverflowError, match=rf"triton\.{name} .*samples\.py:\d+"):
            sample.launch_kernel(x, y, table)
        assert y[0].eq(-128).all()
    else:
        sample.launch_kernel(x, y, table)
        assert_correct(sample, x, y)
    assert get_actions(events) == {sample.action} - {None}


@pytest.mark.parametrize("name", ["masked", "wrapping_hash"])
def test_past_2_32(name):
    x, y, table = create_random_operands(2 * LARGE_ROW_COUNT)
    SAMPLES[name].launch_kernel(x, y, table)
    assert_correct(SAMPLES[name], x, y)


@triton.jit
def copy_rows(x, y, stride, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.load(x + offsets))


@triton.jit
def gather_rows(x, indices, y, stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(y + row * BLOCK + columns, tl.load(x + tl.load(indices + row) * stride + columns))


def test_bf16_rows_and_a_gather_through_int32_indices(events):
    x = torch.empty(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    for chunk in x.split(CHUNK_ROWS):
        chunk.normal_()
    y = torch.zeros_like(x)
    copy_rows[(len(x),)](x, y, 4096, 4096)
    assert all(map(torch.equal, x.split(CHUNK_ROWS), y.split(CHUNK_ROWS)))
    rows = [0, 524_415, 7, 524_288, 524_287]
    gathered = torch.zeros_like(x[:5])
    gather_rows[(5,)](x, torch.tensor(rows, dtype=torch.int32, device="cuda"), gathered, 4096, 4096)
    assert torch.equal(gathered, torch.stack([x[row] for row in rows]))
    assert get_actions(events) == {"rerouted"}


def test_paged_attention_over_20_gb_runs_unchanged(events):
    page_count, lengths = 305_176, [100, 128, 1]
    keys, values = torch.empty(2, page_count, 16, 8, 128, dtype=torch.float16, device="cuda")
    pages = [[page_count - 1 - 9001 * (3 * k + s) for k in range(8)] for s in range(3)]
    for page in (page for row in pages for page in row):
        keys[page].normal_(std=0.3)
        values[page].normal_()
    q = torch.randn(3, 8, 128, dtype=torch.float16, device="cuda")
    out = torch.empty_like(q)
    tables = [torch.tensor(table, dtype=torch.int32, device="cuda") for table in (pages, lengths)]
    with bigsafe.override(mode="strict"):
        paged_attention[(3, 8)](out, q, keys, values, *tables, 8, PAGE=16, D=128)
    for s, length in enumerate(lengths):
        k, v = (torch.cat([t[page] for page in pages[s]])[:length].float() for t in (keys, values))
        weights = (k * q[s]).sum(-1, keepdim=True).softmax(0)
        torch.testing.assert_close(out[s].float(), (weights * v).sum(0), atol=2e-2, rtol=2e-2)
    assert not get_actions(events)


def test_warmup_launches_nothing_and_its_kernel_is_guarded(events):
    x, y, table = create_random_operands(LARGE_ROW_COUNT)
    arguments = x, y, table, LARGE_ROW_COUNT, COLUMNS, x.numel()
    kernel = ROW_STRIDE.kernel.warmup(*arguments, grid=(LARGE_ROW_COUNT,))
    assert not get_actions(events)
    kernel[LARGE_ROW_COUNT, 1, 1](*arguments)
    assert_correct(ROW_STRIDE, x, y)


def test_widened_kernel_is_captured_in_a_cuda_graph():
    x, y, table = create_random_operands(LARGE_ROW_COUNT)
    ROW_STRIDE.launch_kernel(x, y, table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ROW_STRIDE.launch_kernel(x, y, table)
    y.fill_(-128)
    graph.replay()
    assert_correct(ROW_STRIDE, x, y)


def test_dynamo_still_traces_a_user_kernel(events):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def copy_tensor(x):
        y = torch.empty_like(x)
        copy_rows[(len(x),)](x, y, 128, 128)
        return y

    x = torch.randn(64, 128, device="cuda")
    with bigsafe.override(limit=4096, allow="aten.*"):
        assert torch.equal(copy_tensor(x), x)
    assert get_actions(events) == {"rerouted"}
