"""Ops on images and volumes: pads, pools, interpolation, grid sampling and convolution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bigsafe.planning.calls import Axes, Operand, Shape
from bigsafe.planning.limits import INT16_PLANE
from bigsafe.planning.split_rules import Params, Rule, Shapes

from . import shape_functions
from .shape_functions import build_windows, require, require_shape

_GRID_LIMITS = ("grid size",)
UPSAMPLES = {
    1: ("upsample_linear1d", "upsample_nearest1d", "_upsample_nearest_exact1d"),
    2: (
        *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_nearest2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
        "_upsample_nearest_exact2d",
    ),
    3: ("upsample_trilinear3d", "upsample_nearest3d", "_upsample_nearest_exact3d"),
}


def _infer_resize(rank: int, output_count: int, inputs: Shapes, params: Params) -> list[Shape]:
    lengths = shape_functions.expand_per_axis(params["output_size"], rank)
    return [(*require_shape(inputs[0])[:-rank], *lengths)] * output_count


def _infer_pool(rank: int, output_count: int, inputs: Shapes, params: Params) -> list[Shape]:
    x, windows = require_shape(inputs[0]), build_windows(params["kernel_size"], params, rank)
    require(all(w.padding <= w.width // 2 for w in windows), "padding at most half of kernel_size")
    pairs = zip(windows, x[-rank:], strict=False)
    lengths = [window.count_positions(n, params["ceil_mode"]) for window, n in pairs]
    require(min(lengths, default=0) > 0, "positive output lengths")
    return [(*x[:-rank], *lengths)] * output_count


def _get_padding_by_axis(inputs: Shapes, params: Params) -> dict[int, tuple[int, int]]:
    pairs = zip(params["padding"][::2], params["padding"][1::2], strict=False)
    return {-1 - i: pair for i, pair in enumerate(pairs) if any(pair)}


def _infer_pad(inputs: Shapes, params: Params) -> list[Shape]:
    x, padding = require_shape(inputs[0]), _get_padding_by_axis(inputs, params)
    return [tuple(n + sum(padding.get(i, ())) for i, n in enumerate(x, -len(x)))]


def _infer_reflection_pad(inputs: Shapes, params: Params) -> list[Shape]:
    x = require_shape(inputs[0])
    for axis, pair in _get_padding_by_axis(inputs, params).items():
        require(max(pair) < x[shape_functions.wrap_dim(x, axis)], "padding shorter than the axis")
    return _infer_pad(inputs, params)


def _infer_convolution_backward(inputs: Shapes, params: Params) -> list[Shape]:
    gradient, x, weight = map(require_shape, inputs)
    expected = shape_functions.compute_convolution_shapes([x, weight, None], params)
    require([gradient] == expected, "grad_output with the output's shape")
    return [x, weight, gradient[1:2]]


def _infer_im2col(inputs: Shapes, params: Params) -> list[Shape]:
    x, windows = require_shape(inputs[0]), build_windows(params["kernel_size"], params, 2)
    require(len(x) > 2, "at least 3 axes")
    block_count = windows[0].count_positions(x[-2]) * windows[1].count_positions(x[-1])
    return [(*x[:-3], x[-3] * windows[0].width * windows[1].width, block_count)]


def _infer_col2im(inputs: Shapes, params: Params) -> list[Shape]:
    x, windows = require_shape(inputs[0]), build_windows(params["kernel_size"], params, 2)
    require(len(x) > 1, "at least 2 axes")
    return [(*x[:-2], x[-2] // (windows[0].width * windows[1].width), *params["output_size"])]


def _build_plane_rule(rank: int, infer: Callable[..., list[Shape]], output_count: int = 1) -> Rule:
    """Return the rule of an op on each plane or volume: the last `rank` axes stay unsplit."""
    return Rule("... -> ...", lambda *_: range(-rank, 0), partial(infer, rank, output_count))


def _add_backward(name: str, forward: Rule, **changes: Any) -> dict[str, Rule]:
    """Return the rules of `name` and its backward, which is `forward` with `changes` applied."""
    backward = forward._replace(shape_function=shape_functions.copy_shapes(1))._replace(**changes)
    return {name: forward, f"{name}_backward": backward}


def _build_upsample_rules(name: str, rank: int) -> dict[str, Rule]:
    return _add_backward(
        name,
        _build_plane_rule(rank, _infer_resize),
        shape_function=lambda inputs, params: [tuple(params["input_size"])],
        chunk_arguments=lambda params, chunk, outputs: {"input_size": list(outputs[0])},
    )


def _build_fractional_pool_rules(rank: int) -> dict[str, Rule]:
    name, plane = f"fractional_max_pool{rank}d", "_ " * rank
    rule = _build_plane_rule(rank, _infer_resize, 2)._replace(limits=_GRID_LIMITS)
    forward = rule._replace(signature=f"... {plane}, ... _ -> ... {plane}", unsplit_axes=None)
    return _add_backward(name, rule) | {name: forward}


def _build_adaptive_pool_rules(name: str, rank: int, output_count: int) -> dict[str, Rule]:
    def list_products(operands: Sequence[Operand], params: Params) -> list[tuple[Shape, Axes]]:
        """The CUDA kernels multiply an axis's input and output lengths in 32 bits."""
        pairs = zip(operands[0].shape[-rank:], operands[-1].shape[-rank:], strict=False)
        return [(pair, (None, None)) for pair in pairs]

    rule = _build_plane_rule(rank, _infer_resize, output_count)
    return _add_backward(name, rule._replace(intermediate_shapes=list_products))


def _build_grid_sampler_rules(rank: int) -> dict[str, Rule]:
    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        x, grid = map(require_shape, inputs)
        require(grid[-1:] == (rank,), "one grid coordinate per spatial axis")
        return [(*x[:2], *grid[1:-1])]

    points, limits = " ".join("dhw"[-rank:]), (INT16_PLANE,) if rank == 2 else ()
    return _add_backward(
        f"grid_sampler_{rank}d",
        Rule(f"b c *, b {points} _ -> b c {points}", None, infer_shapes, host_limits=limits),
        signature=f"b c {points}, b c *, b {points} _ -> b c *, b {points} _",
        shape_function=shape_functions.copy_shapes(1, 2),
        summed=True,
    )


def _format_batch(batched_rank: int, inputs: Shapes, params: Params) -> str:
    return "b * -> b *" if len(inputs[0] or ()) == batched_rank else "* -> *"


RULES = {
    "convolution": Rule(
        "b *, * -> b *",
        shape_function=shape_functions.compute_convolution_shapes,
        workspace_factor=1,
    ),
    "convolution_backward": Rule(
        "b *, b *, * -> b *, *",
        shape_function=_infer_convolution_backward,
        summed=True,
        workspace_factor=1,
    ),
    "_upsample_inter_area2d": _build_plane_rule(2, _infer_resize),
    "im2col": Rule(partial(_format_batch, 4), shape_function=_infer_im2col),
    "col2im": Rule(partial(_format_batch, 3), shape_function=_infer_col2im),
    "cudnn_grid_sampler": Rule("b c *, b h w _ -> b c h w"),
    "cudnn_grid_sampler_backward": Rule("* -> *", shape_function=shape_functions.copy_shapes(0, 1)),
}
_REFLECTION_PAD = Rule("... -> ...", _get_padding_by_axis, _infer_reflection_pad)
_REPLICATION_PAD = Rule("... -> ...", _get_padding_by_axis, _infer_pad)
for _rank in (1, 2, 3):
    _limits = _GRID_LIMITS if _rank == 1 else ()
    RULES |= _add_backward(f"reflection_pad{_rank}d", _REFLECTION_PAD, limits=_limits)
    RULES |= _add_backward(f"replication_pad{_rank}d", _REPLICATION_PAD)
    for _name in UPSAMPLES[_rank]:
        RULES |= _build_upsample_rules(_name, _rank)
for _rank in (2, 3):
    _max_pool = _build_plane_rule(_rank, _infer_pool, output_count=2)
    RULES |= _add_backward(f"max_pool{_rank}d_with_indices", _max_pool)
    RULES |= _add_backward(f"avg_pool{_rank}d", _build_plane_rule(_rank, _infer_pool))
    RULES |= _build_adaptive_pool_rules(f"_adaptive_avg_pool{_rank}d", _rank, output_count=1)
    RULES |= _build_adaptive_pool_rules(f"adaptive_max_pool{_rank}d", _rank, output_count=2)
    RULES |= _build_fractional_pool_rules(_rank) | _build_grid_sampler_rules(_rank)
    RULES[f"max_unpool{_rank}d"] = _build_plane_rule(_rank, _infer_resize)
