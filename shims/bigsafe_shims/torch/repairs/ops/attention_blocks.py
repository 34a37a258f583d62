"""Attention over one very long sequence, in blocks of queries and keys, by online softmax."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bigsafe.planning import planner, tiling
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.planner import Chunk

from ..dtypes import upcast_to_opmath
from ..request import make_indices


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    diagonal: int | None  # If causal: query i attends to the keys up to i + diagonal.
    scale: float

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key head."""
        return self.q.shape[1] // self.k.shape[1]

    def get_query_heads(self, span: slice) -> slice:
        return slice(span.start * self.group_size, span.stop * self.group_size)

    def plan_groups(self, limit: int, summed_label: str) -> Iterator[list[Chunk]]:
        (b, h, keys, head_size), queries = self.k.shape, self.q.shape[2]
        width = max(head_size, self.v.shape[3])
        describe = partial(Operand.create, "", itemsize=4)
        operands = (
            describe((b, h, queries, keys, self.group_size), axes=("b", "h", "q", "k", None)),
            describe((b, h, queries, self.group_size * width), axes=("b", "h", "q", None)),
            describe((b, h, keys, width), axes=("b", "h", "k", None)),
        )
        limit = max(min(limit, tiling.TILE_ELEMENTS), self.group_size * width)
        plan = planner.plan_chunks(Call("", Target("", "", ""), operands, ()), limit)
        assert plan is not None
        return plan._replace(summed_labels=frozenset(summed_label)).iterate_groups()

    def slice_queries(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        """Return a view with the axes batch, key head, query head in its group, and query."""
        view = tensor[chunk["b"], self.get_query_heads(chunk["h"]), chunk["q"]]
        return torch.unflatten(view, 1, (-1, self.group_size))

    def slice_keys(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        return tensor[chunk["b"], chunk["h"], None, chunk["k"]]

    def skip_masked(self, group: list[Chunk]) -> Iterator[Chunk]:
        """Drop the chunks that the causal mask excludes entirely."""
        diagonal = self.diagonal
        return (c for c in group if diagonal is None or c["k"].start < c["q"].stop + diagonal)

    def load_keys(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        return _copy_upcast(self.slice_keys(tensor, chunk))

    def load_queries(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        return _copy_upcast(self.slice_queries(tensor, chunk))

    def compute_scores(self, chunk: Chunk) -> Tensor:
        scores = self.load_queries(self.q, chunk) @ self.load_keys(self.k, chunk).mT
        scores *= self.scale
        if self.mask is not None:
            tile = chunk["b"], self.get_query_heads(chunk["h"]), chunk["q"], chunk["k"]
            scores.flatten(1, 2).add_(tiling.slice_broadcast(self.mask, tile))
        if self.diagonal is not None:
            i, j = (make_indices(chunk[label], scores) for label in "qk")
            scores.masked_fill_(j > i[:, None] + self.diagonal, -torch.inf)
        return scores


def _copy_upcast(view: Tensor) -> Tensor:
    return upcast_to_opmath(view.clone(memory_format=torch.contiguous_format))


def _zero_negative_infinity(logsumexp: Tensor) -> Tensor:
    """A query whose keys are all masked then gives zeros."""
    return logsumexp.masked_fill(logsumexp == -torch.inf, 0)


def _view_as_column(logsumexp: Tensor) -> Tensor:
    return logsumexp if logsumexp.dim() == 4 else logsumexp[..., None]


def run_forward(inputs: Attention, output: Tensor, logsumexp: Tensor | None, limit: int) -> None:
    for group in inputs.plan_groups(limit, summed_label="k"):
        target = inputs.slice_queries(output, group[0])
        numerator = upcast_to_opmath(target.new_zeros(target.shape))
        denominator = torch.zeros_like(numerator[..., :1])
        maximum = denominator - torch.inf
        for chunk in inputs.skip_masked(group):
            scores = inputs.compute_scores(chunk)
            previous, maximum = maximum, maximum.maximum(scores.amax(-1, keepdim=True))
            shift = _zero_negative_infinity(maximum)
            probs, rescale = scores.sub_(shift).exp_(), (previous - shift).exp_()
            denominator = denominator * rescale + probs.sum(-1, keepdim=True)
            numerator = numerator * rescale + probs @ inputs.load_keys(inputs.v, chunk)
        target.copy_(numerator / denominator.masked_fill(denominator == 0, 1))
        if logsumexp is not None and logsumexp.numel():
            row_logsumexp = _zero_negative_infinity(maximum + denominator.log())
            inputs.slice_queries(_view_as_column(logsumexp), group[0]).copy_(row_logsumexp)


def run_backward(inputs: Attention, saved: list[Tensor], results: list[Any], limit: int) -> None:
    dy, y, logsumexp = saved
    (dq, dk, dv), dmask = results[:3], results[3] if len(results) > 3 else None

    def compute_block(chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attention probabilities, the gradient of the scores, and the `dy` block."""
        shift = _zero_negative_infinity(inputs.slice_queries(_view_as_column(logsumexp), chunk))
        probs = inputs.compute_scores(chunk).sub_(shift).exp_()
        dy_block = inputs.load_queries(dy, chunk)
        mean = (dy_block * inputs.slice_queries(y, chunk)).sum(-1, keepdim=True)
        dprobs = dy_block @ inputs.load_keys(inputs.v, chunk).mT
        return probs, dprobs.sub_(mean).mul_(probs), dy_block

    # Two passes, so that each sum is complete before the next one starts.
    if dmask is not None:
        dmask.zero_()
    for group in inputs.plan_groups(limit, summed_label="k"):
        dq_sum = upcast_to_opmath(torch.zeros_like(inputs.slice_queries(dq, group[0])))
        for chunk in inputs.skip_masked(group):
            dscores = compute_block(chunk)[1]
            dq_sum += dscores @ inputs.load_keys(inputs.k, chunk)
            if dmask is not None:
                inputs.slice_queries(dmask, chunk)[..., chunk["k"]].copy_(dscores)
        inputs.slice_queries(dq, group[0]).copy_(dq_sum.mul_(inputs.scale))
    for group in inputs.plan_groups(limit, summed_label="q"):
        dk_view, dv_view = (inputs.slice_keys(t, group[0]) for t in (dk, dv))
        dk_sum, dv_sum = (upcast_to_opmath(torch.zeros_like(t)) for t in (dk_view, dv_view))
        for chunk in inputs.skip_masked(group):
            probs, dscores, dy_block = compute_block(chunk)
            dk_sum += (dscores.mT @ inputs.load_queries(inputs.q, chunk)).sum(2, keepdim=True)
            dv_sum += (probs.mT @ dy_block).sum(2, keepdim=True)
        dk_view.copy_(dk_sum.mul_(inputs.scale))
        dv_view.copy_(dv_sum)
