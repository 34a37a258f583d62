"""Runs a session on chunks of its feeds, each writing to its slice of the outputs."""

from collections.abc import Mapping
from typing import NamedTuple

from bigsafe.planning.planner import Chunk, ChunkPlan

from ..execution.buffers import ADDRESSABLE_TYPES, Buffer, Buffers, RunOptions, Session
from ..execution.chunks import Binding, run_chunk
from ..execution.memory import BufferSlice, has_array_library, release_scratch
from ..split_rules.independence import SHARED, SplitAxis, compute_chunk_shape

BATCH_LABEL = "rows"


class SplitBuffer(NamedTuple):
    buffer: Buffer
    split_axis: SplitAxis

    def bind_chunk(self, chunk: Chunk, plan: ChunkPlan) -> Binding:
        shape, (axis, outer) = self.buffer.shape, self.split_axis
        if self.split_axis == SHARED:
            return Binding(BufferSlice.from_buffer(self.buffer), shape)
        rows, extent = chunk[BATCH_LABEL], plan.extents[BATCH_LABEL]
        factors = outer, extent, shape[axis] // (outer * extent)
        buffer = self.buffer.reshape((*shape[:axis], *factors, *shape[axis + 1 :]))
        slices = tuple(rows if a == axis + 1 else slice(0, n) for a, n in enumerate(buffer.shape))
        chunk_shape = compute_chunk_shape(shape, self.split_axis, rows.stop - rows.start, extent)
        return Binding(BufferSlice(buffer, slices), chunk_shape)

    def can_slice(self, plan: ChunkPlan) -> bool:
        """Without an array library for the device, slicing is limited to pointer offsets."""
        if self.buffer.dtype not in ADDRESSABLE_TYPES:
            return False
        if has_array_library(self.buffer.device) or self.split_axis == SHARED:
            return True
        views = (self.bind_chunk(chunk, plan).view for chunk in plan.iterate_chunks())
        return self.buffer.device.kind == "cuda" and all(map(BufferSlice.as_buffer, views))


SplitBuffers = Mapping[str, SplitBuffer]


def run_chunks(
    feeds: SplitBuffers,
    outputs: SplitBuffers,
    plan: ChunkPlan,
    session: Session,
    options: RunOptions,
) -> Buffers:
    outputs = {name: o._replace(buffer=o.buffer.ensure_allocated()) for name, o in outputs.items()}
    for chunk in plan.iterate_chunks():
        inputs = {name: feed.bind_chunk(chunk, plan) for name, feed in feeds.items()}
        results = {name: output.bind_chunk(chunk, plan) for name, output in outputs.items()}
        run_chunk(session, inputs, results, options, {})
    release_scratch()
    return {name: output.buffer for name, output in outputs.items()}
