"""ggml's CUDA backend at real size, with and without the guard."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.ggml_graphs import IS_AFFECTED, REPORTED_SHAPE, GraphBuilder, ggml

pytestmark = pytest.mark.skipif(not ggml.GGML_USE_CUDA, reason="needs ggml's CUDA backend")
TYPESTR = {ggml.GGML_TYPE_F32: "<f4", ggml.GGML_TYPE_F16: "<f2"}


def view_as_torch(tensor, shape):
    node = tensor.contents
    interface = {
        "shape": shape,
        "typestr": TYPESTR[node.type],
        "data": (node.data, False),
        "version": 2,
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def get_actions(events):
    return [event.action for event in events if event.op.startswith("ggml.")]


def count_mismatches(op, shape, tile, ggml_type=ggml.GGML_TYPE_F32, scheduled=False):
    with GraphBuilder(ggml.ggml_backend_cuda_init(0)) as builder:
        left, right = (builder.create_tensor(dims, ggml_type) for dims in (shape, tile))
        result = builder.apply_op(op, left, right)
        builder.allocate()
        a, b = view_as_torch(left, shape).normal_(), view_as_torch(right, tile).normal_()
        actual = view_as_torch(result, shape).fill_(torch.nan)
        torch.cuda.synchronize()
        if scheduled:
            scheduler = builder.create_scheduler(ggml.ggml_backend_cpu_init())
            assert (
                ggml.ggml_backend_sched_graph_compute(scheduler, builder.build_graph(result)) == 0
            )
        else:
            builder.compute(result)
        chunks = zip(a.split(512), b.expand(shape).split(512), actual.split(512), strict=True)
        return sum(int((getattr(torch, op)(x, y) != z).sum()) for x, y, z in chunks)


@pytest.mark.parametrize("scheduled", [False, True])
def test_reported_add_is_correct(scheduled, events):
    assert count_mismatches("add", REPORTED_SHAPE, REPORTED_SHAPE, scheduled=scheduled) == 0
    assert get_actions(events) == ["chunked"] * IS_AFFECTED


def test_tiled_product_past_uint32_is_correct(events):
    assert count_mismatches("mul", (2**15 + 9, 2**17), (2**17,), ggml.GGML_TYPE_F16) == 0
    assert get_actions(events) == ["chunked"]


def test_add_just_below_overflow_is_correct_without_repair(events):
    shape = (8116, 176384)
    assert count_mismatches("add", shape, shape) == 0
    assert get_actions(events) == []


@pytest.mark.skipif(not IS_AFFECTED, reason="needs ggml 0.15.2")
def test_reported_add_fails_without_the_guard(python):
    script = f"""
        import sys
        from {__name__} import REPORTED_SHAPE, count_mismatches
        print("wrong elements:", count_mismatches("add", REPORTED_SHAPE, REPORTED_SHAPE))
    """
    result = python(script, check=False, BIGSAFE_MODE="off", GGML_NO_BACKTRACE="1")
    print(f"\nUnguarded: exit status {result.returncode}\n{result.stdout}{result.stderr[-800:]}")
    crashed = "illegal memory access" in result.stderr
    assert crashed or int(result.stdout.split("wrong elements:")[1]) > 0
