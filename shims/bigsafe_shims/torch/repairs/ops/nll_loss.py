"""Negative log-likelihood, which needs only the one score that each target selects."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bigsafe.planning import tiling

from ...rules.losses import REDUCTION_MEAN
from ..dtypes import get_accumulation_dtype, upcast_to_opmath
from ..request import Request, build_finder
from .indexing import is_in_range

_TargetTile = tuple[tiling.Slices, Tensor, Tensor, Tensor, Tensor]


def _iterate_targets(request: Request, scores: Tensor) -> Iterator[_TargetTile]:
    """Yield each tile with its `scores` (classes last), classes, weights and not-ignored mask."""
    target, weight = request.arguments["target"], request.arguments["weight"]
    scores, target = (scores[None], target.view(1)) if scores.dim() == 1 else (scores, target)
    for tile in tiling.iterate_tiles(target.shape, request.limit):
        mask = target[tile] != request.arguments["ignore_index"]
        classes = target[tile].long() * mask
        weights = mask.to(scores.dtype) if weight is None else weight[classes].where(mask, 0)
        rows = scores.movedim(1, -1)[tile]
        yield tile, rows, classes[..., None], upcast_to_opmath(weights), mask


def _run_forward(request: Request) -> list[Tensor]:
    loss, total_weight = results = request.prepare_results()
    sums = loss.new_zeros(2, dtype=get_accumulation_dtype(loss))
    for tile, rows, classes, weights, mask in _iterate_targets(request, request.arguments["self"]):
        terms = (rows.gather(-1, classes)[..., 0] * -weights).where(mask, 0)
        if loss.dim():
            loss[tile].copy_(terms)
        else:
            sums += torch.stack([terms.sum(), weights.sum()])
    total_weight.copy_(sums[1])
    if not loss.dim():
        is_mean = request.arguments["reduction"] == REDUCTION_MEAN
        loss.copy_(sums[0] / sums[1] if is_mean else sums[0])
    return results


def _run_backward(request: Request) -> list[Tensor]:
    (result,), dy = request.prepare_results(), request.arguments["grad_output"]
    is_mean = request.arguments["reduction"] == REDUCTION_MEAN
    divisor = request.arguments["total_weight"] if is_mean else 1
    for tile, rows, classes, weights, mask in _iterate_targets(request, result.zero_()):
        terms = upcast_to_opmath(tiling.slice_broadcast(dy, tile)) / divisor * -weights
        terms = terms.where(mask, 0)
        rows.scatter_(-1, classes, terms[..., None].to(rows.dtype))
    return [result]


def _run_nll_loss(request: Request) -> list[Tensor]:
    arguments = request.arguments
    target, scores = arguments["target"], arguments["self"]
    for tile in tiling.iterate_tiles(target.shape, request.limit) if scores.is_cpu else ():
        classes = target[tile] * (target[tile] != arguments["ignore_index"])
        if not is_in_range(classes, 0, scores.shape[scores.dim() > 1]):  # torch raises the error.
            return request.run_kernel(arguments)
    return (_run_backward if request.is_backward else _run_forward)(request)


_FAMILIES = "nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"
FINDERS = dict.fromkeys(_FAMILIES, build_finder(_run_nll_loss))
