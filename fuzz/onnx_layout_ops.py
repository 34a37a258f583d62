"""Generators of ops that move data, compute shapes, or have data-dependent output sizes."""

from math import prod

import numpy as np
from onnx import TensorProto, numpy_helper

from fuzz.onnx_builder import GraphBuilder, RejectedNodeError, Value, register_ops

_SLICE_BOUNDS = (-99, 99, -(2**63), 2**63 - 1, 2**31 - 1, -(2**31))


@register_ops("Transpose")
def add_transpose(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    graph.add_node(op, x, perm=graph.draw_optional(graph.random.sample(range(x.rank), x.rank), 0.8))


@register_ops("Reshape")
def add_reshape(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    shape = list(x.shape)
    for _ in range(graph.choose(1, 2)):
        axis = graph.random.randrange(len(shape))
        divisor = graph.choose(*(n for n in (1, 2, 3, 4) if shape[axis] % n == 0))
        shape[axis : axis + 2] = graph.choose(
            [prod(shape[axis : axis + 2])],
            [divisor, shape[axis] // divisor, *shape[axis + 1 : axis + 2]],
            [shape[axis] // divisor, divisor, *shape[axis + 1 : axis + 2]],
            shape[axis : axis + 2][::-1],
        )
    allows_zero = graph.choose(None, None, 0, 1)
    for axis, length in enumerate(x.shape[: len(shape)]):
        if shape[axis] == length and not allows_zero and graph.draw_bool():
            shape[axis] = 0
    if graph.draw_bool(0.7):
        shape[graph.choose(0, graph.random.randrange(len(shape)))] = -1
    graph.add_node(op, x, shape=shape, allowzero=allows_zero)


@register_ops("Flatten Squeeze Unsqueeze")
def add_rank_change(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    unit_axes = [axis for axis in graph.draw_axes(x.rank) if x.shape[axis] == 1]
    axes = graph.draw_optional(unit_axes, 0.8) if op == "Squeeze" else [graph.draw_axis(x.rank + 1)]
    graph.add_node(op, x, axes=axes, axis=graph.choose(None, x.rank, graph.draw_axis(x.rank)))


@register_ops("Concat")
def add_concat(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis, inputs = graph.draw_axis(x.rank), [x]
    for _ in range(graph.choose(0, 1, 1, 2)):
        shape = list(x.shape)
        shape[axis] = graph.choose(0, 1, 3, shape[axis], shape[axis])
        inputs.insert(graph.choose(0, 1), graph.add_tensor(shape, x.dtype))
    graph.add_node(op, *inputs, axis=axis)


@register_ops("Split")
def add_split(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis, count = graph.draw_axis(x.rank), graph.choose(1, 2, 2, 3)
    bounds = [0, *sorted(graph.draw_integers(0, x.shape[axis], count - 1)), x.shape[axis]]
    split = graph.draw_optional(np.diff(bounds).tolist())
    graph.add_node(
        op, x, axis=axis, split=split, num_outputs=None if split else count, output_count=count
    )


@register_ops("Slice")
def add_slice(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axes = graph.draw_axes(x.rank)[: graph.choose(1, 1, 2, 5)]

    def draw_bound(axis: int) -> int:
        bound = graph.random.randint(-x.shape[axis] - 2, x.shape[axis] + 2)
        return graph.choose(0, 1, -1, bound, bound, bound, graph.choose(*_SLICE_BOUNDS), -99)

    steps = [graph.choose(1, 1, 2, 3, -1, -1, -2, 2**40) for _ in axes]
    graph.add_node(
        op,
        x,
        starts=[
            graph.choose(-(step < 0), draw_bound(a)) for a, step in zip(axes, steps, strict=True)
        ],
        ends=[graph.choose(99 * step, draw_bound(a)) for a, step in zip(axes, steps, strict=True)],
        axes=graph.draw_optional(axes, 0.8),
        steps=graph.draw_optional(steps, 0.7),
    )


@register_ops("Gather GatherElements")
def add_gather(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis = graph.draw_axis(x.rank)
    if op == "Gather":
        shape = graph.draw_shape(graph.choose(0, 1, 1, 2))
    else:
        shape = [graph.choose(n, n, n, min(n, 1), graph.random.randint(0, n)) for n in x.shape]
        shape[axis] = graph.choose(1, 3, 20, x.shape[axis])
    length = x.shape[axis]
    indices = graph.add_indices(shape, -length, length, graph.choose("int32", "int64"))
    graph.add_node(op, x, indices, axis=axis or graph.draw_optional(0))


@register_ops("Expand Tile")
def add_repetition(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    repeats = [graph.choose(1, 1, 1, 1, 1, 1, 2, 2, 3, 0) for _ in x.shape]
    graph.add_node(op, x, shape=graph.draw_broadcast_shape(x.shape), repeats=repeats)


@register_ops("Pad")
def add_pad(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axes = graph.draw_optional(graph.draw_axes(x.rank)) if graph.opset >= 18 else None
    pairs = [
        graph.draw_integers(graph.choose(0, 0, -2), 3, 2) if graph.draw_bool() else [0, 0]
        for _ in axes or x.shape
    ]
    graph.add_node(
        op,
        x,
        pads=[pair[side] for side in (0, 1) for pair in pairs],
        mode=graph.choose(None, "constant", "reflect", "edge", "wrap"),
        value=graph.draw_optional(1.5),
        constant_value=graph.draw_optional(x.dtype.type(1)),
        axes=axes,
    )


@register_ops("Trilu")
def add_triangle(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (2, 3, 3, 4))
    graph.add_node(op, x, k=graph.choose(None, 0, -2, 3), upper=graph.draw_flag())


@register_ops("DepthToSpace SpaceToDepth")
def add_block_rearrangement(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (4,), (4, 1, 1) if op == "DepthToSpace" else (2, 2))
    graph.add_node(op, x, blocksize=graph.choose(1, 2, 2), mode=graph.choose(None, "DCR", "CRD"))


@register_ops("TensorScatter")
def add_tensor_scatter(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (3, 4))
    axis, shape = graph.random.randrange(1, x.rank), list(x.shape)
    shape[axis] = graph.random.randint(0, shape[axis])
    starts = graph.add_indices(shape[:1], 0, x.shape[axis] - shape[axis] + 1)
    graph.add_node(
        op,
        x,
        graph.add_tensor(shape, x.dtype),
        graph.draw_optional(starts),
        axis=graph.choose(axis, axis - x.rank),
        mode=graph.choose(None, "linear", "circular"),
    )


@register_ops("TopK", is_stable=False)
def add_top_k(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis = graph.draw_axis(x.rank)
    k = graph.random.randint(0, x.shape[axis])
    graph.add_node(
        op,
        x,
        k=k,
        K=[k],
        axis=axis,
        largest=graph.draw_flag(),
        sorted=graph.draw_flag(),
        output_count=2,
    )


@register_ops("Compress NonZero Unique", is_stable=False)
def add_data_dependent_op(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op)
    axis = graph.draw_optional(graph.draw_axis(x.rank), 0.7)
    length = (x.array.size if axis is None else x.shape[axis]) - graph.choose(0, 0, 1)
    condition = graph.add_tensor([max(length, 0)], "bool") if op == "Compress" else None
    result = graph.add_node(
        op, x, condition, axis=axis, sorted=graph.draw_flag(), output_count=graph.choose(1, 2, 4)
    )
    if graph.draw_bool(0.7):  # A larger tensor, whose size is known only after the run.
        graph.add_node("Concat", result, result, result, axis=graph.draw_axis(result.rank))


def _add_length_arithmetic(graph: GraphBuilder, lengths: Value) -> Value:
    """Return a small function of `lengths`, a part of a shape."""
    constant = graph.add_argument([graph.choose(1, 2, 3)])
    match graph.choose("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Round", "Neg"):
        case "Where":
            condition = graph.add_node(graph.choose("Equal", "Less", "Greater"), lengths, constant)
            return graph.add_node("Where", condition, constant, lengths)
        case "Round":
            real = graph.add_node("Cast", lengths, to=TensorProto.FLOAT)
            factor = graph.add_argument(graph.choose(0.5, 1 / 3, 0.7, 1.5), "float32")
            real = graph.add_node(graph.choose("Mul", "Div"), real, factor)
            real = graph.add_node(graph.choose("Ceil", "Floor", "Round", "Sqrt"), real)
            return graph.add_node("Cast", real, to=TensorProto.INT64)
        case "Neg":
            negated = graph.add_node("Neg", lengths)
            op = graph.choose("Div", "Mod")
            return graph.add_node(
                "Abs", graph.add_node(op, negated, constant, fmod=graph.draw_flag())
            )
        case op:
            return graph.add_node(op, lengths, constant, fmod=graph.draw_flag())


@register_ops("ConstantOfShape Range Shape Size")
def add_shape_arithmetic(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand("Shape", (1, 2, 3, 4))
    shape, axis = graph.add_node("Shape", x), graph.random.randrange(x.rank)
    if op == "ConstantOfShape":
        fill = graph.draw_optional(numpy_helper.from_array(np.ones(1, x.dtype)), 0.8)
        lengths = _add_length_arithmetic(graph, shape) if graph.draw_bool(0.3) else shape
        filled = graph.add_node(op, lengths, value=fill)
        if (filled.shape, filled.dtype) == (x.shape, x.dtype):
            graph.add_node("Concat", x, filled, axis=axis)
    elif op == "Size":
        size = graph.add_node("Unsqueeze", graph.add_node(op, x), axes=[0])
        graph.add_node("Reshape", x, size)
    elif op == "Range":
        length = graph.add_node("Gather", shape, graph.add_constant(axis))
        start, delta = graph.add_argument(graph.choose(0, 0, 1, 50)), graph.choose(1, 1, 2, -3)
        positions = graph.add_node(op, start, length, graph.add_argument(delta))
        graph.add_node("Gather", x, positions, axis=axis)
    else:
        _add_shape_consumer(graph, x, shape, axis)


def _add_shape_consumer(graph: GraphBuilder, x: Value, shape: Value, axis: int) -> None:
    if graph.opset < 11:
        raise RejectedNodeError("Slice and Pad take their arguments as inputs from opset 11")
    if graph.opset >= 15 and graph.draw_bool():
        length = graph.add_node("Shape", x, start=graph.choose(axis, axis - x.rank), end=axis + 1)
    else:
        length = graph.add_node("Slice", shape, starts=[axis], ends=[axis + 1])
    derived = _add_length_arithmetic(graph, length)
    match graph.choose("Reshape", "Slice", "Expand", "Pad", "Tile"):
        case "Reshape":
            parts = [graph.choose(length, derived), graph.add_constant([-1])]
            graph.add_node(
                "Reshape", x, graph.add_node("Concat", *graph.random.sample(parts, 2), axis=0)
            )
        case "Slice":
            bounds = graph.random.sample([derived, length, graph.add_constant([0])], 2)
            graph.add_node("Slice", x, *bounds, axes=[axis], steps=graph.choose(None, [2], [-1]))
        case "Expand":
            graph.add_node("Expand", x, graph.add_node("Concat", derived, shape, axis=0))
        case op:
            neutral = graph.add_constant([int(op == "Tile")])
            parts = [derived if i == axis else neutral for i in range(x.rank * (1 + (op == "Pad")))]
            graph.add_node(op, x, graph.add_node("Concat", *parts, axis=0))
