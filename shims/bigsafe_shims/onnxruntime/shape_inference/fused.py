"""Shapes of the intermediate tensors of fused attention ops."""

from onnx import TensorProto

from ..loading.graph import Node
from .adapter import Inputs
from .symbolic_dims import Dims

# The input indices of the keys, the past keys and the masks.
_INPUT_INDICES = {
    ("", "Attention"): (1, 4, (0,)),
    ("com.microsoft", "Attention"): (0, 4, (3, 5)),
    ("com.microsoft", "QAttention"): (0, 8, (0,)),
    ("com.microsoft", "MultiHeadAttention"): (1, 6, (4, 5)),
    ("com.microsoft", "GroupQueryAttention"): (0, 3, (10,)),
}


def infer_intermediate_shapes(node: Node, inputs: Inputs, device: str) -> list[Dims]:
    if (indices := _INPUT_INDICES.get((node.domain, node.op))) is None:
        return []
    key_index, past_index, mask_indices = indices
    shapes = {i: tensor.shape for i, tensor in enumerate(inputs) if tensor and tensor.shape}
    if len(query := shapes.get(0, ())) < 3:
        return []
    keys, past = shapes.get(key_index, query), shapes.get(past_index, (0, 0))
    head_count = node.attributes.get("q_num_heads") or node.attributes.get("num_heads") or query[1]
    query_count, key_count = (shape[2 if len(shape) == 4 else 1] for shape in (query, keys))
    # Grouped attention writes its new keys into the buffer of the past ones.
    length = past[-2] if node.op == "GroupQueryAttention" and past[-2] else key_count + past[-2]
    has_projection = key_index == 0 and past_index != 3 and 1 in shapes
    qkv_shapes = [(*query[:2], shapes[1][-1])] if has_projection else []
    # In half precision and with no mask, a GPU runs flash attention, which stores no scores.
    is_half = inputs[0] and inputs[0].dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    uses_flash = device != "cpu" and is_half and not shapes.keys() & mask_indices
    return qkv_shapes if uses_flash else [*qkv_shapes, (query[0], head_count, query_count, length)]
