"""An ONNX model reduced to what sizes depend on. Stored shapes are never trusted."""

import os
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from ..shape_inference.symbolic_dims import Dim
from . import protobuf_reader

# Shapes, pads and scales are short. Longer constants are not propagated.
MAX_VALUE_ELEMENTS = 32
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
INTEGER_TYPES = (TensorProto.INT64, TensorProto.INT32)
VALUE_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, TensorProto.BOOL)


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: int = TensorProto.UNDEFINED
    shape: tuple[Dim, ...] | None = None
    value: NDArray[np.object_] | None = None  # numbers and symbolic dimensions, if small and known
    proto: TensorProto | None = None  # for a constant; a large one is without its data

    @property
    def itemsize(self) -> int:
        return helper.tensor_dtype_to_np_dtype(self.dtype).itemsize if self.dtype else 4


class Node(NamedTuple):
    proto: onnx.NodeProto
    op: str
    domain: str
    opset: int
    attributes: dict[str, Any]  # with the schema's defaults; subgraphs are Graphs
    input_names: tuple[str, ...]  # the schema's

    @property
    def qualified_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op


class Graph(NamedTuple):
    inputs: dict[str, int]  # element types
    constants: dict[str, Tensor]
    nodes: list[Node]
    outputs: list[str]
    opsets: dict[str, int]
    # The inputs' shapes, as a session gives them.
    declared_shapes: dict[str, list[int | str | None]]
    # As stored. The runtime checks these, though not the stored shapes.
    declared_dtypes: dict[str, int]


def load_graph(source: str | bytes) -> Graph:
    model = protobuf_reader.load_without_initializer_data(source)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opsets = {_normalize_domain(opset.domain): opset.version for opset in model.opset_import}
    directory = os.path.dirname(source) if isinstance(source, str) else None
    return read_graph(model.graph, opsets, directory)


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def read_graph(proto: onnx.GraphProto, opsets: dict[str, int], directory: str | None) -> Graph:
    constants = {tensor.name: _read_constant(tensor, directory) for tensor in proto.initializer}
    for sparse in proto.sparse_initializer:
        name = sparse.values.name
        constants[name] = Tensor(name, sparse.values.data_type, tuple(sparse.dims))
    inputs = {value.name: value.type.tensor_type.elem_type for value in proto.input}
    nodes = _sort_topologically([read_node(node, opsets, directory) for node in proto.node])
    declared = {
        value.name: [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in value.type.tensor_type.shape.dim
        ]
        for value in proto.input
    }
    types = {v.name: v.type.tensor_type.elem_type for v in (*proto.value_info, *proto.output)}
    return Graph(inputs, constants, nodes, [v.name for v in proto.output], opsets, declared, types)


def _read_constant(proto: TensorProto, directory: str | None) -> Tensor:
    tensor = Tensor(proto.name, proto.data_type, tuple(proto.dims), proto=proto)
    is_readable = directory is not None or proto.data_location != TensorProto.EXTERNAL
    if is_readable and proto.data_type in VALUE_TYPES and prod(proto.dims) <= MAX_VALUE_ELEMENTS:
        tensor.value = numpy_helper.to_array(proto, directory or "").astype(object)
    return tensor


@cache
def _read_schema(op: str, opset: int, domain: str) -> tuple[dict[str, object], tuple[str, ...]]:
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return {}, ()
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    input_names = tuple(parameter.name for parameter in schema.inputs)
    return {a.name: _read_attribute(a, {}, None) for a in defaults}, input_names


def _read_attribute(proto: AttributeProto, opsets: dict[str, int], directory: str | None) -> object:
    value = helper.get_attribute_value(proto)
    if isinstance(value, onnx.GraphProto):
        return read_graph(value, opsets, directory)
    if isinstance(value, TensorProto):
        return _read_constant(value, directory)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_node(proto: onnx.NodeProto, opsets: dict[str, int], directory: str | None) -> Node:
    domain = _normalize_domain(proto.domain)
    opset = opsets.get(domain, 1)
    defaults, input_names = _read_schema(proto.op_type, opset, domain)
    attributes = defaults | {a.name: _read_attribute(a, opsets, directory) for a in proto.attribute}
    return Node(proto, proto.op_type, domain, opset, attributes, input_names)


def list_subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def collect_input_names(node: Node) -> set[str]:
    inner = (collect_input_names(child) for graph in list_subgraphs(node) for child in graph.nodes)
    returned = (graph.outputs for graph in list_subgraphs(node))
    return set(node.proto.input).union(*inner, *returned)


def _sort_topologically(nodes: list[Node]) -> list[Node]:
    """ONNX Runtime also runs graphs whose nodes are not sorted."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.proto.output if name}
    input_names = enumerate(map(collect_input_names, nodes))
    dependencies = {i: [producers[n] for n in names if n in producers] for i, names in input_names}
    if all(j < i for i, earlier in dependencies.items() for j in earlier):
        return nodes
    return [nodes[i] for i in TopologicalSorter(dependencies).static_order()]
