"""Lowers one arithmetic PTX instruction to the graph that bigsafe.range_analysis analyses."""

import re

from bigsafe.range_analysis.ir import Graph, Node
from bigsafe.range_analysis.patterns import add_sum

from . import patterns
from .ptx import Instruction

_LOGIC_OPS = {"and": "logical_and", "or": "logical_or", "not": "not"}
_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def parse_types(instruction: Instruction) -> list[tuple[str, int]]:
    """Return the kind and bit width of the result and, for a conversion, of the operand."""
    matches = (re.fullmatch(r"([sub]|b?f)(\d+)(x2)?", word) for word in instruction.modifiers)
    return [(match[1], int(match[2])) for match in matches if match]


def lower_arithmetic(graph: Graph, instruction: Instruction, inputs: list[Node]) -> Node | None:
    """Return None if `instruction` is not integer arithmetic on `inputs`."""
    name, modifiers, types = instruction.name, instruction.modifiers, parse_types(instruction)
    add_node, add_const = graph.add_node, graph.add_const
    if name == "cvta" and "global" not in modifiers:
        return add_node("static", 64)
    if name in ("mov", "cvta") and "{" not in "".join(instruction.operands):
        return inputs[0]
    if "pred" in modifiers and name in _LOGIC_OPS:
        return add_node(_LOGIC_OPS[name], 1, *inputs)
    if name == "selp":
        return add_node("select", types[0][1], inputs[2], *inputs[:2])
    if not types or "cc" in modifiers or "sat" in modifiers:
        return None
    (kind, bits), (source_kind, source_bits) = types[0], types[-1]
    if name == "cvt" and source_kind in "su" and source_bits >= 32:
        return _lower_conversion(graph, inputs[0], types)
    if kind not in "sub" or bits < 32:
        return None

    def add_reads() -> list[Node]:
        return [graph.add_read(node, kind != "u") if bits == 32 else node for node in inputs[:2]]

    if name == "setp" and len(inputs) == 2:
        if modifiers[0] in ("eq", "ne"):  # PTX marks these as signed, but either kind is valid.
            kind = "u"
        return graph.add_comparison(_RELATIONS.get(modifiers[0], modifiers[0]), *add_reads())
    if name in ("mul", "mad"):
        if "lo" in modifiers:
            product = add_node("mul", bits, *inputs[:2])
        else:
            product = add_node("wide_mul", 64, *add_reads())
            if "hi" in modifiers:
                product = add_node("shr", bits, product, add_const(bits))
        return add_sum(graph, "add", product.bits, inputs[2], product) if name == "mad" else product
    if bits == 64 and (low_half := patterns.match_low_half(graph, name, kind, inputs)):
        return low_half
    if name in ("add", "sub"):
        return add_sum(graph, name, bits, *inputs)
    if name == "shl" and inputs[1].op == "const":
        patterns.restore_constant_signs(inputs[0], bits - inputs[1].value)
    if name in ("shl", "and", "or", "xor"):
        return add_node(name, bits, *inputs)
    if name in ("div", "rem", "shr", "min", "max"):
        return add_node(name, bits, *add_reads())
    if name in ("neg", "not"):
        return add_node("sub", bits, add_const(-(name == "not")), *inputs)
    if name == "abs":
        return graph.add_abs(bits, *add_reads())
    if name == "bfe" and inputs[2].op == "const":
        shifted = add_node("shr", bits, *add_reads())
        return add_node("and", bits, shifted, add_const(2 ** inputs[2].value - 1))
    if name == "bfi" and inputs[2].op == "const":
        return add_node("or", bits, add_node("shl", bits, inputs[0], inputs[2]), inputs[1])
    return None


def _lower_conversion(graph: Graph, node: Node, types: list[tuple[str, int]]) -> Node:
    (kind, bits), (source_kind, source_bits) = types
    signed = source_kind == "s"
    if kind not in "su":
        read = graph.add_read(node, signed) if source_bits == 32 else node
        return graph.add_node("data", 0, read)
    if bits < 32:
        return graph.add_node("data", bits)
    if node.bits == 64 and 32 in (bits, source_bits):
        node = graph.add_node("trunc", 32, node)
    return graph.add_read(node, signed) if bits > source_bits else node
