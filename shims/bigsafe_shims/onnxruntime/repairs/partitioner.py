"""Partitions a graph into stages around its oversized nodes, and runs them in order."""

from collections.abc import Mapping, Sequence

from bigsafe.planning.limits import BROADCAST_RANK

from ..execution import memory
from ..execution.buffers import (
    ADDRESSABLE_TYPES,
    HOST,
    Buffer,
    Buffers,
    Destination,
    Destinations,
    Device,
    RunOptions,
    Session,
)
from ..loaded_model import LoadedModel
from ..loading.graph import Tensor
from ..shape_inference.constant_propagation import RESHAPE_OPS
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from ..split_rules.allow_lists import RepairKind, is_allowed
from ..split_rules.axes import AxisMapping, map_axes
from ..split_rules.independence import is_random
from .array_fallbacks import COPY_FALLBACKS, find_fallback
from .cuda_kernels import find_kernel
from .region import Region
from .stages import (
    BroadcastStage,
    ChunkedStage,
    FallbackStage,
    RunState,
    Stage,
    SubgraphStage,
    ViewStage,
)

# A node joins a region unless halos and repeated reads raise their total cost beyond this factor.
_MAX_COST_RATIO = 1.5
_MAX_REGION_NODES = 64


class ExecutionPlan:
    """The stages for runs with one set of shapes."""

    def __init__(
        self,
        model: LoadedModel,
        sizes: ResolvedShapes,
        limit: int,
        stages: list[Stage],
        output_names: Sequence[str],
    ) -> None:
        self.model, self.sizes, self.limit, self.stages = model, sizes, limit, stages
        self.outputs = {name: sizes.symbolic.tensors_by_name[name] for name in output_names}
        # Backward liveness analysis.
        live = set(self.outputs.values())
        self._live_after: dict[Stage, set[Tensor]] = {}
        self._stage_outputs: dict[Stage, list[Tensor]] = {}
        for stage in reversed(stages):
            produced = [tensor for node in stage.nodes for tensor in node.outputs if tensor]
            consumed = {t for node in stage.nodes for t in _list_reads(node, sizes, limit)}
            self._live_after[stage] = live
            self._stage_outputs[stage] = [tensor for tensor in produced if tensor in live]
            live = (live | consumed) - set(produced)
        self._inputs, self._is_prepared = live, False

    @property
    def is_single_launch(self) -> bool:
        return [isinstance(s, FallbackStage) and s.is_kernel for s in self.stages] == [True]

    def is_bindable(self) -> bool:
        """Strings and sequences cannot be bound between sessions."""
        feeds = set(self.sizes.symbolic.feeds.values())
        outputs = (tensor for tensors in self._stage_outputs.values() for tensor in tensors)
        return all(tensor.dtype in ADDRESSABLE_TYPES for tensor in outputs) and all(
            t.proto or (t.dtype in ADDRESSABLE_TYPES and (t in feeds or t.value is not None))
            for t in self._inputs
        )

    def run(
        self, session: Session, feeds: Buffers, outputs: Destinations, options: RunOptions
    ) -> Buffers:
        if not self._is_prepared:
            for stage in self.stages:
                stage.prepare(self._stage_outputs[stage], self.model)
            self._is_prepared = True
        destinations = {self.outputs[name]: output for name, output in outputs.items()}
        device = get_working_device(session)
        state = RunState(self.model, session, options, self.sizes, self.limit, device, destinations)
        state.values = {t: feeds[n] for n, t in self.sizes.symbolic.feeds.items() if n in feeds}
        for stage in self.stages:
            stage.run(state)
            state.values = {t: v for t, v in state.values.items() if t in self._live_after[stage]}
            memory.release_scratch()
        results: dict[str, Buffer] = {}
        for name, output in outputs.items():
            in_use = [*feeds.values(), *results.values()]
            results[name] = _store_output(state.get_buffer(self.outputs[name]), output, in_use)
        del state
        memory.release_scratch()
        return results


def _store_output(value: Buffer, output: Destination, in_use: list[Buffer]) -> Buffer:
    is_unshared_ort_value = hasattr(value.owner, "device_name") and value not in in_use
    if value is output or (is_unshared_ort_value and value.device == output):
        return value
    if isinstance(output, Device):
        output = Buffer(value.shape, value.dtype, output).ensure_allocated()
    memory.copy_buffer(output, value)
    return output


def get_working_device(session: Session) -> Device:
    options = session.get_provider_options().get("CUDAExecutionProvider")
    device = HOST if options is None else Device("cuda", int(options.get("device_id", 0)))
    return device if memory.has_array_library(device) else HOST


def _is_view(node: InferredNode, sizes: ResolvedShapes, limit: int) -> bool:
    is_reshape = node.node.op in RESHAPE_OPS and is_allowed(RepairKind.AXIS_MAPPING, node.node)
    return is_reshape and sizes.count_elements(node.outputs[0]) > limit


def _list_reads(node: InferredNode, sizes: ResolvedShapes, limit: int) -> list[Tensor]:
    inputs = node.inputs[:1] if _is_view(node, sizes, limit) else node.inputs
    return [*filter(None, inputs), *node.captured_tensors]


def _prune_nodes(sizes: ResolvedShapes, outputs: Sequence[str], limit: int) -> list[InferredNode]:
    """Return the nodes that `outputs` depend on. Shape and Size nodes are folded if known."""
    live, nodes = {sizes.symbolic.tensors_by_name[name] for name in outputs}, []
    for node in reversed(sizes.nodes):
        if node.is_nested or live.isdisjoint(node.outputs):
            continue
        shape_output = node.outputs[0] if node.node.op in ("Shape", "Size") else None
        if shape_output is None or sizes.get_value(shape_output) is None:
            nodes.append(node)
            live.update(_list_reads(node, sizes, limit))
    return nodes[::-1]


def build_plan(
    model: LoadedModel,
    sizes: ResolvedShapes,
    oversized: set[InferredNode],
    limit: int,
    output_names: Sequence[str],
    use_kernels: bool,
) -> ExecutionPlan | None:
    """`use_kernels` requires a compiler, and that all large buffers are on the CUDA device."""
    if any(node.is_nested for node in oversized):
        return None
    partitioner = _GraphPartitioner(sizes, limit)
    for node in _prune_nodes(sizes, output_names, limit):
        if not partitioner.add_node(node, node in oversized):
            return None
    stages = [_prefer_kernel(s, sizes) if use_kernels else s for s in partitioner.finish()]
    plan = ExecutionPlan(model, sizes, limit, stages, output_names)
    return plan if plan.is_bindable() else None


def _prefer_kernel(stage: Stage, sizes: ResolvedShapes) -> Stage:
    """A multi-node region is not replaced, because it never materializes its intermediates."""
    is_one_node = isinstance(stage, ChunkedStage | FallbackStage) and len(stage.nodes) == 1
    kernel = find_kernel(stage.nodes[0], sizes) if is_one_node else None
    return FallbackStage(stage.nodes[0], kernel, is_kernel=True) if kernel else stage


class _GraphPartitioner:
    """Holds the `current` stage, and the small nodes to run `before` and `after` it."""

    def __init__(self, sizes: ResolvedShapes, limit: int) -> None:
        self.sizes, self.limit = sizes, limit
        self.stages: list[Stage] = []
        self.before: list[InferredNode] = []
        self.current: Stage | None = None
        self.after: list[InferredNode] = []
        self.produced: set[Tensor | None] = set()  # by `current`
        self.deferred: set[Tensor | None] = set()  # produced by `after`

    def add_node(self, node: InferredNode, is_oversized: bool) -> bool:
        """Return False if `node` is oversized and has no repair."""
        reads, count = _list_reads(node, self.sizes, self.limit), self.sizes.count_elements
        has_large_input = any(count(t) > self.limit for t in reads if t in self.produced)
        if has_large_input and self.deferred.isdisjoint(reads) and self._try_extend_region(node):
            return True
        if is_oversized or _is_view(node, self.sizes, self.limit):
            stage = self._create_stage(node) if is_oversized else ViewStage([node])
            self._flush()
            self.current, self.produced = stage, set(node.outputs)
            return stage is not None
        if self.produced.isdisjoint(reads) and self.deferred.isdisjoint(reads):
            self.before.append(node)
        else:
            self.after.append(node)
            self.deferred.update(node.outputs)
        return True

    def _build_region(
        self, node: InferredNode, others: Mapping[InferredNode, AxisMapping]
    ) -> Region | None:
        # A chunk plan cannot bound a node's internal temporaries.
        mapping = None if node.intermediate_shapes else map_axes(node, self.sizes)
        region = mapping and Region({**others, node: mapping}, self.sizes, self.limit)
        return region if region and region.plan else None

    def _try_extend_region(self, node: InferredNode) -> bool:
        if not isinstance(self.current, ChunkedStage):
            return False
        region = self.current.region
        # A tensor that several chunks compute must have the same values in each.
        if len(region.nodes) >= _MAX_REGION_NODES or any(map(is_random, (*region.nodes, node))):
            return False
        merged, single = self._build_region(node, region.mappings), self._build_region(node, {})
        if not (merged and single):
            return False
        separate_cost = region.estimate_cost() + single.estimate_cost()
        if merged.estimate_cost() > _MAX_COST_RATIO * separate_cost:
            return False
        self.current = ChunkedStage(merged)
        self.produced.update(node.outputs)
        return True

    def _create_stage(self, node: InferredNode) -> Stage | None:
        count = self.sizes.count_elements
        if BROADCAST_RANK in node.limits and max(map(count, node.tensors)) <= self.limit:
            return BroadcastStage([node])
        has_shapes = all(self.sizes.get_shape(t) is not None for t in node.tensors if t)
        # The kernels' results for an empty input, such as a mean of 0, follow no formula.
        is_empty = node.node.op not in COPY_FALLBACKS and not all(map(count, node.inputs[:1]))
        fallback = find_fallback(node) if has_shapes and not is_empty else None
        # Splitting a table along its columns would copy all of it.
        is_lookup = node.node.op == "Gather" and count(node.inputs[0]) > count(node.outputs[0])
        if not (fallback and is_lookup) and (region := self._build_region(node, {})):
            return ChunkedStage(region)
        return FallbackStage(node, fallback) if fallback else None

    def _flush(self) -> None:
        if self.before:
            self.stages.append(SubgraphStage(self.before))
        if self.current:
            self.stages.append(self.current)
        self.before, self.current, self.after = self.after, None, []
        self.produced, self.deferred = set(), set()

    def finish(self) -> list[Stage]:
        self._flush()
        self._flush()
        return self.stages
