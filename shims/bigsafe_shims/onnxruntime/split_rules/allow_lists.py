"""The attributes, inputs and op versions that each kind of repair is known to honour.

A repair declines any other node. The fuzzer in `fuzz/onnx_graphs.py` draws everything listed here.
"""

from collections.abc import Collection
from enum import Enum, auto
from functools import cache
from sys import maxsize

import onnx
from onnx import TensorProto

from ..loading.graph import Node

# By domain, the newest opset whose ops have been checked against the repairs.
NEWEST_OPSETS = {"": 28, "com.microsoft": 1}


class RepairKind(Enum):
    RULE = auto()  # rules.py, and the reshapes that independence.py handles
    AXIS_MAPPING = auto()  # axes.py
    REROUTE = auto()  # array_fallbacks.py
    KERNEL = auto()  # cuda_kernels.py
    DECOMPOSITION = auto()  # decompositions.py


class AllowList:
    """Each of `attribute_names` may have any value. A keyword lists the values of one more."""

    def __init__(
        self,
        attribute_names: str = "",
        input_count: int = 1,
        output_count: int = 1,
        **allowed_values: Collection[object],
    ) -> None:
        self.attribute_names = {*attribute_names.split(), *allowed_values}
        self.input_count, self.output_count = input_count, output_count
        self._allowed_values = allowed_values

    def accepts(self, node: Node) -> bool:
        proto, attributes, allowed = node.proto, node.attributes, self._allowed_values
        return (
            all(attribute.name in self.attribute_names for attribute in proto.attribute)
            and all(attributes[n] in allowed[n] for n in allowed if n in attributes)
            and not any(proto.input[self.input_count :])
            and not any(proto.output[self.output_count :])
        )


def _index_by_op(table: dict[str, AllowList]) -> dict[str, AllowList]:
    return {op: allow_list for ops, allow_list in table.items() for op in ops.split()}


_WINDOW = "dilations kernel_shape pads strides"
_AUTO_PADS = "", "NOTSET", "VALID", "SAME_LOWER", "SAME_UPPER"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size layout"
_RULES_AND_MAPPINGS = {
    "Identity GlobalAveragePool GlobalMaxPool": AllowList(),
    "AveragePool": AllowList(f"{_WINDOW} ceil_mode count_include_pad", auto_pad=_AUTO_PADS),
    "BatchNormalization": AllowList("epsilon momentum spatial", 5, training_mode=[0]),
    "ConstantOfShape": AllowList("value"),
    "Conv": AllowList(f"{_WINDOW} group", 3, auto_pad=_AUTO_PADS),
    "Expand": AllowList("", 2),
    "Flatten": AllowList("axis"),
    "GlobalLpPool": AllowList("p"),
    "InstanceNormalization": AllowList("epsilon", 3),
    "LpPool": AllowList(f"{_WINDOW} ceil_mode p", auto_pad=_AUTO_PADS),
    "MaxPool": AllowList(f"{_WINDOW} ceil_mode storage_order", auto_pad=_AUTO_PADS),
    "Reshape": AllowList("allowzero", 2),
    "Resize": AllowList(
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
        "extrapolation_value keep_aspect_ratio_policy nearest_mode",
        4,
        mode=("nearest", "linear", "cubic"),
    ),
    "Squeeze Unsqueeze": AllowList("axes", 2),
}
_REDUCTION = AllowList("axes keepdims noop_with_empty_axes", 2)
_RULES_AND_REROUTES = {
    "Concat": AllowList("axis", maxsize),
    "Gather GatherElements": AllowList("axis", 2),
    "LogSoftmax Softmax": AllowList("axis"),
    "ReduceMax ReduceMean ReduceMin ReduceSum": _REDUCTION,
    "Slice": AllowList("axes ends starts", 5),
    "Split": AllowList("axis num_outputs split", 2, maxsize),
}
_RULES = {
    **_RULES_AND_REROUTES,
    **_RULES_AND_MAPPINGS,
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN "
    "Log Mish Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
    "com.microsoft.Gelu": AllowList(),
    "Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual "
    "MatMul Mul Or Pow PRelu Sub Tile Xor": AllowList("", 2),
    "com.microsoft.BiasGelu com.microsoft.FastGelu": AllowList("", 2),
    "Max Mean Min Sum": AllowList("", maxsize),
    "Celu Elu LeakyRelu Swish ThresholdedRelu com.microsoft.QuickGelu": AllowList("alpha"),
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare": _REDUCTION,
    "ArgMax ArgMin": AllowList("axis keepdims select_last_index"),
    "Attention": AllowList(
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode "
        "right_window_size scale softcap softmax_precision",
        7,
        4,
    ),
    "BitShift": AllowList("direction", 2),
    "Cast": AllowList("round_mode saturate to"),
    "CastLike": AllowList("round_mode saturate", 2),
    "Clip": AllowList("max min", 3),
    "ConvInteger": AllowList(f"{_WINDOW} auto_pad group", 4),
    "ConvTranspose": AllowList(f"{_WINDOW} auto_pad group output_padding output_shape", 3),
    "CumSum": AllowList("exclusive reverse", 2),
    "DeformConv": AllowList(f"{_WINDOW} group offset_group", 5),
    "DepthToSpace SpaceToDepth": AllowList("blocksize mode"),
    "DequantizeLinear": AllowList("axis block_size output_dtype", 3),
    "Dropout": AllowList("ratio seed", 3, 2),
    "Einsum": AllowList("equation", maxsize),
    "Gelu": AllowList("approximate"),
    "Gemm": AllowList("alpha beta transA transB", 3),
    "GridSample": AllowList("align_corners mode padding_mode", 2),
    "GroupNormalization": AllowList("epsilon num_groups stash_type", 3),
    "GRU": AllowList(f"{_RECURRENT} linear_before_reset", 6, 2),
    "Hardmax": AllowList("axis"),
    "HardSigmoid": AllowList("alpha beta"),
    "IsInf": AllowList("detect_negative detect_positive"),
    "LayerNormalization": AllowList("axis epsilon stash_type", 3, 3),
    "LpNormalization": AllowList("axis p"),
    "LRN": AllowList("alpha beta bias size"),
    "LSTM": AllowList(f"{_RECURRENT} input_forget", 8, 3),
    "MatMulInteger": AllowList("", 4),
    "Mod": AllowList("fmod", 2),
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": AllowList("ignore_index reduction", 3, 2),
    "Pad": AllowList("mode pads value", 4),
    "QLinearConv": AllowList(f"{_WINDOW} auto_pad group", 9),
    "QuantizeLinear": AllowList("axis block_size output_dtype precision saturate", 3),
    "RMSNormalization SimplifiedLayerNormalization": AllowList("axis epsilon stash_type", 2, 2),
    "RNN": AllowList(_RECURRENT, 6, 2),
    "RotaryEmbedding": AllowList("interleaved num_heads rotary_embedding_dim", 4),
    "Selu": AllowList("alpha gamma"),
    "Shrink": AllowList("bias lambd"),
    "TensorScatter": AllowList("axis mode", 3),
    "TopK": AllowList("axis k largest sorted", 2, 2),
    "Transpose": AllowList("perm"),
    "Trilu": AllowList("upper", 2),
    "Where": AllowList("", 3),
    "com.microsoft.Attention": AllowList(
        "do_rotary mask_filter_value num_heads qkv_hidden_sizes rotary_embedding_dim scale "
        "unidirectional",
        6,
        2,
        past_present_share_buffer=[0],
    ),
    "com.microsoft.EmbedLayerNormalization": AllowList("epsilon mask_index_type", 9, 3),
    "com.microsoft.FusedConv": AllowList(
        f"{_WINDOW} activation activation_params auto_pad group", 4
    ),
    "com.microsoft.FusedGemm": AllowList(
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB", 3
    ),
    "com.microsoft.FusedMatMul": AllowList(
        "alpha transA transB", 2, transBatchA=[0], transBatchB=[0]
    ),
    "com.microsoft.MatMulIntegerToFloat": AllowList("", 7),
    "com.microsoft.MatMulNBits": AllowList(
        "K N accuracy_level bits block_size weight_prepacked", 6
    ),
    "com.microsoft.MultiHeadAttention": AllowList(
        "mask_filter_value num_heads scale unidirectional", 8, 4
    ),
    "com.microsoft.SkipLayerNormalization": AllowList("epsilon", 5, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": AllowList("epsilon", 4, 4),
}
_AXIS_MAPPINGS = {
    **_RULES_AND_MAPPINGS,
    "ConvTranspose": AllowList(f"{_WINDOW} group output_padding", 3, auto_pad=_AUTO_PADS),
    "Pad": AllowList("pads value", 4, mode=("constant", "edge", "reflect", "wrap")),
    "com.microsoft.FusedConv": AllowList(
        f"{_WINDOW} activation activation_params group", 3, auto_pad=_AUTO_PADS
    ),
}
_WIDE_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE
_REROUTES = {
    **_RULES_AND_REROUTES,
    "DynamicQuantizeLinear": AllowList("", 1, 3),
    "GlobalAveragePool GlobalMaxPool": AllowList(),
    "InstanceNormalization": AllowList("epsilon", 3),
    "LayerNormalization": AllowList("axis epsilon", 3, 3, stash_type=_WIDE_FLOATS),
    "RMSNormalization SimplifiedLayerNormalization": AllowList(
        "axis epsilon", 2, 2, stash_type=_WIDE_FLOATS
    ),
}
_KERNELS = {
    "Abs Ceil Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sqrt Tanh": AllowList(),
    "Add Div Max Min Mul Sub": AllowList("", 2),
    "Clip": AllowList("", 3),
    "Gather": AllowList("axis", 2),
    "LayerNormalization": AllowList("axis epsilon", 3, stash_type=[TensorProto.FLOAT]),
    "LogSoftmax Softmax": AllowList("axis"),
    "RMSNormalization SimplifiedLayerNormalization": AllowList(
        "axis epsilon", 2, stash_type=[TensorProto.FLOAT]
    ),
}
_DECOMPOSITIONS = {
    "com.microsoft.Attention": AllowList(
        "mask_filter_value num_heads qkv_hidden_sizes rotary_embedding_dim scale",
        6,
        do_rotary=[0],
        past_present_share_buffer=[0],
        unidirectional=[0],
    ),
    "com.microsoft.DynamicQuantizeMatMul": AllowList("", 5),
    "com.microsoft.EmbedLayerNormalization": AllowList("epsilon", 9, 3, mask_index_type=(0, 1)),
    "com.microsoft.MultiHeadAttention": AllowList(
        "mask_filter_value num_heads scale", 6, unidirectional=[0]
    ),
}
ALLOW_LISTS = {
    RepairKind.RULE: _index_by_op(_RULES),
    RepairKind.AXIS_MAPPING: _index_by_op(_AXIS_MAPPINGS),
    RepairKind.REROUTE: _index_by_op(_REROUTES),
    RepairKind.KERNEL: _index_by_op(_KERNELS),
    RepairKind.DECOMPOSITION: _index_by_op(_DECOMPOSITIONS),
}


@cache
def _is_known_version(domain: str, op: str, opset: int) -> bool:
    """In a newer opset, an op is known if the installed `onnx` shows that it has not changed."""
    newest_opset = NEWEST_OPSETS.get(domain, 0)
    if opset <= newest_opset:
        return True
    if domain or opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(op):
        return False
    return onnx.defs.get_schema(op, opset).since_version <= newest_opset


def is_allowed(kind: RepairKind, node: Node) -> bool:
    """Return whether a repair of `kind` honours every attribute, input and output of `node`."""
    allow_list = ALLOW_LISTS[kind].get(node.qualified_op)
    if allow_list is None or not _is_known_version(node.domain, node.op, node.opset):
        return False
    return allow_list.accepts(node)
