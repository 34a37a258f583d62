"""Gathers, scatters, embeddings and searches."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fuzz.torch_calls.op_call import OpCall, aten
from fuzz.torch_calls.sampler import ALL_DTYPES, FLOATS, INDEX_DTYPES, RARE_DTYPES, REALS, Sampler

_REDUCTIONS = ("prod", "mean", "amax", "amin")


def _draw_permutations(sampler: Sampler, shape: list[int], axis: int, length: int) -> Tensor:
    """Return indices below `length` with no repeat along `axis`."""
    if not shape:
        return torch.tensor(0)
    full_shape = shape.copy()
    full_shape[axis] = length
    order = sampler.draw_uniform(full_shape, torch.float64).argsort(axis)
    return order.narrow(axis, 0, shape[axis])


def generate_gather_or_scatter(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(), sampler.choice(ALL_DTYPES)
    axis, table = sampler.draw_axis(shape), sampler.draw_tensor(shape, dtype)
    length = shape[axis] if shape else 1
    kind = sampler.choice(["gather", "src", "value", "reduce", "value_reduce", "add", "two", "two"])
    index_shape = [sampler.choice([n, n, sampler.randint(min(n, 1), n)]) for n in shape]
    if kind == "src":  # With a repeated index, torch does not specify which value is stored.
        indices = _draw_permutations(sampler, index_shape, axis, length)
    else:
        if shape and length:
            index_shape[axis] = sampler.draw_length(length + 4)
        indices = sampler.draw_indices(index_shape, length)
    index = sampler.draw_layout(indices.to(sampler.choice(INDEX_DTYPES)), kind != "src")
    if kind == "gather":
        options = {"sparse_grad": sampler.draw_bool(0.05)}
        return OpCall(aten.gather.default, [table, axis, index], options, is_exact=True)
    source = sampler.draw_tensor([n + sampler.choice([0, 0, 0, 1]) for n in index_shape], dtype)
    args: list[Any] = [
        table,
        axis,
        index,
        sampler.draw_scalar(dtype) if "value" in kind else source,
    ]
    if kind == "add":
        return OpCall(aten.scatter_add.default, args)
    if kind == "two":
        args.append(sampler.choice(["sum", *_REDUCTIONS]))
        return OpCall(aten.scatter_reduce.two, args, {"include_self": sampler.draw_bool()})
    reduction = {"reduce": sampler.choice(["add", "multiply"])} if "reduce" in kind else {}
    op = getattr(aten.scatter, kind)
    return OpCall(op, args, reduction, is_exact=not reduction, is_differentiable=not reduction)


def generate_row_op(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(), sampler.choice(ALL_DTYPES + RARE_DTYPES)
    axis, table = sampler.draw_axis(shape), sampler.draw_tensor(shape, dtype)
    length = shape[axis] if shape else 1
    kind = sampler.choice(["select", "add", "copy", "fill", "reduce"])
    count = sampler.draw_length(length + 4) if shape and length else length
    if kind == "copy":
        count = min(count, length)
        indices = _draw_permutations(sampler, [count], 0, length)
    else:
        indices = sampler.draw_indices([count], length, -length * (kind == "fill"))
    if kind not in ("copy", "fill"):
        indices = indices.to(sampler.choice(INDEX_DTYPES))
    index = sampler.draw_layout(indices[0] if count == 1 and sampler.draw_bool() else indices)
    args: list[Any] = [table, axis, index]
    if kind == "select":
        return OpCall(aten.index_select.default, args, is_exact=True)
    if kind == "fill":
        if sampler.draw_bool():
            value = sampler.draw_tensor([], sampler.choice([dtype, torch.uint8]))
            return OpCall(aten.index_fill.int_Tensor, [*args, value], is_exact=True)
        return OpCall(
            aten.index_fill.int_Scalar, [*args, sampler.draw_scalar(dtype)], is_exact=True
        )
    source_shape = [count if i == axis % len(shape) else n for i, n in enumerate(shape)]
    args.append(sampler.draw_tensor(source_shape, dtype))
    if kind == "copy":
        return OpCall(aten.index_copy.default, args, is_exact=True)
    if kind == "add":
        return OpCall(aten.index_add.default, args, {"alpha": sampler.draw_scalar(dtype)})
    args.append(sampler.choice(_REDUCTIONS))
    return OpCall(aten.index_reduce.default, args, {"include_self": sampler.draw_bool()})


def generate_index_put(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(sampler.randint(1, 4)), sampler.choice(ALL_DTYPES)
    index_shape = sampler.draw_shape(sampler.randint(0, 2), 12)
    indices: list[Tensor | None] = []
    if sampler.draw_bool(0.25):
        start = sampler.randrange(len(shape))
        mask_shape = shape[start : sampler.randint(start + 1, len(shape))]
        indices = [*[None] * start, sampler.draw_values(mask_shape, torch.bool)]
    else:
        used_lengths = shape[: sampler.randint(1, len(shape))]
        for axis, length in enumerate(used_lengths, 1):
            index = sampler.draw_indices(sampler.draw_broadcast_shape(index_shape), length, -length)
            is_indexed = axis == len(used_lengths) or sampler.draw_bool(0.6)
            indices.append(index.to(sampler.choice(INDEX_DTYPES)) if is_indexed else None)
    # An empty axis has no valid index, so the values' shape comes from a table that has none.
    is_masked = indices[-1] is not None and indices[-1].dtype == torch.bool
    table = torch.empty(shape if is_masked else [max(length, 1) for length in shape])
    values = sampler.draw_tensor(
        sampler.draw_broadcast_shape(aten.index(table, indices).shape), dtype
    )
    specs = [None if index is None else sampler.draw_layout(index) for index in indices]
    accumulate = not is_masked or sampler.draw_bool(0.8)
    return OpCall(
        aten.index_put.default, [sampler.draw_tensor(shape, dtype), specs, values, accumulate]
    )


def generate_mask_op(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(), sampler.choice(ALL_DTYPES)
    x = sampler.draw_tensor(shape, dtype, ties=True)
    if sampler.draw_bool():
        return OpCall(aten.nonzero.default, [x], is_exact=True, is_differentiable=False)
    mask = sampler.draw_tensor(sampler.draw_broadcast_shape(shape), torch.bool)
    source = sampler.draw_tensor(sampler.choice([shape, [prod(shape) + 2]]), dtype)
    return OpCall(aten.masked_scatter.default, [x, mask, source], is_exact=True)


def generate_embedding(sampler: Sampler) -> OpCall:
    shape = sampler.draw_shape(2)
    indices = sampler.draw_indices(sampler.draw_shape(max_elements=30), shape[0])
    args = [
        sampler.draw_tensor(shape, sampler.choice(FLOATS)),
        sampler.draw_layout(indices.to(sampler.choice(INDEX_DTYPES))),
        sampler.choice([-1, sampler.randint(0, max(shape[0] - 1, 0))]),
        sampler.draw_bool(),
    ]
    return OpCall(aten.embedding.default, args, is_exact=True)


def generate_embedding_bag(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(2), sampler.choice(FLOATS)
    count, mode = sampler.draw_length(20), sampler.randrange(3)
    index_dtype, has_last_offset = sampler.choice(INDEX_DTYPES), sampler.draw_bool()
    starts = [0, *sorted(sampler.draw_ints(sampler.randint(0, 6), 0, count))]
    args = [
        sampler.draw_tensor(shape, dtype),
        sampler.draw_layout(sampler.draw_indices([count], shape[0]).to(index_dtype)),
        sampler.draw_layout(torch.tensor(starts + [count] * has_last_offset, dtype=index_dtype)),
        mode != 2 and sampler.draw_bool(0.3),
        mode,
        False,
        sampler.draw_optional([count], dtype) if mode == 0 else None,
        has_last_offset,
        sampler.choice([None, sampler.randint(-shape[0], max(shape[0] - 1, 0))]),
    ]
    return OpCall(aten.embedding_bag.padding_idx, args)


def generate_search(sampler: Sampler) -> OpCall:
    dtype, batch = sampler.choice(REALS), sampler.draw_shape(sampler.randint(0, 2), 20)
    options: dict[str, Any] = {"out_int32": sampler.draw_bool(), "right": sampler.draw_bool()}
    sequence = sampler.draw_values([*batch, sampler.draw_length(12)], dtype, sampler.draw_bool())
    ordered, order = sequence.sort()
    shape = [*batch, sampler.draw_length(20)] if batch else sampler.draw_shape()
    values = sampler.draw_tensor(shape, sampler.choice([dtype, torch.float32]), sampler.draw_bool())
    if not batch and sampler.draw_bool():
        op, args = aten.bucketize.Tensor, [values, sampler.draw_layout(ordered)]
    else:
        if sampler.draw_bool(0.3):
            options["side"] = "right" if options["right"] else sampler.choice(["left", "right"])
        if sampler.draw_bool(0.3):
            ordered, options["sorter"] = sequence, sampler.draw_layout(order)
        op, args = aten.searchsorted.Tensor, [sampler.draw_layout(ordered), values]
    return OpCall(op, args, options, is_exact=True, is_differentiable=False)


GENERATOR_WEIGHTS = {
    generate_gather_or_scatter: 6,
    generate_row_op: 5,
    generate_index_put: 2,
    generate_mask_op: 2,
    generate_embedding: 1,
    generate_embedding_bag: 3,
    generate_search: 2,
}
