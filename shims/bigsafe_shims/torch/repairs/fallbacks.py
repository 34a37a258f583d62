"""Runs an op on another of torch's own kernels, or on contiguous copies of its tensors.

Another op is called from the top of the dispatcher, so that it is guarded too.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bigsafe.planning import planner
from bigsafe.planning.limits import INT16_PLANE, find_operand_violations, find_violations

from ..describe import describe_tensor, list_tensors
from ..rules.tensor_lists import runs_generic_kernel
from .layouts import copy_column_major
from .request import Request, Run


def find_generic_kernel(request: Request) -> Run | None:
    if request.overload.rule and request.overload.rule.is_exempt is runs_generic_kernel:
        generic = torch.DispatchKey.CompositeExplicitAutograd
        return lambda: [request.overload.op._op_dk(generic, **request.arguments)]
    return None


def find_substitute(request: Request) -> Run | None:
    if request.family.startswith("cudnn_grid_sampler"):
        return partial(_run_without_cudnn, request)
    is_small = sum(operand.nbytes for operand in request.call.operands) <= planner.CHUNK_BYTES
    violations = find_violations(request.call, request.limit) if is_small else ()
    if any(violation.quantity == INT16_PLANE for violation in violations):
        return partial(_run_in_float32, request)
    return None


def _run_without_cudnn(request: Request) -> list[object]:
    """cuDNN's one mode is bilinear, with zero padding and aligned corners."""
    x, grid, *dy = request.parameters.values()
    if dy:
        return [torch.ops.aten.grid_sampler_2d_backward(*dy, x, grid, 0, 0, True, [True, True])]
    return [torch.grid_sampler_2d(x, grid, 0, 0, True)]


def _run_in_float32(request: Request) -> list[object]:
    results = request.overload.op(**tree_map_only(Tensor, Tensor.float, request.arguments))
    dtype = request.arguments["input"].dtype
    return [tree_map_only(Tensor, lambda result: result.to(dtype), results)]


def run_roll(request: Request) -> list[Tensor]:
    x, shifts, dims = (request.arguments[name] for name in ("self", "shifts", "dims"))
    (result,) = request.prepare_results()
    x, dims, target = (x, dims, result) if dims else (x.reshape(-1), [0], result.view(-1))
    total_shifts = dict.fromkeys((dim % x.dim() for dim in dims), 0)
    for dim, shift in zip(dims, shifts, strict=True):
        total_shifts[dim % x.dim()] += shift
    blocks = [(x, target)]
    for dim, shift in total_shifts.items():
        n = x.shape[dim]
        segments = (0, shift % n, n - shift % n), (n - shift % n, 0, shift % n)
        blocks = [
            (source.narrow(dim, start, length), out.narrow(dim, out_start, length))
            for source, out in blocks
            for start, out_start, length in segments
        ]
    for source, out in blocks:
        out.copy_(source)
    return [result]


def find_run_on_copies(request: Request) -> Run | None:
    """Repair any op whose operands exceed a limit only by their strides."""
    call, limit = request.call, request.limit
    if any(find_operand_violations(o.to_contiguous(), limit, call.limits) for o in call.operands):
        return None
    return partial(_run_on_copies, request)


def _run_on_copies(request: Request) -> list[object]:
    arguments = request.arguments
    copies = {
        id(t): copy_column_major(t) if request.needs_column_major(name) else t.clone()
        for name, value in arguments.items()
        for t in list_tensors(value)
        if find_operand_violations(describe_tensor("", t), request.limit, request.call.limits)
    }
    results = request.run_kernel(tree_map_only(Tensor, lambda t: copies.get(id(t), t), arguments))
    # Batch norm writes to these although its schema does not mark them as mutable.
    written = [*request.overload.mutated_parameters, "running_mean", "running_var"]
    originals = {}
    for tensor in list_tensors([arguments.get(name) for name in written]):
        if (copy := copies.get(id(tensor))) is not None:
            originals[id(copy)] = tensor.resize_(copy.shape).copy_(copy)
    return [originals.get(id(result), result) for result in results]
