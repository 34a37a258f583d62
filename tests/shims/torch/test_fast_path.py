"""The fast path's bounds pass no call that the full check would flag."""

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bigsafe.planning.limits import SMALL_SPAN, find_violations
from bigsafe_shims.torch import overloads
from bigsafe_shims.torch.describe import ShapeStatus, describe_call
from bigsafe_shims.torch.fast_path import op_bounds
from bigsafe_shims.torch.rules import attention

CUDA = torch.device("cuda")
LENGTHS = st.sampled_from([0, 1, 1, 2, 2, 3, 5, 40, 300, 70_000])
STRIDES = st.sampled_from([0, 1, 1, 3, 50, 2**12, 2**29])
# A token of axis letters is a tensor. Any other token is a Python expression.
CALLS = {
    "mm": "mk kn",
    "mm.out": "mk kn out=mn",
    "addmm": "n mk kn",
    "addmm.out": "mn mk kn out=mn",
    "bmm": "bmk bkn",
    "bmm.out": "bmk bkn out=bmn",
    "_softmax": "bmn 1 False",
    "_log_softmax": "bmn 1 False",
    "native_layer_norm": "bmn [n] n n 0.1",
    "native_batch_norm": "bnm n n n n False 0.1 0.1",
    "cudnn_batch_norm": "bnm n n n n False 0.1 0.1",
    "_fused_rms_norm": "bmn [n] n 0.1",
    attention.EFFICIENT: "bhmk bhnk bhnv bhmn False",
    attention.FLASH: "bhmk bhnk bhnv",
    attention.FORWARD_OPS[2]: "bhmk bhnk bhnv bhmn False",
    attention.FORWARD_OPS[3]: "bhmk bhnk bhnv attn_mask=bhmn",
}


def draw_arguments(data, call):
    lengths = {axis: data.draw(LENGTHS) for axis in "bhkmnv"}

    def draw_value(token):
        if not set(token) <= lengths.keys():
            return eval(token, dict(lengths))
        shape = [lengths[axis] for axis in token]
        hypothesis.assume(torch.Size(max(n, 1) for n in shape).numel() < 2**55)
        if data.draw(st.integers(0, 2)):
            return torch.empty(shape, device="meta")
        return torch.empty_strided(shape, [data.draw(STRIDES) for _ in shape], device="meta")

    tokens = [token.rpartition("=") for token in call.split()]
    args = tuple(draw_value(token) for name, _, token in tokens if not name)
    return args, {name: draw_value(token) for name, _, token in tokens if name}


def test_each_op_with_a_rule_has_a_call():
    assert CALLS.keys() == {name for name in op_bounds.BOUNDS if overloads.get_overload(name).rule}


@pytest.mark.parametrize("name", CALLS)
@hypothesis.settings(max_examples=120, suppress_health_check=list(hypothesis.HealthCheck))
@given(data=st.data())
def test_no_quantity_exceeds_the_bound(name, data):
    args, kwargs = draw_arguments(data, CALLS[name])
    bound, overload = op_bounds.BOUNDS[name](*args, **kwargs), overloads.get_overload(name)
    call, shape_status = describe_call(overload, overload.bind(args, kwargs), CUDA)
    if (
        bound <= SMALL_SPAN
        and shape_status is ShapeStatus.RULE
        and any(o.element_count for o in call.outputs)
    ):
        assert find_violations(call, bound) == ()


def test_decoding_stays_on_the_fast_path(python):
    script = """
        import torch, bigsafe
        from bigsafe_shims.torch.guard import Guard
        checked_ops, check_call = [], Guard.check_call
        def record_check(self, *args):
            checked_ops.append(self.overload.name)
            return check_call(self, *args)
        Guard.check_call = record_check
        functional, weight = torch.nn.functional, torch.ones(8, 8)
        for length in (1, 9000):
            x = functional.layer_norm(functional.linear(torch.ones(1, length, 8), weight), [8])
            heads = functional.linear(x, weight, weight[0]).view(1, -1, 2, 4).transpose(1, 2)
            functional.scaled_dot_product_attention(heads[:, :, :1], heads, heads, scale=1)
            (x[:, :1] @ x.mT).softmax(-1).cumsum(-1)
        print(checked_ops)
    """
    assert python(script).stdout == "['aten.cumsum', 'aten.cumsum']\n"
