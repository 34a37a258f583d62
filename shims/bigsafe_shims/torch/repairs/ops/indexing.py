"""Gathers and scatters a tile of indices at a time, against a table of any size.

torch's own gather, scatter and ``table[indices]`` multiply an index by a stride in 64 bits.
"""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from bigsafe.planning import planner, tiling

from ...overloads import Arguments
from ...rules.indexing import GATHER_SCATTER_OPS, INDEX_UPDATE_OPS, MASK_DTYPES
from ...rules.shape_functions import compute_indexed_shape, replace_axis
from ..chunking import find_chunks
from ..dtypes import get_accumulation_dtype
from ..layouts import make_sample
from ..request import Finder, Request, Run, build_finder

INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPYING = ("gather", "index_select", "index_copy", "index_fill")
_NO_SCATTER = (torch.uint16, torch.uint32, torch.uint64, torch.complex32)  # for some reductions
_ADDING = ("scatter_add", "index_add")
_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def add_at(table: Tensor, coordinates: Sequence[Tensor], values: Tensor) -> None:
    """``table[coordinates] += values``, with duplicates summed in higher precision."""
    index_rank, strides = len(coordinates), table.stride()
    addends = (c * stride for c, stride in zip(coordinates, strides, strict=False))
    offsets = reduce(torch.add, addends)
    positions, inverse = offsets.unique(return_inverse=True)
    for n, stride in zip(table.shape[index_rank:], strides[index_rank:], strict=True):
        positions = positions[..., None] + torch.arange(n, device=table.device) * stride
    span = 1 + sum((n - 1) * stride for n, stride in zip(table.shape, strides, strict=True))
    flat = table.as_strided((span,), (1,))
    terms = values.reshape(-1, *table.shape[index_rank:]).to(get_accumulation_dtype(table))
    sums = flat[positions].to(terms.dtype).index_add_(0, inverse.flatten(), terms)
    flat[positions] = sums.to(flat.dtype)


def is_in_range(index: Tensor, start: int, stop: int) -> bool:
    return not index.numel() or (start <= int(index.min()) and int(index.max()) < stop)


def _run_along_axis(request: Request) -> list[Tensor]:
    arguments, family = request.arguments, request.family
    table, index = torch.atleast_1d(arguments["self"], arguments["index"])
    axis = arguments["dim"] % table.dim()
    length, is_read = table.shape[axis], family in ("gather", "index_select")
    # A GPU reports an out-of-range index from inside whichever kernel runs.
    if table.is_cpu and not is_in_range(index, -length * (family == "index_fill"), length):
        return request.run_kernel(arguments)
    (result,) = request.prepare_results(**_make_source_sample(request, axis))
    shape = index.shape
    if family not in GATHER_SCATTER_OPS:
        shape = torch.Size(replace_axis(table.shape, axis, len(index)))
        index = index.view(-1, *[1] * (table.dim() - axis - 1))
    target, source = torch.atleast_1d(result), _get_source(arguments)
    if not is_read and result is not arguments["self"]:
        target.copy_(table)
    if family in _COPYING and table.element_size() in INTEGER_DTYPES:  # scatter lacks some types.
        bits = INTEGER_DTYPES[table.element_size()]
        table, target, source = table.view(bits), target.view(bits), source.view(bits)
    # A read by int64 indices makes no temporaries.
    is_copy_free = is_read and index.dtype == torch.int64
    max_elements = planner.CHUNK_BYTES if is_copy_free else tiling.TILE_ELEMENTS
    unsplit_axes = [axis] * _needs_unsplit_axis(arguments)
    for tile in tiling.iterate_tiles(shape, request.limit, unsplit_axes, max_elements):
        rows = (*tile[:axis], slice(None), *tile[axis + 1 :])
        positions = tiling.slice_broadcast(index, tile).long()
        if family == "index_fill":
            positions = positions.where(positions >= 0, positions + length)
        positions = positions.expand([span.stop - span.start for span in tile])
        if is_read:
            torch.gather(table[rows], axis, positions, out=target[tile])
        else:
            values = source[tile] if source.dim() else source
            _scatter_tile(request, target[rows], axis, positions, values)
    return [result]


def _make_source_sample(request: Request, axis: int) -> Arguments:
    """Return a sample of `source` with one row for each index of the dry run."""
    source, index = request.arguments.get("source"), make_sample(request.arguments["index"])
    if source is None or not source.dim():
        return {}
    shape = replace_axis(make_sample(source).shape, axis, index.numel())
    return {"source": make_sample(source, shape)}


def _get_source(arguments: Arguments) -> Tensor:
    table: Tensor = arguments["self"]
    value = next((arguments[n] for n in ("src", "source", "value") if n in arguments), 0)
    return value.to(table) if isinstance(value, Tensor) else table.new_full((), value)


def _needs_unsplit_axis(arguments: Arguments) -> bool:
    return arguments.get("reduce") == "mean" or not arguments.get("include_self", True)


def _scatter_tile(request: Request, out: Tensor, axis: int, index: Tensor, values: Tensor) -> None:
    arguments = request.arguments
    if arguments.get("alpha", 1) != 1:
        values = (values * arguments["alpha"]).to(out.dtype)
    values = values.expand(index.shape)
    if request.family in _ADDING:
        out.scatter_add_(axis, index, values)
    elif name := str(arguments.get("reduce", "")):
        reduction, include_self = _REDUCTIONS.get(name, name), arguments.get("include_self", True)
        out.scatter_reduce_(axis, index, values, reduction, include_self=include_self)
    else:
        out.scatter_(axis, index, values)


def _find_along_axis(request: Request) -> Run | None:
    if request.family not in _COPYING and request.arguments["self"].dtype in _NO_SCATTER:
        return find_chunks(request, enforce_memory_budget=False)
    index = torch.atleast_1d(request.arguments["index"])
    axis = request.arguments["dim"] if request.family in GATHER_SCATTER_OPS else 0
    index_count = index.shape[axis]
    if _needs_unsplit_axis(request.arguments) and index_count > 2**30:
        return None
    return partial(_run_along_axis, request)


def _run_index_put(request: Request) -> list[Tensor]:
    table, values = request.arguments["self"], request.arguments["values"]
    indices: list[Tensor | None] = []
    for index in request.arguments["indices"]:
        if index is not None and index.dtype in MASK_DTYPES:
            if index.shape != table.shape[len(indices) : len(indices) + index.dim()]:
                return request.run_kernel(request.arguments)
            indices += index.nonzero().unbind(1)
        else:
            indices.append(index)
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    is_valid = (
        0 < len(indices) <= table.dim()
        and values.dtype == table.dtype
        and not any(index.is_floating_point() for index in by_axis.values())
        and all(is_in_range(i, -table.shape[a], table.shape[a]) for a, i in by_axis.items())
    )
    if not is_valid:  # torch raises the error.
        return request.run_kernel(request.arguments)
    axes, shape = list(by_axis), compute_indexed_shape(table.shape, indices)
    index_rank = len(shape) - table.dim() + len(axes)
    # The result axes of adjacent indices replace the indexed axes. Otherwise they come first.
    first_axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    split = index_rank + first_axis
    value_shape = (*shape[index_rank:split], *shape[:index_rank], *shape[split:])
    extra_rank = max(values.dim() - len(value_shape), 0)
    try:
        values = values.view(values.shape[extra_rank:]).expand(value_shape)
    except RuntimeError:
        return request.run_kernel(request.arguments)
    values = values.movedim(tuple(range(first_axis, split)), tuple(range(index_rank)))
    permuted = table.movedim(axes, list(range(len(axes))))
    for tile in tiling.iterate_tiles(shape, request.limit // 2 + 1) if values.numel() else ():
        block, coordinates = values[tile].to(table.device), []
        for axis, index in by_axis.items():
            index = tiling.slice_broadcast(index, tile[:index_rank]).to(table.device).long()
            coordinates.append((index % table.shape[axis]).expand(block.shape[:index_rank]))
        add_at(permuted[(slice(None),) * len(axes) + tile[index_rank:]], coordinates, block)
    return [table]


FINDERS: dict[str, Finder] = {
    **dict.fromkeys((*GATHER_SCATTER_OPS, *INDEX_UPDATE_OPS, "index_select"), _find_along_axis),
    "index_put": build_finder(_run_index_put),
}
