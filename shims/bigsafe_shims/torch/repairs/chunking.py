"""Runs an aten call in chunks, by its rule, each on the op's own kernel and into one output."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bigsafe.bounded_cache import BoundedCache
from bigsafe.planning import planner, tiling
from bigsafe.planning.calls import Call, Operand, compute_contiguous_strides
from bigsafe.planning.planner import Chunk, ChunkPlan

from ..describe import INTERMEDIATE_NAME, describe_call, describe_tensor
from ..overloads import Arguments
from .dtypes import HALF_DTYPES, get_accumulation_dtype
from .layouts import copy_column_major, copy_in_layout
from .request import Request, Run

_DescribedTensor = tuple[Tensor, Operand]
_Outputs = dict[int, _DescribedTensor]  # The results that are defined and have a shape, by index.
_PLAN_CACHE_SIZE = 256
_SERIAL_IN_BATCH = ("upsample_nearest1d_backward", "_upsample_nearest_exact1d_backward")


class _CachedChunkPlan(NamedTuple):
    """The device idles during planning and the dry run, so equivalent calls reuse the result."""

    layouts: list[Any]  # of each result: its shape, strides, dtype and device, or None
    call: Call
    plan: ChunkPlan


_plan_cache: BoundedCache[object, _CachedChunkPlan] = BoundedCache(_PLAN_CACHE_SIZE)


def find_chunks(request: Request, enforce_memory_budget: bool) -> Run | None:
    if request.overload.list_parameters or _selects_broken_kernel(request):
        return None
    chunked = _ChunkedCall(request)
    signature = torch.get_default_dtype(), *starmap(_get_argument_key, request.arguments.items())
    key = request.overload, request.call, request.limit, enforce_memory_budget, signature
    if cached := _plan_cache.get(key):
        return lambda: chunked.run_cached(cached)
    plan = chunked.build_plan(planner.CHUNK_BYTES)
    if plan is None or (enforce_memory_budget and not chunked.fits_memory_budget(plan)):
        return None
    return lambda: chunked.run_and_cache(plan, key)


def find_folded_chunks(request: Request) -> Run | None:
    """These kernels have a thread for each channel and position, and loop over the batch."""
    if request.family not in _SERIAL_IN_BATCH or request.overload.result_parameters:
        return None
    gradient, shape = request.arguments["grad_output"], request.arguments["input_size"]
    if not gradient.is_contiguous() or list(gradient.shape[:2]) != shape[:2]:
        return None
    folded = gradient.view(1, -1, gradient.shape[2])
    input_size = [*folded.shape[:2], shape[2]]
    arguments = request.arguments | {"grad_output": folded, "input_size": input_size}
    call = describe_call(request.overload, arguments).call
    run = find_chunks(request._replace(call=call, arguments=arguments), enforce_memory_budget=True)
    return run and (lambda: [run()[0].view(shape)])


def _selects_broken_kernel(request: Request) -> bool:
    """Chunks select the CPU's separable kernels, which torch 2.11 gets wrong at width 1."""
    if not request.family.endswith(("bilinear2d", "bicubic2d", "_aa")):
        return False
    x, output_width = request.arguments["self"], request.arguments["output_size"][-1]
    is_separable = x.is_cpu and (x.dtype == torch.uint8 or request.family.endswith("_aa"))
    return is_separable and output_width == 1 and torch.__version__ < "2.16"


def _get_argument_key(name: str, x: object) -> object:
    if isinstance(x, Tensor):
        return name, x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg()
    return name, repr(x)


class _ChunkedCall:
    def __init__(self, request: Request) -> None:
        assert request.overload.rule is not None
        self.request, self.call, self.rule = request, request.call, request.overload.rule
        self.has_conjugate_out = False
        self.overload, self.parameters = request.overload, request.parameters
        self.inputs = [
            (request.arguments[o.name], o) for o in self.call.inputs if o.name != INTERMEDIATE_NAME
        ]

    def build_plan(self, chunk_bytes: int) -> ChunkPlan | None:
        limits = self.call.limits + self.rule.conditional_limits(self.parameters)
        chunk_bytes //= 1 + self.rule.workspace_factor
        call = self.call._replace(limits=limits)
        plan = planner.plan_chunks(call, self.request.limit, chunk_bytes)
        if plan and self.rule.summed:
            # No chunk order completes sums along different axes consecutively.
            reduced_labels = {plan.summed_labels - set(output.axes) for output in self.call.outputs}
            return plan if reduced_labels <= {plan.summed_labels, frozenset()} else None
        return plan

    def fits_memory_budget(self, plan: ChunkPlan) -> bool:
        """One row or plane may be over the budget, and yet need no copy."""
        nbytes = sum(o.resize_axes(plan.sizes).nbytes for o in self.call.operands if any(o.axes))
        if nbytes * (1 + self.rule.workspace_factor) <= 2 * planner.CHUNK_BYTES:
            return True
        return not self.rule.workspace_factor and self._needs_no_copies(plan, self.inputs)

    def run_and_cache(self, plan: ChunkPlan, key: object) -> list[Tensor | None]:
        prototypes = self._run_on_sample(plan)
        results = self.request.allocate_results(prototypes)
        self.has_conjugate_out = any(t is not None and t.is_conj() for t in prototypes + results)
        # Some outputs may be undefined, and the dry run determines the itemsize of the others.
        outputs = {
            index: (result, describe_tensor(operand.name, result, operand.axes))
            for index, (result, operand) in enumerate(zip(results, self.call.outputs, strict=False))
            if result is not None
        }
        has_all_shapes = len(results) == len(self.call.outputs)
        has_view_bits = any(result.is_conj() or result.is_neg() for result, _ in outputs.values())
        self.call = self.call._replace(outputs=tuple(operand for _, operand in outputs.values()))
        # Chunks that are read and written in place can be larger, and so fewer.
        large_plan = self.build_plan(planner.IN_PLACE_CHUNK_BYTES)
        tensors = [*self.inputs, *outputs.values()]
        is_copy_free = large_plan and self._needs_no_copies(large_plan, tensors)
        plan = (large_plan if is_copy_free else self.build_plan(planner.CHUNK_BYTES)) or plan
        if has_all_shapes and not (has_view_bits or self.overload.result_parameters):
            layouts = [
                None if r is None else (r.shape, r.stride(), r.dtype, r.device) for r in results
            ]
            _plan_cache[key] = _CachedChunkPlan(layouts, self.call, plan)
        self._fill_outputs(plan, outputs)
        return results

    def run_cached(self, cached: _CachedChunkPlan) -> list[Tensor | None]:
        results = [
            layout and torch.empty_strided(*layout[:2], dtype=layout[2], device=layout[3])
            for layout in cached.layouts
        ]
        self.call = cached.call
        indices = (index for index, result in enumerate(results) if result is not None)
        outputs = {i: (results[i], o) for i, o in zip(indices, self.call.outputs, strict=True)}
        self._fill_outputs(cached.plan, outputs)
        return results

    def _fill_outputs(self, plan: ChunkPlan, outputs: _Outputs) -> None:
        if self.rule.summed and (plan.summed_labels or self.rule.mean_divisor):
            self._sum_chunks(plan, outputs)
        else:
            for chunk in plan.iterate_chunks():
                self._write_chunk(chunk, outputs)

    def _needs_no_copies(self, plan: ChunkPlan, tensors: list[_DescribedTensor]) -> bool:
        if plan.summed_labels or self.has_conjugate_out or not self.overload.out_form:
            return False
        if any(self.request.needs_column_major(o.name) for _, o in self.inputs):
            return False
        first = next(plan.iterate_chunks())
        return all(self._is_usable(tensor[o.get_slices(first)], o) for tensor, o in tensors)

    def _run_on_sample(self, plan: ChunkPlan) -> list[Any]:
        # An axis of length 1 has no position in the memory order, so keep 2 where that fits a tile.
        lengths = {label: min(extent, 2) for label, extent in plan.extents.items()}
        if any(
            any(o.axes) and o.resize_axes(lengths).element_count > tiling.TILE_ELEMENTS
            for o in self.call.operands
        ):
            lengths = {label: min(size, 2) for label, size in plan.sizes.items()}
        sample_chunk = {label: slice(0, length) for label, length in lengths.items()}
        sample = self._get_parameters(sample_chunk)
        for tensor, o in self.inputs:
            view = tensor[o.get_slices(sample_chunk)]
            is_shared = not any(o.axes) and o.name not in self.overload.mutated_parameters
            if not (is_shared and self._is_usable(view, o)):
                is_small = view.numel() <= tiling.TILE_ELEMENTS
                view = copy_in_layout(view, tensor) if is_small else view.clone()
            sample[o.name] = view
        return self.request.run_on_sample(sample)

    def _get_parameters(self, chunk: Chunk) -> Arguments:
        if self.rule.chunk_arguments is None:
            return dict(self.parameters)
        sizes = planner.get_chunk_sizes(chunk)
        shapes = [output.resize_axes(sizes).shape for output in self.request.call.outputs]
        return {**self.parameters, **self.rule.chunk_arguments(self.parameters, chunk, shapes)}

    def _is_usable(self, view: Tensor, operand: Operand) -> bool:
        # Kernels that take no leading dimension would copy a strided chunk, or misread it.
        if not ("leading dimension" in self.rule.limits or view.is_contiguous()):
            return False
        operand = describe_tensor(operand.name, view, operand.axes)
        return planner.fits_in_place(operand, self.request.limit, self.call.limits)

    def _slice_tensor(self, tensor: Tensor, operand: Operand, chunk: Chunk) -> Tensor:
        view = tensor[operand.get_slices(chunk)]
        if 1 in view.shape and view.is_contiguous():
            # Some batched kernels step through a contiguous tensor by a length-1 axis's stride.
            return view.as_strided(view.shape, compute_contiguous_strides(view.shape))
        return view

    def _slice_arguments(self, chunk: Chunk) -> Arguments:
        arguments = self._get_parameters(chunk)
        for _, o in self.inputs:
            view = self._slice_tensor(arguments[o.name], o, chunk)
            if self.request.needs_column_major(o.name):
                view = copy_column_major(view)
            elif not self._is_usable(view, o):
                view = view.clone(memory_format=torch.contiguous_format)
            arguments[o.name] = view
        return arguments

    def _write_chunk(self, chunk: Chunk, outputs: _Outputs) -> None:
        views = [self._slice_tensor(tensor, operand, chunk) for tensor, operand in outputs.values()]
        arguments, op = self._slice_arguments(chunk), self.overload.out_form
        if op and len(op.out_parameters) == len(views):
            for name, view, (_, o) in zip(op.out_parameters, views, outputs.values(), strict=True):
                # A solver may set the conjugate bit of its `out=`, which a slice would lose, and
                # bmm mishandles an `out=` that has the bit already.
                is_usable = self._is_usable(view, o) and not self.has_conjugate_out
                arguments[name] = view if is_usable else view.new_empty(view.shape)
        else:
            op = self.overload.functional_form
        results = self.request.run_kernel(arguments, op)
        for view, index in zip(views, outputs, strict=True):
            if results[index] is not view:
                view.copy_(results[index])

    def _sum_chunks(self, plan: ChunkPlan, outputs: _Outputs) -> None:
        totals: dict[int, Tensor] = {}
        for chunk in plan.iterate_chunks():
            arguments = self._slice_arguments(chunk)
            if self.rule.addend_scale_name and not plan.starts_sum(chunk):
                arguments[self.rule.addend_scale_name] = 0
            results = self._launch_upcast(arguments)
            for i, (tensor, operand) in outputs.items():
                partial_sum = results[i]
                if i in totals:
                    partial_sum = totals.pop(i).add_(partial_sum)
                if not plan.completes_sum(chunk, operand):
                    totals[i] = partial_sum.to(get_accumulation_dtype(tensor))
                    continue
                if self.rule.mean_divisor and i == 0:
                    partial_sum = partial_sum / self.rule.mean_divisor(self.parameters)
                tensor[operand.get_slices(chunk)].copy_(partial_sum)

    def _launch_upcast(self, arguments: Arguments) -> Sequence[Any]:
        """A partial sum must not be rounded to half precision."""
        half_names = [o.name for _, o in self.inputs if arguments[o.name].dtype in HALF_DTYPES]
        if half_names and self.overload.out_dtype_form and self.call.target.device == "cuda":
            arguments["out_dtype"] = torch.float32
            return self.request.run_kernel(arguments, self.overload.out_dtype_form)
        arguments |= {name: arguments[name].float() for name in half_names}
        return self.request.run_kernel(arguments, self.overload.functional_form)
