"""The types of stage in an execution plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bigsafe.planning.calls import Shape
from bigsafe.planning.limits import BROADCAST_RANK
from bigsafe.planning.planner import Chunk
from bigsafe.planning.tiling import Slices

from ..execution import memory
from ..execution.buffers import HOST, Buffer, Destination, Device, RunOptions, Session
from ..execution.chunks import Binding, check_shape, run_checked, run_chunk
from ..execution.memory import BufferSlice, get_tile_shape
from ..execution.subgraph_builder import ShapeInput, SubgraphBuilder, SubgraphInput, TensorInput
from ..loaded_model import LoadedModel
from ..loading.graph import Tensor
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from .array_fallbacks import COPY_FALLBACKS, Fallback, FallbackOperands
from .region import Region, get_tile


@dataclass
class RunState:
    model: LoadedModel
    session: Session
    options: RunOptions
    sizes: ResolvedShapes
    limit: int
    device: Device  # of the tensors between stages
    destinations: Mapping[Tensor, Destination]  # of the model's outputs
    values: dict[Tensor, Buffer] = field(default_factory=dict)

    def get_shape(self, tensor: Tensor) -> Shape:
        shape = self.sizes.get_shape(tensor)
        assert shape is not None
        return shape

    def get_buffer(self, tensor: Tensor) -> Buffer:
        if tensor in self.values:
            return self.values[tensor]
        if tensor.proto:
            return Buffer.from_value(self.model.initializers.load_array(tensor.proto))
        folded_shape = np.array(self.sizes.get_value(tensor), np.int64)
        return Buffer.from_value(folded_shape.reshape(self.get_shape(tensor)))

    def get_destination(self, tensor: Tensor) -> Destination:
        # The runtime computes shapes on the host.
        return self.destinations.get(tensor) or (self.device if tensor.value is None else HOST)

    def allocate(self, tensor: Tensor, device: Device | None = None) -> Buffer:
        destination = self.get_destination(tensor)
        if isinstance(destination, Device):
            device = device or destination
        elif device is None or device == destination.device:
            self.values[tensor] = destination
            return destination
        spec = self.get_shape(tensor), tensor.dtype, device
        is_output = tensor in self.destinations
        buffer = Buffer(*spec).ensure_allocated() if is_output else memory.allocate_scratch(*spec)
        self.values[tensor] = buffer
        return buffer

    def get_session(self, subgraph: SubgraphBuilder) -> Session:
        cache, serialized = self.model.session_cache, subgraph.model
        return cache.get(serialized) or cache.build(self.session, serialized, serialized)


class Stage(ABC):
    action = "unchanged"

    def __init__(self, nodes: Sequence[InferredNode]) -> None:
        self.nodes = nodes

    def prepare(self, outputs: Sequence[Tensor], model: LoadedModel) -> None:
        self.outputs = outputs

    @abstractmethod
    def run(self, state: RunState) -> None: ...


class SubgraphStage(Stage):
    """Nodes that are within the limits, run as one session."""

    def _get_inputs(self, node: InferredNode) -> list[SubgraphInput | None]:
        return [TensorInput(tensor) if tensor else None for tensor in node.inputs]

    def prepare(self, outputs: Sequence[Tensor], model: LoadedModel) -> None:
        self.subgraph = SubgraphBuilder(
            self.nodes, outputs, self._get_inputs, model.graph, model.initializers
        )

    def run(self, state: RunState) -> None:
        subgraph, feeds = self.subgraph, {}
        for name, source in subgraph.inputs.items():
            buffer = memory.to_contiguous(state.get_buffer(source.tensor))
            rank = source.rank if isinstance(source, TensorInput) and source.rank else 0
            feeds[name] = buffer.reshape((1,) * (rank - len(buffer.shape)) + buffer.shape)
        outputs = {name: state.get_destination(tensor) for name, tensor in subgraph.outputs.items()}
        session = state.get_session(subgraph)
        results = run_checked(session, feeds, outputs, state.options, subgraph.tensor_names)
        for name, tensor in subgraph.outputs.items():
            check_shape(tensor.name, state.sizes.get_shape(tensor), results[name].shape)
            state.values[tensor] = results[name]


class BroadcastStage(SubgraphStage):
    """One broadcasting node, with leading axes of length 1 added to its lower-rank operand."""

    action = "rerouted"

    def _get_inputs(self, node: InferredNode) -> list[SubgraphInput | None]:
        assert BROADCAST_RANK in node.limits
        rank = max(len(tensor.shape or ()) for tensor in node.inputs if tensor)
        return [TensorInput(tensor, "aligned", rank) if tensor else None for tensor in node.inputs]


class ViewStage(Stage):
    """A reshape of a large tensor, which the runtime would copy."""

    def run(self, state: RunState) -> None:
        source = self.nodes[0].inputs[0]
        assert source is not None
        for tensor in self.outputs:
            state.values[tensor] = state.get_buffer(source).reshape(state.get_shape(tensor))


class FallbackStage(Stage):
    action = "rerouted"

    def __init__(self, node: InferredNode, fallback: Fallback, is_kernel: bool = False) -> None:
        self.nodes, self.fallback, self.is_kernel = [node], fallback, is_kernel

    def run(self, state: RunState) -> None:
        (node,) = self.nodes
        is_copy, device = node.node.op in COPY_FALLBACKS, state.device
        buffers = [tensor and state.get_buffer(tensor) for tensor in node.inputs]
        # A table on the host stays there, so that only the selected rows are transferred.
        if is_copy and not self.is_kernel and buffers[0] and buffers[0].device == HOST:
            device = HOST
        data_count = len(buffers) if node.node.op == "Concat" else 1
        inputs = []
        for index, buffer in enumerate(buffers):
            if buffer and buffer.device != device:
                buffer = memory.to_contiguous(buffer, device)
            inputs.append(buffer and memory.as_array(buffer, is_copy and index < data_count))
        outputs = [t and memory.as_array(state.allocate(t, device), is_copy) for t in node.outputs]
        with memory.use_device(device):
            xp, params = memory.get_namespace(device), state.sizes.resolve_params(node)
            self.fallback(FallbackOperands(xp, params, inputs, outputs, state.limit))


class _Tile(NamedTuple):
    """A `Binding` without its buffer."""

    slices: Slices
    shape: Shape
    interior: Slices | None = None

    def bind(self, buffer: Buffer) -> Binding:
        return Binding(BufferSlice(buffer, self.slices), self.shape, self.interior)


class _ChunkLayout(NamedTuple):
    shape_inputs: dict[str, Binding]
    inputs: dict[str, _Tile]
    outputs: dict[str, _Tile]


class ChunkedStage(SubgraphStage):
    action = "chunked"

    def __init__(self, region: Region) -> None:
        self.region, self.nodes = region, region.nodes

    def _get_inputs(self, node: InferredNode) -> list[SubgraphInput | None]:
        region, inputs = self.region, super()._get_inputs(node)
        for index, tensor in enumerate(node.inputs):
            if tensor and any(tiling := region.tilings[region.get_port(node, index)]):
                inputs[index] = TensorInput(tensor, tiling)
        if (shape_input := region.mappings[node].shape_input) is not None:
            assert node.outputs[0] is not None
            inputs[shape_input:] = [ShapeInput(node.outputs[0])]
        return inputs

    def prepare(self, outputs: Sequence[Tensor], model: LoadedModel) -> None:
        assert self.region.plan is not None
        super().prepare(outputs, model)
        # Precomputed, because the device is idle between two chunks.
        self._layouts = [self._compute_layout(chunk) for chunk in self.region.plan.iterate_chunks()]

    def _compute_layout(self, chunk: Chunk) -> _ChunkLayout:
        region, layout = self.region, _ChunkLayout({}, {}, {})

        def get_output_tile(tensor: Tensor, with_halo: bool = True) -> Slices:
            return get_tile(region.shapes[tensor], region.tilings[tensor], chunk, with_halo)

        for name, source in self.subgraph.inputs.items():
            if isinstance(source, ShapeInput):
                shape = get_tile_shape(get_output_tile(source.tensor))
                buffer = Buffer.from_value(np.array(shape, np.int64))
                layout.shape_inputs[name] = Binding(BufferSlice.from_buffer(buffer), buffer.shape)
            else:
                shape = region.sizes.get_shape(source.tensor) or ()
                tile = get_tile(shape, source.get_tiling(len(shape)), chunk)
                layout.inputs[name] = _Tile(tile, get_tile_shape(tile))
        for name, tensor in self.subgraph.outputs.items():
            padded, tile = get_output_tile(tensor), get_output_tile(tensor, with_halo=False)
            pairs = zip(tile, padded, strict=True)
            interior = tuple(slice(t.start - p.start, t.stop - p.start) for t, p in pairs)
            shape = get_tile_shape(padded)
            layout.outputs[name] = _Tile(tile, shape, None if padded == tile else interior)
        return layout

    def run(self, state: RunState) -> None:
        subgraph, buffers = self.subgraph, {}
        for name, source in subgraph.inputs.items():
            if isinstance(source, TensorInput):
                buffers[name] = state.get_buffer(source.tensor)
                if source.variant is None:  # Every chunk reads it, so it is transferred once.
                    device = state.device if source.tensor.value is None else None
                    buffers[name] = memory.to_contiguous(buffers[name], device)
        buffers |= {name: state.allocate(tensor) for name, tensor in subgraph.outputs.items()}
        session = state.get_session(subgraph)
        for layout in self._layouts:
            inputs = {name: tile.bind(buffers[name]) for name, tile in layout.inputs.items()}
            outputs = {name: tile.bind(buffers[name]) for name, tile in layout.outputs.items()}
            inputs |= layout.shape_inputs
            run_chunk(session, inputs, outputs, state.options, subgraph.tensor_names)
