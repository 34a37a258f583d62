"""A run whose data-dependent sizes have upper bounds within the limit uses the user's session."""

import random

import numpy as np
import pytest

import bigsafe
from bigsafe_shims.onnxruntime.run_methods import get_guard
from bigsafe_shims.onnxruntime.shape_inference.symbolic_dims import SymbolicDims
from tests.support.onnx_models import build_model, create_session

CONSTANTS = {
    "zero": np.float32(0),
    "first": [0],
    "second": [1],
    "max_count": [1000],
    "rows": [-1, 2],
}
POSITIVE = "mask = Greater(x, zero)  "
COUNT = POSITIVE + "ones = Cast<to = 7>(mask)  count = ReduceSum(ones)  "
# Each body computes `selected` from x, and has this upper bound on its tensors for 12 elements.
BODIES = {
    "NonZero": ("selected = NonZero(x)", 12),
    "Compress": (POSITIVE + "selected = Compress(x, mask)", 12),
    "Unique": ("selected, i, j, n = Unique(x)", 12),
    "TopK": (COUNT + "selected, i = TopK(x, count)", 12),
    "Slice": (COUNT + "selected = Slice(x, first, count)", 12),
    "TopK of a selection": (
        POSITIVE
        + "c = Compress(x, mask)  n = Shape(c)  k = Min(n, max_count)  selected, i = TopK(c, k)",
        12,
    ),
    "NonMaxSuppression": (
        """c = Unsqueeze(x, second)  corners = Concat<axis = 1>(c, c, c, c)
        boxes = Unsqueeze(corners, first)  r = Unsqueeze(x, first)  scores = Unsqueeze(r, first)
        selected = NonMaxSuppression(boxes, scores, max_count)""",
        48,
    ),
    "reshaped selection": (
        POSITIVE + "c = Compress(x, mask)  d = Concat<axis = 0>(c, c)  selected = Reshape(d, rows)",
        24,
    ),
    "outer product": (
        POSITIVE + "c = Compress(x, mask)  u = Unsqueeze(c, second)  selected = Mul(u, c)",
        144,
    ),
    "branch on a count": (
        """i = NonZero(x)  n = Size(i)  cond = Less(n, max_count)
        selected = If<then_branch = then_graph () => (a) { a = Concat<axis = 0>(x, x) },
                    else_branch = else_graph () => (b) { b = Identity(x) }>(cond)""",
        24,
    ),
}
X = np.float32([3, 0, 0, 1, 0, 0, 0, 0, 2, 0, 0, 0])


def build_session(body):
    text = f"(float[N] x) => (y) {{ {body}  y = Cast<to = 1>(selected) }}"
    return create_session(build_model(text, **{k: v for k, v in CONSTANTS.items() if k in body}))


def run_with_binding(model):
    binding = model.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("name", BODIES)
def test_bounded_run_builds_no_auxiliary_session(name, events, caplog):
    body, upper_bound = BODIES[name]
    model = build_session(body)
    with bigsafe.override(mode="off"):
        expected = model.run(None, {"x": X})
    with bigsafe.override(mode="strict", limit=upper_bound):
        np.testing.assert_equal(model.run(None, {"x": X}), expected)
        np.testing.assert_equal(run_with_binding(model), expected)
    assert get_guard(model).upper_bounds[1]({"x": X}) == upper_bound
    assert (get_guard(model).model.session_cache._sessions, events, caplog.records) == ({}, [], [])


def test_size_is_read_back_where_its_bound_exceeds_the_limit(events):
    model = build_session(BODIES["outer product"][0])
    with bigsafe.override(mode="strict", limit=100):
        assert model.run(None, {"x": X})[0].shape == (3, 3)
        with pytest.raises(bigsafe.IndexOverflowError, match="144"):
            model.run(None, {"x": X + 1})
    assert [event.action for event in events] == ["raised"]


TEMPLATES = [
    *("{} + {}", "{} - {}", "{} * {}", "{} // ({} or 1)", "-(-{} // (abs{} + 1))", "{} or {}"),
    *("max({}, {})", "min({}, {})", "{0} if {0} >= 3 else {1}", "int({} == {})", "int({} != {})"),
    *("{} % (abs{} + 1)", "div({}, abs{} + 1)", "ceil(float32({} / 3)) + {}", "{} ** 2 - {}"),
]


@pytest.mark.parametrize("seed", range(200))
def test_upper_bound_holds_for_every_value_of_a_random_formula(seed):
    rng, symbolic_dims = random.Random(seed), SymbolicDims()
    (length,) = symbolic_dims.declare_feed_shape("x", (None,))
    dims = [length, symbolic_dims.create_unknown(length), 2]
    exact_values = [[9, count, 2] for count in range(10)]
    for _ in range(4):
        template, indices = rng.choice(TEMPLATES), rng.sample(range(len(dims)), 2)
        dims.append(symbolic_dims.define(template, *(dims[i] for i in indices)))
        for values in exact_values:
            values.append(symbolic_dims.define(template, *(values[i] for i in indices)))
    upper_bound = symbolic_dims.compile_max_element_count([dims[-1]])({"x": np.empty(9)})
    assert max(values[-1] for values in exact_values) <= upper_bound < float("inf")
