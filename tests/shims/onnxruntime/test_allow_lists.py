"""A repair applies only to the attributes, inputs and op versions that it is known to honour."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import helper

import bigsafe
from bigsafe_shims.onnxruntime.loading.graph import read_node
from bigsafe_shims.onnxruntime.repairs import array_fallbacks, cuda_kernels
from bigsafe_shims.onnxruntime.shape_inference import decompositions
from bigsafe_shims.onnxruntime.split_rules import axes, rules
from bigsafe_shims.onnxruntime.split_rules.allow_lists import (
    ALLOW_LISTS,
    NEWEST_OPSETS,
    RepairKind,
    is_allowed,
)
from fuzz.onnx_builder import GENERATORS, NEWEST_OPSET, get_schemas
from fuzz.onnx_graphs import build_graph
from tests.support.onnx_models import build_model, create_random_array, create_session

ENTRIES = [(kind, op) for kind, allow_lists in ALLOW_LISTS.items() for op in allow_lists]


def create_node(qualified_op, input_count=1, output_count=1, opset=None, **attributes):
    domain, _, op = qualified_op.rpartition(".")
    proto = helper.make_node(
        op, ["x"] * input_count, ["y"] * output_count, domain=domain, **attributes
    )
    return read_node(proto, {domain: opset or NEWEST_OPSETS[domain]}, None)


def test_each_repair_has_an_allow_list():
    def get_ops(kind):
        return {op.removeprefix("com.microsoft.") for op in ALLOW_LISTS[kind]}

    contrib_rules = {f"com.microsoft.{op}" for op in rules.CONTRIB_RULES}
    assert ALLOW_LISTS[RepairKind.RULE].keys() >= {*rules.RULES, *contrib_rules}
    assert get_ops(RepairKind.AXIS_MAPPING) == axes._MAPPERS.keys()
    assert get_ops(RepairKind.REROUTE) == {
        *array_fallbacks.COPY_FALLBACKS,
        *array_fallbacks._ARITHMETIC_FALLBACKS,
    }
    assert {f"onnx.{op}" for op in get_ops(RepairKind.KERNEL)} == cuda_kernels.KERNEL_OPS
    assert get_ops(RepairKind.DECOMPOSITION) == decompositions._DECOMPOSITIONS.keys()


@pytest.mark.parametrize("kind", RepairKind)
def test_unknown_attribute_input_output_or_opset_is_declined(kind):
    for op, allow_list in ALLOW_LISTS[kind].items():
        assert is_allowed(kind, create_node(op)), op
        assert not is_allowed(kind, create_node(op, future_option=1)), op
        assert not is_allowed(kind, create_node(op, opset=999)), op
        assert is_allowed(kind, create_node(op, input_count=10)) == (allow_list.input_count >= 10)
        assert is_allowed(kind, create_node(op, output_count=5)) == (allow_list.output_count >= 5)


def test_newer_opset_is_allowed_only_for_an_op_that_it_leaves_unchanged():
    assert is_allowed(RepairKind.RULE, create_node("MatMul", opset=29))
    assert not is_allowed(RepairKind.RULE, create_node("Gemm", opset=29))


def test_op_of_another_domain_does_not_get_the_standard_repair():
    assert not any(is_allowed(kind, create_node("com.microsoft.Pad")) for kind in RepairKind)


def test_declined_decomposition_falls_back_to_chunks_and_then_raises(events):
    text = """(float[B,S,8] x) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x) }"""
    model, feeds = create_session(build_model(text)), {"x": create_random_array(4, 20, 8)}
    with bigsafe.override(limit=1000):
        (actual,) = model.run(None, feeds)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-6)
    with bigsafe.override(limit=500), pytest.raises(bigsafe.IndexOverflowError):
        model.run(None, feeds)
    assert [event.action for event in events] == ["chunked", "raised"]


def test_fuzzer_draws_every_allowed_attribute_and_input():
    assert GENERATORS.keys() >= {op for _, op in ENTRIES}
    missing = defaultdict(set)
    for kind, op in ENTRIES:
        schemas = [s for s in get_schemas()[op] if s.since_version <= NEWEST_OPSET]
        allow_list = ALLOW_LISTS[kind][op]
        missing[op] |= allow_list.attribute_names & {name for s in schemas for name in s.attributes}
        missing[op] |= {*range(min(allow_list.input_count, len(schemas[-1].inputs)))}
    for op, parameters in missing.items():
        for seed in range(200):
            with bigsafe.override(mode="off"):
                nodes = build_graph(seed, op, extra_op_count=0).nodes
            for node in nodes:
                if node.proto.op_type == op.rpartition(".")[2]:
                    parameters -= {*node.attributes, *(i for i, x in enumerate(node.inputs) if x)}
            if not parameters:
                break
    assert {op: parameters for op, parameters in missing.items() if parameters} == {}
