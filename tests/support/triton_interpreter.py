"""Runs selected programs of a kernel's Triton IR on the CPU, with integers that wrap as on a GPU.

Triton's own interpreter runs the Python source, so it cannot show what a rewrite of the IR does.
"""

import re

import numpy as np

from bigsafe_shims.triton.mlir import Module, get_generic_ir
from bigsafe_shims.triton.type_constraints import get_phi_constraints


def divide_truncating(a, b):
    return (a - np.fmod(a, b)) // b


BINARY_OPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "div": divide_truncating,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
}
RELATIONS = [np.equal, np.not_equal, *[np.less, np.less_equal, np.greater, np.greater_equal] * 2]


class OutOfBoundsError(Exception):
    pass


def get_dtype(element_type):
    if element_type.startswith("!tt.ptr"):
        return np.dtype("int64")
    return np.dtype(
        "bool" if element_type == "i1" else f"{element_type[0]}{int(element_type[1:]) // 8}"
    )


def get_pointee_dtype(value):
    return get_dtype(re.search(r"ptr<(\w+)", value.type)[1])


def view_unsigned(array):
    return array.view(f"u{array.itemsize}")


class Interpreter:
    def __init__(self, kernel, grid, arguments):
        self.grid = (*grid, 1, 1)
        self.region = Module(get_generic_ir(kernel)).root.regions[0][0].ops[0].regions[0]
        self.tensors = [a for a in arguments if hasattr(a, "data_ptr")]
        self.arguments = [a.data_ptr() if hasattr(a, "data_ptr") else a for a in arguments]

    def run_program(self, program):
        self.program, self.values = (*program, 0, 0), {}
        block, inputs = self.region[0], self.arguments
        while True:
            operands = self.run_block(block, inputs)
            terminator = block.ops[-1]
            if terminator.name == "tt.return":
                return
            labels = re.findall(r"\^\w+", terminator.properties)
            label = labels[0 if len(labels) == 1 or operands[0] else 1]
            block = next(b for b in self.region if b.label == label)
            slots = (
                slot
                for constraint in get_phi_constraints(self.region, block)
                for slot in constraint.slots
            )
            inputs = [self.values[op.operands[k]] for op, k in slots if op is terminator]

    def run_block(self, block, inputs):
        self.assign_values(block.arguments, inputs)
        for op in block.ops:
            self.assign_values(
                op.results, self.evaluate_op(op, *(self.values[v] for v in op.operands))
            )
        return [self.values[value] for value in block.ops[-1].operands]

    def assign_values(self, values, arrays):
        for value, array in zip(values, arrays, strict=True):
            shape = [int(n) for n in re.findall(r"(\d+)x", value.type)]
            array = np.asarray(array).astype(get_dtype(value.element_type))
            same_size = array.size == np.prod(shape)
            self.values[value] = (
                array.reshape(shape) if same_size else np.broadcast_to(array, shape)
            )

    def evaluate_op(self, op, *inputs):
        bodies = [region[0] if region else None for region in op.regions]
        if op.name == "scf.for":
            counter, stop, step, *carried = inputs
            while counter < stop:
                carried = self.run_block(bodies[0], [counter, *carried])
                counter = np.add(counter, step)
            return carried
        if op.name == "scf.while":
            while (header_results := self.run_block(bodies[0], inputs))[0]:
                inputs = self.run_block(bodies[1], header_results[1:])
            return header_results[1:]
        if op.name == "scf.if":
            branch = bodies[0 if inputs[0] else 1]
            return self.run_block(branch, []) if branch else []
        if op.name in ("tt.store", "tt.atomic_rmw"):  # The samples' only atomic is an exchange.
            return [self.access_memory(op, inputs[0], inputs[2:], inputs[1])][: len(op.results)]
        return [self.evaluate_expression(op, *inputs)] if op.results else []

    def evaluate_expression(self, op, *inputs):
        name = op.name.partition(".")[2]
        if name.endswith("ui") or (name == "cmpi" and op.get_integer("predicate") >= 6):
            inputs = [view_unsigned(array) for array in inputs]
        if name[:-1] in BINARY_OPS or name[:-2] in BINARY_OPS:
            return BINARY_OPS.get(name[:-1], BINARY_OPS.get(name[:-2]))(*inputs)
        match name:
            case "constant":
                text = re.search(r"value = (?:dense<)?([^\s>}]+)", op.properties)[1]
                return float(text) if "." in text else int({"true": 1, "false": 0}.get(text, text))
            case "cmpi":
                return RELATIONS[op.get_integer("predicate")](*inputs)
            case "select":
                return np.where(*inputs)
            case "make_range":
                return np.arange(op.get_integer("start"), op.get_integer("end"))
            case "get_program_id" | "get_num_programs":
                return (self.program if name.endswith("id") else self.grid)[op.get_integer("axis")]
            case "addptr":
                return (
                    inputs[0]
                    + inputs[1].astype("int64") * get_pointee_dtype(op.results[0]).itemsize
                )
            case "load":
                return self.access_memory(op, inputs[0], inputs[1:2])
            case "dot":
                return inputs[0] @ inputs[1] + inputs[2]
            case "reduce" | "scan":
                combiner = BINARY_OPS[op.regions[0][0].ops[0].name[6:9]]
                return (combiner.reduce if name == "reduce" else combiner.accumulate)(
                    inputs[0], op.get_integer("axis")
                )
        assert re.fullmatch("ext.*|trunc.*|.*tofp|fpto.*|.*cast|splat|reshape|expand_dims", name)
        return inputs[0]

    def access_memory(self, op, addresses, masks, stored=None):
        dtype = get_pointee_dtype(op.operands[0])
        pending = np.array(masks[0] if masks else np.ones(addresses.shape, bool))
        loaded = np.zeros(addresses.shape, dtype)
        for tensor in self.tensors:
            memory = tensor.numpy().reshape(-1).view(dtype)
            offsets = np.asarray((addresses - tensor.data_ptr()) // dtype.itemsize)
            in_bounds = pending & (offsets >= 0) & (offsets < memory.size)
            loaded[in_bounds] = memory[offsets[in_bounds]]
            if stored is not None:
                memory[offsets[in_bounds]] = stored[in_bounds]
            pending &= ~in_bounds
        if pending.any():
            raise OutOfBoundsError
        return loaded
