"""Along one axis, the input positions that each output position reads, and their weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bigsafe.planning.limits import FLOAT32_EXACT

from ...overloads import Arguments
from ...rules.shape_functions import Window, build_windows
from ..dtypes import upcast_to_opmath

aten = torch.ops.aten
# Up to this output height plus width, the CPU uses its channels-last kernel for every layout.
_SMALL_IMAGE_SIDES = 128
_CUBIC_A = -0.75  # torch's parameter for Keys's cubic convolution kernel
# Maps a column of output indices and a row of taps to input indices, and weights or None to copy.
Locate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


def get_coordinate_dtype(like: Tensor, length: int) -> torch.dtype:
    """torch computes coordinates in float32, which is inexact on a very long axis."""
    needs_double = like.dtype == torch.float64 or length > FLOAT32_EXACT
    return torch.float64 if needs_double else torch.float32


def apply_weights(values: Tensor, weights: Tensor, reads_every_tap: bool = False) -> Tensor:
    """Unless `reads_every_tap`, a tap with no weight adds nothing, even for an infinite value."""
    values = upcast_to_opmath(values)
    products = values * weights.to(values.dtype)
    return products if reads_every_tap else products.masked_fill_(weights == 0, 0)


class Taps(NamedTuple):
    width: int
    locate: Locate
    # Whether the kernel multiplies by every tap's weight, so that 0 times infinity gives NaN.
    reads_every_tap: bool = False


# For a kernel that copies an axis or a plane whose size stays the same, whatever the scale.
_COPY = Taps(1, lambda positions, taps: (positions, None))


class Axis(NamedTuple):
    family: str
    arguments: Arguments
    plane_index: int  # The axis's index within the plane.
    lengths: list[tuple[int, int]]  # of each such axis, in the input and the output
    like: Tensor

    @property
    def sizes(self) -> tuple[int, int]:
        return self.lengths[self.plane_index]

    @property
    def dtype(self) -> torch.dtype:
        return get_coordinate_dtype(self.like, max(self.sizes))

    @property
    def is_backward(self) -> bool:
        return self.family.endswith("_backward")

    @property
    def keeps_plane_size(self) -> bool:
        return all(n == m for n, m in self.lengths)

    @property
    def requested_scale(self) -> float | None:
        names = ["scales_d", "scales_h", "scales_w"][-len(self.lengths) :]
        scale = self.arguments.get(names[self.plane_index], self.arguments.get("scales"))
        return scale if scale and scale > 0 else None

    def compute_scale(self, copies: bool) -> Tensor:
        """If the kernel `copies` an axis that keeps its length, it ignores the requested scale."""
        n, m = self.sizes
        if self.arguments.get("align_corners"):
            return torch.tensor(n - 1, dtype=self.dtype) / (m - 1) if m > 1 else torch.zeros(())
        if (requested := self.requested_scale) and not (copies and n == m):
            return torch.tensor(1 / requested, dtype=self.dtype)
        return torch.tensor(n, dtype=self.dtype) / m

    def compute_centers(self, positions: Tensor, copies: bool) -> Tensor:
        """Return the input coordinates of the output `positions`."""
        scale, positions = self.compute_scale(copies and self.like.is_cpu), positions.to(self.dtype)
        offset = 0.0 if self.arguments["align_corners"] else 0.5
        centers = (positions + offset) * scale - offset
        # The CPU kernels take the floor in float32, which can round a float64 coordinate up.
        is_rounded = self.like.is_cpu and max(self.sizes) <= FLOAT32_EXACT
        return centers.maximum(centers.float().floor()) if is_rounded else centers


def _build_pad_taps(axis: Axis) -> Taps:
    left = axis.arguments["padding"][2 * (len(axis.lengths) - 1 - axis.plane_index)]
    last = axis.sizes[0] - 1
    if axis.family.startswith("reflection"):
        return Taps(1, lambda indices, _: (last - (last - (indices - left).abs()).abs(), None))
    return Taps(1, lambda indices, _: (indices - left, None))


def _get_window(axis: Axis) -> Window:
    windows = build_windows(axis.arguments["kernel_size"], axis.arguments, len(axis.lengths))
    return windows[axis.plane_index]


def _build_average_taps(axis: Axis) -> Taps:
    """The weights only select the taps. `count_window` gives the divisor of their sum."""
    window, n = _get_window(axis), axis.sizes[0]

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        indices = positions * window.stride - window.padding + taps
        return indices, (indices >= 0) & (indices < n)

    return Taps(window.width, locate)


def count_window(axis: Axis, positions: Tensor) -> Tensor:
    """Return this axis's factor of an average pool's divisor, at the output `positions`."""
    if divisor := axis.arguments["divisor_override"]:
        return torch.full_like(positions, 1 if axis.plane_index else divisor)
    window = _get_window(axis)
    start = positions * window.stride - window.padding
    margin = window.padding if axis.arguments["count_include_pad"] else 0
    return (start + window.width).clamp(max=axis.sizes[0] + margin) - start.clamp(min=-margin)


def _build_max_taps(axis: Axis) -> Taps:
    window, n = _get_window(axis), axis.sizes[0]

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        start = positions * window.stride - window.padding
        first, last = -(start // window.dilation), (n - 1 - start) // window.dilation
        # A tap in the padding reads its window's nearest in-bounds element again.
        near = taps.clamp(first.clamp(min=0), last)
        return start + near * window.dilation, (first <= last).expand_as(near)

    return Taps(window.width, locate)


def _build_adaptive_taps(axis: Axis) -> Taps:
    n, m = axis.sizes

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor | None]:
        start, stop = positions * n // m, -((positions + 1) * -n // m)
        weights = (start + taps < stop).to(axis.dtype) / (stop - start)
        return (start + taps).minimum(stop - 1), None if "max" in axis.family else weights

    return Taps(-(-n // m) + bool(n % m), locate)


def uses_channels_last_kernel(x: Tensor) -> bool:
    """Whether the layout of `x` selects the CPU's channels-last nearest-neighbor kernel."""
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    return bool(memory_format and x.shape[1] > 3 and x.is_contiguous(memory_format=memory_format))


def _scale_nearest(axis: Axis, positions: Tensor) -> Tensor:
    dtype = torch.float64 if max(axis.sizes) > FLOAT32_EXACT else torch.float32
    n, m = axis.sizes
    scale = torch.tensor(1 / axis.requested_scale if axis.requested_scale else n / m, dtype=dtype)
    return ((positions.to(dtype) + 0.5 * ("exact" in axis.family)) * scale).long().clamp(max=n - 1)


def locate_nearest_strided(axis: Axis) -> Tensor:
    """Return the source indices of the CPU's strided kernel, by running it on the indices."""
    (n, m), is_exact = axis.sizes, "exact" in axis.family
    op = aten._upsample_nearest_exact1d if is_exact else aten.upsample_nearest1d
    indices: Tensor = op(torch.arange(n, dtype=axis.dtype)[None, None], [m], axis.requested_scale)
    return indices.flatten().long()


def locate_nearest_channels_last(axis: Axis, positions: Tensor) -> Tensor:
    """Return the source indices of the CPU's channels-last kernel and of its backward kernels."""
    n, m = axis.sizes
    if "exact" not in axis.family and m in (n, 2 * n):
        return positions // (m // n)
    return _scale_nearest(axis, positions)


def locate_nearest_cuda_backward(axis: Axis) -> Tensor:
    """Return the source indices of the kernels that sum a range of outputs for each input."""
    (n, m), device = axis.sizes, axis.like.device
    scale = float(torch.tensor(axis.requested_scale or m / n, dtype=torch.float32))
    # The kernel's fused multiply-add rounds once.
    offset = 0.5 * ("exact" in axis.family)
    starts = (torch.arange(n, dtype=torch.float64, device=device) * scale - offset).float()
    return torch.searchsorted(starts.ceil().long(), torch.arange(m, device=device), right=True) - 1


def _build_nearest_taps(axis: Axis) -> Taps:
    """torch's kernels round differently, and differ in when they ignore the requested scale."""
    (n, m), is_2d = axis.sizes, len(axis.lengths) == 2
    is_backward, is_short = axis.is_backward, max(n, m) <= FLOAT32_EXACT
    locate = partial(_scale_nearest, axis)
    if axis.like.is_cpu:
        is_small_image = is_2d and sum(length for _, length in axis.lengths) <= _SMALL_IMAGE_SIDES
        if is_backward or is_small_image or uses_channels_last_kernel(axis.like):
            locate = partial(locate_nearest_channels_last, axis)
        elif is_short:
            locate = partial(torch.take, locate_nearest_strided(axis))
    elif is_2d and (axis.keeps_plane_size if is_backward else n == m):
        return _COPY
    elif is_backward and is_short and axis.like.is_cuda:
        locate = partial(torch.take, locate_nearest_cuda_backward(axis))
    return Taps(1, lambda positions, taps: (locate(positions), None))


def _build_linear_taps(axis: Axis) -> Taps:
    if axis.keeps_plane_size and not axis.like.is_cpu:
        return _COPY

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        centers = axis.compute_centers(positions, copies=True).clamp(min=0)
        lower = centers.long().clamp(max=axis.sizes[0] - 1)
        weights = 1 - ((centers - lower).clamp(max=1) - taps).abs()
        # On an axis that keeps its length, both taps of the CPU kernels read the same element.
        return lower + taps * (not axis.like.is_cpu or axis.sizes[0] != axis.sizes[1]), weights

    return Taps(2, locate, reads_every_tap=True)


def compute_cubic_weights(distance: Tensor, a: float = _CUBIC_A) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near.where(distance <= 1, far) * (distance < 2)


def compute_cubic_slopes(distance: Tensor) -> Tensor:
    near = (3 * (_CUBIC_A + 2) * distance - 2 * (_CUBIC_A + 3)) * distance
    return near.where(distance <= 1, ((3 * distance - 10) * distance + 8) * _CUBIC_A)


def _build_cubic_taps(axis: Axis) -> Taps:
    if axis.keeps_plane_size and (axis.is_backward or not axis.like.is_cpu):
        return _COPY

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        centers = axis.compute_centers(positions, copies=False)
        lower = centers.floor()
        return lower.long() + taps - 1, compute_cubic_weights((centers - lower - taps + 1).abs())

    return Taps(4, locate, reads_every_tap=True)


_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: (1 - distance).clamp(min=0)),
    "bicubic": (2, lambda distance: compute_cubic_weights(distance, -0.5)),
    "lanczos": (3, lambda distance: distance.sinc() * (distance / 3).sinc() * (distance < 3)),
}


def _build_antialiased_taps(axis: Axis) -> Taps:
    radius, apply_filter = next(entry for name, entry in _FILTERS.items() if name in axis.family)
    if axis.is_backward and axis.keeps_plane_size and not axis.like.is_cpu:
        return _COPY
    if not axis.is_backward and axis.like.is_cpu and axis.sizes[0] == axis.sizes[1]:
        return _COPY
    scale = axis.compute_scale(copies=False)
    filter_scale = max(float(scale), 1)
    count = 2 * math.ceil(radius * filter_scale) + 1

    def locate(positions: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        centers = (positions.to(axis.dtype) + 0.5) * scale
        first = (centers - radius * filter_scale + 0.5).long().clamp(min=0)
        indices = first + torch.arange(count, device=positions.device)
        distances = (indices - centers + 0.5).abs() / filter_scale
        weights = apply_filter(distances) * (indices < axis.sizes[0])
        return first + taps, (weights / weights.sum(1, keepdim=True))[:, taps[0]]

    return Taps(count, locate)


# The first key that occurs in an op's name selects its taps.
_TAP_BUILDERS: dict[str, Callable[[Axis], Taps]] = {
    "_aa": _build_antialiased_taps,
    "_pad": _build_pad_taps,
    "adaptive": _build_adaptive_taps,
    "avg_pool": _build_average_taps,
    "max_pool": _build_max_taps,
    "nearest": _build_nearest_taps,
    "linear": _build_linear_taps,
    "cubic": _build_cubic_taps,
}


def build_taps(axis: Axis) -> Taps:
    return next(build for name, build in _TAP_BUILDERS.items() if name in axis.family)(axis)
