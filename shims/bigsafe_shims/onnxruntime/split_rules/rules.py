"""Which axes each ONNX op treats independently. An op with no entry here is never split."""

from collections.abc import Iterable

from bigsafe.planning.calls import Axes
from bigsafe.planning.limits import BROADCAST_RANK, FLOAT32_GRID
from bigsafe.planning.split_rules import Params, Rule, Shapes, along

from ..loading.graph import FLOAT_TYPES, Node
from ..shape_inference.constant_propagation import RESHAPE_OPS, list_slices
from ..shape_inference.overrides import get_paddings
from ..shape_inference.spatial_shapes import get_resized_axes

# These move no data, or move it with one memcpy.
SAFE_BY_CONSTRUCTION = (*RESHAPE_OPS, "Shape", "Size", "If", "Loop")
# Inputs that only give the output's shape, by index.
SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3, "Tile": 1}
# Resize's coordinate modes in which a shift of the input shifts the output, and those that leave an
# unscaled axis unchanged.
SHIFT_INVARIANT_MODES = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"
IDENTITY_RESIZE_MODES = (*SHIFT_INVARIANT_MODES, "align_corners")


def _get_rank(inputs: Shapes, index: int = 0) -> int:
    return len(inputs[index] or ())


def _create_labels(rank: int, prefix: str = "a") -> list[str]:
    return [f"{prefix}{axis}" for axis in range(rank)]


def _format_signature(inputs: Iterable[Iterable[str]], output: Iterable[str]) -> str:
    return f"{', '.join(map(' '.join, inputs))} -> {' '.join(output)}"


def _list_trailing_axes(inputs: Shapes, params: Params) -> Iterable[int]:
    return range(_get_rank(inputs))[params.get("axis", -1) :]


def list_softmax_axes(inputs: Shapes, params: Params) -> Iterable[int]:
    return [params["axis"]] if params["opset"] >= 13 else _list_trailing_axes(inputs, params)


def _build_product_signature(
    inputs: Shapes, a: str = "m k", b: str = "k n", other_terms: str = "*"
) -> str:
    """A factor of rank 1 has only the axis `k`, and the output lacks its `m` or `n`."""
    is_matrix = _get_rank(inputs) > 1, _get_rank(inputs, 1) > 1
    a, b = f"... {a}" if is_matrix[0] else "k", f"... {b}" if is_matrix[1] else "k"
    return f"{a}, {b}, {other_terms} -> ... {'m' * is_matrix[0]} {'n' * is_matrix[1]}"


def _build_matmul_signature(inputs: Shapes, params: Params) -> str:
    if params.get("transA") and _get_rank(inputs, 1) == 1:
        return "* -> *"  # The kernel reads the first factor as if it were not transposed.
    return _build_product_signature(inputs, *_get_factor_terms(params))


# A zero point or scale is a scalar, a vector, or shaped like its factor with k = 1.
_PER_COLUMN = "... ?k ?n"


def _build_per_row_term(inputs: Shapes, index: int) -> str:
    return "... ?m ?k" if index < len(inputs) and _get_rank(inputs, index) > 1 else "?m"


def _build_integer_product_signature(inputs: Shapes, params: Params) -> str:
    zero_points = f"{_build_per_row_term(inputs, 2)}, {_PER_COLUMN}"
    return _build_product_signature(inputs, other_terms=zero_points)


def _build_scaled_product_signature(inputs: Shapes, params: Params) -> str:
    """The scale of the first factor is broadcast against the output."""
    a_rank, b_rank = _get_rank(inputs), _get_rank(inputs, 1)
    has_row_scale = inputs[2] not in ((), (1,))
    # The kernel applies these scales to the bias too, unless a chunk reduces them to scalars.
    scales_bias = has_row_scale or (inputs[3] != (1,) and _get_rank(inputs, 3) == 1 and b_rank > 2)
    has_bias = len(inputs) > 6 and inputs[6] is not None
    if (scales_bias and has_bias) or (has_row_scale and min(a_rank, b_rank) == 1):
        return "* -> *"
    terms = "... ?m ?n", _PER_COLUMN, _build_per_row_term(inputs, 4), _PER_COLUMN, "?n"
    return _build_product_signature(inputs, other_terms=", ".join(terms))


def _get_factor_terms(params: Params) -> tuple[str, str]:
    return "k m" if params.get("transA") else "m k", "n k" if params.get("transB") else "k n"


def _build_gemm_signature(inputs: Shapes, params: Params) -> str:
    return f"{', '.join(_get_factor_terms(params))}, ?m ?n -> m n"


def _build_einsum_signature(inputs: Shapes, params: Params) -> str:
    terms, arrow, output = params["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        unique_letters = sorted(c for c in terms if c.isalpha() and terms.count(c) == 1)
        output = "." * ("." in terms) + "".join(unique_letters)

    def tokenize_term(term: str, prefix: str) -> list[str]:
        return ["..." if letter == "." else prefix + letter for letter in term]

    # Any input axis may broadcast. The "e" keeps an uppercase letter from meaning "not split".
    return _format_signature(
        (tokenize_term(term, "?e") for term in terms.split(",")), tokenize_term(output, "e")
    )


def list_reduced_axes(rank: int, params: Params) -> list[int]:
    axes = [params["axis"]] if "axis" in params else params.get("axes")
    default_axes = () if params.get("noop_with_empty_axes") else range(rank)
    return [range(rank)[axis] for axis in axes or default_axes]


def _build_reduce_signature(inputs: Shapes, params: Params) -> str:
    labels = _create_labels(_get_rank(inputs))
    for axis in list_reduced_axes(len(labels), params):
        labels[axis] = "_"
    return _format_signature([labels, "*"], [a for a in labels if a != "_" or params["keepdims"]])


def _build_transpose_signature(inputs: Shapes, params: Params) -> str:
    labels = _create_labels(_get_rank(inputs))
    order = params.get("perm") or reversed(range(len(labels)))
    return _format_signature([labels], [labels[axis] for axis in order])


def _build_gather_signature(inputs: Shapes, params: Params) -> str:
    data, indices = _create_labels(_get_rank(inputs)), _create_labels(_get_rank(inputs, 1), "i")
    axis = range(len(data))[params["axis"]]
    before, after = data[:axis], data[axis + 1 :]
    return _format_signature([[*before, "_", *after], indices], before + indices + after)


def interpolates_integers(params: Params) -> bool:
    """Return whether a Resize truncates its results, which exposes any rounding error.

    That error depends on the position, and differs at the end of an axis even if it is unscaled.
    """
    return params["mode"] != "nearest" and params["input_dtype"] not in FLOAT_TYPES


def _build_resize_signature(inputs: Shapes, params: Params) -> str:
    if _get_rank(inputs) < 4 and interpolates_integers(params):
        return "* -> *"  # The first axis is interpolated too.
    axes = get_resized_axes(_get_rank(inputs), params)
    scales = dict(zip(axes, params.get("scales") or [1] * len(axes), strict=True))
    mode = params.get("coordinate_transformation_mode", "asymmetric")
    stretches = params.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    preserves_batch = mode in IDENTITY_RESIZE_MODES and stretches and scales.get(0, 1) == 1
    return "b *, * -> b *" if preserves_batch else "* -> *"


def _list_tiled_axes(inputs: Shapes, params: Params) -> Iterable[int]:
    return [axis for axis, count in enumerate(params["repeats"]) if count != 1]


def _list_scaled_axes(inputs: Shapes, params: Params) -> Iterable[int]:
    if params.get("block_size"):
        return range(_get_rank(inputs))
    return [params.get("axis", 1)] if inputs[1] not in ((), (1,)) else []


def _list_cumsum_axes(inputs: Shapes, params: Params) -> Iterable[int]:
    return axis if isinstance(axis := params["axis"], list) else [axis]


def _build_recurrent_signature(inputs: Shapes, params: Params) -> str:
    if params.get("layout"):
        return "b *, *, *, *, b, b *, b *, * -> b *"
    return "_ b _, *, *, *, b, _ b _, _ b _, * -> _ _ b _, _ b _"


def _build_attention_signature(inputs: Shapes, params: Params) -> str:
    mask = "?b *" if len(inputs) > 3 and _get_rank(inputs, 3) == 4 else "*"
    return f"b *, b *, b *, {mask}, b * -> b *"


def _build_loss_signature(inputs: Shapes, params: Params) -> str:
    return "b *, b *, * -> b *" if params["reduction"] == "none" else "* -> *"


def _build_rotary_signature(inputs: Shapes, params: Params) -> str:
    """With `position_ids`, the cos and sin caches are shared; otherwise they are per sample."""
    return "b *, *, *, b * -> b *" if len(inputs) > 3 and inputs[3] else "b * -> b *"


def _map_ops[Value](ops: str, value: Value) -> dict[str, Value]:
    return dict.fromkeys(ops.split(), value)


# Every axis that a region may split, apart from sliding windows. A batch split cannot slice a
# weight, so it uses the axis `b` alone. MaxPool's indices and running statistics span the batch.
REGION_SIGNATURES = {
    **_map_ops("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool", "b c * -> b c *"),
    "BatchNormalization": "b c ..., c -> b c ..., *",
    "Conv": "b *, m *, m -> b m *",
    "ConvTranspose": "b *, _ m *, m -> b m *",
    "FusedConv": "b *, m *, m, b m * -> b m *",
    "InstanceNormalization": "b c *, c -> b c *",
    "MaxPool": "b c * -> b c *, *",
}


def _derive_batch_rule(op: str) -> Rule:
    sides = (side.split(", ") for side in REGION_SIGNATURES[op].split(" -> "))
    terms = (", ".join("b *" if term[0] == "b" else "*" for term in side) for side in sides)
    return Rule(" -> ".join(terms))


_NORMALIZATION = Rule("... -> ...", _list_trailing_axes)
RULES: dict[str, Rule] = {
    **{op: _derive_batch_rule(op) for op in REGION_SIGNATURES if op != "FusedConv"},
    **_map_ops(
        "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr "
        "BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater "
        "GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean "
        "Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin "
        "Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor",
        Rule("... -> ..."),
    ),
    **_map_ops("CastLike Expand", Rule("..., * -> ...")),
    **_map_ops("Softmax LogSoftmax Hardmax", Rule("... -> ...", list_softmax_axes)),
    **_map_ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _NORMALIZATION),
    **_map_ops("Concat GatherElements LpNormalization", Rule("... -> ...", along("axis"))),
    **_map_ops("Split TopK", Rule("..., * -> ...", along("axis"))),
    **_map_ops(
        "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean "
        "ReduceMin ReduceProd ReduceSum ReduceSumSquare",
        Rule(_build_reduce_signature),
    ),
    **_map_ops("ConvInteger QLinearConv DepthToSpace SpaceToDepth", Rule("b *, * -> b *")),
    **_map_ops("GroupNormalization LRN", Rule("b *, * -> b *")),
    **_map_ops("QuantizeLinear DequantizeLinear", Rule("..., * -> ...", _list_scaled_axes)),
    **_map_ops("GRU LSTM RNN", Rule(_build_recurrent_signature)),
    **_map_ops("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", Rule(_build_loss_signature)),
    **_map_ops("GridSample TensorScatter", Rule("b * -> b *")),
    "Attention": Rule(_build_attention_signature),
    "CumSum": Rule("..., * -> ...", _list_cumsum_axes),
    "DeformConv": Rule("b *, *, b *, *, b * -> b *"),
    "Einsum": Rule(_build_einsum_signature),
    "Gather": Rule(_build_gather_signature),
    "Gemm": Rule(_build_gemm_signature),
    "MatMul": Rule(_build_matmul_signature),
    "MatMulInteger": Rule(_build_integer_product_signature),
    "Pad": Rule("..., * -> ...", lambda shapes, p: get_paddings(_get_rank(shapes), p)),
    "Resize": Rule(_build_resize_signature),
    "RotaryEmbedding": Rule(_build_rotary_signature),
    "Slice": Rule("..., * -> ...", lambda shapes, p: dict(list_slices(p, _get_rank(shapes)))),
    "Tile": Rule("..., * -> ...", _list_tiled_axes),
    "Transpose": Rule(_build_transpose_signature),
    "Trilu": Rule("..., * -> ...", lambda inputs, params: [-2, -1]),
}

_LAST_AXIS_UNSPLIT = Rule("... -> ...", lambda inputs, params: [-1])
CONTRIB_RULES: dict[str, Rule] = {
    **_map_ops("Gelu QuickGelu", Rule("... -> ...")),
    **_map_ops("BiasGelu FastGelu", _LAST_AXIS_UNSPLIT),
    **_map_ops("SkipLayerNormalization SkipSimplifiedLayerNormalization", _LAST_AXIS_UNSPLIT),
    "Attention": Rule("b *, *, *, b *, _ b *, ?b *, * -> b *, _ b *"),
    "EmbedLayerNormalization": Rule("b _, b _, *, *, *, *, *, b _, ?b _ -> b *"),
    "FusedConv": _derive_batch_rule("FusedConv"),
    "FusedGemm": Rule(_build_gemm_signature),
    "FusedMatMul": Rule(_build_matmul_signature),
    "MatMulIntegerToFloat": Rule(_build_scaled_product_signature),
    "MatMulNBits": Rule("... k, * -> ... n"),
    "MultiHeadAttention": Rule("b *, b *, b *, *, b *, ?b *, b *, b *, * -> b *"),
}

# Their CUDA kernels compute the grid size in float32, and so can leave a tail unwritten.
_FLOAT32_GRID_OPS = {
    *("Clip", "DepthToSpace", "Gather", "InstanceNormalization", "NegativeLogLikelihoodLoss"),
    *("Pad", "Shrink", "SoftmaxCrossEntropyLoss", "SpaceToDepth", "Transpose", "Trilu"),
}
_BROADCASTING_OPS = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Pow Sub"
# These providers are built from the CUDA provider's kernels, or are taken to be as limited.
_CUDA_LIKE_DEVICES = ("cuda", "rocm", "migraphx")


def get_kernel_limits(node: Node, rank: int, device: str) -> tuple[str, ...]:
    """Return the names of the limits that apply to the kernel of `node`, besides the defaults."""
    if device == "webgpu":
        return (BROADCAST_RANK,) if node.op in _BROADCASTING_OPS.split() else ()
    # On any axis but the last, a softmax is wrapped in two transposes.
    transposes = node.op in ("Softmax", "LogSoftmax") and node.opset >= 13
    transposes = transposes and node.attributes["axis"] not in (-1, rank - 1)
    has_float32_grid = transposes or node.op in _FLOAT32_GRID_OPS
    return (FLOAT32_GRID,) if has_float32_grid and device in _CUDA_LIKE_DEVICES else ()


def compute_labels(rule: Rule, inputs: Shapes, outputs: Shapes, params: Params) -> list[Axes]:
    """Return the splittable axes of each input, then of each output.

    An output axis of length 1 is not a broadcast: every chunk would overwrite it. So an axis is
    splittable only if each output has it in full.
    """
    labels = rule.label_axes(inputs, outputs, params)
    pairs = zip(labels[len(inputs) :], outputs, strict=True)
    output_labels = [axes for axes, shape in pairs if shape is not None]
    return [
        tuple(label if all(label in axes for axes in output_labels) else None for label in tensor)
        for tensor in labels
    ]


def get_rule(node: Node) -> Rule | None:
    return {"": RULES, "com.microsoft": CONTRIB_RULES}.get(node.domain, {}).get(node.op)
