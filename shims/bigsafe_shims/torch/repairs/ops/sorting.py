"""Sort and top-k of rows that are too long for one chunk."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from bigsafe.planning import tiling

from ..request import Finder, Request, Run
from .indexing import INTEGER_DTYPES

# Each tile needs about six int64 temporaries.
_TILE_ELEMENTS = tiling.TILE_ELEMENTS // 2
_INT64_MAX = 2**63 - 1


def _iterate_rows(request: Request, results: list[Tensor]) -> Iterator[list[Tensor]]:
    x, dim = request.arguments["self"], request.arguments["dim"]
    tensors = [tensor.movedim(dim, -1) for tensor in (x, *results)]
    return ([t[row] for t in tensors] for row in product(*map(range, tensors[0].shape[:-1])))


def _compute_keys(x: Tensor, descending: bool) -> Tensor:
    """Return integers that ascend in the sort order, with NaN largest and both zeros equal."""
    if x.is_floating_point():
        bits = (x.double() + 0.0).view(torch.int64)
        keys = bits.where(bits >= 0, bits ^ _INT64_MAX).masked_fill_(x.isnan(), _INT64_MAX)
    else:
        keys = x.to(torch.int64, memory_format=torch.contiguous_format)
    return ~keys if descending else keys


def _sort_row(x: Tensor, values: Tensor, indices: Tensor, descending: bool, size: int) -> None:
    """Stable sample sort: distribute `x` into buckets in the outputs, then sort each in place."""
    tiles = x.split(size)
    # Indexed assignment lacks some dtypes.
    value_bits = values.view(INTEGER_DTYPES[x.element_size()])
    # Each tile then has fewer than `step` keys between two adjacent splitters.
    step = max(size // len(tiles), 1)
    samples = [_compute_keys(t, descending).sort()[0][step - 1 :: step].clone() for t in tiles]
    splitters = torch.cat(samples).unique()

    def assign_buckets(tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Keys that equal a splitter get an odd bucket, which needs no sorting at any size."""
        keys, order = _compute_keys(tile, descending).sort(stable=True)
        buckets = torch.searchsorted(splitters, keys)
        buckets += torch.searchsorted(splitters, keys, right=True)
        return order, buckets, buckets.bincount(minlength=2 * len(splitters) + 1)

    sizes = sum((assign_buckets(tile)[2] for tile in tiles[1:]), assign_buckets(tiles[0])[2])
    ends = sizes.cumsum(0)
    cursors = ends - sizes
    for i, tile in enumerate(tiles):
        order, buckets, counts = assign_buckets(tile)
        positions = (cursors - counts.cumsum(0) + counts)[buckets]
        positions += torch.arange(len(tile), device=x.device)
        value_bits[positions] = tile.view(value_bits.dtype)[order]
        indices[positions] = order + i * size
        cursors += counts
    bounds, start = [0, *ends.tolist()], 0
    while start < len(x):
        stop = bounds[bisect_right(bounds, start + size) - 1]
        if stop == start:
            start = bounds[bisect_right(bounds, start)]
            continue
        order = _compute_keys(values[start:stop], descending).argsort(stable=True)
        for output in (value_bits, indices):
            output[start:stop] = output[start:stop][order]
        start = stop


def _run_sort(request: Request) -> list[Tensor]:
    results = request.prepare_results()
    for x, values, indices in _iterate_rows(request, results):
        source = x.clone() if x.untyped_storage() is values.untyped_storage() else x
        descending, size = request.arguments["descending"], min(request.limit, _TILE_ELEMENTS)
        _sort_row(source, values, indices, descending, size)
    return results


def _run_topk(request: Request) -> list[Tensor]:
    k, largest = request.arguments["k"], request.arguments["largest"]
    results, size = request.prepare_results(k=min(k, 1)), min(request.limit, _TILE_ELEMENTS)
    for x, values, indices in _iterate_rows(request, results):
        best, positions = x[:0], indices[:0]
        for i, tile in enumerate(x.split(size)):
            best, selected = torch.cat([best, tile]).topk(min(k, len(best) + len(tile)), 0, largest)
            tile_indices = torch.arange(i * size, i * size + len(tile), device=x.device)
            positions = torch.cat([positions, tile_indices])[selected]
        values.copy_(best)
        indices.copy_(positions)
    return results


def _find_sort(request: Request) -> Run | None:
    return None if request.arguments["self"].dtype == torch.uint64 else partial(_run_sort, request)


def _find_topk(request: Request) -> Run | None:
    return partial(_run_topk, request) if request.arguments["k"] <= _TILE_ELEMENTS else None


FINDERS: dict[str, Finder] = {"sort": _find_sort, "topk": _find_topk}
