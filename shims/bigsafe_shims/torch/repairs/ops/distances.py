"""`pdist` and its backward, as blocks of `cdist`."""

from collections.abc import Iterator
from functools import partial, reduce
from math import isqrt

import torch
from torch import Tensor

from bigsafe.planning import tiling

from ..layouts import make_sample
from ..request import Finder, Request, Run, make_indices

aten = torch.ops.aten
_NO_MATRIX_PRODUCT = 2


def _list_blocks(request: Request) -> list[slice]:
    rows, columns = request.arguments["self"].shape
    size = max(isqrt(min(request.limit, tiling.TILE_ELEMENTS) // max(columns, 1)), 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _index_pairs(x: Tensor, block: slice, other_block: slice) -> tuple[Tensor, Tensor]:
    """Return the index of each pair (i, j) in the condensed distance vector, and j - i."""
    i, j = make_indices(block, x), make_indices(other_block, x)
    low, offset = torch.minimum(i[:, None], j), j - i[:, None]
    return low * (2 * len(x) - low - 1) // 2 + offset.abs() - 1, offset


def _run_forward(request: Request) -> list[Tensor]:
    x, p, (result,) = request.arguments["self"], request.arguments["p"], request.prepare_results()
    blocks = _list_blocks(request)
    for first, block in enumerate(blocks):
        for other_block in blocks[first:]:
            indices, offset = _index_pairs(x, block, other_block)
            if p == torch.inf and x.is_cpu and x.numel():  # pdist propagates NaN, unlike cdist.
                distances = (x[block, None] - x[other_block]).abs_().amax(-1)
            else:
                distances = aten._cdist_forward(x[block], x[other_block], p, _NO_MATRIX_PRODUCT)
            result[indices[offset > 0]] = distances[offset > 0]
    return [result]


def _run_backward(request: Request) -> list[Tensor]:
    x, p = request.arguments["self"], request.arguments["p"]
    # "grad" in torch 2.11, "grad_output" in 2.16
    gradient_name = request.overload.tensor_parameters[0]
    gradient, distances = request.arguments[gradient_name], request.arguments["pdist"]
    samples = {gradient_name: make_sample(gradient, [1]), "pdist": make_sample(distances, [1])}
    (result,) = request.prepare_results(**samples)

    def iterate_terms(block: slice) -> Iterator[Tensor]:
        for other_block in _list_blocks(request):
            indices, offset = _index_pairs(x, block, other_block)
            rows = x[block].contiguous()
            if other_block != block:
                dy, y = gradient[indices], distances[indices]
                yield aten._cdist_backward(dy, rows, x[other_block].contiguous(), p, y)
            elif len(rows) > 1:  # cdist would pair each row with itself, and inf - inf is NaN.
                pairs = indices[offset > 0]
                yield aten._pdist_backward(gradient[pairs], rows, p, distances[pairs])

    for block in _list_blocks(request):
        result[block].copy_(reduce(torch.add, iterate_terms(block)))
    return [result]


def _find_pdist(request: Request) -> Run | None:
    rows, columns = request.arguments["self"].shape
    if rows < 2 or columns > tiling.TILE_ELEMENTS:
        return None
    return partial(_run_backward if request.is_backward else _run_forward, request)


FINDERS: dict[str, Finder] = dict.fromkeys(("_pdist_forward", "_pdist_backward"), _find_pdist)
