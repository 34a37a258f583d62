"""A subgraph that runs in chunks, so that its large intermediates are never materialized."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from math import ceil, lcm, prod
from typing import Any, NamedTuple

from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Shape, Target
from bigsafe.planning.limits import FLOAT32_EXACT, FLOAT32_GRID, compute_float32_grid
from bigsafe.planning.planner import Chunk, ChunkPlan, Halo
from bigsafe.planning.tiling import Slices

from ..execution.memory import get_tile_shape
from ..loading.graph import Tensor
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from ..split_rules.axes import AxisMapping

# The runtime holds about this many of a region's tensors of one shape at a time.
_LIVE_TENSORS_PER_SHAPE = 2
# The chunks of a multi-node region replace larger intermediates, and fewer chunks are faster.
_MULTI_NODE_CHUNK_BYTES = 2**32
# A tensor produced in the region, or one use of an outer tensor. Two uses may be tiled differently.
Port = Tensor | tuple[InferredNode, int]
Axis = tuple[Port, int]


class AxisTiling(NamedTuple):
    """The axes with one `label` are split together, at multiples of their `unit_size`."""

    label: str
    unit_size: int  # in elements
    unit_count: int
    halo: int  # in units, on each side

    def get_slice(self, span: slice, length: int, with_halo: bool = True) -> slice:
        """Dropping complete units from both ends suits any sliding window, however it pads."""
        halo = self.halo if with_halo else 0
        head, tail = max(span.start - halo, 0), max(self.unit_count - span.stop - halo, 0)
        return slice(head * self.unit_size, length - tail * self.unit_size)


Tiling = tuple[AxisTiling | None, ...]


def get_tile(shape: Shape, tiling: Tiling, chunk: Chunk, with_halo: bool = True) -> Slices:
    pairs = zip(shape, tiling, strict=True)
    return tuple(t.get_slice(chunk[t.label], n, with_halo) if t else slice(0, n) for n, t in pairs)


class Region:
    def __init__(
        self, mappings: dict[InferredNode, AxisMapping], sizes: ResolvedShapes, limit: int
    ) -> None:
        self.mappings, self.nodes, self.sizes = mappings, list(mappings), sizes
        self._produced = {tensor for node in mappings for tensor in node.outputs if tensor}
        self.shapes: dict[Port, Shape] = {
            self.get_port(node, index): sizes.get_shape(tensor) or ()
            for node in mappings
            for index, tensor in enumerate(node.tensors)
            if tensor
        }
        axis_tilings = dict(self._tile_axes())
        self.tilings: dict[Port, Tiling] = {
            port: tuple(axis_tilings.get((port, axis)) for axis in range(len(shape)))
            for port, shape in self.shapes.items()
        }
        self.plan = self._plan_chunks(limit)
        if self.plan and self._has_undersized_grid(self.plan):
            self.plan = self._plan_chunks(min(limit, FLOAT32_EXACT))

    def get_port(self, node: InferredNode, index: int) -> Port:
        tensor = node.tensors[index]
        return tensor if tensor and tensor in self._produced else (node, index)

    def _tile_axes(self) -> Iterator[tuple[Axis, AxisTiling]]:
        """The axes of a connected component are split together, or not at all."""
        # An edge joins a node's label to an axis, weighted by its elements per input element.
        edges: dict[Any, list[tuple[Any, Fraction]]] = defaultdict(list)
        unsplit: set[object] = set()
        for node, (labels, windows, _) in self.mappings.items():
            for index, tensor in enumerate(node.tensors):
                for axis, label in enumerate(labels[index] if tensor else ()):
                    vertex = self.get_port(node, index), axis
                    if label is None:
                        unsplit.add(vertex)
                        continue
                    is_strided = index >= len(node.inputs) and label in windows
                    ratio = 1 / windows[label].stride if is_strided else Fraction(1)
                    edges[node, label].append((vertex, ratio))
                    edges[vertex].append(((node, label), 1 / ratio))
        visited: set[object] = set()
        for index, root in enumerate(list(edges)):
            if root in visited:
                continue
            scales, queue, is_consistent = {root: Fraction(1)}, [root], True
            for vertex in queue:
                for neighbor, ratio in edges[vertex]:
                    if neighbor not in scales:
                        queue.append(neighbor)
                    scale = scales[vertex] * ratio
                    is_consistent &= scales.setdefault(neighbor, scale) == scale
            visited |= scales.keys()
            if is_consistent and unsplit.isdisjoint(scales):
                yield from self._tile_component(str(index), scales).items()

    def _tile_component(self, label: str, scales: dict[Any, Fraction]) -> dict[Axis, AxisTiling]:
        denominator = lcm(*(scale.denominator for scale in scales.values()))
        units = {vertex: int(scale * denominator) for vertex, scale in scales.items()}
        labels = [vertex for vertex in units if isinstance(vertex[1], str)]
        if len({node for node, _ in labels}) < len(labels):
            return {}  # Two axes of one node would get the same slice, as in x times its transpose.
        axes = [vertex for vertex in units if not isinstance(vertex[1], str)]
        count = min(self.shapes[port][axis] // units[port, axis] for port, axis in axes)
        windows = (
            (self.mappings[node].windows.get(name), units[node, name]) for node, name in labels
        )
        halo = ceil(sum(Fraction(window.halo, unit) for window, unit in windows if window))
        return {a: AxisTiling(label, units[a], count, halo) for a in axes} if count > 1 else {}

    def _plan_chunks(self, limit: int) -> ChunkPlan | None:
        operands, halos, counts = [], [], Counter[object]()
        for index, (port, shape) in enumerate(self.shapes.items()):
            name, tiling = str(index), self.tilings[port]
            tensor = port if isinstance(port, Tensor) else port[0].tensors[port[1]]
            assert tensor is not None
            counts[shape, tiling] += 1
            if counts[shape, tiling] > _LIVE_TENSORS_PER_SHAPE:
                continue
            pairs = list(zip(shape, tiling, strict=True))
            unit_counts = tuple(t.unit_count if t else n for n, t in pairs)
            labels = tuple(t and t.label for t in tiling)
            operands.append(Operand.create(name, unit_counts, tensor.itemsize, axes=labels))
            for length, t in pairs:
                if t and (t.unit_count != length or t.halo):
                    extent = length - (t.unit_count - 1 - 2 * t.halo) * t.unit_size
                    halos.append(Halo(name, t.label, t.unit_size, extent, length))
        call = Call("", Target("", "", ""), tuple(operands), ())
        budget = _MULTI_NODE_CHUNK_BYTES if len(self.nodes) > 1 else planner.IN_PLACE_CHUNK_BYTES
        return planner.plan_chunks(call, limit, budget, tuple(halos))

    def _has_undersized_grid(self, plan: ChunkPlan) -> bool:
        for node in (node for node in self.nodes if FLOAT32_GRID in node.limits):
            for tensor in filter(None, node.outputs):
                pairs = zip(self.shapes[tensor], self.tilings[tensor], strict=True)
                sizes = map(prod, product(*(_get_tile_lengths(n, t, plan) for n, t in pairs)))
                if any(compute_float32_grid(size) < size for size in sizes):
                    return True
        return False

    def estimate_cost(self) -> int:
        """Return the element count of all chunks, including halos and repeated reads."""
        assert self.plan is not None
        extents, sizes = self.plan.extents, self.plan.sizes
        chunk_count = prod(-(-extents[label] // size) for label, size in sizes.items())
        middle = {a: slice(start := min(n, extents[a] - n), start + n) for a, n in sizes.items()}
        tiles = (get_tile(shape, self.tilings[port], middle) for port, shape in self.shapes.items())
        return chunk_count * sum(prod(get_tile_shape(tile)) for tile in tiles)


def _get_tile_lengths(length: int, tiling: AxisTiling | None, plan: ChunkPlan) -> set[int]:
    if tiling is None:
        return {length}
    spans = (tiling.get_slice(span, length) for span in plan.list_slices(tiling.label))
    return {span.stop - span.start for span in spans}
