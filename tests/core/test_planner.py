"""The core on plain shapes: limits, signatures and plans."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.limits import find_operand_violations, find_violations
from bigsafe.planning.split_rules import MismatchError, Rule, along
from bigsafe.settings import INT32_MAX

GEMM = Rule("m k, k n -> m n", summed=True)


def make_call(rule, inputs, limits=(), itemsize=2, **params):
    outputs = rule.compute_output_shapes(inputs, params)
    labels = rule.label_axes(inputs, outputs, params)
    operands = [
        Operand.create(f"t{i}", shape, itemsize, axes=axes)
        for i, (shape, axes) in enumerate(zip([*inputs, *outputs], labels, strict=True))
    ]
    input_count = len(inputs)
    return Call(
        "op", Target("", "", ""), (*operands[:input_count],), (*operands[input_count:],), limits
    )


@pytest.mark.parametrize(
    ("shape", "strides", "limits", "expected"),
    [
        ((2**31 - 1,), None, (), []),
        ((2**31,), None, (), ["elements", "dimension"]),
        ((2**16, 2**15), None, (), ["elements"]),
        ((2**20, 2**20), (0, 1), (), ["elements"]),
        ((0, 2**40), None, (), []),
        ((100, 3072), (52_301_824, 1), (), ["span"]),
        ((1, 8), (2**40, 1), ("leading dimension",), []),
        ((2, 8), (2**30 - 64, 1), ("leading dimension in bytes",), []),
        ((2, 8), (2**30 + 64, 1), ("leading dimension in bytes",), ["leading dimension in bytes"]),
        ((2, 8), (2**30 + 64, 1), (), []),
        ((8, 2), (1, 2**31), ("leading dimension",), ["span", "leading dimension"]),
        ((3, 8), (2**29, 1), ("span in bytes",), ["span in bytes"]),
    ],
)
def test_quantities(shape, strides, limits, expected):
    violations = find_operand_violations(Operand.create("x", shape, 2, strides), INT32_MAX, limits)
    assert [violation.quantity for violation in violations] == expected


def test_grid_limit_applies_only_where_named():
    rule = Rule("b h * -> b h *", shape_function=lambda inputs, params: inputs)
    assert not find_violations(make_call(rule, [(1, 65_536, 4)]), INT32_MAX)
    assert not find_violations(make_call(rule, [(1, 65_535, 4)], ("grid size",)), INT32_MAX)
    call = make_call(rule, [(70_000, 70_000, 1)], ("grid size",))
    assert max(planner.plan_chunks(call, INT32_MAX).sizes.values()) <= 65_535


def test_labels():
    assert Rule("... -> ...", along("dim")).label_axes([(2, 3, 4)], [(2, 3, 4)], {"dim": 1}) == [
        ("-3", None, "-1"),
        ("-3", None, "-1"),
    ]
    addmm = Rule("?m ?n, m k, k n -> m n")
    assert addmm.label_axes([(5,), (3, 4), (4, 5)], [(3, 5)], {})[:2] == [("n",), ("m", None)]
    assert addmm.label_axes([(1, 5), (3, 4), (4, 5)], [(3, 5)], {})[0] == (None, "n")
    assert Rule("... -> ...").compute_output_shapes([(3, 1), (4,)], {}) == [(3, 4)]


@pytest.mark.parametrize("inputs", [[(3, 4), (5, 6)], [(3, 1), (5, 6)], [(4,), (4, 6)]])
def test_mismatched_shapes_are_rejected(inputs):
    with pytest.raises(MismatchError):
        GEMM.compute_output_shapes(inputs, {})


@settings(max_examples=200)
@given(st.tuples(*[st.integers(0, 24)] * 3), st.integers(4, 300))
def test_chunks_cover_each_index_once_and_stay_within_the_limit(sizes, limit):
    m, k, n = sizes
    call = make_call(GEMM, [(m, k), (k, n)])
    plan = planner.plan_chunks(call, limit)
    visits = np.zeros(sizes, int)
    for chunk in plan.iterate_chunks():
        visits[chunk["m"], chunk["k"], chunk["n"]] += 1
        assert all(
            o.resize_axes(planner.get_chunk_sizes(chunk)).element_count <= limit
            for o in call.operands
        )
    assert (visits == 1).all()


def test_full_size_chunks_are_small_and_contiguous():
    call = make_call(Rule("... -> ...", along("dim")), [(8193, 16, 128, 128)], dim=-1)
    assert planner.plan_chunks(call, INT32_MAX).sizes == {"-4": 256, "-3": 16, "-2": 128}


def test_reduction_axis_is_split_only_when_it_is_the_long_axis():
    assert not planner.plan_chunks(
        make_call(GEMM, [(2**20, 4096), (4096, 14336)]), INT32_MAX
    ).summed_labels
    plan = planner.plan_chunks(make_call(GEMM, [(64, 2**26), (2**26, 64)]), INT32_MAX)
    assert (plan.summed_labels, plan.sizes["m"], plan.sizes["n"]) == ({"k"}, 64, 64)


def test_unsplit_axis_above_the_limit_has_no_plan():
    rowwise = Rule("... -> ...", along("dim"))
    assert planner.plan_chunks(make_call(rowwise, [(2, 2**31)], dim=1), INT32_MAX) is None
    assert planner.plan_chunks(make_call(rowwise, [(2, 2**31 - 1)], dim=1), INT32_MAX).sizes == {
        "-2": 1
    }
