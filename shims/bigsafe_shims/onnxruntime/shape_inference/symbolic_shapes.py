"""Infers every tensor's shape as a formula of the feeds, once per model."""

import sys
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from math import inf, prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from bigsafe.planning.limits import (
    BROADCAST_RANK,
    FLOAT32_EXACT,
    FLOAT32_GRID,
    compute_float32_grid,
    underflows_rank,
)
from bigsafe.planning.split_rules import Params

from ..loading.graph import (
    MAX_VALUE_ELEMENTS,
    VALUE_TYPES,
    Graph,
    Node,
    Tensor,
    collect_input_names,
    list_subgraphs,
    read_node,
)
from ..split_rules.rules import get_kernel_limits, get_rule
from . import adapter, fused, kernel_shapes, overrides
from .adapter import Inputs, OutputType, OutputTypes
from .constant_propagation import UNKNOWN, fold_constants, get_scalar
from .decompositions import decompose_node
from .symbolic_dims import Dim, Dims, Feeds, SymbolicDims, is_formula, is_nonnegative
from .upper_bounds import infer_bounded_shapes

ShapePattern = tuple[int | None, ...]  # a feed's shape, with None for each free axis
FeedPatterns = tuple[tuple[str, ShapePattern], ...]
_CONSTANT_TYPES = {
    "value_int": TensorProto.INT64,
    "value_float": TensorProto.FLOAT,
    "value_string": TensorProto.STRING,
}
_IDENTITY = read_node(helper.make_node("Identity", ["x"], ["y"]), {"": 13}, None)
Condition = tuple[Dim, bool]  # the condition of an If, and the value that selects the branch


@dataclass(eq=False)
class InferredNode:
    node: Node
    inputs: Inputs
    outputs: Inputs
    params: Params  # attributes, and the inputs whose values are known, by name
    limits: tuple[str, ...] = ()  # those of its kernel, beyond the default ones
    intermediate_shapes: Sequence[Dims] = ()  # of a fused op
    conditions: tuple[Condition, ...] = ()
    is_nested: bool = False  # inside a loop, or a branch with a data-dependent condition
    captured_tensors: Sequence[Tensor] = ()  # the outer-scope tensors that its subgraphs read

    @property
    def tensors(self) -> list[Tensor | None]:
        return [*self.inputs, *self.outputs]


class _Scope(NamedTuple):
    tensors: MutableMapping[str, Tensor]
    conditions: tuple[Condition, ...] = ()
    is_nested: bool = False


class SymbolicShapes:
    """The shapes in `graph`, for feeds that match `patterns`.

    If `lowered`, fused ops are decomposed. If `reads_back_shapes`, each tensor with a
    data-dependent shape counts as an additional feed, of which only the shape is used.
    """

    def __init__(
        self,
        graph: Graph,
        patterns: FeedPatterns,
        device: str,
        lowered: bool = False,
        reads_back_shapes: bool = False,
        true_tests: tuple[int, ...] = (),
    ) -> None:
        # Shapes that branch on a dynamic length are inferred for one outcome: see `_test_length`.
        self._length_tests: dict[tuple[Dim, int], int] = {}
        self._true_tests, self._patterns = true_tests, patterns
        self._has_dynamic_rank = False
        self._specializations: dict[int, SymbolicShapes] = {}
        self.lowering_preconditions: list[Dim] = []
        self.graph, self.device = graph, device
        self.lowered, self.reads_back_shapes = lowered, reads_back_shapes
        self.dims = SymbolicDims()
        self.nodes: list[InferredNode] = []
        self.unresolved_nodes: list[Node] = []  # where a shape first becomes unknown
        self.readback_tensors: list[Tensor] = []
        self.feeds = {name: self._declare_feed(name, p) for name, p in patterns}
        self._inference_cache: dict[object, OutputTypes] = {}
        graph_inputs = {name: Tensor(name, dtype) for name, dtype in graph.inputs.items()}
        self.tensors_by_name = graph_inputs | graph.constants | self.feeds  # excludes subgraphs
        self._visit_graph(graph, _Scope(self.tensors_by_name))
        self.outputs = {name: self.tensors_by_name[name] for name in graph.outputs}

        tensors = {tensor for inferred in self.nodes for tensor in inferred.tensors if tensor}
        known_tensors = list(filter(self.has_known_shape, tensors | {*self.feeds.values()}))
        self._intermediate_shapes = {shape for n in self.nodes for shape in n.intermediate_shapes}
        shapes = {tensor.shape or () for tensor in known_tensors}
        shapes.update(filter(self.dims.are_known, self._intermediate_shapes))
        elements = (v for t in known_tensors if t.value is not None for v in t.value.flat)
        conditions = (dim for inferred in self.nodes for dim, _ in inferred.conditions)
        dims = set().union(*shapes, conditions, self.lowering_preconditions)
        sizes = [*map(prod, shapes), *self._define_limit_checks(self.dims.are_known)]
        self._compute_unspecialized_max = self.dims.compile_max_element_count(sizes)
        self.compute_max_element_count = self._compute_unspecialized_max
        if self._has_dynamic_rank:
            self.compute_max_element_count = self._compute_specialized_max
        self.create_evaluator = self.dims.compile_evaluator(
            filter(self._is_known, dims), filter(self._is_known, elements)
        )

    def specialize(self, feeds: Feeds) -> "SymbolicShapes":
        """Return the shapes for which each length test has its outcome for `feeds`."""
        if not self._length_tests:
            return self
        # No test reads these shapes, and their actual ranks can depend on a test's outcome.
        placeholders = {
            t.name: SimpleNamespace(shape=(0,) * len(t.shape or ())) for t in self.readback_tensors
        }
        if not (distance := self._find_failed_assumption({**feeds, **placeholders})):
            return self
        index = len(self._length_tests) - int(distance)
        if index not in self._specializations:
            options = self.device, self.lowered, self.reads_back_shapes, (*self._true_tests, index)
            self._specializations[index] = SymbolicShapes(self.graph, self._patterns, *options)
        return self._specializations[index].specialize(feeds)

    @cached_property
    def _find_failed_assumption(self) -> Callable[[Feeds], float]:
        """Return the first length test that is unexpectedly true, counted from the end, or 0."""
        count = len(self._length_tests)
        return self.dims.compile_max_element_count(
            self.dims.define("{} if {} == {} else 0", count - index, dim, length)
            for (dim, length), index in self._length_tests.items()
            if index not in self._true_tests
        )

    def _compute_specialized_max(self, feeds: Feeds) -> float:
        return self.specialize(feeds)._compute_unspecialized_max(feeds)

    @cached_property
    def compute_upper_bound(self) -> Callable[[Feeds], float]:
        """Like `compute_max_element_count`, with data-dependent sizes. Infinite if unbounded."""
        if self._has_dynamic_rank:
            return lambda feeds: self.specialize(feeds)._compute_unspecialized_bound(feeds)
        return self._compute_unspecialized_bound

    @cached_property
    def _compute_unspecialized_bound(self) -> Callable[[Feeds], float]:
        if not self.unresolved_nodes:
            return self._compute_unspecialized_max
        is_bounded = self.dims.has_upper_bounds
        outputs = (tensor.shape for inferred in self.nodes for tensor in inferred.outputs if tensor)
        shapes = {*outputs, *self._intermediate_shapes}
        if any(map(_has_opaque_body, self.unresolved_nodes)) or not all(map(is_bounded, shapes)):
            return lambda feeds: inf
        inputs = (tensor.shape for inferred in self.nodes for tensor in inferred.inputs if tensor)
        shapes.update(filter(is_bounded, inputs), (feed.shape for feed in self.feeds.values()))
        sizes = [prod(shape or ()) for shape in shapes]
        return self.dims.compile_max_element_count([*sizes, *self._define_limit_checks(is_bounded)])

    def has_known_shape(self, tensor: Tensor) -> bool:
        return self.dims.are_known(tensor.shape)

    def _define_limit_checks(self, is_usable: Callable[[Dims | None], bool]) -> list[Dim]:
        """Return sizes that are `sys.maxsize` if a node with usable shapes exceeds its `limits`."""
        grid, underflows = map(self.dims.capture, (compute_float32_grid, underflows_rank))
        define, sizes = self.dims.define, []
        for inferred in self.nodes:
            if not inferred.limits or not all(is_usable(t.shape) for t in inferred.tensors if t):
                continue
            if BROADCAST_RANK in inferred.limits:
                a, b = (tensor.shape for tensor in inferred.inputs if tensor)
                sizes.append(define("{} if {}({}, {}) else 0", sys.maxsize, underflows, a, b))
            for tensor in filter(None, inferred.outputs if FLOAT32_GRID in inferred.limits else ()):
                fields = prod(tensor.shape or ()), FLOAT32_EXACT, grid, sys.maxsize
                sizes.append(define("{3} if {0} > {1} and {0} > {2}({0}) else 0", *fields))
        return sizes

    def _declare_feed(self, name: str, pattern: ShapePattern) -> Tensor:
        tensor = Tensor(name, self.graph.inputs[name], self.dims.declare_feed_shape(name, pattern))
        shape = [length for length in pattern if length is not None]
        is_small = None not in pattern and prod(shape) <= MAX_VALUE_ELEMENTS
        if is_small and tensor.dtype in VALUE_TYPES:
            elements = [self.dims.declare_feed_element(name, i) for i in range(prod(shape))]
            tensor.value = np.array(elements, dtype=object).reshape(shape)
        return tensor

    def _visit_graph(self, graph: Graph, scope: _Scope) -> None:
        for node in graph.nodes:
            inputs = [scope.tensors[name] if name else None for name in node.proto.input]
            params, op = _collect_params(node, inputs), node.qualified_op
            if op == "Constant":
                scope.tensors[node.proto.output[0]] = _read_constant(node)
            elif (
                self.lowered
                and not scope.is_nested
                and (result := decompose_node(node, inputs, graph, self.device, self.dims))
            ):
                self.lowering_preconditions += result.preconditions
                outputs = self._visit_subgraph(result.graph, scope._replace(tensors={}), inputs)
                scope.tensors.update(zip(node.proto.output, outputs, strict=False))
            elif op == "If" and self._is_known(condition := get_scalar(params["cond"])):
                self._inline_branches(node, scope, condition)
            else:
                if op in ("If", "Loop"):
                    infer = self._infer_if if op == "If" else self._infer_loop
                    output_types = infer(node, inputs, scope._replace(is_nested=True))
                else:
                    output_types = self._infer_cached(node, inputs, params)
                self._add_node(node, inputs, output_types, params, scope)

    def _is_known(self, value: Dim) -> bool:
        return value is not UNKNOWN and self.dims.are_known([value])

    def _visit_subgraph(self, graph: Graph, scope: _Scope, inputs: Inputs = ()) -> list[Tensor]:
        arguments = {name: t for name, t in zip(graph.inputs, inputs, strict=False) if t}
        tensors = ChainMap(graph.constants | arguments, scope.tensors)
        self._visit_graph(graph, scope._replace(tensors=tensors))
        return [tensors[name] for name in graph.outputs]

    def _add_node(
        self, node: Node, inputs: Inputs, output_types: OutputTypes, params: Params, scope: _Scope
    ) -> None:
        outputs = [
            Tensor(name, dtype or self.graph.declared_dtypes.get(name, 0), shape) if name else None
            for name, (dtype, shape) in zip(node.proto.output, output_types, strict=True)
        ]
        if len(outputs) == 1 and outputs[0] and not node.domain:
            outputs[0].value = fold_constants(node.op, inputs, outputs[0], params, self.dims)
        unresolved = [tensor for tensor in outputs if tensor and not self.has_known_shape(tensor)]
        if self.reads_back_shapes and not scope.conditions and not scope.is_nested:
            unresolved = [tensor for tensor in unresolved if not self._add_readback(tensor)]
        is_origin = all(self.has_known_shape(t) or t.name in self.graph.inputs for t in inputs if t)
        if (unresolved and (is_origin or not self.unresolved_nodes)) or _has_opaque_body(node):
            self.unresolved_nodes.append(node)
        rank = len(inputs[0].shape or ()) if inputs and inputs[0] else 0
        limits = get_kernel_limits(node, rank, self.device)
        shapes = fused.infer_intermediate_shapes(node, inputs, self.device)
        outer_names = sorted(collect_input_names(node)) if list_subgraphs(node) else ()
        captured = [scope.tensors[name] for name in outer_names if name in scope.tensors]
        inferred = InferredNode(node, inputs, outputs, params, limits, shapes, *scope[1:], captured)
        self.nodes.append(inferred)
        scope.tensors.update((tensor.name, tensor) for tensor in outputs if tensor)

    def _add_readback(self, tensor: Tensor) -> bool:
        if not tensor.dtype or tensor.shape is None:
            return False
        pattern = tuple(dim if isinstance(dim, int) else None for dim in tensor.shape)
        tensor.shape = self.dims.declare_feed_shape(tensor.name, pattern)
        self.readback_tensors.append(tensor)
        return True

    def _inline_branches(self, node: Node, scope: _Scope, condition: Dim) -> None:
        """Inline the branches of an If whose `condition` can be evaluated from the feeds."""
        results = {}
        for taken in (True, False) if is_formula(condition) else (bool(condition),):
            conditions = (*scope.conditions, (condition, taken))
            branch = node.attributes["then_branch" if taken else "else_branch"]
            results[conditions] = self._visit_subgraph(
                branch, scope._replace(conditions=conditions)
            )

        def join_dims(a: Dim, b: Dim) -> Dim:
            fields = a, condition, b
            return a if a == b else self.dims.define("{} if {} else {}", *fields, nonnegative=True)

        for name, *tensors in zip(node.proto.output, *results.values(), strict=True):
            scope.tensors[name] = output = Tensor(name, *_join_types(tensors, join_dims))
            if not self.has_known_shape(output):
                self.unresolved_nodes.append(node)
            for conditions, tensor in zip(results, tensors, strict=True):
                identity = _IDENTITY, [tensor], [output]
                self.nodes.append(InferredNode(*identity, {}, (), (), conditions, scope.is_nested))

    def _infer_if(self, node: Node, inputs: Inputs, scope: _Scope) -> OutputTypes:
        """The condition depends on data, so a dimension is unknown where the branches differ."""
        results = [self._visit_subgraph(branch, scope) for branch in list_subgraphs(node)]

        def join_dims(a: Dim, b: Dim) -> Dim:
            return a if a == b else self.dims.create_unknown(self.dims.define_max(a, b))

        return [_join_types(tensors, join_dims) for tensors in zip(*results, strict=True)]

    def _infer_loop(self, node: Node, inputs: Inputs, scope: _Scope) -> OutputTypes:
        """Iterate the body until the loop-carried shapes reach a fixed point."""
        body = node.attributes["body"]
        node_count, unresolved_count = len(self.nodes), len(self.unresolved_nodes)
        carried = [(t.dtype, t.shape) for t in inputs[2:] if t]
        while True:
            del self.nodes[node_count:], self.unresolved_nodes[unresolved_count:]
            types = (TensorProto.INT64, ()), (TensorProto.BOOL, ()), *carried
            arguments = [Tensor(name, *t) for name, t in zip(body.inputs, types, strict=True)]
            results = self._visit_subgraph(body, scope, arguments)[1:]

            def widen_dim(a: Dim, b: Dim) -> Dim:
                is_stable = a == b or not self.dims.has_upper_bounds([a])
                return a if is_stable else self.dims.create_unknown()

            pairs = zip(arguments[2:], results, strict=False)
            if (joined := [_join_types(pair, widen_dim) for pair in pairs]) == carried:
                break
            carried = joined
        if not all(map(self.has_known_shape, arguments)):
            self.unresolved_nodes.append(node)
        trip_count, scans = self.dims.create_unknown(), results[len(carried) :]
        stacked = [(t.dtype, None if t.shape is None else (trip_count, *t.shape)) for t in scans]
        return carried + stacked

    def _infer_cached(self, node: Node, inputs: Inputs, params: Params) -> OutputTypes:
        # A model's layers repeat, so most nodes hit the cache.
        key = (
            node.op,
            node.domain,
            tuple(map(bool, node.proto.output)),
            tuple(attribute.SerializeToString() for attribute in node.proto.attribute),
            tuple(t and (t.dtype, t.shape, t.value is None or (*t.value.flat,)) for t in inputs),
        )
        if key in self._inference_cache:
            return self._inference_cache[key]
        try:
            outputs = self._infer_uncached(node, inputs, params)
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
            return [(TensorProto.UNDEFINED, None)] * len(node.proto.output)
        if all(self.dims.are_known(shape) for _, shape in outputs):
            self._inference_cache[key] = outputs
        return outputs

    def _infer_uncached(self, node: Node, inputs: Inputs, params: Params) -> OutputTypes:
        if list_subgraphs(node):
            raise ValueError(f"{node.op} has a subgraph, but is not If or Loop")
        for infer in (infer_bounded_shapes, kernel_shapes.infer_kernel_shapes):
            if outputs := infer(node, inputs, params, self.dims):
                return outputs
        if inputs and (data := inputs[0]) and data.shape is not None:
            if node.qualified_op == "Squeeze" and not params.get("axes"):
                return [(data.dtype, self._squeeze_all(data.shape))]
            copies_zeros = node.qualified_op == "Reshape" and not params.get("allowzero")
            if copies_zeros and isinstance(params["shape"], list):
                params = {**params, "shape": self._resolve_zeros(params["shape"], data.shape)}
        if not node.domain and node.op in overrides.SHAPE_FUNCTIONS:
            return [overrides.infer_output(node.op, inputs, params, self.dims)]
        return self._infer_with_library(node, inputs, params)

    def _test_length(self, dim: Dim, length: int) -> bool:
        """Return whether `dim` equals `length`.

        A symbolic `dim` is assumed not to, until `specialize` receives feeds for which it does.
        """
        if not is_formula(dim) or not self.dims.are_known([dim]) or self.readback_tensors:
            return bool(dim == length)
        index = self._length_tests.setdefault((dim, length), len(self._length_tests))
        return index in self._true_tests

    def _squeeze_all(self, shape: Dims) -> Dims:
        self._has_dynamic_rank |= any(map(is_formula, shape))
        return tuple(dim for dim in shape if not self._test_length(dim, 1))

    def _resolve_zeros(self, target: list[Dim], shape: Dims) -> list[Dim]:
        """A computed length of 0 in the `target` of a Reshape also means the input's length."""
        resolved = [
            0 if dim != input_dim and is_nonnegative(dim) and self._test_length(dim, 0) else dim
            for dim, input_dim in zip(target, shape, strict=False)
        ]
        return resolved + target[len(shape) :]

    def _infer_with_library(self, node: Node, inputs: Inputs, params: Params) -> OutputTypes:
        """Correct the library's broadcast of two symbols: it returns the first, which may be 1."""
        outputs, rule = adapter.infer_outputs(node, inputs, self.dims), get_rule(node)
        if not rule or rule.unsplit_axes or any(t and t.shape is None for t in inputs):
            return outputs
        shapes = [tensor.shape if tensor else None for tensor in inputs]
        terms = rule.expand_terms(shapes, [shape for _, shape in outputs], params)
        lengths: dict[str, list[Dim]] = {}
        for shape, labels in zip(shapes, terms, strict=False):
            for dim, label in zip(shape or (), labels, strict=True):
                if label[0] == "-":
                    lengths.setdefault(label, []).append(dim)

        def correct_dim(dim: Dim, label: str) -> Dim:
            return self.dims.broadcast_dims(lengths[label]) if label in lengths else dim

        return [
            (dtype, shape and tuple(starmap(correct_dim, zip(shape, labels, strict=True))))
            for (dtype, shape), labels in zip(outputs, terms[len(inputs) :], strict=True)
        ]


def _has_opaque_body(node: Node) -> bool:
    return bool(list_subgraphs(node)) and node.op not in ("If", "Loop")


def _join_types(tensors: Sequence[Tensor], join_dims: Callable[[Dim, Dim], Dim]) -> OutputType:
    a, b = tensors[0], tensors[-1]
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return a.dtype, None
    return a.dtype, tuple(map(join_dims, a.shape, b.shape))


def _collect_params(node: Node, inputs: Inputs) -> Params:
    params = {**node.attributes, "opset": node.opset}
    params["input_dtype"] = inputs[0].dtype if inputs and inputs[0] else TensorProto.UNDEFINED
    for name, tensor in zip(node.input_names, inputs, strict=False):
        if tensor:
            params[name] = UNKNOWN if tensor.value is None else tensor.value.tolist()
    return params


def _read_constant(node: Node) -> Tensor:
    name = node.proto.output[0]
    ((attribute_name, content),) = node.attributes.items()
    if isinstance(content, Tensor):
        return Tensor(name, content.dtype, content.shape, content.value, content.proto)
    if attribute_name == "sparse_value":
        return Tensor(name, content.values.data_type, tuple(content.dims))
    dtype = _CONSTANT_TYPES[attribute_name.removesuffix("s")]
    value = np.array(content, dtype=object)
    is_propagated = dtype in VALUE_TYPES and value.size <= MAX_VALUE_ELEMENTS
    stored = helper.make_tensor(name, dtype, value.shape, value.flatten().tolist())
    return Tensor(name, dtype, value.shape, value if is_propagated else None, stored)
