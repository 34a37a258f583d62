"""A call to repair, with the dry run and output allocation that all repairs share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKeySet

from bigsafe import settings
from bigsafe.planning.calls import Call, Shape
from bigsafe.tiled_math import ArrayHooks, Reduction, TiledMath

from ..describe import ShapeStatus
from ..overloads import Arguments, Overload
from . import layouts
from .dtypes import get_accumulation_dtype, upcast_to_opmath

# These factor the transpose of a contiguous `A`, and their backward tests `A` again to read `LU`.
_TRANSPOSE_IF_CONTIGUOUS = ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex")


class Request(NamedTuple):
    overload: Overload
    redispatch_keyset: DispatchKeySet
    call: Call
    shape_status: ShapeStatus
    arguments: Arguments
    limit: int

    @property
    def family(self) -> str:
        return self.overload.family

    @property
    def is_backward(self) -> bool:
        return self.family.endswith("_backward")

    @property
    def has_empty_operand(self) -> bool:
        return not all(operand.element_count for operand in self.call.operands)

    @property
    def parameters(self) -> Arguments:
        """The arguments without ``out=``."""
        return {name: self.arguments[name] for name in self.overload.parameters}

    @property
    def tiled_math(self) -> TiledMath:
        return TiledMath(_ARRAY_HOOKS, self.limit)

    def needs_column_major(self, name: str) -> bool:
        """Whether a copy of argument `name` must be non-contiguous, as the argument is."""
        is_factored = name == "A" and self.family in _TRANSPOSE_IF_CONTIGUOUS
        return is_factored and not self.arguments[name].is_contiguous()

    def run_kernel(self, arguments: Arguments, overload: Overload | None = None) -> list[Any]:
        """Run the kernel below the guard's dispatch key."""
        results = (overload or self.overload).op.redispatch(self.redispatch_keyset, **arguments)
        return list(results) if isinstance(results, tuple) else [results]

    def run_on_sample(self, overrides: Arguments) -> list[Any]:
        """Run the op unguarded with `overrides`, to validate it and get output prototypes."""
        outs = {name: self.arguments[name].new_empty(0) for name in self.overload.out_parameters}
        with settings.override_settings(mode="off"):
            if self.family == "_int_mm":  # Its CPU kernel does not resize an `out=`.
                return self.run_kernel(self.parameters | overrides, self.overload.functional_form)
            prototypes = self.run_kernel(self.parameters | outs | overrides)
            if self.family != "geqrf" or not outs:
                return prototypes
            # The strides that it gives an empty `out=` depend on the layout of the other one.
            for name, prototype in zip(self.overload.out_parameters, prototypes, strict=True):
                out = self.arguments[name]
                outs[name] = out.new_empty(0)
                if out.numel() and out.dim() == prototype.dim():
                    outs[name] = layouts.make_sample(out, prototype.shape)
            return self.run_kernel(self.parameters | outs | overrides)

    def allocate_results(self, prototypes: list[Any], shapes: Sequence[Shape] = ()) -> list[Any]:
        """Allocate the results like `prototypes`. Those beyond `shapes` keep their values."""
        shapes = shapes or [output.shape for output in self.call.outputs]
        if self.family in ("convolution", "convolution_backward"):
            prototypes = _adjust_to_convolution_backend(prototypes, self.arguments)
        if not self.overload.result_parameters:
            return [*map(layouts.empty_like, prototypes, shapes), *prototypes[len(shapes) :]]
        results = [self.arguments[name] for name in self.overload.result_parameters]
        for i, (result, prototype) in enumerate(zip(results, prototypes, strict=True)):
            if self.overload.out_parameters:
                shape = shapes[i] if i < len(shapes) else prototype.shape
                layouts.resize_like(result, prototype, shape)
            if i >= len(shapes):
                result.copy_(prototype)
        return results

    def prepare_results(self, **overrides: object) -> list[Any]:
        """Allocate the results after a dry run on a sample of each tensor."""
        tensors = {name: self.arguments[name] for name in self.overload.tensor_parameters}
        samples = {name: layouts.make_sample(t) for name, t in tensors.items() if t is not None}
        return self.allocate_results(self.run_on_sample(samples | overrides))


def _adjust_to_convolution_backend(prototypes: list[Any], arguments: Arguments) -> list[Any]:
    """Correct the results of a sample call, whose sizes may have selected another backend."""
    # Backends differ in which gradients they compute beyond the requested ones.
    pairs = zip(prototypes, arguments.get("output_mask", [True]), strict=True)
    prototypes = [prototype if is_requested else None for prototype, is_requested in pairs]
    x, weight = arguments["input"], arguments["weight"]
    if not (x.is_cpu and x.dim() == 5):  # Only in this case do the backends' layouts differ.
        return prototypes
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    backend = torch._C._select_conv_backend(x, weight, None, *(arguments[name] for name in names))
    memory_format = torch._C._conv_determine_backend_memory_format(x, weight, backend)
    allocate = partial(torch.empty, (2,) * 5, device=x.device, memory_format=memory_format)
    return [allocate(dtype=p.dtype) if p is not None and p.dim() == 5 else p for p in prototypes]


Run = Callable[[], Sequence[Any]]  # Runs a repair and returns the op's results.
Finder = Callable[[Request], Run | None]


def build_finder(repair: Callable[[Request], Sequence[Any]]) -> Finder:
    return lambda request: partial(repair, request)


def make_indices(span: slice, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def _reduce_tile(tile: Tensor, reduction: Reduction, axes: tuple[int, ...]) -> Tensor:
    if axes:  # torch reads an empty `dim` as all axes.
        tile = getattr(tile, "sum" if reduction == "sum" else f"a{reduction}")(axes, keepdim=True)
    return tile.to(get_accumulation_dtype(tile))


_ARRAY_HOOKS = ArrayHooks(
    torch,
    upcast_to_opmath,
    _reduce_tile,
    lambda x, n: upcast_to_opmath(x.new_empty(n)),
    layouts.get_memory_order,
)
