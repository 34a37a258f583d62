"""Norms whose statistics are taken over more elements than one chunk holds."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bigsafe.planning import tiling
from bigsafe.tiled_math import TiledMath, identity

from ...overloads import Arguments
from ...rules.norms import BATCH_NORM_BACKWARDS, BATCH_NORMS
from ..dtypes import upcast_to_opmath
from ..layouts import copy_in_layout, make_sample
from ..request import Finder, Request, Run, build_finder


class _Norm(NamedTuple):
    """The norms differ only in their reduced `axes` and in the shape of their weights."""

    x: Tensor
    axes: Sequence[int]
    weight_shape: Sequence[int]
    tiled: TiledMath
    is_centered: bool = True

    def copy_statistic(self, statistic: Tensor | None) -> Tensor:
        """Return `statistic`, or zeros, upcast and in a shape that broadcasts to `x`."""
        out: Tensor = self.tiled.allocate_statistic(self.x, self.axes)
        return out.zero_() if statistic is None else out.copy_(statistic.reshape(out.shape))

    def view_affine(self, tensor: Tensor | None, default: float) -> Tensor:
        return self.x.new_full((), default) if tensor is None else tensor.view(self.weight_shape)

    def run_forward(self, y: Tensor, mean: Tensor, rstd: Tensor, arguments: Arguments) -> None:
        weight = self.view_affine(arguments["weight"], 1)
        self.tiled.map_tiles(
            y.view(self.x.shape),
            lambda x, mean, rstd, weight, bias: bias.addcmul((x - mean).mul_(rstd), weight),
            *(self.x, mean, rstd, weight, self.view_affine(arguments.get("bias"), 0)),
        )

    def run_backward(
        self,
        results: Sequence[Tensor | None],
        dy: Tensor,
        statistics: tuple[Tensor, Tensor],
        weight: Tensor | None,
        has_constant_statistics: bool = False,
    ) -> None:
        dx, dweight, dbias = (*results, None)[:3]
        dy, weight, tiled = dy.view(self.x.shape), self.view_affine(weight, 1), self.tiled
        inputs = dy, self.x, *statistics, weight

        def compute_dweight(dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, _: Tensor) -> Tensor:
            return (x - mean).mul_(rstd).mul_(dy)

        def compute_dx(*tiles: Tensor) -> Tensor:
            dy, x, mean, rstd, weight, shift, slope = tiles
            return (dy * weight - shift).sub_((x - mean).mul_(rstd).mul_(slope)).mul_(rstd)

        if dweight is not None:
            tiled.reduce_tiles(dweight.view(self.weight_shape), compute_dweight, *inputs)
        if dbias is not None:
            tiled.reduce_tiles(dbias.view(self.weight_shape), identity, dy)
        if dx is not None and has_constant_statistics:
            tiled.map_tiles(dx, lambda dy, rstd, w: dy * rstd * w, dy, statistics[1], weight)
        elif dx is not None:
            compute_mean = partial(tiled.compute_mean, self.axes)
            slope = compute_mean(lambda *tiles: compute_dweight(*tiles).mul_(tiles[4]), *inputs)
            if self.is_centered:
                shift = compute_mean(torch.mul, dy, weight)
            else:
                shift = self.copy_statistic(None)
            tiled.map_tiles(dx.view(self.x.shape), compute_dx, *inputs, shift, slope)


def _get_first(arguments: Arguments, *names: str, default: object = None) -> Any:
    """Return the first of `names` that is present: equivalent ops name arguments differently."""
    return next((arguments[name] for name in names if name in arguments), default)


def _prepare_layer_norm(request: Request) -> tuple[_Norm, list[Any]]:
    x, row = request.arguments["input"], request.arguments["normalized_shape"]
    axes = range(x.dim() - len(row), x.dim())
    norm = _Norm(x, axes, row, request.tiled_math, is_centered="layer" in request.family)
    return norm, request.prepare_results(normalized_shape=[min(n, 2) for n in row])


def _prepare_group_norm(request: Request) -> tuple[_Norm, list[Any]]:
    arguments = request.arguments
    x = arguments["input"].unflatten(1, (arguments["group"], -1))
    weight_shape = (*x.shape[1:3], *[1] * (x.dim() - 3))
    shape = make_sample(arguments["input"]).shape
    sample: Arguments = {"N": shape[0], "C": shape[1], "HxW": prod(shape[2:]), "group": 1}
    for name in arguments.keys() & {"mean", "rstd"}:
        sample[name] = make_sample(arguments[name], (shape[0], 1))
    norm = _Norm(x, range(2, x.dim()), weight_shape, request.tiled_math)
    return norm, request.prepare_results(**sample)


def _prepare_norm(request: Request) -> tuple[_Norm, list[Any]]:
    return (_prepare_group_norm if "group" in request.arguments else _prepare_layer_norm)(request)


def _run_forward(request: Request) -> list[Tensor]:
    norm, results = _prepare_norm(request)
    mean, variance = norm.tiled.compute_moments(norm.x, norm.axes, norm.is_centered)
    eps = request.arguments["eps"]
    rstd = variance.add_(torch.finfo(variance.dtype).eps if eps is None else eps).rsqrt_()
    norm.run_forward(results[0], mean, rstd, request.arguments)
    for result, statistic in zip(results[:0:-1], (rstd, mean), strict=False):
        result.copy_(statistic.view(result.shape))
    return results


def _run_backward(request: Request) -> list[Tensor | None]:
    (norm, results), arguments = _prepare_norm(request), request.arguments
    mean, rstd = (norm.copy_statistic(arguments.get(name)) for name in ("mean", "rstd"))
    norm.run_backward(results, arguments["grad_out"], (mean, rstd), arguments["weight"])
    return results


def _prepare_batch_norm(request: Request) -> tuple[_Norm, list[Any]]:
    """The dry run has every channel, so that its per-channel results can be returned."""
    x = request.arguments["input"]
    axes = [axis for axis in range(x.dim()) if axis != 1]
    shape = [min(n, 2) if axis in axes else n for axis, n in enumerate(x.shape)]
    sample = {
        name: make_sample(t, shape) if t.shape == x.shape else copy_in_layout(t, t)
        for name in request.overload.tensor_parameters
        if (t := request.arguments[name]) is not None
    }
    norm = _Norm(x, axes, (-1, *[1] * (x.dim() - 2)), request.tiled_math)
    return norm, request.allocate_results(request.run_on_sample(sample))


def _is_training(arguments: Arguments) -> bool:
    return bool(_get_first(arguments, "training", "train", "update", default=True))


def _get_running_statistics(norm: _Norm, arguments: Arguments) -> tuple[Tensor, Tensor]:
    mean, variance = (norm.copy_statistic(arguments[n]) for n in ("running_mean", "running_var"))
    return mean, variance.add_(_get_first(arguments, "eps", "epsilon")).rsqrt_()


def _run_batch_forward(request: Request) -> list[Tensor]:
    (norm, results), arguments = _prepare_batch_norm(request), request.arguments
    if _is_training(arguments):
        mean, variance = norm.tiled.compute_moments(norm.x, norm.axes, norm.is_centered)
        rstd = (variance + _get_first(arguments, "eps", "epsilon")).rsqrt_()
        results[1].copy_(mean.view(-1))
        results[2].copy_(rstd.view(-1))
        momentum = _get_first(arguments, "momentum", "exponential_average_factor")
        count = prod(norm.x.shape[axis] for axis in norm.axes)
        unbiased = variance.mul_(count).div_(count - 1)
        for name, current in (("running_mean", mean), ("running_var", unbiased)):
            if (running := arguments.get(name)) is not None:
                update = current.view(-1) * momentum
                running.copy_(upcast_to_opmath(running) * (1 - momentum) + update)
    else:
        mean, rstd = _get_running_statistics(norm, arguments)
    norm.run_forward(results[0], mean, rstd, arguments)
    return results


def _run_batch_backward(request: Request) -> list[Tensor | None]:
    (norm, results), arguments = _prepare_batch_norm(request), request.arguments
    if training := _is_training(arguments):
        rstd = _get_first(arguments, "save_invstd", "save_var")
        statistics = norm.copy_statistic(arguments["save_mean"]), norm.copy_statistic(rstd)
    else:
        statistics = _get_running_statistics(norm, arguments)
    dy, weight = _get_first(arguments, "grad_out", "grad_output"), arguments["weight"]
    norm.run_backward(results, dy, statistics, weight, has_constant_statistics=not training)
    return results


def _find_batch_norm(request: Request) -> Run | None:
    run = _run_batch_backward if request.is_backward else _run_batch_forward
    channel_count = request.arguments["input"].shape[1]
    return partial(run, request) if channel_count <= tiling.TILE_ELEMENTS else None


def _find_row_backward(request: Request) -> Run | None:
    """Statistics that are flat, or of another shape, have no repair."""
    x = request.arguments["input"]
    row_count = x.numel() // prod(request.arguments["normalized_shape"])
    statistics = (request.arguments[n] for n in ("mean", "rstd") if n in request.arguments)
    shapes_match = all(t.numel() == row_count and t.dim() == x.dim() for t in statistics)
    return partial(_run_backward, request) if shapes_match else None


FINDERS: dict[str, Finder] = {
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), build_finder(_run_forward)),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), _find_row_backward),
    "native_group_norm": build_finder(_run_forward),
    "native_group_norm_backward": build_finder(_run_backward),
}
BATCH_FINDERS = dict.fromkeys((*BATCH_NORMS, *BATCH_NORM_BACKWARDS), _find_batch_norm)
