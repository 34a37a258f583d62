"""Convolution in tiles of samples, channels and positions, each read with its halo.

The fine side is the one that windows slide over: the input, or a transposed convolution's output.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bigsafe.planning import planner, tiling
from bigsafe.planning.calls import Operand, Shape
from bigsafe.planning.planner import Chunk, ChunkPlan, Halo
from bigsafe.tiled_math import Elementwise, identity

from ...overloads import Arguments
from ...rules.shape_functions import build_windows, compute_convolution_shapes
from ..dtypes import get_accumulation_dtype, upcast_to_opmath
from ..layouts import make_sample
from ..request import Request, Run

aten = torch.ops.aten
# Leaves room for padded and upcast copies, and for the kernel's workspace.
_CHUNK_BYTES = planner.CHUNK_BYTES // 2
# Samples, groups, and channels within a group on the fine and on the coarse side.
_FINE, _COARSE, _WEIGHT = ("b", "g", "f"), ("b", "g", "c"), ("g", "c", "f")
_TileFunction = Callable[[Chunk, Elementwise], Tensor]


class _Convolution:
    def __init__(self, request: Request) -> None:
        self.request, arguments = request, request.arguments
        self.groups, self.transposed = arguments["groups"], arguments["transposed"]
        self.weight = arguments["weight"].unflatten(0, (self.groups, -1))
        self.kernel = tuple(self.weight.shape[3:])
        self.windows = build_windows(self.kernel, arguments, len(self.kernel))
        self.positions = tuple(map(str, range(len(self.kernel))))
        x, weight = (tuple(arguments[name].shape) for name in ("input", "weight"))
        (y,) = compute_convolution_shapes([x, weight, None], arguments)
        self.fine: Shape = y if self.transposed else x
        self.coarse: Shape = x if self.transposed else y
        self.plans = {output: self._build_plan(output) for output in ("fine", "coarse", "weight")}

    def _build_plan(self, output: str) -> ChunkPlan | None:
        """Tiles count coarse positions, or strides of fine positions if `output` is "fine"."""
        steps, halos = self.coarse[2:], []
        if output == "fine":
            pairs = zip(self.fine[2:], self.windows, strict=True)
            steps = tuple(-(-n // window.stride) for n, window in pairs)
        for label, window in zip(self.positions, self.windows, strict=True):
            window_count = -(-window.extent // window.stride) + 1 if output == "fine" else 1
            extent = (window_count - 1) * window.stride + window.extent
            halos.append(Halo("coarse", label, 1, window_count))
            halos.append(Halo("fine", label, window.stride, extent))
        (g, c, f), b = self.weight.shape[:3], self.fine[0]
        describe = partial(Operand.create, itemsize=self.weight.element_size())
        weight_axes = _WEIGHT + (None,) * len(steps)
        operands = {
            "fine": describe("fine", (b, g, f, *steps), axes=_FINE + self.positions),
            "coarse": describe("coarse", (b, g, c, *steps), axes=_COARSE + self.positions),
            "weight": describe("weight", (g, c, f, *self.kernel), axes=weight_axes),
        }
        operand = operands.pop(output)
        call = self.request.call._replace(inputs=tuple(operands.values()), outputs=(operand,))
        # However low the limit is set, a tile holds one window.
        window_size = prod(halo.extent for halo in halos[1::2])
        limit = max(self.request.limit, min(window_size, tiling.TILE_ELEMENTS))
        return planner.plan_chunks(call, limit, _CHUNK_BYTES, tuple(halos))

    def _view_groups(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (self.groups, -1))

    def _read_tile(
        self, tensor: Tensor, labels: tuple[str, ...], chunk: Chunk, spans: list[slice]
    ) -> Tensor:
        """Return a contiguous copy, zero-padded where `spans` extend past the edges."""
        view = self._view_groups(tensor)[tuple(chunk[label] for label in labels)]
        padding: list[int] = []
        for axis, span in enumerate(spans, 3):
            n, length = view.shape[axis], span.stop - span.start
            start, stop = (min(max(edge, 0), n) for edge in (span.start, span.stop))
            before = min(max(-span.start, 0), length)
            padding[:0] = before, length - before - (stop - start)
            view = view.narrow(axis, start, stop - start)
        return functional.pad(view, padding).flatten(1, 2)

    def _read_windows(self, fine: Tensor, chunk: Chunk) -> Tensor:
        """Read the fine positions that the windows of `chunk` cover."""
        spans = [
            slice(s.start * w.stride - w.padding, (s.stop - 1) * w.stride - w.padding + w.extent)
            for s, w in zip(self._get_spans(chunk), self.windows, strict=True)
        ]
        return self._read_tile(fine, _FINE, chunk, spans)

    def _get_spans(self, chunk: Chunk) -> list[slice]:
        return [chunk[label] for label in self.positions]

    def _read_weight(self, chunk: Chunk) -> Tensor:
        view: Tensor = self.weight[tuple(chunk[label] for label in _WEIGHT)]
        return view.clone().flatten(0, 1)

    def _get_options(self, chunk: Chunk, transposed: bool) -> tuple[object, ...]:
        strides, dilations = [w.stride for w in self.windows], [w.dilation for w in self.windows]
        zeros = [0] * len(strides)
        return strides, zeros, dilations, transposed, zeros, chunk["g"].stop - chunk["g"].start

    def _fill_output(
        self, output: str, result: Tensor, bias: Tensor | None, run_tile: _TileFunction
    ) -> None:
        plan = self.plans[output]
        assert plan is not None
        # A partial sum over channels must not be rounded to half precision.
        upcast = upcast_to_opmath if plan.summed_labels else identity
        for group in plan.iterate_groups():
            terms = (run_tile(chunk, upcast) for chunk in group)
            total = reduce(lambda a, b: a.to(get_accumulation_dtype(result)) + b, terms)
            chunk = group[0]
            if output == "weight":
                target = result.unflatten(0, (self.groups, -1))[tuple(chunk[a] for a in _WEIGHT)]
            else:
                labels = _FINE if output == "fine" else _COARSE
                spans = self._get_fine_spans(chunk) if output == "fine" else self._get_spans(chunk)
                target = self._view_groups(result)[(*(chunk[a] for a in labels), *spans)]
            total = total.reshape(target.shape)
            if bias is None:
                target.copy_(total)
            else:
                by_channel = bias.view(self.groups, -1, *[1] * len(self.kernel))
                torch.add(total, by_channel[chunk["g"], chunk[labels[2]]], out=target)

    def _get_fine_spans(self, chunk: Chunk) -> list[slice]:
        axes = zip(self._get_spans(chunk), self.windows, self.fine[2:], strict=True)
        return [slice(s.start * w.stride, min(s.stop * w.stride, n)) for s, w, n in axes]

    def fill_coarse(self, result: Tensor, fine: Tensor, bias: Tensor | None = None) -> None:
        def run_tile(chunk: Chunk, upcast: Elementwise) -> Any:
            inputs = upcast(self._read_windows(fine, chunk)), upcast(self._read_weight(chunk))
            return aten.convolution(*inputs, None, *self._get_options(chunk, False))

        self._fill_output("coarse", result, bias, run_tile)

    def fill_fine(self, result: Tensor, coarse: Tensor, bias: Tensor | None = None) -> None:
        def run_tile(chunk: Chunk, upcast: Elementwise) -> Any:
            spans, crops = [], [slice(None)] * 2
            for span, w in zip(self._get_fine_spans(chunk), self.windows, strict=True):
                # Every window that overlaps the tile, and enough more to cover both of its ends.
                start, stop = span.start + w.padding, span.stop + w.padding
                first = min(-((w.extent - 1 - start) // w.stride), start // w.stride)
                last = max((stop - 1) // w.stride, -((w.extent - stop) // w.stride))
                spans.append(slice(first, last + 1))
                origin = first * w.stride - w.padding
                crops.append(slice(span.start - origin, span.stop - origin))
            x = upcast(self._read_tile(coarse, _COARSE, chunk, spans))
            options = self._get_options(chunk, True)
            return aten.convolution(x, upcast(self._read_weight(chunk)), None, *options)[*crops]

        self._fill_output("fine", result, bias, run_tile)

    def fill_weight(self, result: Tensor, fine: Tensor, coarse: Tensor) -> None:
        def run_tile(chunk: Chunk, upcast: Elementwise) -> Any:
            dy = self._read_tile(coarse, _COARSE, chunk, self._get_spans(chunk))
            inputs = map(upcast, (dy, self._read_windows(fine, chunk), self._read_weight(chunk)))
            options = *self._get_options(chunk, False), (False, True, False)
            return aten.convolution_backward(*inputs, None, *options)[1]

        self._fill_output("weight", result, None, run_tile)

    def _allocate_results(self) -> list[Any]:
        arguments = self.request.arguments
        x, weight, groups = arguments["input"], arguments["weight"], min(self.groups, 2)
        coarse, fine = (min(n, 2) for n in self.weight.shape[1:3])
        c_in, c_out = (groups * n for n in ((coarse, fine) if self.transposed else (fine, coarse)))
        lengths, kernel = [min(n, 3) for n in x.shape[2:]], [min(k, 2) for k in self.kernel]
        # The output's layout depends on which of its axes have length 1, so keep those as they are.
        output_shape = self.fine if self.transposed else self.coarse
        axes = list(zip(lengths, kernel, output_shape[2:], strict=True))
        if self.transposed:
            output_padding = [int(n == k == 1 < m) for n, k, m in axes]
            stride, padding = [1 + extra for extra in output_padding], [0] * len(axes)
        else:
            output_padding, stride = [0] * len(axes), [1 if m > 1 else 3 for _, _, m in axes]
            padding = [int(n - k + 1 < min(m, 2)) for n, k, m in axes]
        sample: Arguments = {
            "input": make_sample(x, (min(len(x), 2), c_in, *lengths)),
            "weight": make_sample(weight, (groups * coarse, fine, *kernel)),
            "stride": stride,
            "padding": padding,
            "dilation": [1] * len(axes),
            "output_padding": output_padding,
            "groups": groups,
        }
        if "grad_output" in arguments:
            shapes = [tuple(sample[name].shape) for name in ("input", "weight")]
            (y,) = compute_convolution_shapes([*shapes, None], arguments | sample)
            sample.update(grad_output=make_sample(arguments["grad_output"], y), bias_sizes=[c_out])
        elif arguments["bias"] is not None:
            sample["bias"] = make_sample(arguments["bias"], [c_out])
        return self.request.allocate_results(self.request.run_on_sample(sample))

    def run_forward(self) -> list[Tensor]:
        (y,), arguments = self._allocate_results(), self.request.arguments
        fill = self.fill_fine if self.transposed else self.fill_coarse
        fill(y, arguments["input"], arguments["bias"])
        return [y]

    def run_backward(self) -> list[Tensor | None]:
        dx, dweight, dbias = results = self._allocate_results()
        x, dy = self.request.arguments["input"], self.request.arguments["grad_output"]
        if dx is not None:
            (self.fill_coarse if self.transposed else self.fill_fine)(dx, dy)
        if dweight is not None:
            self.fill_weight(dweight, *((dy, x) if self.transposed else (x, dy)))
        if dbias is not None:
            by_channel = dbias.view(-1, *[1] * len(self.kernel))
            self.request.tiled_math.reduce_tiles(by_channel, identity, dy)
        return results


def _find_convolution(request: Request) -> Run | None:
    if request.has_empty_operand:
        return None
    convolution = _Convolution(request)
    if None in convolution.plans.values():
        return None
    return convolution.run_backward if request.is_backward else convolution.run_forward


FINDERS = dict.fromkeys(("convolution", "convolution_backward"), _find_convolution)
