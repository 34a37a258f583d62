"""Rewrites a kernel's IR so that the indices which can overflow are 64 bits wide.

All other values keep their 32 bits, so a hash that overflows intentionally keeps its result.
"""

import re
from collections.abc import Iterable
from itertools import chain, count

from bigsafe.range_analysis import backward
from bigsafe.range_analysis.backward import USE_KINDS, UseKind, find_int32_terms
from bigsafe.range_analysis.forward import Ranges
from bigsafe.range_analysis.ir import Node, find_ancestors
from bigsafe.range_analysis.kernel_checker import WideningError
from bigsafe.range_analysis.launch import Launch

from .lowering import LoweredKernel, is_unsigned
from .mlir import Module, Op, Value
from .type_constraints import Slot, get_constraints

_CASTS = ("arith.extsi", "arith.extui", "arith.trunci")


def widen_ir(generic_ir: str, launch: Launch) -> str:
    kernel = LoweredKernel(generic_ir)
    ranges = Ranges(kernel.graph, launch)
    sites = backward.find_overflows(ranges)
    offsets = find_int32_terms((s.read for s in sites if s.kind is UseKind.OFFSET), ranges)
    # A read's lowest kind applies: a value that is an offset in one use is an index in all.
    kinds = {site.read: site.kind for site in reversed(sites)}
    for read in kinds:
        if read.op == "unsigned" and ranges[read.inputs[0]].is_hash:
            raise _build_ambiguity_error(read)
    ranges = Ranges(kernel.graph, launch, offsets)
    bounds = backward.compute_use_bounds(ranges)
    # A factor of an offset, such as a row index, is bounded by the operand and does not overflow.
    terms = find_int32_terms(kinds, ranges)
    overflowing = {n for n in terms if any(b.loaded > launch.limit for b in bounds[n].values())}
    overflowing.update(filter(ranges.get_static_overflow, terms))
    kinds = _find_data_uses(kernel, ranges, overflowing) | kinds
    # With no mask or remainder before the address, a signed hash would point outside the operand.
    unmasked = (r for r in kinds if r.op == "signed" and any(b.loaded for b in bounds[r].values()))
    indices = offsets | find_int32_terms(unmasked, ranges)
    for read, kind in kinds.items():
        value = ranges[read.inputs[0]]
        may_be_hash = value.is_loaded or ranges.exceeds_any_index(value)
        may_be_hash &= kind is UseKind.BITS and read.inputs[0] not in indices
        # The IR does not record whether the terms of an unsigned value are signed.
        if may_be_hash or (read.op == "unsigned" and (value.is_loaded or value.bounds[0] < 0)):
            raise _build_ambiguity_error(read)
    _insert_casts(kernel.module, _widen_types(kernel, ranges, kinds))
    return str(kernel.module)


def _build_ambiguity_error(read: Node) -> WideningError:
    return WideningError(f"It is not widened, since {read.line} may rely on 32-bit wraparound.")


def _find_data_uses(kernel: LoweredKernel, ranges: Ranges, terms: set[Node]) -> dict[Node, UseKind]:
    """Find overflowing `terms` used as data, which would be silently wrong after a repair."""
    nodes, kinds = kernel.graph.nodes, {}
    hash_inputs = find_ancestors(node for node in nodes if ranges[node].is_hash or node.op == "xor")
    users = {source: node for node in nodes for source in node.inputs}
    for read, (op, _) in kernel.read_slots.items():
        (node,) = read.inputs
        if ranges[node].is_hash or not ranges.may_overflow(node, read):
            continue
        shares_index = any(map(ranges.may_overflow, find_int32_terms([node], ranges) & terms))
        if not shares_index and not ranges.get_static_overflow(node, read):
            continue
        if read in hash_inputs and op.name.startswith("arith.shr"):
            if read.op == "signed":
                raise _build_ambiguity_error(read)
        elif read not in users or op.name in _CASTS or ranges.exceeds_any_index(ranges[node]):
            kinds[read] = UseKind.BITS
        else:
            kinds[read] = USE_KINDS.get(users[read].op, UseKind.SIZE)
    return kinds


def _widen_types(kernel: LoweredKernel, ranges: Ranges, reads: Iterable[Node]) -> dict[Slot, str]:
    """Widen the values that `reads` depend on, and return the required type of every operand."""
    ops = list(kernel.module.root.walk_ops())
    types = {(op, k): value.type for op in ops for k, value in enumerate(op.operands)}
    # Outer ops come last, so that a reduction's constraint replaces that of its combiner.
    constraints = {key: c for op in ops[::-1] for c in get_constraints(op) for key in chain(*c)}
    slots = kernel.read_slots
    pending: list[tuple[Value | Slot, Op]] = [(slots[read], slots[read][0]) for read in reads]
    visited: set[Value | Slot] = set()
    while pending:
        key, user = pending.pop()
        if key in visited:
            continue
        if key not in constraints:
            line = kernel.module.get_source_line(user)
            raise WideningError(f"It cannot be widened: {user.name} at {line} needs 32 bits.")
        values, operands = constraints[key]
        visited.update(values, operands)
        for value in values:
            value.type = _widen_type(value.type)
        for op, k in operands:
            types[op, k] = _widen_type(types[op, k])
            if (node := kernel.nodes.get(op.operands[k])) and ranges.may_overflow(node):
                pending.append((op.operands[k], op))
    return types


def _widen_type(type_name: str) -> str:
    return re.sub(r"i32(>?)$", r"i64\1", type_name)


def _insert_casts(module: Module, types: dict[Slot, str]) -> None:
    names = (f"%bigsafe{n}" for n in count())
    for block in [b for op in module.root.walk_ops() for region in op.regions for b in region]:
        ops, block.ops = block.ops, []
        for op in ops:
            for k, operand in enumerate(op.operands):
                if operand.type != types[op, k]:
                    op.operands[k] = result = Value(next(names), types[op, k])
                    cast = _CASTS[2 if operand.bits == 64 else is_unsigned(op)]
                    block.ops.append(Op(cast, [operand], results=[result], location=op.location))
            if op.name in _CASTS and op.operands[0].type == op.results[0].type:
                op.name, op.properties = "arith.bitcast", ""
            block.ops.append(op)
