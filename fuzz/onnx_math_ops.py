"""Generators of elementwise ops, reductions, norms, products and quantization."""

import numpy as np
from onnx import TensorProto, helper

from fuzz.onnx_builder import DTYPES, GraphBuilder, Value, register_ops

_ANY_RANK = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5)


@register_ops("Abs BitwiseNot Identity Neg Not Relu")
@register_ops("Ceil Floor IsInf IsNaN Round Shrink Sign ThresholdedRelu", is_stable=False)
@register_ops("Acos Acosh Asin Atanh Cosh Exp Log Reciprocal Sinh Sqrt Tan", True, is_stable=False)
@register_ops(
    "Asinh Atan Celu Cos Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Sigmoid Sin "
    "Softplus Softsign Swish Tanh com.microsoft.Gelu com.microsoft.QuickGelu",
    rounds=True,
)
def add_unary(graph: GraphBuilder, op: str) -> None:
    graph.add_node(
        op,
        graph.get_operand(op, _ANY_RANK),
        **{name: graph.choose(None, 0.5, 1.25) for name in ("alpha", "beta", "gamma", "lambd")},
        bias=graph.draw_optional(1.0),
        approximate=graph.choose(None, "none", "tanh"),
        detect_negative=graph.draw_flag(),
        detect_positive=graph.draw_flag(),
    )


@register_ops("And BitwiseAnd BitwiseOr BitwiseXor Max Min Or Xor")
@register_ops("BitShift Equal Greater GreaterOrEqual Less LessOrEqual Mod", is_stable=False)
@register_ops("Add Mean Mul PRelu Sub Sum", rounds=True)
@register_ops("Div Pow", rounds=True, is_stable=False)
def add_broadcast(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, _ANY_RANK)
    shape = graph.draw_broadcast_shape(x.shape, may_grow=op != "PRelu")
    if op in ("BitShift", "Div", "Mod", "Pow") and (x.dtype.kind != "f" or op == "Pow"):
        inputs = [x, graph.add_array(graph.numpy_random.integers(1, 4, shape).astype(x.dtype))]
    else:
        inputs = graph.random.sample([x, graph.add_tensor(shape, x.dtype)], 2)
    if op in ("Max", "Mean", "Min", "Sum"):
        third = graph.add_tensor(graph.draw_broadcast_shape(x.shape, may_grow=False), x.dtype)
        inputs = graph.choose([x], inputs, [*inputs, third])
    fmod = 1 if x.dtype.kind == "f" and graph.opset < 28 else graph.draw_flag()
    graph.add_node(op, *inputs, fmod=fmod, direction=graph.choose("LEFT", "RIGHT"))


@register_ops("Where")
def add_where(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand("Identity")
    condition = graph.add_tensor(graph.draw_broadcast_shape(x.shape), "bool")
    other = graph.add_tensor(graph.draw_broadcast_shape(x.shape, may_grow=False), x.dtype)
    graph.add_node(op, condition, *graph.random.sample([x, other], 2))


@register_ops("Clip")
def add_clip(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    low, high = (graph.draw_optional(x.dtype.type(n), 0.7) for n in graph.draw_integers(0, 2, 2))
    graph.add_node(op, x, min=low, max=high)


@register_ops("Cast CastLike", is_stable=False)
def add_cast(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    # Out of its range, conversion from a float to an integer is undefined.
    is_defined = x.dtype.kind != "f" or bool((np.abs(x.array) < 127).all())
    kinds = "fb" + "i" * is_defined + "u" * (x.dtype.kind != "f")
    dtype = graph.choose(*(d for d in map(np.dtype, DTYPES.values()) if d.kind in kinds))
    result = graph.add_node(
        op,
        x,
        graph.add_weight(graph.draw_shape(1), dtype) if op == "CastLike" else None,
        to=helper.np_dtype_to_tensor_dtype(dtype),
        saturate=graph.draw_optional(1),
        round_mode=graph.draw_optional("up"),
    )
    if dtype == np.float16:  # The CPU provider omits this rounding between float32 kernels.
        result.tolerance = 1e-3 * float(
            np.abs(result.array[np.isfinite(result.array)]).max(initial=1)
        )


@register_ops("Dropout")
def add_dropout(graph: GraphBuilder, op: str) -> None:
    graph.add_node(
        op,
        graph.get_operand(op),
        ratio=graph.draw_optional(np.float32(0.25)),
        training_mode=graph.draw_optional(np.False_),
        seed=graph.draw_optional(3),
        output_count=graph.choose(1, 2) if graph.opset >= 12 else 1,
    )


@register_ops("com.microsoft.BiasGelu com.microsoft.FastGelu", rounds=True)
def add_bias_gelu(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    bias = graph.add_weight(x.shape[-1:], x.dtype)
    graph.add_node(op, x, graph.draw_optional(bias, 1 if "Bias" in op else 0.5))


@register_ops("ReduceMax ReduceMin")
@register_ops("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean ReduceSum", rounds=True)
@register_ops("ReduceLogSum ReduceProd ReduceSumSquare", rounds=True, is_stable=False)
def add_reduction(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    if op == "ReduceLogSum":  # Near zero, the logarithm amplifies the sum's rounding error.
        x = graph.add_node("Abs", x)
    graph.add_node(
        op,
        x,
        axes=graph.draw_optional(graph.draw_axes(x.rank, graph.choose(0, 1, 1)), 0.85),
        keepdims=graph.draw_flag(),
        noop_with_empty_axes=graph.draw_flag(),
    )


@register_ops("ArgMax ArgMin Hardmax", is_stable=False)
@register_ops("LogSoftmax Softmax", rounds=True)
@register_ops("LpNormalization", rounds=True, is_stable=False)
def add_axis_op(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    graph.add_node(
        op,
        x,
        axis=graph.draw_optional(graph.draw_axis(x.rank), 0.8),
        keepdims=graph.draw_flag(),
        select_last_index=graph.draw_flag(),
        p=graph.choose(None, 1, 2),
    )


@register_ops("CumSum", rounds=True)
def add_cumulative_sum(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis = np.full(graph.choose((), (), (1,)), graph.draw_axis(x.rank), graph.choose("i4", "i8"))
    graph.add_node(op, x, axis=axis, exclusive=graph.draw_flag(), reverse=graph.draw_flag())


def draw_epsilon(graph: GraphBuilder) -> float | None:
    return graph.choose(None, 1e-3, 0.5)


@register_ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization", True, False)
def add_layer_norm(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis = graph.draw_optional(graph.draw_axis(x.rank), 0.7)
    row_shape = x.shape[-1 if axis is None else axis :]
    scale, bias = (
        graph.add_weight(
            graph.choose(row_shape, row_shape, graph.draw_broadcast_shape(x.shape, False)), x.dtype
        )
        for _ in range(2)
    )
    graph.add_node(
        op,
        x,
        scale,
        graph.draw_optional(bias),
        axis=axis,
        epsilon=draw_epsilon(graph),
        stash_type=graph.choose(None, None, TensorProto.FLOAT, TensorProto.DOUBLE),
        output_count=graph.choose(1, 1, 2, 3),
    )


@register_ops(
    "com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization",
    rounds=True,
    is_stable=False,
)
def add_skip_layer_norm(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (2, 3, 3))
    skip_shape = graph.choose(x.shape, x.shape, x.shape[-2:], (1, *x.shape[-2:]))
    gamma, *offsets = (graph.add_weight(x.shape[-1:], x.dtype) for _ in range(3))
    graph.add_node(
        op,
        x,
        graph.add_tensor(skip_shape, x.dtype),
        gamma,
        *map(graph.draw_optional, offsets),
        epsilon=draw_epsilon(graph),
        output_count=graph.choose(1, 1, 4),
    )


@register_ops("BatchNormalization GroupNormalization InstanceNormalization", True, False)
def add_channel_norm(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (2, 3, 4, 5) if op == "BatchNormalization" else (3, 4, 5))
    group_count = graph.choose(*(n for n in (1, 2, 3, 4) if x.shape[1] % n == 0))
    spatial = graph.draw_flag() if op == "BatchNormalization" and graph.opset < 9 else None
    shape = x.shape[1:] if spatial == 0 else x.shape[1:2]
    if op == "GroupNormalization" and graph.opset < 21:
        shape = (group_count,)
    is_training = op == "BatchNormalization" and graph.opset >= 14 and graph.draw_bool(0.2)
    graph.add_node(
        op,
        x,
        *(graph.add_weight(shape, x.dtype) for _ in range(3)),
        graph.add_scale(shape, x.dtype),
        epsilon=draw_epsilon(graph),
        momentum=graph.draw_optional(0.5),
        num_groups=group_count,
        spatial=spatial,
        stash_type=graph.draw_optional(TensorProto.FLOAT),
        training_mode=1 if is_training else graph.draw_optional(0),
        output_count=3 if is_training else 1,
    )


@register_ops("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", rounds=True)
def add_loss(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (2, 3, 4))
    graph.add_node(
        op,
        x,
        graph.add_indices((x.shape[0], *x.shape[2:]), 0, x.shape[1], graph.choose("i4", "i8")),
        graph.draw_optional(graph.add_scale(x.shape[1:2], x.dtype)),
        ignore_index=graph.choose(None, 0, -1),
        reduction=graph.choose(None, "sum", "none", "none", "none", "none"),
        output_count=graph.choose(1, 2),
    )


def draw_column_count(graph: GraphBuilder) -> int:
    return graph.choose(1, 2, 3, 4, 7, 8, 16, 19, 33)


def _draw_factor_shape(graph: GraphBuilder, x: Value) -> list[int]:
    """Draw the shape of a right-hand factor of `x`."""
    if graph.draw_bool(0.1):
        return [x.shape[-1]]
    batch_shape = graph.draw_broadcast_shape(x.shape[:-2]) if graph.draw_bool() else []
    return [*batch_shape, x.shape[-1], draw_column_count(graph)]


@register_ops("MatMul", rounds=True)
def add_matmul(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    graph.add_node(op, x, graph.add_tensor(_draw_factor_shape(graph, x), x.dtype))


@register_ops("Gemm com.microsoft.FusedGemm com.microsoft.FusedMatMul", rounds=True)
def add_gemm(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (2,) if "Gemm" in op else (1, 2, 3, 3, 4))
    transposes_a, transposes_b = graph.draw_flag(), graph.draw_flag()
    row_count, depth = (1, *x.shape)[-2:][:: -1 if transposes_a and x.rank > 1 else 1]
    column_count = draw_column_count(graph)
    batch_shape = graph.draw_broadcast_shape(x.shape[:-2]) if "MatMul" in op else []
    matrix_shape = [depth, column_count][:: -1 if transposes_b else 1]
    is_vector = "MatMul" in op and graph.draw_bool(0.1)
    addend = graph.add_tensor(graph.draw_broadcast_shape((row_count, column_count), False), x.dtype)
    graph.add_node(
        op,
        x,
        graph.add_tensor([depth] if is_vector else [*batch_shape, *matrix_shape], x.dtype),
        graph.draw_optional(addend, 0.7 if graph.opset >= 11 else 1),
        transA=transposes_a,
        transB=transposes_b,
        transBatchA=graph.choose(None, None, 0, 0, 1),
        transBatchB=graph.choose(None, None, 0, 0, 1),
        alpha=graph.choose(None, 0.5, -1.0),
        beta=graph.choose(None, 0.5, 0.0),
        activation=graph.choose("Relu", "LeakyRelu", "HardSigmoid", "Selu"),
        **{f"activation_{name}": 0.25 for name in ("alpha", "beta", "gamma")},
    )


@register_ops("Einsum", rounds=True)
def add_einsum(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (1, 2, 3, 4))
    letters = graph.random.sample("abcdAB", x.rank)
    lengths = dict(zip(letters, x.shape, strict=True)) | {"n": draw_column_count(graph)}
    if x.rank > 1 and x.shape[-1] == x.shape[-2] and graph.draw_bool():
        del lengths[letters[-1]]
        letters[-1] = letters[-2]
    batch_rank = graph.choose(0, 0, 1)
    ellipsis, batch_shape = "..." * batch_rank, x.shape[:batch_rank]
    terms, inputs = [letters[batch_rank:]], [x]
    for _ in range(graph.choose(0, 1, 1, 1, 2)):
        available = sorted({*terms[0], "n"})
        terms.append(graph.random.sample(available, graph.random.randint(1, len(available))))
        shape = [*batch_shape, *(lengths[letter] for letter in terms[-1])]
        inputs.append(graph.add_tensor([n if graph.draw_bool(0.9) else 1 for n in shape], x.dtype))
    used = sorted({letter for term in terms for letter in term})
    output = graph.random.sample(used, max(len(used) - graph.choose(0, 1, 1, 2), 0))
    equation = graph.choose(",", ", ").join(ellipsis + "".join(term) for term in terms)
    if graph.draw_bool(0.9):
        equation += f"->{ellipsis}{''.join(output)}"
    graph.add_node(op, *inputs, equation=equation)


@register_ops(
    "MatMulInteger com.microsoft.MatMulIntegerToFloat com.microsoft.DynamicQuantizeMatMul",
    rounds=True,
    is_stable=False,
)
def add_integer_matmul(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (1, 2, 2, 3, 3, 4))
    shape, dtype = _draw_factor_shape(graph, x), graph.choose("uint8", "int8")
    # With 7-bit weights, the 16-bit sums of the AVX2 kernels cannot saturate.
    weight = graph.add_array(graph.draw_array(shape, dtype) // 2, 0.3)
    column_shapes = [shape[-1:], [*shape[:-2], 1, shape[-1]]] if len(shape) > 1 else []
    column_shape = graph.choose([], [1], *column_shapes, *column_shapes[:1])
    weight_zero = graph.draw_optional(graph.add_weight(column_shape, dtype), 0.8)
    zero = graph.draw_optional(graph.add_weight(graph.choose([], [1]), x.dtype), 0.7)
    if op == "MatMulInteger":
        graph.add_node(op, x, weight, zero, weight_zero)
        return
    weight_scale = graph.add_scale(column_shape)
    bias = graph.draw_optional(graph.add_weight(shape[-1:], "float32"))
    if "Dynamic" in op:
        graph.add_node(op, x, weight, weight_scale, weight_zero, bias)
    else:
        scale = graph.add_scale(graph.choose([], [1], [*x.shape[:-1], 1]))
        graph.add_node(op, x, weight, scale, weight_scale, zero, weight_zero, bias)


@register_ops("com.microsoft.MatMulNBits", rounds=True, is_stable=False)
def add_matmul_n_bits(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (1, 2, 3, 3))
    bits, block_size = graph.choose(4, 4, 8, 2), graph.choose(16, 32)
    column_count, block_count = draw_column_count(graph), -(-x.shape[-1] // block_size)
    # With these, the kernel reads any weights as 4-bit, and so past the end of 2-bit ones.
    block_indices = graph.add_indices([block_count * block_size], 0, block_count, "int32")
    zero_shape = column_count, -(-block_count * bits // 8)
    graph.add_node(
        op,
        x,
        graph.add_weight((column_count, block_count, block_size * bits // 8), "uint8"),
        graph.add_scale((column_count, block_count), x.dtype),
        graph.draw_optional(graph.add_weight(zero_shape, "uint8")),
        graph.draw_optional(block_indices, 0.2 if bits == 4 else 0),
        graph.draw_optional(graph.add_weight([column_count], x.dtype)),
        K=x.shape[-1],
        N=column_count,
        bits=bits,
        block_size=block_size,
        accuracy_level=graph.choose(None, 0, 1, 4),
        weight_prepacked=graph.draw_optional(0),
    )


@register_ops("DequantizeLinear", rounds=True, is_stable=False)
@register_ops("QuantizeLinear", is_stable=False)
def add_quantization(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis, block_size = graph.draw_axis(x.rank), None
    shape = graph.choose([], [1], [x.shape[axis]]) if graph.opset >= 13 else []
    if graph.opset >= 21 and graph.draw_bool(0.3):
        block_size, shape = graph.choose(1, 2, 4), list(x.shape)
        shape[axis] = -(-shape[axis] // block_size)
    is_quantize = op == "QuantizeLinear"
    real_dtype = x.dtype if is_quantize else np.dtype(graph.choose("f4", "f4", "f2"))
    integer_dtype = np.dtype(graph.choose("uint8", "int8", "int16")) if is_quantize else x.dtype
    output_type = helper.np_dtype_to_tensor_dtype(integer_dtype if is_quantize else real_dtype)
    graph.add_node(
        op,
        x,
        graph.add_scale(shape, real_dtype),
        graph.draw_optional(graph.add_weight(shape, integer_dtype), 0.7),
        axis=axis,
        block_size=block_size,
        output_dtype=graph.draw_optional(output_type),
        precision=graph.draw_optional(0),
        saturate=graph.draw_optional(1),
    )


@register_ops("DynamicQuantizeLinear", rounds=True, is_stable=False)
def add_dynamic_quantization(graph: GraphBuilder, op: str) -> None:
    graph.add_node(op, graph.get_operand(op), output_count=3)
