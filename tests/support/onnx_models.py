"""Small ONNX models, written as text."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import bigsafe
from bigsafe import eventlog

CPU = ["CPUExecutionProvider"]


def build_model(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> model '
    model = onnx.parser.parse_model(header + text)
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def build_dynamic_model(body, feeds, opset=18, **weights):
    """Return a model whose inputs have dynamic axes, and whose outputs are y, y1, y2 and so on."""
    output_names = dict.fromkeys(re.findall(r"\by\d?\b", body))
    model = build_model(f"() => ({', '.join(output_names)}) {{ {body} }}", opset, **weights)
    for name, array in feeds.items():
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, [None] * array.ndim))
    return model


def assert_repair_matches(model, feeds, limit, tolerance=1e-5, output_names=None):
    """Assert that a run is repaired at `limit` and equals the unguarded run. Return its outputs."""
    with bigsafe.override(mode="off"):
        expected = model.run(output_names, feeds)
    counts_before = eventlog.get_counts()
    with bigsafe.override(limit=limit):
        actual = model.run(output_names, feeds)
    assert eventlog.get_counts() != counts_before
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=0, atol=tolerance, strict=True)
    return actual


def create_session(model, providers=CPU, options=None):
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def create_random_array(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _build_attention_body(dtype, clip, tokens):
    """Return the text and weights of 16 heads from `tokens`, [N, S, 128], to `context`."""
    generator = np.random.default_rng(0)
    weights = {f"w{x}": (generator.normal(size=(128, 128)) / 11).astype(dtype) for x in "qkv"}
    weights |= {"heads": [0, 0, 16, 8], "merged": [0, 0, 128], "scale": dtype(0.35)}
    weights |= {"low": dtype(-1), "high": dtype(1)} if clip else {}
    text = "".join(
        f"{x}0 = MatMul({tokens}, w{x})  {x}1 = Reshape({x}0, heads)  "
        f"{x} = Transpose<perm = {perm}>({x}1)\n"
        for x, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text += f"""
        raw = MatMul(q, k)
        scaled = Mul(raw, scale)
        scores = {"Clip(scaled, low, high)" if clip else "Identity(scaled)"}
        probabilities = Softmax<axis = -1>(scores)
        mixed = MatMul(probabilities, v)
        transposed = Transpose<perm = [0, 2, 1, 3]>(mixed)
        context = Reshape(transposed, merged)
    """
    return text, weights


def get_type_name(dtype):
    return {np.float16: "float16", np.float32: "float"}[dtype]


def build_attention(dtype=np.float32, clip=False):
    """Attention from plain ops, with scores [B, 16, 128, 128]."""
    body, weights = _build_attention_body(dtype, clip, "x")
    element_type = get_type_name(dtype)
    return build_model(
        f"({element_type}[B,128,128] x) => ({element_type}[B,128,128] context) {{ {body} }}",
        **weights,
    )


def build_long_attention(dtype=np.float32, clip=False):
    """Attention for any sequence length, with scores [B, 16, S, S]."""
    body, weights = _build_attention_body(dtype, clip, "x")
    element_type = get_type_name(dtype)
    return build_model(
        f"({element_type}[B,S,128] x) => ({element_type}[B,S,128] context) {{ {body} }}", **weights
    )


def build_windowed_attention():
    """Attention in windows of 128 tokens, 112 apart: scores are [B * windows, 16, 128, 128]."""
    body, weights = _build_attention_body(np.float32, False, "tokens")
    text = f"""(float[B,S,128] x) => (float[B,T,128] y) {{
        shape = Shape(x)
        batch = Shape<end = 1>(x)
        length = Gather(shape, one)
        overhang = Sub(length, window)
        extra = Max(overhang, zero)
        real = Cast<to = 1>(extra)
        ratio = Div(real, real_hop)
        up = Ceil(ratio)
        hops = Cast<to = 7>(up)
        windows = Add(hops, one)
        last = Mul(hops, hop)
        padded_length = Add(last, window)
        missing = Sub(padded_length, length)
        missing1 = Unsqueeze(missing, first)
        pads = Concat<axis = 0>(four_zeros, missing1, first)
        padded = Pad(x, pads)
        numbers = Range(zero, windows, one)
        starts = Mul(numbers, hop)
        column = Unsqueeze(starts, second)
        positions = Add(column, offsets)
        gathered = Gather<axis = 1>(padded, positions)
        tokens = Reshape(gathered, flat)
        {body}
        target = Concat<axis = 0>(batch, rest)
        y = Reshape(context, target)
    }}"""
    constants = {"zero": 0, "one": 1, "window": 128, "hop": 112, "real_hop": np.float32(112)}
    constants |= {"first": [0], "second": [1], "four_zeros": [0] * 4, "offsets": np.arange(128)}
    return build_model(text, **weights, **constants, flat=[-1, 128, 128], rest=[-1, 128])


# Bodies on one image `x` of 4 channels. Their sizes are fixed, so no batch split applies.
REGION_BODIES = [
    "y = Erf(x)",
    "t = Transpose<perm = [0, 1, 3, 2]>(x)  m = MatMul(x, t)  s = Softmax(m)  y = MatMul(s, x)",
    "m = ReduceMean(x, second)  d = Sub(x, m)  y = Clip(d, low, high)",
    "c = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)  r = Relu(c)  y = Add(r, x)",
    "c = Conv<strides = [2, 3], pads = [0, 2, 1, 0]>(x, kernel)  y = Conv(c, kernel)",
    'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2], group = 2>(x, grouped)',
    "y = Conv<dilations = [2, 1], pads = [2, 1, 2, 1]>(x, kernel)",
    "y = ConvTranspose<strides = [2, 1], pads = [1, 0, 0, 1], group = 4>(x, single)",
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(x)",
    'y = Pad<mode = "reflect">(x, paddings)',
    'y = Resize<mode = "linear">(x, "", scales)',
    "y = BatchNormalization(x, bias, bias, bias, ones)",
    "y = InstanceNormalization(x, bias, ones)",
    "y = GlobalAveragePool(x)",
    "s = Shape(x)  e = Expand(low, s)  y = Concat<axis = 2>(e, x)",
    "f = Reshape(x, flat)  y = Softmax(f)",
    "f = Reshape(x, flat)  y = LogSoftmax(f)",
    "f = Reshape(x, flat)  y = LayerNormalization(f, f, f)",
    "f = Reshape(x, flat)  y = ReduceMax(f)",
    "f = Reshape(x, flat)  y = Gather(f, indices)",
    "f = Reshape(x, flat)  t = Concat<axis = 0>(f, f)  a, y = Split<num_outputs = 2>(t)",
    "f = Reshape(x, flat)  y = Slice(f, flat, second, first, back)",
    "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
]


def build_region_model(body, shape):
    weights = {
        "kernel": create_random_array(4, 4, 3, 3),
        "grouped": create_random_array(6, 2, 3, 2),
        "bias": create_random_array(4),
    }
    weights |= {
        "single": create_random_array(4, 1, 3, 2),
        "ones": np.ones(4, np.float32),
        "indices": [[-1, 7]],
    }
    weights |= {"low": np.float32(-1), "high": np.float32(1), "scales": np.float32([1, 1, 2, 1])}
    weights |= {"first": [0], "second": [1], "flat": [-1], "back": [-3]}
    weights |= {"paddings": [0, 0, 2, 1, 0, 0, 1, 3]}
    used_weights = {name: value for name, value in weights.items() if name in body}
    return build_model(f"(float{list(shape)} x) => (y) {{ {body} }}", **used_weights)
