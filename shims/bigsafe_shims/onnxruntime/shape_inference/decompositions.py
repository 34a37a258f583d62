"""Decomposes fused ops into primitive ops, so that a repair can split their intermediates."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, LiteralString, NamedTuple

import numpy as np
import onnx.parser
from onnx import TensorProto

from ..loading.graph import Graph, Node, Tensor, read_graph
from ..split_rules.allow_lists import RepairKind, is_allowed
from .adapter import Inputs
from .symbolic_dims import Dim, SymbolicDims, is_formula

_DEFAULT_MASK_FILTER = -10_000.0
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


class Decomposition(NamedTuple):
    graph: Graph  # It has the node's inputs and outputs.
    preconditions: list[Dim]  # It is equivalent to the node only if all of these are true.


class _Context(NamedTuple):
    attributes: dict[str, Any]
    inputs: dict[int, Tensor]  # By index. They are named x0, x1 and so on in the ONNX text.
    opset: int
    is_cpu: bool  # The CPU and CUDA kernels of one op read some masks differently.
    dims: SymbolicDims
    preconditions: list[Dim]

    def get_shape(self, index: int) -> tuple[Dim, ...]:
        return self.inputs[index].shape or ()

    def require(self, template: LiteralString, *arguments: Dim) -> None:
        self.preconditions.append(self.dims.define(template, *arguments))

    @property
    def compute_dtype(self) -> int:
        """The CPU provider runs attention in float32, whatever the type of its inputs."""
        return TensorProto.FLOAT if self.is_cpu else self.inputs[0].dtype


def decompose_node(
    node: Node, inputs: Inputs, graph: Graph, device: str, dims: SymbolicDims
) -> Decomposition | None:
    """Return the decomposition of `node`, or None if this form of the op has none."""
    tensors = {i: tensor for i, tensor in enumerate(inputs) if tensor}
    opset = graph.opsets.get("", 0)
    if not is_allowed(RepairKind.DECOMPOSITION, node) or opset < 11:
        return None
    if not all(dims.are_known(tensor.shape) for tensor in tensors.values()):
        return None
    context = _Context(node.attributes, tensors, opset, device == "cpu", dims, [])
    try:
        body = _DECOMPOSITIONS[node.op](context)
    except TypeError:
        return None  # An attribute is not a number of the expected type.
    output_count = max(i + 1 for i, name in enumerate(node.proto.output) if name)
    if body is None or not all(is_formula(dim) or dim for dim in context.preconditions):
        return None
    input_names = ", ".join(f"x{i}" for i in range(len(inputs)))
    output_names = ", ".join(f"y{i}" for i in range(output_count))
    subgraph = _parse_graph(f"lowered ({input_names}) => ({output_names}) {{ {body} }}", opset)
    return Decomposition(subgraph, context.preconditions)


@lru_cache(maxsize=64)
def _parse_graph(text: str, opset: int) -> Graph:
    return read_graph(onnx.parser.parse_graph(text), {"": opset}, None)


def format_integer(value: object) -> str:
    """Return `value` as ONNX text. Raise TypeError unless it is an int."""
    if not isinstance(value, int):
        raise TypeError(f"expected an integer, not {value!r}")
    return str(int(value))


def format_float(value: object) -> str:
    """Return `value` as a float32 in ONNX text. Raise TypeError unless it is a float."""
    if not isinstance(value, float):
        raise TypeError(f"expected a float, not {value!r}")
    # The parser reads "inf", "-inf" and "nan", but rejects subnormal numbers.
    return f"{0 if abs(value) < _SMALLEST_NORMAL else float(value):.8e}"


def _write_integers(**constants: int | list[int]) -> str:
    text = ""
    for name, value in constants.items():
        shape, items = (f"[{len(value)}]", value) if isinstance(value, list) else ("", [value])
        elements = ", ".join(map(format_integer, items))
        text += f"{name} = Constant<value = int64{shape} {{{elements}}}>()\n"
    return text


def _write_cast(name: str, source: str, dtype: int) -> str:
    return f"{name} = Cast<to = {format_integer(dtype)}>({source})\n"


def _write_float(name: str, value: float, dtype: int = TensorProto.FLOAT) -> str:
    constant = f"{name}_ = Constant<value = float {{{format_float(value)}}}>()\n"
    return constant + _write_cast(name, f"{name}_", dtype)


def _write_conversion(name: str, source: str, source_dtype: int, dtype: int) -> str:
    identity = f"{name} = Identity({source})\n"
    return identity if source_dtype == dtype else _write_cast(name, source, dtype)


def _write_input_casts(context: _Context, *indices: int) -> str:
    """Write the inputs at `indices` in the compute type, under the names f0, f1 and so on."""
    return "".join(
        _write_conversion(f"f{i}", f"x{i}", context.inputs[i].dtype, context.compute_dtype)
        for i in indices
        if i in context.inputs
    )


def _write_arange(name: str, source: str) -> str:
    """Write `name`, the indices along axis 1 of `source`."""
    return f"""{_write_integers(zero=0, one=1)}  shape = Shape({source})
        length = Gather(shape, one)  {name} = Range(zero, length, one)\n"""


def _write_mask_penalties(context: _Context, mask_index: int, key_count: Dim) -> str | None:
    """Write `penalties`, the float32 addend of the scores, with shape [batch, 1, 1, keys]."""
    shape, batch = context.get_shape(mask_index), context.get_shape(0)[0]
    filter_value = context.attributes.get("mask_filter_value", _DEFAULT_MASK_FILTER)
    text = _write_cast("mask", f"x{mask_index}", TensorProto.INT64) + _write_arange("indices", "k")
    if len(shape) == 1:  # The end of each sequence, and then optionally the start of each.
        context.require("{0} in ({1}, 2 * {1})", *shape, batch)
        # The CUDA kernels ignore `mask_filter_value` for such a mask.
        filter_value = filter_value if context.is_cpu else _DEFAULT_MASK_FILTER
        text += _write_integers(first=[0], second=[1], column=[-1, 1])
        text += """batch = Slice(shape, first, second)  batch_x2 = Add(batch, batch)
            zeros = Sub(mask, mask)  bounds = Concat<axis = 0>(mask, zeros)
            ends1 = Slice(bounds, first, batch)  ends = Reshape(ends1, column)
            starts1 = Slice(bounds, batch, batch_x2)  starts = Reshape(starts1, column)
            before_end = Less(indices, ends)  before_start = Less(indices, starts)
            from_start = Not(before_start)  is_valid = And(before_end, from_start)\n"""
    elif len(shape) == 2:
        context.require("{} == {}", shape, (batch, key_count))
        cuda_text = "is_masked = Equal(mask, zero)  is_valid = Not(is_masked)\n"
        text += "is_valid = Greater(mask, zero)\n" if context.is_cpu else cuda_text
    else:
        return None
    text += _write_float("filter", filter_value) + _write_float("no_penalty", 0.0)
    text += _write_integers(row=[0, 1, 1, -1]) + "penalty = Where(is_valid, no_penalty, filter)\n"
    return text + "penalties = Reshape(penalty, row)\n"


def _write_attention_core(
    context: _Context, query_width: int, key_count: Dim, mask_index: int, bias_index: int
) -> str | None:
    """Write `y0` from `q`, `k` and `v`, whose heads are concatenated on the last axis."""
    head_count, dtype = context.attributes["num_heads"], context.compute_dtype
    # A Reshape cannot infer a length from an empty tensor.
    context.require("all({})", (*context.get_shape(0)[:2], key_count, query_width))
    text = _write_integers(heads=[0, 0, head_count, -1], merged=[0, 0, -1])
    scale = context.attributes.get("scale") or max(query_width // head_count, 1) ** -0.5
    # Scaling the queries keeps a float16 product from overflowing where the scores do not.
    text += _write_float("scale", scale, dtype) + "scaled = Mul(q, scale)\n"
    for name, perm in (("scaled", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        text += f"{name}1 = Reshape({name}, heads)  {name}2 = Transpose<perm = {perm}>({name}1)\n"
    text, scores = text + "scores = MatMul(scaled2, k2)\n", "scores"
    if bias_index in context.inputs:
        text += _write_input_casts(context, bias_index) + f"biased = Add(scores, f{bias_index})\n"
        scores = "biased"
    if mask_index not in context.inputs:
        text += f"probs = Softmax<axis = 3>({scores})\n"
    elif penalties := _write_mask_penalties(context, mask_index, key_count):
        # The kernels add `mask_filter_value` in float32. It is often beyond the range of float16.
        text += penalties + _write_conversion("scores32", scores, dtype, TensorProto.FLOAT)
        text += "masked = Add(scores32, penalties)  probs32 = Softmax<axis = 3>(masked)\n"
        text += _write_conversion("probs", "probs32", TensorProto.FLOAT, dtype)
    else:
        return None
    text += """weighted = MatMul(probs, v2)  transposed = Transpose<perm = [0, 2, 1, 3]>(weighted)
        result = Reshape(transposed, merged)\n"""
    return text + _write_conversion("y0", "result", dtype, context.inputs[0].dtype)


def _write_qkv_split(source: str, suffix: str, widths: list[int]) -> str:
    text, start = _write_integers(**{f"last{suffix}": [-1]}), 0
    for name, width in zip("qkv", widths, strict=True):
        name += suffix
        text += _write_integers(**{f"{name}_from": [start], f"{name}_to": [start + width]})
        text += f"{name} = Slice({source}, {name}_from, {name}_to, last{suffix})\n"
        start += width
    return text


def _write_attention(context: _Context) -> str | None:
    width = context.get_shape(1)[-1]
    if 4 in context.inputs or not isinstance(width, int):  # Input 4 holds past keys and values.
        return None
    widths = context.attributes.get("qkv_hidden_sizes") or [width // 3] * 3
    text = _write_input_casts(context, 0, 1, 2) + "product = MatMul(f0, f1)  qkv = "
    text += "Add(product, f2)" if 2 in context.inputs else "Identity(product)"
    key_count = context.get_shape(0)[1]
    core_text = _write_attention_core(context, widths[0], key_count, mask_index=3, bias_index=5)
    return core_text and f"{text}\n{_write_qkv_split('qkv', '', widths)}{core_text}"


def _write_multi_head_attention(context: _Context) -> str | None:
    shapes = [context.get_shape(i) for i in range(3) if i in context.inputs]
    widths = [shape[-1] for shape in shapes if len(shape) == 3 and isinstance(shape[-1], int)]
    if len(widths) < 3:
        return None
    text = _write_input_casts(context, 0, 1, 2, 3)
    has_bias = 3 in context.inputs
    text += _write_qkv_split("f3", "_bias", widths) if has_bias else ""
    for i, name in enumerate("qkv"):
        text += f"{name} = Add(f{i}, {name}_bias)\n" if has_bias else f"{name} = Identity(f{i})\n"
    core_text = _write_attention_core(context, widths[0], shapes[1][1], mask_index=4, bias_index=5)
    return core_text and text + core_text


def _write_mask_index(context: _Context) -> str:
    """Write `y1`: for each row of the mask, its count of ones (CPU) or leading nonzeros (GPU)."""
    if 7 not in context.inputs:
        text = "flags = Sub(x0, x0)\n"
    elif context.is_cpu:
        text = _write_cast("one32", "one", TensorProto.INT32) + "counted = Equal(x7, one32)\n"
    else:
        text = _write_cast("zero32", "zero", TensorProto.INT32) + "is_zero = Equal(x7, zero32)\n"
        text += _write_cast("zero_flags", "is_zero", TensorProto.INT32)
        text += "zero_counts = CumSum(zero_flags, one)  counted = Equal(zero_counts, zero32)\n"
    text += _write_cast("flags", "counted", TensorProto.INT32) if 7 in context.inputs else ""
    if context.opset < 13:
        return text + "y1 = ReduceSum<keepdims = 0, axes = [1]>(flags)"
    return text + _write_integers(rows=[1]) + "y1 = ReduceSum<keepdims = 0>(flags, rows)"


def _write_embed_layer_norm(context: _Context) -> str | None:
    inputs, epsilon = context.inputs, format_float(context.attributes.get("epsilon", 1e-12))
    segment_text = "segments = Gather(x4, x1)  y2 = Add(summed, segments)"
    return f"""{_write_arange("indices", "x0")}  words = Gather(x2, x0)
        positions = Gather(x3, {"x8" if 8 in inputs else "indices"})
        summed = Add(words, positions)  {segment_text if 1 in inputs else "y2 = Identity(summed)"}
        y0 = LayerNormalization<axis = -1, epsilon = {epsilon}>(y2, x5, x6)
        {_write_mask_index(context)}"""


def _write_dynamic_quantize_matmul(context: _Context) -> str | None:
    inputs = context.inputs
    a_rank, b_rank = (len(context.get_shape(i)) for i in (0, 1))
    # The product of a vector lacks the row axis of a batched scale.
    if a_rank == 1 and len(context.get_shape(2)) > 1:
        return None
    # With batched weights, MatMulInteger rejects a vector of zero points, and the fused kernel
    # applies a vector of scales to the bias too.
    vector_indices = [3] * (3 in inputs) + [2] * (4 in inputs)
    shapes = map(context.get_shape, vector_indices)
    if b_rank > 2 and any(len(shape) == 1 and shape != (1,) for shape in shapes):
        return None
    return f"""q, scale, zero = DynamicQuantizeLinear(x0)
        integer = MatMulInteger(q, x1, zero{", x3" * (3 in inputs)})  upcast = Cast<to = 1>(integer)
        scales = Mul(scale, x2)  scaled = Mul(upcast, scales)
        y0 = {"Add(scaled, x4)" if 4 in inputs else "Identity(scaled)"}"""


_DECOMPOSITIONS: dict[str, Callable[[_Context], str | None]] = {
    "Attention": _write_attention,
    "DynamicQuantizeMatMul": _write_dynamic_quantize_matmul,
    "EmbedLayerNormalization": _write_embed_layer_norm,
    "MultiHeadAttention": _write_multi_head_attention,
}
