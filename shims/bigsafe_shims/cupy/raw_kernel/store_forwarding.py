"""Tracks offsets that threads exchange through shared memory, local memory or a shuffle."""

import re
from collections import defaultdict
from collections.abc import Callable

from bigsafe.range_analysis.ir import BOUND_OPS, Graph, Node, find_ancestors

from .instructions import parse_types
from .ptx import Instruction

_ADDRESS_OPS = ("add", "sub", "phi", "select", "carried", *BOUND_OPS)


class StoreForwarding:
    def __init__(self, graph: Graph, lower_operand: Callable[[str], Node]) -> None:
        self._graph, self._lower_operand = graph, lower_operand
        self.variable_names: dict[Node, str] = {}  # of the `static` nodes
        self._stored: defaultdict[tuple[str, int], list[Node]] = defaultdict(list)

    def forward_offsets(self, instruction: Instruction, addresses: list[str]) -> Node | None:
        """Record the offsets that a store writes, or return those of a load or a shuffle."""
        graph, name = self._graph, instruction.name
        is_on_chip = name in ("ld", "st") and {"shared", "local"} & set(instruction.modifiers)
        kind, bits = next(iter(parse_types(instruction)), ("f", 0))
        if not (is_on_chip or name == "shfl") or kind not in "sub" or bits < 32:
            return None
        pointers = map(self._lower_operand, addresses)
        bases = find_ancestors(pointers, lambda node, _: node.op in _ADDRESS_OPS)
        variables = sorted({self.variable_names[n] for n in bases if n in self.variable_names})
        if name == "ld":
            offsets = [node for variable in variables for node in self._stored[variable, bits]]
        else:
            values = map(self._lower_operand, re.findall(r"%\w+", instruction.operands[1]))
            offsets = [node for node in values if _has_product(node)]
        if name == "st":
            for variable in variables:
                self._stored[variable, bits] += offsets
        if name == "st" or not offsets:
            return None
        node = graph.add_node("phi", bits, graph.add_node("data", bits), *offsets)
        is_extended = instruction.destinations[0].startswith("%rd")
        return graph.add_read(node, kind == "s") if is_extended else node


def _has_product(node: Node) -> bool:
    """Counts and prefix sums are exchanged too, but no bound could show that they are safe."""
    terms = find_ancestors([node], lambda n, _: n.op != "data")
    return any(term.bits == 32 and term.op in ("mul", "shl") for term in terms)
