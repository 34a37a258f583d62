"""Splits a binary node into nodes on views of its tensors. Nothing is copied or allocated."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from math import prod
from types import ModuleType

from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand
from bigsafe.planning.planner import ChunkPlan

from .bindings import Graph, Tensor
from .describe import BINARY_OPS, get_sources

# By node index. Splitting is deferred, because a scheduler allocates tensors only at launch.
Splitters = dict[int, Callable[[], list[Tensor]]]
# The backends on which `data` alone determines a tensor's address.
_FLAT_MEMORY_DEVICES = ("cpu", "cuda", "rocm", "musa")
_MAX_CHUNK_COUNT = 2**16


def plan_chunks(ggml: ModuleType, node: Tensor, call: Call, limit: int) -> ChunkPlan | None:
    """Return a plan whose chunks of every tensor are within `limit` without a copy."""
    quantised = any(ggml.ggml_is_quantized(tensor.type) for tensor in (node, *get_sources(node)))
    if call.op not in BINARY_OPS or call.target.device not in _FLAT_MEMORY_DEVICES or quantised:
        return None
    result = call.outputs[0]
    # A plan for the result alone splits the outermost axis first. The kernel requires that: it
    # assumes that the result is contiguous whenever the sources are.
    result_only = call._replace(inputs=(), outputs=(result,))
    elements = limit
    while elements and (
        plan := planner.plan_chunks(result_only, elements, planner.UNLIMITED_BYTES)
    ):
        if prod(-(-n // plan.sizes[axis]) for axis, n in plan.extents.items()) > _MAX_CHUNK_COUNT:
            break
        chunk = result.resize_axes(plan.sizes)
        views = (_clip_to(operand, chunk) for operand in (*call.inputs, result))
        if all(planner.fits_in_place(view, limit, ()) for view in views):
            return plan
        elements = chunk.element_count // 2
    return None


def split_node(node: Tensor, call: Call, plan: ChunkPlan) -> list[Tensor]:
    """Return one node for each chunk of `node`, whose tensors must be allocated."""
    tile = get_sources(node)[-1]
    nodes = []
    for chunk in plan.iterate_chunks():
        spans = [*call.outputs[0].get_slices(chunk)[::-1], *[slice(0, 1)] * 3]
        for slices in product(*map(_split_at_tile_edges, spans, tile.ne)):
            view = _create_view(node, slices)
            for index, source in enumerate(get_sources(node)):
                view.src[index] = ctypes.pointer(_create_view(source, slices))
            nodes.append(view)
    return nodes


def copy_graph(graph: Graph, nodes: Sequence[Tensor]) -> Graph:
    """Return a copy of `graph` with `nodes`, which ctypes keeps alive as long as the copy."""
    copy = type(graph).from_buffer_copy(graph)
    copy.nodes = (type(graph.nodes[0]) * len(nodes))(*map(ctypes.pointer, nodes))
    copy.size = copy.n_nodes = len(nodes)
    copy.uid = 0  # Otherwise a backend could replay what it captured for the original.
    return copy


def split_graph(graph: Graph, splitters: Splitters) -> Graph:
    """Return a copy of `graph` in which the node at each index of `splitters` is split."""
    nodes = []
    for index in range(graph.n_nodes):
        nodes += splitters[index]() if index in splitters else [graph.nodes[index].contents]
    return copy_graph(graph, nodes)


def _clip_to(operand: Operand, chunk: Operand) -> Operand:
    """Return the largest part of `operand` that `chunk` of the result reads."""
    return operand._replace(shape=tuple(map(min, operand.shape[::-1], chunk.shape[::-1]))[::-1])


def _split_at_tile_edges(span: slice, tile: int) -> Iterator[slice]:
    """A view either repeats complete tiles or is within one, so `span` has up to three parts."""
    edges = (span.start + -span.start % tile, span.stop - span.stop % tile)
    points = {span.start, span.stop, *(edge for edge in edges if span.start < edge < span.stop)}
    return (slice(*pair) for pair in pairwise(sorted(points)))


def _create_view(tensor: Tensor, slices: Sequence[slice]) -> Tensor:
    view = type(tensor).from_buffer_copy(tensor)
    offset = 0
    for axis, span in enumerate(slices):
        offset += span.start % tensor.ne[axis] * tensor.nb[axis]
        view.ne[axis] = min(span.stop - span.start, tensor.ne[axis])
        if axis and view.ne[axis] == 1:  # The stride is unused, but the kernel checks its range.
            view.nb[axis] = view.nb[axis - 1] * view.ne[axis - 1]
    view.data += offset
    view.view_offs += offset
    if not view.view_src:
        view.view_src = ctypes.pointer(tensor)
    return view
