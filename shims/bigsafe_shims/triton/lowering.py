"""Lowers Triton IR to the graph that bigsafe.range_analysis analyses."""

import re

from bigsafe.range_analysis.ir import Graph, Node, add_back_edges
from bigsafe.range_analysis.launch import ARGUMENT_START, GRID_START
from bigsafe.range_analysis.patterns import add_sum

from .mlir import Block, Module, Op, Value
from .type_constraints import SHAPE_OPS, Slot, get_combiner, get_phi_constraints

_MODULAR_OPS = {f"arith.{op}i": op for op in ("add", "mul", "shl", "and", "or", "xor", "trunc")}
_READING_OPS = {f"arith.{op}{s}i": op for op in ("div", "rem", "shr", "min", "max") for s in "su"}
_LOGIC_OPS = {"arith.andi": "logical_and", "arith.ori": "logical_or"}
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge")
_ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.make_tensor_descriptor")
# The high bits of their operands have no effect on the kernel's results.
_NO_READ = ("arith.trunci", "tt.bitcast", "tt.mulhiui", "tt.print", "tt.assert", "llvm.intr.assume")


def is_unsigned(op: Op) -> bool:
    if op.name == "arith.cmpi":
        return op.get_integer("predicate") >= 6
    return op.name.endswith(("ui", "uitofp"))


class LoweredKernel:
    def __init__(self, generic_ir: str) -> None:
        self.generic_ir, self.module, self.graph = generic_ir, Module(generic_ir), Graph()
        self.nodes: dict[Value, Node] = {}
        self.read_slots: dict[Node, Slot] = {}
        self._functions = self.module.root.regions[0][0].ops
        (kernel,) = (f for f in self._functions if '"private"' not in f.properties)
        self.parameters = kernel.regions[0][0].arguments
        pairs = enumerate(self.parameters, ARGUMENT_START)
        self._lower_call(kernel, [self.graph.add_node("input", p.bits, value=k) for k, p in pairs])

    def _lower_call(self, function: Op, arguments: list[Node]) -> list[Node]:
        entry, *others = region = function.regions[0]
        self._lower_block(entry, arguments)
        for block in others:
            constraints = get_phi_constraints(region, block)
            incoming = ([op.operands[k] for op, k in slots] for _, slots in constraints)
            self._lower_block(block, [self._add_phi(values) for values in incoming])
        exits = (block.ops[-1].operands for block in region if block.ops[-1].name == "tt.return")
        return [self._add_phi(list(values)) for values in zip(*exits, strict=True)]

    def _lower_block(self, block: Block, arguments: list[Node]) -> list[Node]:
        """Return the operands of the terminator of `block`."""
        self.nodes.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            self.graph.line = self.module.get_source_line(op)
            self.nodes.update(zip(op.results, self._lower_op(op), strict=True))
        return [self.nodes[value] for value in block.ops[-1].operands]

    def _add_phi(self, values: list[Value]) -> Node:
        return self.graph.add_node("phi", values[0].bits, *(self.nodes[value] for value in values))

    def _add_read(self, op: Op, index: int, node: Node | None = None) -> Node:
        node = node or self.nodes[op.operands[index]]
        if op.operands[index].bits == 32:
            node = self.graph.add_node("unsigned" if is_unsigned(op) else "signed", 64, node)
            self.read_slots[node] = op, index
        return node

    def _lower_op(self, op: Op) -> list[Node]:
        graph, inputs = self.graph, [self.nodes[value] for value in op.operands]
        if op.name in ("scf.if", "scf.condition", "cf.cond_br"):
            graph.add_use(inputs[0])
        if op.name == "scf.for":
            return self._lower_for(op)
        if op.name == "scf.while":
            return self._lower_while(op)
        if op.name == "scf.if":
            return self._lower_if(op, inputs[0])
        if op.name == "tt.call":
            name = re.findall(r'callee = @"?(.*?)"?}>', op.properties)[0]
            callee = next(f for f in self._functions if f'"{name}"' in f.properties)
            return self._lower_call(callee, inputs)
        if op.name.startswith(("scf.", "cf.")) or op.name == "tt.return":
            return []
        if op.name in SHAPE_OPS:
            return [inputs[0] if len(inputs) == 1 else self._add_phi(op.operands)] * len(op.results)
        if op.results and op.results[0].bits and (node := self._lower_integer_op(op, inputs)):
            return [node]
        reads = [] if op.name in _NO_READ else [self._add_read(op, k) for k in range(len(inputs))]
        is_access, is_descriptor = op.name in _ACCESSES, op.name.startswith("tt.descriptor_")
        is_opaque = not (is_access or is_descriptor)  # such as inline assembly or an external call
        for k, value in enumerate(op.operands):
            if (is_access and k == 0) or (is_opaque and "!tt.ptr" in value.type):
                graph.add_use(inputs[k], is_address=True)
            elif (is_access and value.bits == 1) or (is_descriptor and value.type == "i32"):
                graph.add_use(reads[k])  # a mask or a descriptor's coordinate
        sources = reads if is_opaque else []
        return [graph.add_node("data", result.bits, *sources) for result in op.results]

    def _lower_integer_op(self, op: Op, inputs: list[Node]) -> Node | None:
        name, bits, graph = op.name, op.results[0].bits, self.graph
        add_node, add_const, add_read = graph.add_node, graph.add_const, self._add_read
        if name == "arith.constant":
            text = op.properties.replace("true", "1").replace("false", "0")
            match = re.search(r"value = (?:dense<)?(-?\d+)\b", text)
            return add_const(int(match[1])) if match else None
        if name == "tt.make_range":
            return add_node("counter", bits, *map(add_const, map(op.get_integer, ("start", "end"))))
        if name in ("tt.get_program_id", "tt.get_num_programs"):
            size = add_node("input", bits, value=GRID_START + op.get_integer("axis"))
            return add_node("index", bits, size) if name.endswith("id") else size
        if name == "arith.cmpi":
            relation = _RELATIONS[op.get_integer("predicate")]
            return graph.add_comparison(relation, add_read(op, 0), add_read(op, 1))
        if name == "arith.select":
            return add_node("select", bits, *inputs) if bits > 1 else None
        if name in _LOGIC_OPS and bits == 1:
            return add_node(_LOGIC_OPS[name], 1, *inputs)
        if bits < 32:
            return None
        if name == "tt.addptr":
            pointee_bits = int(re.findall(r"ptr<[a-z]+(\d+)", op.results[0].type)[0])
            offset = add_node("wide_mul", 64, add_read(op, 1), add_const(max(pointee_bits // 8, 1)))
            return add_node("add", 64, inputs[0], offset)
        if name == "arith.subi":
            return add_sum(graph, "sub", bits, *inputs)
        if name in _MODULAR_OPS:
            return add_node(_MODULAR_OPS[name], bits, *inputs)
        if name in _READING_OPS:
            return add_node(_READING_OPS[name], bits, add_read(op, 0), add_read(op, 1))
        if name in ("arith.extsi", "arith.extui"):
            return add_read(op, 0)
        if name in ("tt.ptr_to_int", "tt.int_to_ptr", "tt.bitcast") and op.operands[0].bits:
            return inputs[0]
        if name == "math.absi":
            return graph.add_abs(bits, add_read(op, 0))
        if combiner := get_combiner(op):
            if combiner.name != "arith.addi":
                return add_node("phi", bits, add_read(op, 0))
            length = int(re.findall(r"(\d+)x", op.operands[0].type)[op.get_integer("axis")])
            term_count = add_node("counter", bits, add_const(1), add_const(length + 1))
            return add_node("mul", bits, inputs[0], term_count)
        return None

    def _lower_for(self, op: Op) -> list[Node]:
        graph, body = self.graph, op.regions[0][0]
        start, stop, step = (self._add_read(op, k) for k in range(3))
        counter = graph.add_node("counter", body.arguments[0].bits, start, stop)
        next_counter = self._add_read(op, 2, graph.add_node("add", counter.bits, counter, step))
        for node in start, stop, step, next_counter:
            graph.add_use(node)
        last = graph.add_node("sub", 64, stop, graph.add_const(1))
        trip_count = graph.add_node("trip_count", 64, start, last, step)
        carried = [graph.add_node("carried", v.bits, self.nodes[v]) for v in op.operands[3:]]
        add_back_edges(carried, self._lower_block(body, [counter, *carried]))
        for variable in carried:
            variable.inputs.append(trip_count)
        return [graph.add_node("phi", variable.bits, *variable.sources) for variable in carried]

    def _lower_while(self, op: Op) -> list[Node]:
        header, body = (region[0] for region in op.regions)
        carried = [self.graph.add_node("carried", v.bits, self.nodes[v]) for v in op.operands]
        condition, *results = self._lower_block(header, carried)
        refined = self.graph.refine_operands(condition)
        add_back_edges(carried, self._lower_block(body, [refined.get(n, n) for n in results]))
        return results

    def _lower_if(self, op: Op, condition: Node) -> list[Node]:
        graph, outer_condition, branches = self.graph, self.graph.path_condition, []
        tests = condition, graph.add_node("not", 1, condition)
        for region, test in zip(op.regions, tests, strict=True):
            graph.path_condition = graph.add_node("logical_and", 1, outer_condition, test)
            branches.append(self._lower_block(region[0], []) if region else [])
        graph.path_condition = outer_condition
        choices = zip(op.results, *branches, strict=True)
        return [graph.add_node("phi", result.bits, *nodes) for result, *nodes in choices]
