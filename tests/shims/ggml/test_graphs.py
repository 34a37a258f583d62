"""The ggml guard on the real library's CPU backend. .ci/native runs this on two releases."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigsafe
from bigsafe_shims.ggml import bindings, fast_path
from tests.support.ggml_graphs import IS_AFFECTED, REPORTED_SHAPE, GraphBuilder, ggml, view_array

OPS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@pytest.fixture
def builder():
    with GraphBuilder() as builder:
        yield builder


@pytest.fixture
def as_cuda(monkeypatch):
    """The CPU backend computes, and is checked as CUDA's would be."""
    monkeypatch.setattr(bindings, "parse_device_name", lambda name: "cuda")


def random_normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def map_zeros(*shape):
    """Return zeros whose pages are committed only when written."""
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(shape)


def get_refusal(builder, result):
    """Return the refusal of an unallocated graph, or "". Its plan is never computed."""
    try:
        plan = ggml.ggml_backend_graph_plan_create(builder.backend, builder.build_graph(result))
    except bigsafe.IndexOverflowError as error:
        return str(error)
    ggml.ggml_backend_graph_plan_free(builder.backend, plan)
    return ""


@pytest.mark.parametrize("op", [*OPS, "repeat"])
def test_reported_shape_is_flagged_for_cuda_until_the_fix(op, builder, as_cuda):
    message = get_refusal(
        builder,
        builder.apply_op(
            op, builder.create_tensor(REPORTED_SHAPE), builder.create_tensor(REPORTED_SHAPE)
        ),
    )
    assert bool(message) == IS_AFFECTED
    for part in (f"ggml.{op.upper()}", "loop index", "issues/24643", "1431655681 elements"):
        assert (part in message) == IS_AFFECTED


def test_reported_shape_passes_on_the_cpu(builder):
    assert not get_refusal(
        builder,
        builder.apply_op(
            "add", builder.create_tensor(REPORTED_SHAPE), builder.create_tensor(REPORTED_SHAPE)
        ),
    )


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ((1431655681,), (1431655681,), False),
        ((1431655682,), (1,), IS_AFFECTED),
        (REPORTED_SHAPE, REPORTED_SHAPE[1:], False),  # A tiled source prevents merging the rows.
        ((2, 2**16, 2**15), (2**15,), True),  # Past uint32, the fixed release aborts.
    ],
)
def test_only_shapes_that_wrap_are_flagged(left, right, expected, builder, as_cuda):
    result = builder.apply_op("add", builder.create_tensor(left), builder.create_tensor(right))
    assert bool(get_refusal(builder, result)) == expected


@pytest.mark.skipif(not IS_AFFECTED, reason="needs ggml 0.15.2")
def test_reported_add_is_split_exactly_at_real_size(builder, as_cuda, events):
    a, b, total = (map_zeros(*REPORTED_SHAPE) for _ in range(3))
    a[:, :64], b[:, -64:] = random_normal(8192, 64), -random_normal(8192, 64)
    b[:, :8] = random_normal(8192, 8)
    total.fill(np.nan)
    builder.compute(
        builder.wrap_array(
            total, builder.apply_op("add", builder.wrap_array(a), builder.wrap_array(b))
        )
    )
    assert [(event.op, event.action) for event in events] == [("ggml.ADD", "chunked")]
    assert all(np.array_equal(x + y, z) for x, y, z in zip(a, b, total, strict=True))


@settings(max_examples=150)
@given(
    st.sampled_from([*OPS, "repeat"]),
    st.sampled_from([np.float32, np.float16]),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=4, max_size=4),
    st.permutations(range(3)),
    st.integers(1, 200),
)
def test_split_is_exact_for_tiles_and_strides(op, dtype, axes, order, limit):
    tile, repeats = zip(*axes, strict=True)
    shape = tuple(np.multiply(tile, repeats))
    stored = random_normal(*(shape[axis] for axis in order), shape[3] + order[0], dtype=dtype)
    a = stored.transpose(*np.argsort(order), 3)[..., : shape[3]]
    b = random_normal(*tile, dtype=dtype)
    actual = np.full(shape, np.nan, dtype)
    with GraphBuilder() as builder, bigsafe.override(limit=limit), np.errstate(over="ignore"):
        sources = builder.wrap_array(a), builder.wrap_array(b)
        result = builder.apply_op(op, *(sources[::-1] if op == "repeat" else sources))
        builder.compute(builder.wrap_array(actual, result))
        tiled = np.tile(b, repeats)
        np.testing.assert_array_equal(actual, tiled if op == "repeat" else OPS[op](a, tiled))


def test_row_stride_past_int32(builder, events):
    a = map_zeros(3, 2**30 + 64)[:, :5]
    a[:] = random_normal(3, 5)
    builder.compute(
        builder.apply_op("mul_inplace", builder.wrap_array(a), builder.wrap_array(random_normal(5)))
    )
    np.testing.assert_array_equal(a, random_normal(3, 5) * random_normal(5))
    assert [(event.action, event.quantity) for event in events] == [("chunked", "span")]


def compute_with_plan(builder, graph):
    plan = ggml.ggml_graph_plan(graph, 2)
    work = (ctypes.c_uint8 * plan.work_size)()
    plan.work_data = work
    return ggml.ggml.ggml_graph_compute(ctypes.byref(graph.contents), ctypes.pointer(plan))


ENTRY_POINTS = {
    "plan": compute_with_plan,
    "context": lambda g, graph: ggml.ggml_graph_compute_with_ctx(g.context, graph.contents, 2),
    "backend": lambda g, graph: ggml.ggml_backend_graph_compute(g.backend, graph),
    "async": lambda g, graph: ggml.ggml_backend_graph_compute_async(g.backend, graph),
    "scheduler": lambda g, graph: ggml.ggml_backend_sched_graph_compute(
        g.create_scheduler(), graph
    ),
    "async scheduler": lambda g, graph: ggml.ggml_backend_sched_graph_compute_async(
        g.create_scheduler(), graph
    ),
}


def build_chain(builder, finalize=lambda tensor: tensor):
    """(x * sqrt(scale) + x) in place of the product: a small node, then two large ones."""
    x, scale = builder.create_tensor((37, 10)), builder.create_tensor((10,))
    builder.allocate()
    view_array(x)[:], view_array(scale)[:] = random_normal(37, 10), random_normal(10) ** 2
    product = builder.apply_op("mul", x, builder.apply_op("sqrt", scale))
    expected = view_array(x) * np.sqrt(view_array(scale)) + view_array(x)
    return finalize(builder.apply_op("add_inplace", product, x)), expected


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("overrides", "actions"),
    [
        ({"limit": 64}, ["chunked"]),
        ({"limit": 64, "mode": "report"}, ["reported"]),
        ({"limit": 64, "mode": "off"}, []),
        ({"limit": 64, "mode": "strict", "allow": "ggml.*"}, []),
        ({"limit": 370, "mode": "strict"}, []),
    ],
)
def test_every_entry_point_and_mode(entry, overrides, actions, builder, events):
    result, expected = build_chain(builder)
    graph = builder.build_graph(result)
    if "scheduler" not in entry:
        builder.allocate()
    with bigsafe.override(**overrides):
        assert ENTRY_POINTS[entry](builder, graph) == ggml.GGML_STATUS_SUCCESS
    np.testing.assert_array_equal(view_array(result), expected)
    assert [event.action for event in events] == actions
    names = [ggml.ggml_op_desc(node) for node in graph.contents.nodes[: graph.contents.n_nodes]]
    assert names == [b"SQRT", b"MUL", b"ADD"]


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_refusal_names_the_node_with_no_repair_and_launches_nothing(entry, builder, events):
    result, _ = build_chain(
        builder, lambda tensor: ggml.ggml_set_name(builder.apply_op("tanh", tensor), b"gate")
    )
    builder.allocate()
    small = result.contents.src[0].contents.src[0].contents.src[1]
    view_array(small).fill(-1)
    with bigsafe.override(limit=64), pytest.raises(OverflowError, match=r"TANH \(node 'gate'\)"):
        ENTRY_POINTS[entry](builder, builder.build_graph(result))
    assert (view_array(small) == -1).all()
    assert [event.action for event in events] == ["raised"]


def test_scheduler_is_repaired_each_time_and_keeps_a_users_callback(builder):
    result, expected = build_chain(builder)
    graph, scheduler, callback_calls = builder.build_graph(result), builder.create_scheduler(), []
    assert ggml.ggml_backend_sched_alloc_graph(scheduler, graph)
    with bigsafe.override(limit=64):
        for _ in range(2):
            view_array(result).fill(np.nan)
            ggml.ggml_backend_sched_graph_compute(scheduler, graph)
            np.testing.assert_array_equal(view_array(result), expected)
        callback = ggml.ggml_backend_sched_eval_callback(
            lambda *_: callback_calls.append(1) or False
        )
        ggml.ggml_backend_sched_set_eval_callback(scheduler, callback, None)
        with pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
            ggml.ggml_backend_sched_graph_compute(scheduler, graph)
    ggml.ggml_backend_sched_graph_compute(scheduler, graph)
    assert len(callback_calls) == 3


def test_views_pass_and_quantised_weights_are_recorded_as_unchecked(builder):
    assert not get_refusal(
        builder, builder.apply_op("transpose", builder.create_tensor((2**16, 2**16)))
    )
    weights = builder.create_tensor((2**20, 4096), ggml.GGML_TYPE_Q4_0)
    assert not get_refusal(
        builder, builder.apply_op("mul_mat", weights, builder.create_tensor((1, 4096)))
    )
    assert any("quantised" in gap for gap in bigsafe.status().guards["ggml"].gaps)


def test_unreadable_graph_is_refused_or_recorded(builder, monkeypatch):
    monkeypatch.setattr(fast_path, "_read_words", None)
    result, expected = build_chain(builder)
    builder.allocate()
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        builder.compute(result)
    builder.compute(result)
    np.testing.assert_array_equal(view_array(result), expected)
    assert any("could not be read" in gap for gap in bigsafe.status().guards["ggml"].gaps)


def test_bad_arguments_get_the_bindings_own_error(builder):
    with pytest.raises(ctypes.ArgumentError):
        ggml.ggml_backend_graph_compute(builder.backend, "a graph")


@pytest.mark.parametrize("imports", ["bigsafe, ggml", "ggml, bigsafe"])
def test_either_import_order(imports, python):
    output = python(f"import {imports}; print(bigsafe.status())").stdout
    assert (
        f"ggml: guarded. Graphs computed from Python, on ggml {ggml.ggml_version().decode()}"
        in output
    )
