"""Serializes a subset of a graph's nodes as a standalone model.

Names are generated and weights are inputs, so that identical layers serialize identically and no
large tensor is copied.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, helper

from ..loading.graph import Graph, Tensor
from ..loading.initializers import Initializers
from ..shape_inference.constant_propagation import RESHAPE_OPS
from ..shape_inference.symbolic_shapes import InferredNode
from .buffers import ADDRESSABLE_TYPES

_IR_VERSION = 10
_NAME_PREFIX = "bigsafe "


class TensorInput(NamedTuple):
    """A subgraph input. Each `variant` of `tensor`, such as a tiling, is a separate input."""

    tensor: Tensor
    variant: Hashable = None
    rank: int | None = None  # if not the tensor's

    def get_tiling(self, rank: int) -> tuple[Any, ...]:
        return self.variant if isinstance(self.variant, tuple) else (None,) * rank


class ShapeInput(NamedTuple):
    """A subgraph input that holds the shape of the current chunk of `tensor`."""

    tensor: Tensor


SubgraphInput = TensorInput | ShapeInput


def _declare_shape(source: TensorInput) -> list[int | None] | None:
    """Return the shape of an input, with the static lengths that some ops need in order to load."""
    shape = source.tensor.shape
    if shape is None or source.rank:
        return [None] * source.rank if source.rank else None
    pairs = zip(shape, source.get_tiling(len(shape)), strict=True)
    return [length if isinstance(length, int) and not split else None for length, split in pairs]


class SubgraphBuilder:
    def __init__(
        self,
        nodes: Sequence[InferredNode],
        outputs: Sequence[Tensor],
        get_inputs: Callable[[InferredNode], Sequence[SubgraphInput | None]],
        graph: Graph,
        initializers: Initializers,
    ) -> None:
        self.inputs: dict[str, SubgraphInput] = {}
        self._names: dict[object, str] = {}
        self._initializers, self._graph = initializers, onnx.GraphProto(name="subgraph")
        self._declared_shapes = graph.declared_shapes
        captured: set[Tensor] = set()
        for node in nodes:
            # A control-flow body refers to outer-scope tensors by their original names.
            for tensor in (tensor for tensor in node.captured_tensors if tensor not in captured):
                captured.add(tensor)
                name = self._add_input(TensorInput(tensor))
                self._graph.node.add(op_type="Identity", input=[name], output=[tensor.name])
            sources = get_inputs(node)
            names = [self._add_input(source) if source else "" for source in sources]
            proto = self._graph.node.add(input=names, op_type="Reshape")
            if node.node.op not in RESHAPE_OPS or not isinstance(sources[-1], ShapeInput):
                proto.op_type, proto.domain = node.node.op, node.node.domain
                proto.attribute.extend(node.node.proto.attribute)
                initializers.load_node_tensors(proto)
            # The kernel reads empty axes as omitted ones, but load-time shape inference does not.
            if proto.op_type == "Squeeze" and node.params.get("axes") == []:
                del proto.input[1:], proto.attribute[:]
            proto.output.extend(self._assign_name(t) if t else "" for t in node.outputs)
        self.outputs = {self._names[tensor]: tensor for tensor in outputs}
        self.tensor_names = {name: tensor.name for name, tensor in self.outputs.items()}
        for name in dict.fromkeys([*self.outputs, *self._find_fusion_barriers(nodes)]):
            self._graph.output.add(name=name)
        opsets = [helper.make_opsetid(*opset) for opset in graph.opsets.items()]
        model = onnx.ModelProto(ir_version=_IR_VERSION, graph=self._graph, opset_import=opsets)
        self.model: bytes = model.SerializeToString()
        del self._graph

    def _find_fusion_barriers(self, nodes: Sequence[InferredNode]) -> list[str]:
        """Return the tensors to declare as outputs, so that the runtime does not fuse them away.

        It fuses a Transpose into a matrix-vector product, whose kernel then ignores it. The user's
        session may be free of that fusion where this model is not.
        """
        products = (node.inputs for node in nodes if node.node.qualified_op == "MatMul")
        matrices = (a for a, b in products if b and len(b.shape or ()) <= 1)
        return [self._names[matrix] for matrix in matrices if matrix in self._names]

    def _assign_name(self, key: object) -> str:
        self._names[key] = f"{_NAME_PREFIX}{len(self._names)}"
        return self._names[key]

    def _add_input(self, source: SubgraphInput) -> str:
        tensor, key = source.tensor, (type(source), source)
        if isinstance(source, TensorInput) and tensor in self._names:
            return self._names[tensor]
        if key in self._names:
            return self._names[key]
        name = self._assign_name(key)
        is_inlined = tensor.value is not None or tensor.dtype not in ADDRESSABLE_TYPES
        shape: Sequence[int | None] | None
        if isinstance(source, ShapeInput):
            dtype, shape = int(TensorProto.INT64), [len(tensor.shape or ())]
        elif tensor.proto and source.variant is None and is_inlined:
            self._graph.initializer.append(self._initializers.load_tensor(tensor.proto))
            self._graph.initializer[-1].name = name
            return name
        else:
            # Load-time checks that skip a feed of undeclared rank must skip it here too.
            has_rank = self._declared_shapes.get(tensor.name) != []
            dtype, shape = tensor.dtype, _declare_shape(source) if has_rank else None
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        self.inputs[name] = source
        return name
