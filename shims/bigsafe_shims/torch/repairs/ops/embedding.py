"""Embedding ops that access only the indexed rows of a large table."""

from functools import partial

import torch
from torch import Tensor

from bigsafe.planning import planner, tiling

from ...rules.indexing import BAG_OPS, MAX_MODE
from ..dtypes import upcast_to_opmath
from ..request import Finder, Request, Run
from .indexing import add_at, is_in_range


def _run_bags(request: Request) -> list[Tensor]:
    """Run the op on a table with a row for each index, after a first one for padding."""
    arguments = request.arguments
    weight, indices, padding = arguments["weight"], arguments["indices"], arguments["padding_idx"]
    if weight.is_cpu and not is_in_range(indices, 0, len(weight)):  # torch raises the error.
        return request.run_kernel(arguments)
    rows = torch.cat([indices.new_zeros(1), indices])
    compact_indices = torch.arange(1, len(rows), dtype=indices.dtype, device=indices.device)
    table = weight.gather(0, rows.long()[:, None].expand(-1, weight.shape[1]))
    if weight.is_cpu and weight.stride(1) != 1:
        # The CPU kernel returns an empty `offset2bag` only for a table with contiguous rows.
        table = table.new_empty_strided(table.shape, (1, max(len(table), 2))).copy_(table)
    compact = {
        "weight": table,
        "indices": compact_indices.masked_fill_(indices == padding, 0),
        "padding_idx": min(padding, 0),
    }
    results = request.run_kernel(arguments | compact)
    if arguments["mode"] == MAX_MODE:
        results[3] = rows[results[3]].to(results[3].dtype).where(results[3] >= 0, results[3])
    return results


def _find_bags(request: Request) -> Run | None:
    weight, indices = request.arguments["weight"], request.arguments["indices"]
    rows = max(indices.numel() + 1, request.call.outputs[0].shape[0])
    fits_budget = rows * weight.shape[1] * torch.int64.itemsize <= planner.CHUNK_BYTES
    is_supported = fits_budget and indices.dim() == 1 and len(weight)
    return partial(_run_bags, request) if is_supported else None


def _run_backward(request: Request) -> list[Tensor]:
    arguments = request.arguments
    dy, indices = arguments["grad_output"], arguments["indices"]
    if not is_in_range(indices, 0, arguments["num_weights"]):
        return request.run_kernel(arguments)
    (result,) = request.prepare_results(num_weights=2, padding_idx=-1)
    result.zero_()
    counts = indices.new_ones(())
    if arguments["scale_grad_by_freq"]:
        _, inverse, counts = indices.unique(return_inverse=True, return_counts=True)
        counts = counts[inverse]
    for tile in tiling.iterate_tiles(dy.shape, request.limit):
        terms = upcast_to_opmath(dy[tile]) / tiling.slice_broadcast(counts, tile[:-1])[..., None]
        add_at(result[:, tile[-1]], [indices[tile[:-1]].long()], terms)
    if arguments["padding_idx"] >= 0:
        result[arguments["padding_idx"]] = 0
    return [result]


def _find_backward(request: Request) -> Run | None:
    arguments = request.arguments
    has_many_indices = arguments["indices"].numel() > tiling.TILE_ELEMENTS
    if arguments["scale_grad_by_freq"] and has_many_indices:
        return None
    shapes_match = arguments["indices"].shape == arguments["grad_output"].shape[:-1]
    return partial(_run_backward, request) if shapes_match else None


BAG_FINDERS: dict[str, Finder] = dict.fromkeys(BAG_OPS, _find_bags)
FINDERS: dict[str, Finder] = {"embedding_dense_backward": _find_backward}
