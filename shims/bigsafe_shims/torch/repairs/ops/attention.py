"""Fused attention in chunks of batches, heads and queries, each on the call's own kernel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bigsafe.planning import planner, tiling
from bigsafe.planning.calls import Operand
from bigsafe.planning.planner import Chunk, ChunkPlan, Halo
from bigsafe.planning.tiling import Slices

from ...describe import describe_tensor, undo_expansion
from ...overloads import Arguments
from ...rules.attention import BACKWARD_OPS, EFFICIENT, FLASH, FORWARD_OPS
from ..dtypes import get_accumulation_dtype
from ..layouts import empty_like
from ..request import Finder, Request, Run
from . import attention_blocks
from .attention_blocks import Attention

# The memory-efficient kernel pads its log-sum-exp to whole blocks of queries.
_QUERY_BLOCK = 32
_MASK_ALIGNMENT = 16
_SAMPLE_LENGTH = 64


class _FusedAttention:
    def __init__(self, request: Request) -> None:
        self.request, arguments = request, request.arguments
        self.kernel = request.family.removesuffix("_backward")
        self.mask_name = "attn_mask" if "attn_mask" in arguments else "attn_bias"
        self.gradient_name = "grad_out_" if "grad_out_" in arguments else "grad_out"
        q, k, mask = arguments["query"], arguments["key"], arguments.get(self.mask_name)
        mask = None if mask is None else undo_expansion(mask[(None,) * (4 - mask.dim())])
        # Flash attention aligns its causal mask with the last query, the others with the first.
        diagonal = (k.shape[2] - q.shape[2]) * (self.kernel == FLASH)
        scale = q.shape[3] ** -0.5 if arguments["scale"] is None else arguments["scale"]
        causal_diagonal = diagonal if arguments["is_causal"] else None
        self.inputs = Attention(q, k, arguments["value"], mask, causal_diagonal, scale)

    def build_plan(self) -> ChunkPlan | None:
        """Label `h` counts the key heads. With a causal mask, the query axis is unsplit."""
        inputs = self.inputs
        q = "q" if inputs.diagonal is None else None
        tensors = {"query": inputs.q, "key": inputs.k, "value": inputs.v, "mask": inputs.mask}
        operands, halos = [], []
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            shape, has_queries = list(tensor.shape), name in ("query", "mask")
            if name == "query":  # This operand also represents the output.
                shape[3] = max(shape[3], inputs.v.shape[3])
            if name == "mask" and len(self.request.call.outputs) == 4:
                shape[:3] = inputs.q.shape[:3]  # Its gradient is not broadcast.
            labels = zip(("b", "h", q if has_queries else None, None), shape, strict=True)
            axes = tuple(label if n > 1 or name != "mask" else None for label, n in labels)
            if has_queries and axes[1]:
                shape[1] = inputs.k.shape[1]
                halos.append(Halo(name, "h", inputs.group_size, inputs.group_size))
            operands.append(Operand.create(name, tuple(shape), tensor.element_size(), axes=axes))
        call = self.request.call._replace(inputs=tuple(operands), outputs=())
        chunk_bytes = planner.CHUNK_BYTES // (2 if self.request.is_backward else 1)
        plan = planner.plan_chunks(call, self.request.limit, chunk_bytes, tuple(halos))
        return plan and plan._replace(summed_labels=frozenset(["q"] if q else []))

    def _get_slices(self, chunk: Chunk) -> tuple[Slices, Slices]:
        """Return the slices of `chunk` in the query tensor and in the key tensor."""
        batch, heads = chunk["b"], chunk["h"]
        queries = chunk.get("q", slice(0, self.inputs.q.shape[2]))
        return (batch, self.inputs.get_query_heads(heads), queries), (batch, heads)

    def _copy_if_oversized(self, view: Tensor, alignment: int = 1) -> Tensor:
        if planner.fits_in_place(describe_tensor("", view), self.request.limit, ()):
            return view
        if alignment == 1:
            return view.clone()
        width = view.shape[-1] + -view.shape[-1] % alignment
        return view.new_empty((*view.shape[:-1], width))[..., : view.shape[-1]].copy_(view)

    def _slice_arguments(self, rows: Slices, keys: Slices, length: int | None = None) -> Arguments:
        arguments = self.request.parameters
        for name in ("query", "out", self.gradient_name, "key", "value"):
            if name in arguments:
                slices = (*keys, slice(length)) if name in ("key", "value") else rows
                arguments[name] = self._copy_if_oversized(arguments[name][slices])
        shape = (*arguments["query"].shape[:3], arguments["key"].shape[2])
        if self.inputs.mask is not None:
            mask = tiling.slice_broadcast(self.inputs.mask, (*rows, slice(length)))
            arguments[self.mask_name] = self._copy_if_oversized(mask, _MASK_ALIGNMENT).expand(shape)
        if self.request.is_backward:
            logsumexp = arguments["logsumexp"][rows]
            padding = -shape[2] % _QUERY_BLOCK * (self.kernel == EFFICIENT)
            arguments["logsumexp"] = functional.pad(logsumexp, (0, padding), value=torch.inf)
        if "max_q" in arguments:
            arguments |= {"max_q": shape[2], "max_k": shape[3]}
        return arguments

    def prepare_results(self) -> list[Any]:
        q, k = self.inputs.q, self.inputs.k
        queries = slice(0, min(q.shape[2], _SAMPLE_LENGTH))
        rows, keys = self._get_slices({"b": slice(0, 2), "h": slice(0, 2), "q": queries})
        sample = self._slice_arguments(rows, keys, _SAMPLE_LENGTH)
        results = self.request.allocate_results(self.request.run_on_sample(sample))
        if not self.request.is_backward:
            if (prototype := results[1]) is not None:
                length = q.shape[2] + -q.shape[2] % _QUERY_BLOCK * (self.kernel == EFFICIENT)
                shape = (*q.shape[:2], length * bool(prototype.shape[2]), *prototype.shape[3:])
                results[1] = empty_like(prototype, shape).fill_(torch.inf)
            if len(results) > 5:
                results[4:6] = q.shape[2], k.shape[2]
        return results

    def run_forward(self, plan: ChunkPlan) -> list[object]:
        results = self.prepare_results()
        for chunk in plan.iterate_chunks():
            rows, keys = self._get_slices(chunk)
            output, logsumexp = self.request.run_kernel(self._slice_arguments(rows, keys))[:2]
            results[0][rows].copy_(output)
            if logsumexp is not None and logsumexp.numel():
                results[1][rows].copy_(logsumexp[:, :, : output.shape[2]])
        return results

    def run_backward(self, plan: ChunkPlan) -> list[object]:
        results = self.prepare_results()
        for group in plan.iterate_groups():
            sums: list[Tensor] = []
            for chunk in group:
                rows, keys = self._get_slices(chunk)
                dq, dk, dv, *dmask = self.request.run_kernel(self._slice_arguments(rows, keys))
                for result, gradient in zip(results[::3], (dq, *dmask), strict=True):
                    if gradient is not None:
                        result[rows].copy_(gradient)
                pairs = zip(sums, (dk, dv), strict=False)
                sums = [a.to(get_accumulation_dtype(b)).add_(b) for a, b in pairs] or [dk, dv]
            for result, total in zip(results[1:3], sums, strict=True):
                result[keys].copy_(total)
        return results

    def run_in_blocks(self) -> list[object]:
        results = self.prepare_results()
        arguments, limit = self.request.arguments, self.request.limit
        if self.request.is_backward:
            saved = [arguments[name] for name in (self.gradient_name, "out", "logsumexp")]
            attention_blocks.run_backward(self.inputs, saved, results, limit)
        else:
            attention_blocks.run_forward(self.inputs, results[0], results[1], limit)
        return results


def _find_attention(request: Request) -> Run | None:
    arguments = request.arguments
    # Backward regenerates the dropout mask from one seed for the unsplit call.
    if arguments["dropout_p"] or arguments.get("return_debug_mask"):
        return None
    if not all(operand.element_count for operand in request.call.outputs):
        return None
    fused = _FusedAttention(request)
    run = fused.run_backward if request.is_backward else fused.run_forward
    return partial(run, plan) if (plan := fused.build_plan()) else fused.run_in_blocks


FINDERS: dict[str, Finder] = dict.fromkeys(FORWARD_OPS + BACKWARD_OPS, _find_attention)
