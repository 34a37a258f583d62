"""Pads, pools and interpolation of a plane that is too large for one chunk, in tiles."""

import re
from collections.abc import Iterator
from functools import partial, reduce
from math import prod

import torch
from torch import Tensor

from bigsafe import settings
from bigsafe.planning import tiling
from bigsafe.planning.calls import Shape
from bigsafe.planning.limits import FLOAT32_EXACT
from bigsafe.planning.tiling import Slices

from ...rules import get_rule, spatial
from ..dtypes import get_accumulation_dtype, upcast_to_opmath
from ..layouts import make_sample
from ..ops.indexing import add_at, is_in_range
from ..request import Finder, Request, Run, make_indices
from . import interpolation_weights as interpolation
from .interpolation_weights import Axis

# Each element of a tile has int64 coordinates, which backward also sorts.
_TILE_ELEMENTS = tiling.TILE_ELEMENTS // 2


def _get_plane_rank(request: Request) -> int:
    return int(re.findall(r"(\d)d", request.family)[0])


def _allocate_results(request: Request) -> list[Tensor]:
    """Allocate after a dry run with arguments that leave the plane size unchanged."""
    arguments, axes = request.arguments, _get_plane_rank(request)
    shape = [min(n, 2) for n in arguments["self" if "self" in arguments else "grad_output"].shape]
    identity_arguments = {
        **dict.fromkeys(("kernel_size", "stride", "dilation"), (1,) * axes),
        "padding": [0] * len(arguments.get("padding", ())),
        "output_size": shape[-axes:],
        "input_size": shape,
    }
    overrides = {name: value for name, value in identity_arguments.items() if name in arguments}
    tensors = {
        name: make_sample(arguments[name], shape) for name in request.overload.tensor_parameters
    }
    return request.allocate_results(request.run_on_sample(tensors | overrides))


def _list_axes(request: Request, x: Tensor, source: Shape, target: Shape) -> list[Axis]:
    rank = _get_plane_rank(request)
    lengths = list(zip(source[-rank:], target[-rank:], strict=True))
    return [Axis(request.family, request.arguments, i, lengths, x) for i in range(rank)]


class _Resampling:
    """A tile's axes are the batch's, the output plane's, and one of taps for each of the latter."""

    def __init__(self, request: Request) -> None:
        self.request, family = request, request.family
        self.input = request.arguments["grad_output" if request.is_backward else "self"]
        shapes = [tuple(self.input.shape), request.call.outputs[0].shape]
        self.source_shape, self.target_shape = shapes[::-1] if request.is_backward else shapes
        self.rank = _get_plane_rank(request)
        self.plane_axes = _list_axes(request, self.input, self.source_shape, self.target_shape)
        self.lengths = self.plane_axes[0].lengths
        self.taps = [interpolation.build_taps(axis) for axis in self.plane_axes]
        self.reads_every_tap = all(taps.reads_every_tap for taps in self.taps)
        self.takes_maximum, self.divides_sum = "max_pool" in family, family.startswith("avg_pool")

    def is_supported(self) -> bool:
        counts = [taps.width for taps in self.taps]
        averages = max(counts) > 1 and not (self.takes_maximum or self.divides_sum)
        # With antialiasing, each tile computes the weight of every tap.
        has_too_many_taps = "_aa" in self.request.family and max(counts) > 2**12
        rule = get_rule(self.request.family.removesuffix("_backward"))
        assert rule is not None
        arguments = self.request.arguments | {"output_size": self.target_shape[-self.rank :]}
        return (
            (self.input.is_floating_point() or not averages)
            and not has_too_many_taps
            and all(0 < n * m < 2**63 for n, m in self.lengths)
            and rule.compute_output_shapes([self.source_shape], arguments)[0] == self.target_shape
        )

    def _iterate_groups(self) -> Iterator[list[Slices]]:
        shape = (*self.target_shape, *(taps.width for taps in self.taps))
        tap_axes = range(len(self.target_shape), len(shape))
        return tiling.iterate_tile_groups(shape, min(self.request.limit, _TILE_ELEMENTS), tap_axes)

    def _locate_taps(self, tile: Slices) -> tuple[list[Tensor], Tensor | None]:
        """Return source plane coordinates and their weights, which broadcast to the tile."""
        coordinates, weights = [], []
        for i, (taps, (n, _)) in enumerate(zip(self.taps, self.lengths, strict=True)):
            spans = tile[i - 2 * self.rank], tile[i - self.rank]
            positions, tap_indices = (make_indices(span, self.input) for span in spans)
            indices, weight = taps.locate(positions[:, None], tap_indices[None])
            shape = [1] * (2 * self.rank)
            shape[i], shape[i + self.rank] = indices.shape
            coordinates.append(indices.clamp(0, n - 1).reshape(shape))
            weights += [] if weight is None else [weight.reshape(shape)]
        return coordinates, reduce(torch.mul, weights) if weights else None

    def _reduce_taps(self, tile: Slices) -> list[Tensor]:
        coordinates, weights = self._locate_taps(tile)
        values = self.input[tile[: -2 * self.rank]][(..., *coordinates)]
        if self.takes_maximum:
            if weights is not None and values.is_floating_point():
                values.masked_fill_(~weights, -torch.inf)
            flat = coordinates[0]
            for indices, (n, _) in zip(coordinates[1:], self.lengths[1:], strict=True):
                flat = flat * n + indices
            windows = values.flatten(-self.rank)
            maximum, argmax = windows.max(-1, keepdim=True)
            if values.is_floating_point():  # The pools take the last NaN, and `max` the first.
                from_end = windows.isnan().flip(-1).max(-1, keepdim=True)[1]
                argmax = argmax.where(~maximum.isnan(), windows.shape[-1] - 1 - from_end)
            indices = flat.expand(values.shape).flatten(-self.rank).gather(-1, argmax)
            return [maximum[..., 0], indices[..., 0]]
        if weights is None:
            return [values.view(values.shape[: -self.rank])]
        terms = interpolation.apply_weights(values, weights, self.reads_every_tap)
        return [terms.flatten(-self.rank).sum(-1)]

    def _merge_results(self, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        if not self.takes_maximum:
            return [first[0].to(get_accumulation_dtype(first[0])) + second[0]]
        is_greater = (second[0] > first[0]) | second[0].isnan()
        return [b.where(is_greater, a) for a, b in zip(first, second, strict=True)]

    def _divide_sums(self, values: Tensor, tile: Slices) -> Tensor:
        """Divide a tile of an average pool's output. The kernel truncates an integer quotient."""
        divisor = values.new_ones((), dtype=torch.int64)
        for axis, span in zip(self.plane_axes, tile[-2 * self.rank :], strict=False):
            positions = make_indices(span, values)
            divisor = divisor[..., None] * interpolation.count_window(axis, positions)
        rounding_mode = None if values.is_floating_point() else "trunc"
        return upcast_to_opmath(values).div(divisor, rounding_mode=rounding_mode)

    def run_forward(self) -> list[Tensor]:
        results = _allocate_results(self.request)
        for group in self._iterate_groups():
            blocks = reduce(self._merge_results, map(self._reduce_taps, group))
            if self.divides_sum:
                blocks = [self._divide_sums(blocks[0], group[0])]
            for result, block in zip(results, blocks, strict=True):
                result[group[0][: -self.rank]].copy_(block)
        return results

    def run_backward(self) -> list[Tensor]:
        (result,) = _allocate_results(self.request)
        # A small result sums terms from many tiles, so it stays in the accumulation dtype.
        is_small = result.numel() <= tiling.TILE_ELEMENTS
        totals = result.zero_().to(get_accumulation_dtype(result) if is_small else result.dtype)
        plane, leading = tuple(range(-self.rank, 0)), tuple(range(self.rank))
        for tile in (tile for group in self._iterate_groups() for tile in group):
            coordinates, weights = self._locate_taps(tile)
            values = self.input[tile[: -self.rank]]
            values = self._divide_sums(values, tile) if self.divides_sum else values
            values = values[(..., *[None] * self.rank)]
            if weights is not None:
                values = interpolation.apply_weights(values, weights, self.reads_every_tap)
            values = values.movedim(tuple(range(-2 * self.rank, 0)), tuple(range(2 * self.rank)))
            add_at(totals[tile[: -2 * self.rank]].movedim(plane, leading), coordinates, values)
        return [result.copy_(totals)]


def _find_resampling(request: Request) -> Run | None:
    if request.has_empty_operand:
        return None
    with settings.override_settings(mode="off"):  # The taps' index tables have a safe size.
        resampling = _Resampling(request)
    if not resampling.is_supported():
        return None
    return resampling.run_backward if request.is_backward else resampling.run_forward


def _find_channels_last_nearest(request: Request) -> Run | None:
    """Chunks run on the CPU's strided kernel, so use tiles where that reads other elements."""
    x = request.arguments["self"]
    if not (x.is_cpu and x.numel() and interpolation.uses_channels_last_kernel(x)):
        return None
    axes = _list_axes(request, x, x.shape, request.call.outputs[0].shape)
    with settings.override_settings(mode="off"):
        kernels_agree = all(map(_nearest_kernels_agree, axes))
    return None if kernels_agree else _find_resampling(request)


def _nearest_kernels_agree(axis: Axis) -> bool:
    if max(axis.sizes) > FLOAT32_EXACT:
        return False
    channels_last = interpolation.locate_nearest_channels_last(axis, torch.arange(axis.sizes[1]))
    return torch.equal(interpolation.locate_nearest_strided(axis), channels_last)


def _scatter_to_planes(request: Request, values: Tensor, indices: Tensor) -> list[Tensor]:
    """Max pooling's backward and unpooling: scatter `values` to flat `indices` in each plane."""
    axes = _get_plane_rank(request)
    plane = request.call.outputs[0].shape[-axes:]
    if not is_in_range(indices, 0, prod(plane)):  # torch raises the error.
        return request.run_kernel(request.arguments)
    (result,) = _allocate_results(request)
    result.zero_()
    for tile in tiling.iterate_tiles(values.shape, min(request.limit, _TILE_ELEMENTS)):
        target, flat = result[tile[:-axes]], indices[tile]
        coordinates = [
            torch.arange(n, device=flat.device).view(-1, *[1] * (flat.dim() - axis - 1))
            for axis, n in enumerate(target.shape[:-axes])
        ] + [flat // prod(plane[axis + 1 :]) % n for axis, n in enumerate(plane)]
        if "unpool" in request.family:
            target[tuple(coordinates)] = values[tile]
        else:
            add_at(target, coordinates, values[tile])
    return [result]


def _find_scatter(request: Request) -> Run | None:
    arguments = request.arguments
    values = arguments["grad_output" if "grad_output" in arguments else "self"]
    indices = arguments["indices"]
    shapes_match = values.shape == indices.shape
    return partial(_scatter_to_planes, request, values, indices) if shapes_match else None


FINDERS: dict[str, Finder] = {
    family: _find_scatter if re.search("max_pool.*_backward|unpool", family) else _find_resampling
    for family in spatial.RULES
    if re.search("_pad|pool|upsample", family)
    and not re.fullmatch(r"fractional.*\dd|_upsample_inter_area2d", family)
}
NEAREST_FINDERS: dict[str, Finder] = {
    family: _find_channels_last_nearest for family in FINDERS if re.search(r"nearest.*\dd$", family)
}
