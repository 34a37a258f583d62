"""Generators of attention, embedding and recurrent ops."""

from typing import Any

import numpy as np

from fuzz.onnx_builder import IS_BEFORE_1_32, GraphBuilder, Value, register_ops
from fuzz.onnx_math_ops import draw_epsilon

_FLOAT32_MIN = float(np.finfo(np.float32).min)


def _draw_attention_attributes(graph: GraphBuilder) -> dict[str, Any]:
    return {
        "mask_filter_value": graph.choose(None, None, -3.0, -1e9, _FLOAT32_MIN, -np.inf),
        "scale": graph.choose(None, None, 0.0, 0.3),
        "unidirectional": graph.choose(None, None, 0, 0, 1),
    }


def _add_padding_mask(graph: GraphBuilder, batch: int, queries: int, keys: int) -> Value | None:
    match graph.choose("none", "none", "ends", "ends and starts", "keys", "keys", "pairs"):
        case "none":
            return None
        case "ends":
            return graph.add_indices([batch], graph.choose(-1, 1), keys + 2, "int32")
        case "ends and starts":
            return graph.add_indices([2 * batch], 0, keys + 1, "int32")
        case kind:
            shape = [batch, keys] if kind == "keys" else [batch, queries, keys]
            return graph.add_indices(shape, graph.choose(0, 0, -1), graph.choose(2, 2, 3), "int32")


def _add_attention_bias(graph: GraphBuilder, shape: list[int], dtype: Any) -> Value | None:
    leading_shape = [graph.choose(length, 1) for length in shape[:2]]
    return graph.add_tensor([*leading_shape, *shape[2:]], dtype) if graph.draw_bool(0.3) else None


@register_ops("com.microsoft.Attention", rounds=True, is_stable=False)
def add_packed_attention(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (3,))
    batch, length, width = x.shape
    heads = graph.choose(1, 2, 3)
    head_size = graph.choose(2, 4)
    past_length = graph.choose(0, 0, 0, 3)
    widths = [
        heads * size for size in (head_size, head_size, graph.choose(head_size, head_size, 5))
    ]
    weight = graph.draw_array([width, sum(widths)], x.dtype) / x.dtype.type(max(width, 1) ** 0.5)
    past_shape = [2, batch, heads, past_length, head_size]
    graph.add_node(
        op,
        x,
        graph.add_array(weight, 0.2),
        graph.add_weight([sum(widths)], x.dtype),
        _add_padding_mask(graph, batch, length, length + past_length),
        graph.add_tensor(past_shape, x.dtype) if past_length else None,
        _add_attention_bias(graph, [batch, heads, length, length + past_length], x.dtype),
        num_heads=heads,
        qkv_hidden_sizes=graph.draw_optional(widths, 0.2 if widths[0] == widths[2] else 1),
        do_rotary=graph.draw_optional(0),
        rotary_embedding_dim=graph.draw_optional(32, 0.1),
        past_present_share_buffer=graph.draw_optional(0),
        **_draw_attention_attributes(graph),
        output_count=2 if past_length else graph.choose(1, 1, 1, 2),
    )


@register_ops("com.microsoft.MultiHeadAttention", rounds=True, is_stable=False)
def add_multi_head_attention(graph: GraphBuilder, op: str) -> None:
    heads = graph.choose(1, 2, 3)
    x = graph.get_operand(op, (3,), [heads])
    batch, queries, width = x.shape
    keys, past_length = graph.choose(queries, queries, 1, 13), graph.choose(0, 0, 0, 3)
    value_width = graph.choose(width, width, 2 * heads)
    has_head_axis = graph.draw_bool(0.15)
    key, value = (
        graph.add_tensor(
            [batch, heads, keys, n // heads] if has_head_axis else [batch, keys, n], x.dtype
        )
        for n in (width, value_width)
    )
    past_shapes = [[batch, heads, past_length, n // heads] for n in (width, value_width)]
    graph.add_node(
        op,
        x,
        key,
        value,
        graph.draw_optional(graph.add_weight([2 * width + value_width], x.dtype)),
        _add_padding_mask(graph, batch, queries, keys + past_length),
        _add_attention_bias(graph, [batch, heads, queries, keys + past_length], x.dtype),
        *(graph.add_tensor(shape, x.dtype) for shape in past_shapes if past_length),
        num_heads=heads,
        **_draw_attention_attributes(graph),
        output_count=graph.choose(3, 3, 4) if past_length else graph.choose(1, 1, 1, 3),
    )


@register_ops("Attention", rounds=True, is_stable=False)
def add_attention(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (3, 4), [2])
    batch, queries = x.shape[0], x.shape[-2]
    heads = x.shape[1] if x.rank == 4 else graph.choose(1, 2)
    head_size = x.shape[-1] // (1 if x.rank == 4 else heads)
    key_heads, keys = graph.choose(heads, 1), graph.choose(queries, 1, 7)
    sizes, past_length = (head_size, graph.choose(head_size, 3)), graph.choose(0, 0, 3)
    shapes = [
        [batch, key_heads, keys, size] if x.rank == 4 else [batch, keys, key_heads * size]
        for size in sizes
    ]
    mask_shape = [graph.choose(batch, 1), graph.choose(heads, 1), queries, keys + past_length]
    mask = graph.add_tensor(mask_shape[graph.choose(0, 0, 1, 2) :], graph.choose("bool", x.dtype))
    graph.add_node(
        op,
        x,
        *(graph.add_tensor(shape, x.dtype) for shape in shapes),
        graph.draw_optional(mask),
        *(
            graph.add_tensor([batch, key_heads, past_length, size], x.dtype)
            if past_length
            else None
            for size in sizes
        ),
        None if past_length else graph.draw_optional(graph.add_indices([batch], 1, keys + 1), 0.3),
        q_num_heads=heads if x.rank == 3 else None,
        kv_num_heads=key_heads if x.rank == 3 else None,
        is_causal=graph.draw_flag(),
        qk_matmul_output_mode=graph.choose(None, 0, 1, 2, 3),
        scale=graph.draw_optional(0.3),
        softcap=graph.draw_optional(2.0, 0.3),
        softmax_precision=graph.draw_optional(1, 0.2),
        left_window_size=graph.choose(None, None, -1, 2),
        right_window_size=graph.choose(None, None, -1, 1),
        output_count=graph.choose(3, 4) if past_length else graph.choose(1, 1, 3, 4),
    )


@register_ops("RotaryEmbedding", rounds=True)
def add_rotary_embedding(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (3, 4), [4])
    heads = graph.choose(1, 2) if x.rank == 3 else None
    rotated_size = graph.choose(None, 0, 2)
    table_width = (rotated_size or x.shape[-1] // (heads or 1)) // 2
    token_shape, has_positions = [x.shape[0], x.shape[-2]], graph.draw_bool()
    table_shape = [50, table_width] if has_positions else [*token_shape, table_width]
    graph.add_node(
        op,
        x,
        *(graph.add_tensor(table_shape, x.dtype) for _ in range(2)),
        graph.add_indices(token_shape, 0, 50) if has_positions else None,
        interleaved=graph.draw_flag(),
        num_heads=heads,
        rotary_embedding_dim=rotated_size,
    )


@register_ops("com.microsoft.EmbedLayerNormalization", rounds=True, is_stable=False)
def add_embedding_layer_norm(graph: GraphBuilder, op: str) -> None:
    shape = graph.draw_shape(2)
    width = graph.choose(5, 8, 16)
    dtype = graph.choose("f4", "f4", "f2")
    has_segments = graph.draw_bool()
    position_shape = [graph.choose(1, shape[0]), shape[1]]
    graph.add_node(
        op,
        graph.add_feed(graph.numpy_random.integers(0, 9, shape, "int32")),
        graph.add_indices(shape, 0, 2, "int32") if has_segments else None,
        graph.add_weight([9, width], dtype),
        graph.add_weight([shape[1] + 2, width], dtype),
        graph.add_weight([2, width], dtype) if has_segments else None,
        *(graph.add_weight([width], dtype) for _ in range(2)),
        graph.draw_optional(graph.add_indices(shape, 0, graph.choose(2, 3), "int32")),
        graph.draw_optional(graph.add_indices(position_shape, 0, shape[1], "int32")),
        epsilon=draw_epsilon(graph),
        mask_index_type=graph.draw_flag(),
        output_count=graph.choose(2 if IS_BEFORE_1_32 else 1, 2, 2, 3),  # One output aborted.
    )


@register_ops("GRU LSTM RNN", rounds=True, is_stable=False)
def add_recurrent_layer(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (3,))
    layout = graph.choose(None, None, 0, 1) if graph.opset >= 14 else None
    length, batch = x.shape[1::-1] if layout else x.shape[:2]
    direction = graph.choose(None, "forward", "reverse", "bidirectional")
    direction_count, size = 1 + (direction == "bidirectional"), graph.choose(1, 3, 8)
    gate_count, activation_count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    rows = gate_count * size
    state_shape = [batch, direction_count, size] if layout else [direction_count, batch, size]
    activations = graph.draw_optional(["HardSigmoid"] * activation_count * direction_count, 0.3)
    graph.add_node(
        op,
        x,
        graph.add_weight([direction_count, rows, x.shape[2]], x.dtype),
        # Small recurrent weights keep rounding errors from growing along the sequence.
        graph.add_scale([direction_count, rows, size], x.dtype),
        graph.draw_optional(graph.add_weight([direction_count, 2 * rows], x.dtype)),
        graph.draw_optional(graph.add_indices([batch], graph.choose(0, 1), length + 1, "int32")),
        *(graph.draw_optional(graph.add_tensor(state_shape, x.dtype)) for _ in range(2)),
        graph.draw_optional(graph.add_scale([direction_count, 3 * size], x.dtype)),
        hidden_size=size,
        direction=direction,
        layout=layout,
        activations=activations,
        activation_alpha=activations and [0.25] * len(activations),
        activation_beta=activations and [0.5] * len(activations),
        clip=graph.draw_optional(1.5, 0.3),
        input_forget=graph.draw_flag(),
        linear_before_reset=graph.draw_flag(),
        output_count=graph.choose(1, 2, 3),
    )
