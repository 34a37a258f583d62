"""Grid sampling from an image or volume that is too large for one chunk."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bigsafe.planning import tiling

from ..dtypes import upcast_to_opmath
from ..layouts import make_sample
from ..ops.indexing import add_at
from ..request import Request, Run
from . import interpolation_weights as interpolation

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_WIDTHS = {_BILINEAR: 2, _NEAREST: 1, _BICUBIC: 4}


class _Taps(NamedTuple):
    """The input indices and weights of each grid point, along one axis of the image."""

    indices: Tensor
    weights: Tensor
    slopes: Tensor  # The derivatives of the weights with respect to the grid coordinate.


def _apply_padding(request: Request, position: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return the coordinates after the padding mode is applied, and their derivative."""
    mode, slope = request.arguments["padding_mode"], torch.ones_like(position)
    if mode == _REFLECTION and n == 1 and request.arguments["align_corners"]:
        return torch.zeros_like(position), torch.zeros_like(position)
    if mode == _REFLECTION:
        low, span = (0, n - 1) if request.arguments["align_corners"] else (-0.5, n)
        phase = (position - low) % (2 * span)
        position, slope = span - (phase - span).abs() + low, slope.where(phase < span, -1)
    if mode == _ZEROS:
        return position, slope
    is_unclamped = (position > 0) & (position < n - 1)
    return _replace_nan(request, position, n).clamp(0, n - 1), slope * is_unclamped


def _replace_nan(request: Request, position: Tensor, n: int) -> Tensor:
    """Each kernel clamps a NaN coordinate to one end of the axis, or leaves it outside."""
    arguments = request.arguments
    is_volume, is_cubic = arguments["input"].dim() == 5, arguments["interpolation_mode"] == _BICUBIC
    if request.is_backward and (is_volume or not (position.is_cpu or is_cubic)):
        return position
    return position.masked_fill(position.isnan(), n - 1 if is_volume and position.is_cpu else 0)


def _compute_taps(request: Request, coordinates: Tensor, n: int) -> _Taps:
    mode, aligned = request.arguments["interpolation_mode"], request.arguments["align_corners"]
    scale = (n - aligned) / 2
    position = coordinates.to(interpolation.get_coordinate_dtype(coordinates, n))[..., None]
    position = (position + 1) * scale - 0.5 * (not aligned)
    steps = torch.arange(_WIDTHS[mode], device=position.device)
    if mode == _BICUBIC:
        offsets = position - position.floor() + 1 - steps
        weights = interpolation.compute_cubic_weights(offsets.abs())
        slopes = interpolation.compute_cubic_slopes(offsets.abs()) * offsets.sign()
        indices = _apply_padding(request, position.floor() - 1 + steps, n)[0].round()
    else:
        position, slope = _apply_padding(request, position, n)
        indices = position.round() if mode == _NEAREST else position.floor() + steps
        weights = torch.ones_like(position) if mode == _NEAREST else 1 - (position - indices).abs()
        slopes = slope * (2 * steps - 1) * (mode == _BILINEAR)
    in_bounds = (indices >= 0) & (indices < n)
    indices = indices.where(in_bounds, 0).long()
    return _Taps(indices, weights.where(in_bounds, 0), slopes.where(in_bounds, 0) * scale)


def _iterate_groups(request: Request) -> Iterator[list[tuple[tiling.Slices, list[_Taps]]]]:
    """Yield output tiles that differ only in their channels, with the taps of their points."""
    x, grid = request.arguments["input"], request.arguments["grid"]
    axes = x.dim() - 2
    count = _WIDTHS[request.arguments["interpolation_mode"]] ** axes
    limit = max(min(request.limit, tiling.TILE_ELEMENTS // 2) // count, 1)
    shape, order = (x.shape[1], *grid.shape[1:-1]), [*range(1, axes + 1), 0]
    for sample in range(len(x)):
        for group in tiling.iterate_tile_groups(shape, limit, reduced_axes=[0], order=order):
            points = grid[sample][group[0][1:]]
            taps = []
            for axis, n in enumerate(x.shape[2:]):
                tap_shape = [-1 if other == axis else 1 for other in range(axes)]
                axis_taps = _compute_taps(request, points[..., -1 - axis], n)
                taps.append(_Taps(*(t.view(*points.shape[:-1], *tap_shape) for t in axis_taps)))
            yield [((slice(sample, sample + 1), *tile), taps) for tile in group]


def _gather_taps(request: Request, tile: tiling.Slices, taps: list[_Taps]) -> Tensor:
    values: Tensor = request.arguments["input"][tile[:2]][..., *(axis.indices for axis in taps)]
    return values


def _sum_taps(values: Tensor, factors: list[Tensor]) -> Tensor:
    terms = interpolation.apply_weights(values, reduce(torch.mul, factors))
    return terms.flatten(-len(factors)).sum(-1)


def _allocate_results(request: Request) -> list[Any]:
    grid = request.arguments["grid"]
    shape = (*make_sample(grid).shape[:-1], grid.shape[-1])
    return request.prepare_results(grid=make_sample(grid, shape))


def _run_forward(request: Request) -> list[Tensor]:
    (result,) = _allocate_results(request)
    for group in _iterate_groups(request):
        for tile, taps in group:
            weights = [axis.weights for axis in taps]
            result[tile].copy_(_sum_taps(_gather_taps(request, tile, taps), weights))
    return [result]


def _run_backward(request: Request) -> list[Tensor | None]:
    dx, dgrid = results = _allocate_results(request)
    if dx is not None:
        dx.zero_()
    for group in _iterate_groups(request):
        sums: list[Tensor] = []
        for tile, taps in group:
            dy = upcast_to_opmath(request.arguments["grad_output"][tile][..., *[None] * len(taps)])
            weights = [axis.weights for axis in taps]
            if dx is not None:
                terms = interpolation.apply_weights(dy[0], reduce(torch.mul, weights))
                indices = [axis.indices for axis in taps]
                add_at(dx[tile[:2]][0].movedim(0, -1), indices, terms.movedim(0, -1))
            products = _gather_taps(request, tile, taps) * dy
            slopes = (
                _sum_taps(products, [*weights[:i], axis.slopes, *weights[i + 1 :]]).sum(1)
                for i, axis in enumerate(taps)
            )
            sums = [reduce(torch.add, [*sums, torch.stack(list(slopes)[::-1], -1)])]
        dgrid[(tile[0], *tile[2:])].copy_(sums[0])
    return results


def _find_grid_sample(request: Request) -> Run | None:
    run = _run_backward if request.is_backward else _run_forward
    return None if request.has_empty_operand else partial(run, request)


_FAMILIES = [f"grid_sampler_{rank}d{suffix}" for rank in (2, 3) for suffix in ("", "_backward")]
FINDERS = dict.fromkeys(_FAMILIES, _find_grid_sample)
