"""CTC loss in chunks of the batch. The lengths and concatenated targets are split with it."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from bigsafe.planning import planner

from ...overloads import Arguments
from ..request import Finder, Request, Run


def _iterate_chunks(request: Request, plan: planner.ChunkPlan) -> Iterator[tuple[slice, Arguments]]:
    arguments = request.parameters
    lengths = torch.as_tensor(arguments["target_lengths"]).tolist()
    starts = [0, *accumulate(lengths)]
    for chunk in plan.iterate_chunks():
        batch = chunk["b"]
        is_padded = arguments["targets"].dim() == 2
        rows = batch if is_padded else slice(starts[batch.start], starts[batch.stop])
        overrides = {
            "log_probs": arguments["log_probs"][:, batch].clone(),
            "targets": arguments["targets"][rows].clone(),
        }
        for name in ("input_lengths", "target_lengths", "grad", "neg_log_likelihood"):
            overrides |= {name: arguments[name][batch]} if name in arguments else {}
        if "log_alpha" in arguments:
            width = 2 * max(lengths[batch]) + 1
            overrides["log_alpha"] = arguments["log_alpha"][batch, :, :width].clone()
        yield batch, arguments | overrides


def _run_forward(request: Request, plan: planner.ChunkPlan) -> list[Tensor]:
    x: Tensor = request.arguments["log_probs"]
    width = 2 * int(torch.as_tensor(request.arguments["target_lengths"]).max()) + 1
    losses, alphas = x.new_empty(x.shape[1]), x.new_full((x.shape[1], len(x), width), -torch.inf)
    for batch, arguments in _iterate_chunks(request, plan):
        losses[batch], alpha = request.run_kernel(arguments)
        alphas[batch, :, : alpha.shape[2]] = alpha
    return [losses, alphas]


def _run_backward(request: Request, plan: planner.ChunkPlan) -> list[Tensor]:
    x = request.arguments["log_probs"]
    result = x.new_empty(x.shape)
    for batch, arguments in _iterate_chunks(request, plan):
        (result[:, batch],) = request.run_kernel(arguments)
    return [result]


def _find_ctc_loss(request: Request) -> Run | None:
    # The targets are split too, so their size does not constrain the plan.
    inputs = tuple(operand for operand in request.call.inputs if any(operand.axes))
    plan = planner.plan_chunks(request.call._replace(inputs=inputs), request.limit)
    return plan and partial(_run_backward if request.is_backward else _run_forward, request, plan)


FINDERS: dict[str, Finder] = dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), _find_ctc_loss)
