"""Output types and shapes of the ops whose kernels differ from the inference library."""

from collections.abc import Callable
from functools import partial

from onnx import TensorProto

from bigsafe.planning.split_rules import Params

from ..loading.graph import Node
from ..split_rules.rules import RULES
from . import adapter, spatial_shapes
from .adapter import InferenceContext, Inputs, OutputTypes
from .symbolic_dims import Dim, Dims, SymbolicDims, simplify_dim


def _infer_prelu(context: InferenceContext) -> OutputTypes:
    return [(context.dtypes[0], context.dims.broadcast_shapes(*context.shapes))]


def _infer_simplified_layer_norm(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, _ = context
    x = shapes[0]
    leading_shape = x[: params.get("axis", -1)]
    statistic_shape = leading_shape + (1,) * (len(x) - len(leading_shape))
    return [(dtypes[1], x), (params.get("stash_type", TensorProto.FLOAT), statistic_shape)]


def _transpose_factor(shape: Dims, transposes: int, transposes_batch: int) -> Dims:
    if len(shape) < 2:
        return shape
    shape = (*shape[1:-1], shape[0], shape[-1]) if transposes_batch else shape
    return (*shape[:-2], shape[-1], shape[-2]) if transposes else shape


def _infer_product(context: InferenceContext, dtype_index: int = 0) -> OutputTypes:
    dtypes, shapes, params, dims = context
    a, b = (
        _transpose_factor(shape, params.get(f"trans{side}", 0), params.get(f"transBatch{side}", 0))
        for shape, side in zip(shapes, "AB", strict=False)
    )
    shape = (*dims.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    return [(dtypes[dtype_index], shape)]


def _infer_einsum(context: InferenceContext) -> OutputTypes:
    """Axes of one letter broadcast, as do those of the ellipsis."""
    dtypes, shapes, params, dims = context
    input_terms, (output_term,) = RULES["Einsum"].parse_terms(shapes, params)
    lengths: dict[str, list[Dim]] = {}
    batch_shapes = []
    for term, shape in zip(input_terms, shapes, strict=True):
        start = term.index("...") if "..." in term else len(term)
        stop = len(shape) - len(term[start + 1 :])
        batch_shapes.append(shape[start:stop])
        letters = (token for token in term if token != "...")
        for letter, length in zip(letters, shape[:start] + shape[stop:], strict=True):
            lengths.setdefault(letter.removeprefix("?"), []).append(length)
    letter_dims = {letter: (dims.broadcast_dims(group),) for letter, group in lengths.items()}
    batch_shape = dims.broadcast_shapes(*batch_shapes)
    parts = (batch_shape if token == "..." else letter_dims[token] for token in output_term)
    return [(dtypes[0], tuple(dim for part in parts for dim in part))]


def _split_heads(shape: Dims, head_count: int | None, dims: SymbolicDims) -> Dims:
    """Return `shape` as (batch, heads, tokens, head size)."""
    if len(shape) == 4:
        return shape
    batch, token_count, width = shape
    return batch, head_count, token_count, dims.floor_divide(width, head_count)


def _infer_attention(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, dims = context
    query, key, value = (
        _split_heads(shape, params.get(f"{prefix}_num_heads"), dims)
        for shape, prefix in zip(shapes, ("q", "kv", "kv"), strict=False)
    )
    batch, head_count, query_count, _ = query
    key_count = key[2] + (shapes[4][2] if len(shapes) > 4 and shapes[4] else 0)
    merged_shape = batch, query_count, head_count * value[3]
    return [
        (dtypes[0], (*query[:3], value[3]) if len(shapes[0]) == 4 else merged_shape),
        (dtypes[1], (*key[:2], key_count, key[3])),
        (dtypes[2], (*value[:2], key_count, value[3])),
        (dtypes[0], (*query[:3], key_count)),
    ]


def _infer_multi_head_attention(context: InferenceContext) -> OutputTypes | None:
    """Return None for stacked QKV or KV inputs, or if past and present share a buffer."""
    dtypes, shapes, params, _ = context
    if len(shapes) < 3 or not shapes[2] or any(dtypes[8:]):
        return None
    head_counts = dict.fromkeys(("q_num_heads", "kv_num_heads"), params["num_heads"])
    attention_shapes = [*shapes[:3], (), *shapes[6:7]]
    return _infer_attention(context._replace(shapes=attention_shapes, params=head_counts))


def _infer_projected_attention(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, dims = context
    (batch, token_count, _), head_count = shapes[0], params["num_heads"]
    width = (params.get("qkv_hidden_sizes") or [dims.floor_divide(shapes[1][1], 3)])[-1]
    past_count = shapes[4][3] if len(shapes) > 4 and shapes[4] else 0
    shares_buffer = past_count != 0 and params.get("past_present_share_buffer")
    key_count = past_count if shares_buffer else past_count + token_count
    present = 2, batch, head_count, key_count, dims.floor_divide(width, head_count)
    return [(dtypes[0], (batch, token_count, width)), (dtypes[0], present)]


_INFERENCE_FUNCTIONS: dict[str, Callable[[InferenceContext], OutputTypes | None]] = {
    "Attention": _infer_attention,
    "AveragePool": spatial_shapes.infer_pool,
    "Conv": spatial_shapes.infer_convolution,
    "ConvInteger": spatial_shapes.infer_integer_convolution,
    "ConvTranspose": spatial_shapes.infer_transposed_convolution,
    "Einsum": _infer_einsum,
    "LpPool": spatial_shapes.infer_pool,
    "MaxPool": spatial_shapes.infer_pool,
    "PRelu": _infer_prelu,
    "QLinearConv": spatial_shapes.infer_quantized_convolution,
    "Resize": spatial_shapes.infer_resize,
    "SimplifiedLayerNormalization": _infer_simplified_layer_norm,
    "Upsample": spatial_shapes.infer_resize,
    "com.microsoft.Attention": _infer_projected_attention,
    "com.microsoft.DynamicQuantizeMatMul": _infer_product,
    "com.microsoft.FusedConv": spatial_shapes.infer_convolution,
    "com.microsoft.FusedMatMul": _infer_product,
    "com.microsoft.MatMulIntegerToFloat": partial(_infer_product, dtype_index=2),
    "com.microsoft.MultiHeadAttention": _infer_multi_head_attention,
}


def infer_kernel_shapes(
    node: Node, inputs: Inputs, params: Params, dims: SymbolicDims
) -> OutputTypes | None:
    """Return None for an op that is left to the inference library."""
    if (infer := _INFERENCE_FUNCTIONS.get(node.qualified_op)) is None:
        return None
    shape_inputs = inputs[:1] if infer is spatial_shapes.infer_resize else inputs
    if any(tensor and tensor.shape is None for tensor in shape_inputs):
        return [(dtype, None) for dtype, _ in adapter.infer_outputs(node, inputs, dims)]
    if (outputs := infer(InferenceContext.from_inputs(inputs, params, dims))) is None:
        return None
    outputs = outputs[: len(node.proto.output)]
    return [(dtype, tuple(map(simplify_dim, shape or ()))) for dtype, shape in outputs]
