"""Rejects attributes that ONNX Runtime would reject, in a model that no session has loaded."""

from typing import Any

import onnx

from .graph import Graph, Node, list_subgraphs


def validate_attributes(graph: Graph) -> None:
    """Raise ValueError for an attribute of the wrong type, or one that must be an input."""
    for node in graph.nodes:
        if node.proto.attribute and onnx.defs.has(node.op, node.opset, node.domain):
            _validate_node(node)
        for subgraph in list_subgraphs(node):
            validate_attributes(subgraph)


def _validate_node(node: Node) -> None:
    declared: dict[str, Any] = onnx.defs.get_schema(node.op, node.opset, node.domain).attributes
    for attribute in node.proto.attribute:
        subject = f"the attribute {attribute.name!r} of a {node.op} node"
        if attribute.name in declared:
            if attribute.type != int(expected := declared[attribute.name].type):
                raise ValueError(f"{subject} must have the type {expected.name}")
        elif attribute.name in node.input_names:
            raise ValueError(f"{subject} must be an input in opset {node.opset}")
