"""A kernel's integer arithmetic as a dataflow graph. A shim builds one from its runtime's IR.

A node represents the value that the kernel would compute with unbounded integers. A 32-bit register
matches that value in its low bits, so an overflow has no effect until an op *reads* the high bits.

    const, input        `value` is the number, or the index in `Launch.inputs`
    static              the address of one of the kernel's own variables
    data                any other value, such as a loaded integer or a float
    signed, unsigned    a read of a 32-bit value, as by an extension, a division or a comparison
    trunc               the low 32 bits of a wider value
    add sub mul shl div rem shr min max and or xor less equal not logical_and logical_or
    wide_mul            a `mul` whose result cannot overflow
    index, counter      a value in `range(*inputs)`
    at_most, at_least   the first input, on a path where the second plus `value` bounds it
    phi, select         any one of the inputs; `select` has its condition first
    carried             a loop variable: its initial value, next value and optional `trip_count`
    trip_count          the distance between the first two inputs, divided by the third
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

READ_OPS = ("signed", "unsigned")
BOUND_OPS = ("at_most", "at_least")
_SOURCE_SLICES = dict.fromkeys(BOUND_OPS, slice(1)) | {
    "carried": slice(2),
    "select": slice(1, None),
}


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str
    bits: int
    inputs: list["Node"]
    value: int
    line: str
    update_path: "AddPath" = field(default_factory=list)  # induction variable to its next value

    @property
    def constant(self) -> int | None:
        return self.value if self.op == "const" else None

    @property
    def sources(self) -> list["Node"]:
        """`inputs`, without those that only select or bound the value."""
        return self.inputs[_SOURCE_SLICES[self.op]] if self.op in _SOURCE_SLICES else self.inputs


AddPath = list[tuple[Node, Node]]  # a chain of additions and bounds, each with its other input


class Use(NamedTuple):
    """An address, or a condition that controls which accesses execute."""

    node: Node
    is_address: bool
    path_condition: Node


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []  # in topological order, except for loop back edges
        self.uses: list[Use] = []
        self.line = ""  # the source line of the nodes that are added next
        self.path_condition = self.add_const(1)  # false if the uses added next are unreachable

    def add_node(self, op: str, bits: int, *inputs: Node, value: int = 0) -> Node:
        self.nodes.append(Node(op, bits, list(inputs), value, self.line))
        return self.nodes[-1]

    def add_use(self, node: Node, is_address: bool = False) -> None:
        self.uses.append(Use(node, is_address, self.path_condition))

    def add_const(self, value: int) -> Node:
        return self.add_node("const", 0, value=value)

    def add_read(self, node: Node, signed: bool) -> Node:
        return node if node.bits == 64 else self.add_node(READ_OPS[not signed], 64, node)

    def add_abs(self, bits: int, read: Node) -> Node:
        return self.add_node("max", bits, read, self.add_node("sub", 64, self.add_const(0), read))

    def add_comparison(self, relation: str, left: Node, right: Node) -> Node:
        inputs = (right, left) if relation in ("gt", "le") else (left, right)
        test = self.add_node("equal" if relation in ("eq", "ne") else "less", 1, *inputs)
        return self.add_node("not", 1, test) if relation in ("ne", "ge", "le") else test

    def refine_operands(self, condition: Node, is_true: bool = True) -> dict[Node, Node]:
        """Map the values that `condition` compares to nodes with the bounds that it implies."""
        condition, is_true = strip_negations(condition, is_true)
        refined: dict[Node, Node] = {}
        if condition.op == ("logical_and" if is_true else "logical_or"):
            for operand in condition.inputs:
                refined |= self.refine_operands(operand, is_true)
        elif condition.op == "less":
            low, high = condition.inputs[:: 1 if is_true else -1]
            for op, side, bound, sign in ("at_most", low, high, -1), ("at_least", high, low, 1):
                if (node := strip_read(side)).op != "const":
                    refined[node] = self.add_node(op, node.bits, node, bound, value=sign * is_true)
            if high.op == "unsigned" and is_true and (node := strip_read(low)) in refined:
                zero = self.add_const(0)
                refined[node] = self.add_node("at_least", node.bits, refined[node], zero)
        return refined


def add_back_edges(variables: Iterable[Node], next_values: Iterable[Node]) -> None:
    for variable, next_value in zip(variables, next_values, strict=True):
        variable.inputs.append(next_value)
        variable.update_path = find_add_path(variable, next_value) or []


def find_add_path(start: Node, end: Node, depth: int = 32) -> AddPath | None:
    if end is start:
        return []
    if depth and end.op in ("add", *BOUND_OPS):
        for side, source in enumerate(end.sources):
            # Sums share their terms, so only the first input is searched to full depth.
            path = find_add_path(start, source, depth // 4 if side else depth - 1)
            if path is not None:
                return [*path, (end, end.inputs[1 - side])]
    return None


def get_addends(path: AddPath) -> list[Node]:
    return [other for node, other in path if node.op not in BOUND_OPS]


def strip_read(node: Node) -> Node:
    return node.inputs[0] if node.op in READ_OPS else node


def strip_negations(condition: Node, is_true: bool = True) -> tuple[Node, bool]:
    while condition.op == "not":
        condition, is_true = condition.inputs[0], not is_true
    return condition, is_true


def find_ancestors(
    nodes: Iterable[Node], follows_edge: Callable[[Node, Node], bool] = lambda node, source: True
) -> set[Node]:
    """Return `nodes` and their transitive sources, along the edges that `follows_edge` accepts."""
    visited = set(nodes)
    pending = list(visited)
    for node in pending:
        sources = {source for source in node.sources if follows_edge(node, source)} - visited
        visited |= sources
        pending += sources
    return visited
