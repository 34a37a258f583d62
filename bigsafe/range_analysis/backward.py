"""Backward analysis: from each address and condition to the reads of values that may overflow.

The kernel is assumed to be correct with unbounded integers. Its accesses then stay inside their
operands, which bounds the terms of an address even if they are loaded from memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from math import inf
from typing import NamedTuple

from bigsafe.range_analysis.forward import Ranges
from bigsafe.range_analysis.intervals import get_magnitude
from bigsafe.range_analysis.ir import BOUND_OPS, READ_OPS, Node, find_ancestors
from bigsafe.range_analysis.launch import Buffer


class UseKind(IntEnum):
    """The ops between a value and its use."""

    OFFSET = 0  # only sums and products
    SIZE = 1  # also a comparison or a division
    BITS = 2  # also a remainder, a shift or a conversion, as in a hash


class UseBound(NamedTuple):
    """The maximum that a value can have when it is used."""

    static: float  # if the grid and the arguments determine it
    loaded: float  # if it depends on memory contents
    row_stride: float = inf  # of a 64-bit term that is added to it and selects a row


class OverflowSite(NamedTuple):
    read: Node
    kind: UseKind
    value: int
    limit: int
    line: str


USE_KINDS = dict.fromkeys(("less", "equal", "div", "min", "max"), UseKind.SIZE)
USE_KINDS |= dict.fromkeys(("rem", "shr", "data"), UseKind.BITS)
_PRODUCT_OPS = ("mul", "wide_mul", "shl")
_EXACT = UseBound(inf, 0)
_MAX_ITEMSIZE = 16  # A larger stride, in bytes, is a row stride.


def find_overflows(ranges: Ranges) -> list[OverflowSite]:
    use_bounds = compute_use_bounds(ranges)
    return [
        OverflowSite(read, kind, value, ranges.get_limit(read), _find_origin(read, ranges).line)
        for read in ranges.graph.nodes
        if read.op in READ_OPS
        for kind, bound in sorted(use_bounds[read].items())
        if (value := _compute_overflow_value(read, kind, bound, ranges))
    ]


def compute_use_bounds(ranges: Ranges) -> dict[Node, dict[UseKind, UseBound]]:
    bounds: defaultdict[Node, dict[UseKind, UseBound]] = defaultdict(dict)

    def merge_bound(node: Node, kind: UseKind, bound: UseBound) -> None:
        if kind is UseKind.OFFSET or not ranges[node].is_hash:
            bounds[node][kind] = UseBound(*map(max, bounds[node].get(kind, bound), bound))

    for node, is_address, path_condition in ranges.graph.uses:
        if ranges[path_condition].bounds[1]:
            bound = _compute_address_bound(node, ranges) if is_address else _EXACT
            merge_bound(node, UseKind.OFFSET if is_address else UseKind.SIZE, bound)
    # A binary search feeds its midpoint back, which would double the bound on every iteration.
    quotients = (node for node in ranges.graph.nodes if node.op in ("shr", "div"))
    caps = {node: inf for node in quotients if node in find_ancestors(node.inputs[:1])}
    count = -1
    while count != (count := sum(map(len, bounds.values()))):  # Loops need several iterations.
        for node in reversed(ranges.graph.nodes):
            if node in caps:
                maximum = max((bound.loaded for bound in bounds[node].values()), default=0)
                caps[node] = min(caps[node], maximum or inf)
            for kind, bound in list(bounds[node].items()):
                if node in caps:
                    bound = bound._replace(loaded=min(bound.loaded, caps[node]))
                for source, source_bound in _bound_inputs(node, bound, ranges):
                    merge_bound(source, max(kind, USE_KINDS.get(node.op, kind)), source_bound)
    return bounds


def find_int32_terms(nodes: Iterable[Node], ranges: Ranges) -> set[Node]:
    return find_ancestors(nodes, lambda _, source: ranges[source].is_int32_result)


def _find_origin(read: Node, ranges: Ranges) -> Node:
    """Return the first op on the path to `read` that overflows, or else the last op."""
    node, visited, overflows = read, {read}, ranges.get_static_overflow
    while sources := [s for s in node.sources if s not in visited and overflows(s, read)]:
        visited.add(node := sources[0])
    return read.inputs[0] if node is read else node


def _compute_overflow_value(read: Node, kind: UseKind, bound: UseBound, ranges: Ranges) -> int:
    """Return the largest value that overflows at `read`, or 0 if none does."""
    node, limit, launch = read.inputs[0], ranges.get_limit(read), ranges.launch
    if ranges[node].is_hash and kind is not UseKind.OFFSET:
        return 0
    if (value := ranges.get_static_overflow(node, read)) and bound.static > limit:
        is_argument = node.op == "trunc" and node.inputs[0].op == "input"
        # If no operand exceeds the limit, a value used for its bits is more likely a hash.
        may_be_hash = kind is UseKind.BITS and not is_argument and launch.max_index <= limit
        is_implausible = launch.is_small or ranges.exceeds_any_index(ranges[node])
        return 0 if may_be_hash and is_implausible else value
    if ranges[node].is_dynamic and ranges.may_overflow(node, read) and bound.loaded > limit:
        return 0 if _is_column_index(node, bound.row_stride, ranges) else int(bound.loaded)
    return 0


def _is_column_index(node: Node, row_stride: float, ranges: Ranges) -> bool:
    """Loaded values plus less than `row_stride`, added to a row's offset, stay inside that row."""
    ops = {term.op for term in find_int32_terms([node], ranges) if ranges[term].is_dynamic}
    is_sum = ops <= {"add", "sub", "phi", "select", *BOUND_OPS}
    return is_sum and ranges[node].max_static_term <= row_stride <= ranges.get_limit()


def _compute_row_stride(node: Node, ranges: Ranges) -> float:
    """Return the length of the row or segment whose start the 64-bit `node` selects."""
    if (stride := _compute_max_stride(node, ranges)) > _MAX_ITEMSIZE:
        return stride
    terms = find_ancestors([node], lambda n, _: n.bits == 64 and n.op in ("add", *_PRODUCT_OPS))
    is_loaded = any((term.op, term.bits) == ("data", 64) for term in terms)
    return ranges.get_limit() // _MAX_ITEMSIZE if is_loaded else inf


def _compute_max_stride(node: Node, ranges: Ranges) -> int:
    strides = [1]
    for term in find_ancestors([node], lambda n, _: (n.op, n.bits) == ("add", 64)):
        if term.bits == 64 and term.op in _PRODUCT_OPS:
            for index, factor in (term.inputs, term.inputs[::-1])[: 1 if term.op == "shl" else 2]:
                k, (lo, hi) = ranges[factor].bounds[0], ranges[index].bounds
                is_index = ranges[index].is_unbounded or hi >= 2 * lo
                if k > 0 and is_index and not ranges[factor].is_unbounded:
                    multiplier = 2 ** (k % 64) if term.op == "shl" else k
                    strides.append(_compute_max_stride(index, ranges) * multiplier)
    return max(strides)


def _compute_address_bound(address: Node, ranges: Ranges) -> UseBound:
    """Return the largest byte offset into the buffers that `address` may point to."""
    bases = find_ancestors([address], _may_be_base)
    inputs = (ranges.launch.inputs[node.value] for node in bases if node.op == "input")
    if buffers := [value for value in inputs if isinstance(value, Buffer)]:
        return UseBound(max(b.allocation for b in buffers) - 1, max(b.span for b in buffers) - 1)
    if any(node.op == "static" for node in bases):
        return UseBound(0, 0)
    return UseBound(inf, max((b.span for b in ranges.launch.buffers), default=1) - 1)


def _may_be_base(address: Node, source: Node) -> bool:
    if address.op == "sub":
        return source is address.inputs[0]
    return address.op not in ("data", *_PRODUCT_OPS, *READ_OPS)


def _bound_inputs(node: Node, bound: UseBound, ranges: Ranges) -> Iterator[tuple[Node, UseBound]]:
    """Yield the inputs of `node`, each with the bound that `bound` implies for it."""
    op, inputs = node.op, node.inputs
    if op in ("less", "equal"):
        for source, other in inputs, inputs[::-1]:
            size = 0 if ranges[other].is_loaded else get_magnitude(ranges[other].bounds)
            yield source, UseBound(inf, size if size > ranges.get_limit() else 0)
    elif op in ("add", "sub"):
        for source, other in inputs, inputs[::-1]:
            (lo, hi), (static, loaded, row_stride) = ranges[other].bounds, bound
            slack = max(hi if op == "sub" else -lo, 0)
            if loaded and node.bits == 64:
                row_stride = min(row_stride, _compute_row_stride(other, ranges))
            yield source, UseBound(static + slack, loaded and loaded + slack, row_stride)
    elif op in ("mul", "wide_mul"):
        for source, other in inputs, inputs[::-1]:
            (lo, hi), is_unbounded = ranges[other][:2]
            if is_unbounded or lo or hi:
                yield source, _scale_bound(bound, 1 / (1 if is_unbounded else max(lo, -hi, 1)))
    elif op in ("shl", "shr", "div"):
        lo, hi = ranges[inputs[1]].bounds
        shift = min(max(lo if op == "shl" else hi, 0), 64)
        factor = {"shl": 2.0**-shift, "shr": 2.0**shift, "div": max(-lo, hi, 1)}[op]
        is_sign_bit = op == "shr" and lo == node.bits - 1
        yield inputs[0], _EXACT if is_sign_bit else _scale_bound(bound, factor)
        yield inputs[1], _EXACT
    elif op in ("rem", "data") or (op == "and" and not ranges[node].is_unbounded and node.bits > 1):
        yield from ((source, _EXACT) for source in inputs)
    elif op in ("min", "max", "counter"):
        yield from ((source, UseBound(inf, bound.loaded)) for source in inputs)
    else:
        yield from ((source, bound) for source in node.sources)
        if op == "select":
            yield inputs[0], _EXACT


def _scale_bound(bound: UseBound, factor: float) -> UseBound:
    return UseBound(bound.static * factor, bound.loaded * factor, bound.row_stride * factor)
