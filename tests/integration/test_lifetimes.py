"""An oversized call's tensors take gigabytes, so bigsafe must hold no reference to them."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import bigsafe
from tests.support.onnx_models import (
    REGION_BODIES,
    build_model,
    build_region_model,
    create_random_array,
    create_session,
)

SHAPE = (1, 4, 30, 30)
GRAPHS = {
    "batch": "(float[N,C,H,W] x) => (y) { y = Erf(x) }",
    "size from data": "(float[N,C,H,W] x) => (y) { at = NonZero(x)  y = Abs(at) }",
}
TORCH_CALLS = {
    "rows": lambda x: x.softmax(-1),
    "one row": lambda x: x.view(-1).cumsum(0),
    "sort": lambda x: x.view(-1).sort().values,
    "tiles": lambda x: F.conv2d(x.view(1, 1, -1, 30), torch.ones(1, 1, 3, 3)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}
pytestmark = pytest.mark.parametrize("mode", ["repair", "strict"])


def find_leaks(call, make_input, mode):
    """Disable the garbage collector, so that a reference cycle shows as a leak."""
    gc.disable()
    try:
        x = make_input()
        references = [weakref.ref(x)]
        with bigsafe.override(mode=mode, limit=1000), suppress(bigsafe.IndexOverflowError):
            references.append(weakref.ref(call(x)))
        del x
        return [reference for reference in references if reference() is not None]
    finally:
        gc.enable()


def run_with_binding(model, x):
    binding = model.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x))
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    return binding


@pytest.mark.parametrize("run", [lambda model, x: model.run(None, {"x": x})[0], run_with_binding])
@pytest.mark.parametrize("body", [*GRAPHS, *REGION_BODIES])
def test_onnx_run_keeps_no_feed_or_output(body, run, mode, events):
    model = create_session(
        build_model(GRAPHS[body]) if body in GRAPHS else build_region_model(body, SHAPE)
    )
    assert (
        find_leaks(lambda x: run(model, x), lambda: np.array(create_random_array(*SHAPE)), mode)
        == []
    )
    assert events


@pytest.mark.parametrize("name", TORCH_CALLS)
def test_torch_call_keeps_no_input_or_output(name, mode, events):
    assert find_leaks(TORCH_CALLS[name], lambda: torch.ones(SHAPE), mode) == []
    assert events
