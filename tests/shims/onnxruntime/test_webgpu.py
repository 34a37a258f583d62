"""The broadcast whose rank arithmetic underflows, on the real provider. .ci/oldest sets one up."""

import warnings

import numpy as np
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

import bigsafe
from tests.support.onnx_models import build_model, create_random_array, create_session

WEBGPU = ["WebGpuExecutionProvider"]
pytestmark = pytest.mark.skipif(
    WEBGPU[0] not in onnxruntime.get_available_providers() or onnxruntime.__version__ >= "1.28",
    reason="needs onnxruntime-webgpu 1.25 to 1.27 and a Vulkan device",
)


def assert_fails_unguarded_and_is_repaired(model, feeds, events):
    gpu_session = create_session(model, WEBGPU)
    assert gpu_session.get_providers()[0] == WEBGPU[0]
    with bigsafe.override(mode="off"), pytest.raises(Exception, match="SizeFromDimension"):
        gpu_session.run(None, feeds)
    np.testing.assert_allclose(
        gpu_session.run(None, feeds)[0], create_session(model).run(None, feeds)[0], 1e-3, 1e-5
    )
    assert [event.action for event in events] == ["rerouted"]


@pytest.mark.parametrize(
    "op", ["Add", "Sub", "Mul", "Div", "Pow", "Less", "GreaterOrEqual", "Equal"]
)
@pytest.mark.parametrize("order", ["a, b", "b, a"])
def test_binary_op(op, order, events):
    model = build_model(f"(float[1,1,M,N] a, float[M,N] b) => (y) {{ y = {op}({order}) }}")
    feeds = {
        "a": np.abs(create_random_array(1, 1, 4, 6)) + 1,
        "b": np.abs(create_random_array(6, 4)).T.copy() + 1,
    }
    assert_fails_unguarded_and_is_repaired(model, feeds, events)


def test_other_shapes_pass(events):
    model = create_session(
        build_model("(float[1,1,M,N] a, float[M,N] b) => (y) { y = Add(a, b) }"), WEBGPU
    )
    with bigsafe.override(mode="strict"):
        for shape in ((3, 6), (4, 8)):
            assert (
                model.run(
                    None,
                    {"a": create_random_array(1, 1, *shape), "b": -create_random_array(*shape)},
                )[0].sum()
                == 0
            )
    assert events == []


def test_affected_onnx_attention_test_cases(events):
    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases(None)
    cases = [
        c for c in all_cases if "4d_softcap_neginf_mask" in c.name and c.name.endswith("_expanded")
    ]
    assert len(cases) == 2
    for case in cases:
        events.clear()
        feeds = dict(
            zip((i.name for i in case.model.graph.input), case.data_sets[0][0], strict=True)
        )
        assert_fails_unguarded_and_is_repaired(case.model, feeds, events)
