"""Softmax and scans along an axis that is too long for one chunk."""

import torch
from torch import Tensor

from bigsafe.planning import tiling
from bigsafe.tiled_math import identity

from ..dtypes import get_accumulation_dtype
from ..request import Request, build_finder


def _run_softmax(request: Request) -> list[Tensor]:
    x, is_log = request.arguments["self"], request.family == "_log_softmax"
    axis, (y,) = request.arguments["dim"] % x.dim(), request.prepare_results()
    request.tiled_math.compute_softmax(y, x, [axis], is_log, x.amax(axis, keepdim=True))
    return [y]


def _run_softmax_backward(request: Request) -> list[Tensor]:
    dy, y, tiled = request.arguments["grad_output"], request.arguments["output"], request.tiled_math
    total = tiled.allocate_statistic(dy, [request.arguments["dim"] % dy.dim()])
    (dx,) = request.prepare_results()
    if request.family == "_softmax_backward_data":
        tiled.reduce_tiles(total, torch.mul, dy, y)
        tiled.map_tiles(dx, lambda dy, y, total: (dy - total).mul_(y), dy, y, total)
    else:
        tiled.reduce_tiles(total, identity, dy)
        tiled.map_tiles(dx, lambda dy, y, total: dy - y.exp().mul_(total), dy, y, total)
    return [dx]


def _run_scan(request: Request) -> list[Tensor]:
    """Scan each tile with the carry from the previous tile prepended."""
    x, outputs = request.arguments["self"], request.prepare_results()
    axis, kernel = request.arguments["dim"] % x.dim(), getattr(torch, request.family)
    for group in tiling.iterate_tile_groups(x.shape, request.limit, [axis]):
        carry: list[Tensor] = []
        for tile in group:
            block = x[tile].to(outputs[0].dtype).to(get_accumulation_dtype(outputs[0]))
            scanned = kernel(torch.cat([*carry[:1], block], axis), axis)
            results = list(scanned) if isinstance(scanned, tuple) else [scanned]
            if carry and len(results) > 1:
                indices = results[1]
                results[1] = (indices + (tile[axis].start - 1)).where(indices > 0, carry[1])
            for output, result in zip(outputs, results, strict=True):
                output[tile].copy_(result.narrow(axis, -block.shape[axis], block.shape[axis]))
            carry = [result.narrow(axis, -1, 1).clone() for result in results]
    return outputs


_REPAIRS = {
    _run_softmax: ("_softmax", "_log_softmax"),
    _run_softmax_backward: ("_softmax_backward_data", "_log_softmax_backward_data"),
    _run_scan: ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"),
}
FINDERS = {family: build_finder(run) for run, families in _REPAIRS.items() for family in families}
