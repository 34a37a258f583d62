"""Reverses the compiler's rewrites that are valid only in 32 bits."""

from bigsafe.range_analysis.ir import Graph, Node, find_ancestors, strip_negations
from bigsafe.range_analysis.patterns import restore_sign


def match_low_half(graph: Graph, name: str, kind: str, inputs: list[Node]) -> Node | None:
    """Match a mask or a pair of shifts that reads the low half of a 64-bit register."""
    value, constant = inputs[0], inputs[-1].constant
    if name == "and" and constant == 2**32 - 1:
        return graph.add_read(graph.add_node("trunc", 32, value), signed=False)
    is_shift_pair = name == "shr" and value.op == "shl" and value.inputs[1].constant == 32
    if is_shift_pair and constant and constant <= 32:
        low_half = graph.add_read(graph.add_node("trunc", 32, value.inputs[0]), signed=kind == "s")
        return graph.add_node("shl", 64, low_half, graph.add_const(32 - constant))
    return None


def is_high_half_zero_test(condition: Node) -> bool:
    """Two 64-bit integers are divided in 32 bits after a test shows that both fit."""
    test, is_true = strip_negations(condition)
    if not (is_true and test.op == "equal" and test.inputs[0].op == "and"):
        return False
    return test.inputs[0].inputs[1].constant == -(2**32) and test.inputs[1].constant == 0


def restore_constant_signs(shifted: Node, remaining_bits: int) -> None:
    """Negative constants lose the high bits that a later left shift would discard."""
    for node in find_ancestors([shifted], lambda n, _: n.op in ("add", "sub", "mul", "and")):
        if node.op == "const" and node.value.bit_length() == remaining_bits:
            node.value = restore_sign(node.value)
