"""Matches ``x - x / d * d`` and ``a + (b - a) / 2``, whose terms alone give loose bounds."""

from bigsafe.range_analysis.ir import BOUND_OPS, READ_OPS, Graph, Node, find_ancestors, strip_read

_CAST_OPS = ("trunc", *READ_OPS, *BOUND_OPS)
_DIVISION_OPS = ("div", "shr", "wide_mul", "add", "sub", "and", "phi", *_CAST_OPS)
_MIN_TRUNCATED_BITS = 16


def add_sum(graph: Graph, op: str, bits: int, left: Node, right: Node) -> Node:
    """Add the `add` or `sub` node `op`, or the remainder or midpoint that it computes."""
    for term, other in ((left, right), (right, left))[: 2 if op == "add" else 0]:
        if end := _match_midpoint(term, other):
            return graph.add_node("phi", bits, term, end)
    for dividend, product in ((left, right), (right, left))[: 2 if op == "add" else 1]:
        if divisor := _match_divisor(graph, product, is_subtracted=op == "sub"):
            nodes = _match_quotient(product.inputs[0], dividend, divisor)
            if any(node.op in ("div", "shr") for node in nodes):
                reads = (_find_read(operand, nodes) for operand in (dividend, divisor))
                return graph.add_node("rem", bits, *reads)
            if product.op == "and" and product.inputs[0] is dividend:
                return graph.add_node("and", bits, dividend, graph.add_const(divisor.value - 1))
    return graph.add_node(op, bits, left, right)


def restore_sign(constant: int) -> int:
    """A compiler may clear the high bits of a negative constant where they have no effect."""
    power = 1 << (bits := constant.bit_length())
    is_negative = bits >= _MIN_TRUNCATED_BITS and 0 < power - constant <= power >> 8
    return constant - power if is_negative else constant


def _match_midpoint(start: Node, half: Node) -> Node | None:
    """Return `end` if `half` is ``(end - start) / 2``."""
    if not _is_right_shift(half, 1):
        return None
    distance = strip_read(half.inputs[0])
    if distance.op == "add":  # A signed division adds the sign bit first.
        for dividend, sign in distance.inputs, distance.inputs[::-1]:
            if _is_right_shift(sign, distance.bits - 1) and strip_read(sign.inputs[0]) is dividend:
                distance = dividend
    return distance.inputs[0] if distance.op == "sub" and distance.inputs[1] is start else None


def _is_right_shift(node: Node, amount: int) -> bool:
    return node.op == "shr" and strip_read(node.inputs[1]).constant == amount


def _match_divisor(graph: Graph, product: Node, is_subtracted: bool) -> Node | None:
    if product.op not in ("mul", "and", "shl"):
        return None
    factor, is_unrewritten = product.inputs[1], product.op == "mul" and is_subtracted
    if factor.op != "const":
        return factor if is_unrewritten else None
    k = factor.value if is_unrewritten else restore_sign(factor.value)
    divisor = {"mul": k, "and": -k, "shl": 2 ** (k % 64)}[product.op] * (1 if is_subtracted else -1)
    return graph.add_const(divisor) if divisor > 1 else None


def _find_read(operand: Node, division: set[Node]) -> Node:
    """Return the read through which `division` takes `operand`, unless it takes all 64 bits."""
    reads = [n for n in division if n.op in READ_OPS and _strip_casts(n) is _strip_casts(operand)]
    default = operand.inputs[0] if operand.op == "trunc" else operand
    return min(reads, key=lambda read: read.op, default=default)


def _match_quotient(quotient: Node, dividend: Node, divisor: Node) -> set[Node]:
    """Return the nodes that compute `quotient`, if its only variables are the other two."""
    leaves = {_strip_casts(dividend), _strip_casts(divisor)}
    nodes = find_ancestors([quotient], lambda n, _: n.op in _DIVISION_OPS and n not in leaves)
    is_closed = all(node.op in _DIVISION_OPS or node.op == "const" for node in nodes - leaves)
    return nodes - leaves if is_closed and _strip_casts(dividend) in nodes else set()


def _strip_casts(node: Node) -> Node:
    while node.op in _CAST_OPS:
        node = node.inputs[0]
    return node
