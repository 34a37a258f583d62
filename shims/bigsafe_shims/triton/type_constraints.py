"""Which values and operands of Triton IR must have the same integer type."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .mlir import Block, Op, Value

Slot = tuple[Op, int]  # an op and the index of one of its operands
SHAPE_OPS = {"tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans"}
SHAPE_OPS |= {"tt.join", "tt.split", "tt.cat"}
_COMBINERS = ("arith.addi", "arith.minsi", "arith.maxsi")


class TypeConstraint(NamedTuple):
    """`values` are computed from the operands in `slots`, and must be widened with them."""

    values: list[Value]
    slots: list[Slot]


def get_combiner(op: Op) -> Op | None:
    """Return the combiner op of an integer sum, minimum or maximum along an axis."""
    is_reduction = op.name in ("tt.reduce", "tt.scan") and len(op.operands) == 1
    body = op.regions[0][0].ops[:-1] if is_reduction else []
    return body[0] if len(body) == 1 and body[0].name in _COMBINERS else None


def get_phi_constraints(region: list[Block], block: Block) -> Iterator[TypeConstraint]:
    """Yield a constraint for each argument of `block`, which is a branch target in `region`."""
    incoming = []
    for branch in (other.ops[-1] for other in region if other.ops[-1].name.startswith("cf.")):
        sizes = re.findall(r"array<i32: 1, (\d+)", branch.properties)
        offsets = [1, 1 + int(sizes[0])] if sizes else [0]
        targets = zip(re.findall(r"\^\w+", branch.properties), offsets, strict=True)
        incoming += [(branch, offset) for label, offset in targets if label == block.label]
    for k, argument in enumerate(block.arguments):
        yield TypeConstraint([argument], [(branch, offset + k) for branch, offset in incoming])


def get_constraints(op: Op) -> Iterator[TypeConstraint]:
    """An operand of `op` that is in no constraint cannot be widened to 64 bits."""
    bodies = [region[0] for region in op.regions if region]
    terminators = [body.ops[-1] for body in bodies]
    is_arithmetic = op.name.startswith("arith.") and "bitcast" not in op.name
    if op.name == "scf.for":
        counter, *carried = bodies[0].arguments
        yield TypeConstraint([counter], [(op, 0), (op, 1), (op, 2)])
        for k, argument in enumerate(carried):
            yield TypeConstraint([argument, op.results[k]], [(op, 3 + k), (terminators[0], k)])
    elif op.name == "scf.while":
        for k, argument in enumerate(bodies[0].arguments):
            yield TypeConstraint([argument], [(op, k), (terminators[1], k)])
        for k, argument in enumerate(bodies[1].arguments):
            yield TypeConstraint([argument, op.results[k]], [(terminators[0], 1 + k)])
    elif op.name == "scf.if":
        for k, result in enumerate(op.results):
            yield TypeConstraint([result], [(terminator, k) for terminator in terminators])
    elif op.name == "tt.func":
        for block in op.regions[0][1:]:
            yield from get_phi_constraints(op.regions[0], block)
    elif combiner := get_combiner(op):
        values = [*op.results, *bodies[0].arguments, *combiner.results]
        yield TypeConstraint(values, [(op, 0), (combiner, 0), (combiner, 1), (terminators[0], 0)])
    elif op.name in SHAPE_OPS or op.name in ("tt.addptr", "math.absi") or is_arithmetic:
        slots = [(op, k) for k, operand in enumerate(op.operands) if operand.bits == 32]
        yield TypeConstraint([result for result in op.results if result.bits == 32], slots)
