"""Ops whose result depends on how many elements before each one are set."""

import torch
from torch import Tensor

from bigsafe.planning import tiling

from ..layouts import make_sample
from ..request import Finder, Request, build_finder


def _run_nonzero(request: Request) -> list[Tensor]:
    x = request.arguments["self"]
    limit = min(request.limit, tiling.TILE_ELEMENTS // max(x.dim(), 1))
    tiles = list(tiling.iterate_tiles(x.shape, limit))
    count = int(sum(x[tile].count_nonzero() for tile in tiles))
    prototypes = request.run_on_sample({"self": make_sample(x).fill_(1)})
    (result,), start = request.allocate_results(prototypes, [(count, x.dim())]), 0
    for tile in tiles:
        indices = x[tile].nonzero()
        origin = indices.new_tensor([span.start for span in tile])
        torch.add(indices, origin, out=result[start : start + len(indices)])
        start += len(indices)
    return [result]


def _run_masked_scatter(request: Request) -> list[Tensor]:
    x, source = request.arguments["self"], request.arguments["source"]
    request.prepare_results()
    mask = request.arguments["mask"].expand(x.shape)
    tiles = list(tiling.iterate_tiles(x.shape, request.limit))
    counts = torch.stack([mask[tile].count_nonzero() for tile in tiles]).tolist()
    if sum(counts) > source.numel():  # torch raises the error.
        return request.run_kernel(request.arguments)
    start = 0
    for tile, count in zip(tiles, counts, strict=True):
        values = source.take(torch.arange(start, start + count, device=x.device))
        x[tile].copy_(x[tile].contiguous().masked_scatter_(mask[tile].contiguous(), values))
        start += count
    return [x]


FINDERS: dict[str, Finder] = {"masked_scatter": build_finder(_run_masked_scatter)}
SHAPELESS_FINDERS: dict[str, Finder] = {"nonzero": build_finder(_run_nonzero)}
