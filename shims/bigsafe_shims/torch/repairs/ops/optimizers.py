"""Fused optimizer steps, with each large tensor passed as several flat chunks."""

from functools import partial

from torch._prims_common import is_non_overlapping_and_dense_or_false

from bigsafe.planning import planner

from ...rules.tensor_lists import FUSED_OPTIMIZER_OPS
from ..request import Finder, Request, Run


def _find_fused_step(request: Request) -> Run | None:
    arguments, size = dict(request.arguments), min(request.limit, planner.MAX_CHUNK_ELEMENTS)
    parameters = arguments[request.overload.list_parameters[0]]
    for name in request.overload.list_parameters:
        if not (tensors := request.arguments[name]):
            continue
        pairs = list(zip(tensors, parameters, strict=True))
        if name == "state_steps":
            arguments[name] = [step for step, t in pairs for _ in range(0, t.numel() or 1, size)]
            continue
        if not all(
            is_non_overlapping_and_dense_or_false(t)
            and (t.shape, t.stride()) == (u.shape, u.stride())
            for t, u in pairs
        ):
            return None
        arguments[name] = [p for t in tensors for p in t.as_strided([t.numel()], [1]).split(size)]
    return partial(request.run_kernel, arguments)


SHAPELESS_FINDERS: dict[str, Finder] = dict.fromkeys(FUSED_OPTIMIZER_OPS, _find_fused_step)
