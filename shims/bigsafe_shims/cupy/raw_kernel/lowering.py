"""Builds a kernel's graph by tracking its PTX registers through branches and loops."""

import re
from collections import defaultdict
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from bigsafe.range_analysis import ir
from bigsafe.range_analysis.ir import Graph, Node, get_addends
from bigsafe.range_analysis.launch import ARGUMENT_START, BLOCK_START, GRID_START

from .instructions import lower_arithmetic, parse_types
from .patterns import is_high_half_zero_test
from .ptx import Block, Instruction, Kernel, find_loop_blocks
from .store_forwarding import StoreForwarding

_SPECIAL_REGISTER = re.compile(r"%(n?)(ctaid|tid)\.([xyz])")
_INTEGER = re.compile(r"(-?(?:0x[\da-fA-F]+|\d+))U?")
_ON_CHIP_SPACES = ("shared", "local", "param", "const")


class Edge(NamedTuple):
    registers: dict[str, Node]
    path_condition: Node
    test: Node | None = None  # the condition of its branch


class LoweredKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.graph, self._kernel = Graph(), kernel
        self._registers: dict[str, Node] = {}
        self._forwarding = StoreForwarding(self.graph, self._lower_operand)
        self._edges: defaultdict[Block, list[Edge]] = defaultdict(list)
        self._edges[kernel.blocks[0]].append(Edge({}, self.graph.path_condition))
        order = {block: k for k, block in enumerate(kernel.blocks)}
        headers = {to for block in order for to, _ in block.successors if order[to] <= order[block]}
        loops = {}
        for block in kernel.blocks:
            edges = self._edges.pop(block)
            self._merge_edges(edges)
            if block in headers:
                loops[block] = self._add_loop_variables(block)
            test = edges[0].test if len(edges) == 1 else None
            is_high_half_zero = test is not None and is_high_half_zero_test(test)
            for instruction in block.instructions:
                self.graph.line = instruction.line
                self._lower_instruction(instruction, is_high_half_zero)
            self._add_outgoing_edges(block)
        for header, variables in loops.items():
            self._close_loop(variables, self._edges[header])

    def _add_phi(self, nodes: list[Node]) -> Node:
        if len(distinct := list(dict.fromkeys(nodes))) == 1:
            return nodes[0]
        return self.graph.add_node("phi", max(node.bits for node in nodes), *distinct)

    def _merge_edges(self, edges: list[Edge]) -> None:
        self._registers, condition = dict(edges[0].registers), edges[0].path_condition
        for edge in edges[1:]:
            condition = self.graph.add_node("logical_or", 1, condition, edge.path_condition)
            for name, node in edge.registers.items():
                self._registers[name] = self._add_phi([self._registers.get(name, node), node])
        self.graph.path_condition = condition

    def _add_loop_variables(self, header: Block) -> dict[str, Node]:
        loop = find_loop_blocks(header, self._kernel.blocks)
        writers = {name: i for block in loop for i in block.instructions for name in i.destinations}
        variables = {
            name: self.graph.add_node("carried", _get_result_bits(writer), self._registers[name])
            for name, writer in writers.items()
            if name in self._registers
        }
        self._registers.update(variables)
        return variables

    def _close_loop(self, variables: dict[str, Node], edges: list[Edge]) -> None:
        next_values = (self._add_phi([e.registers[name] for e in edges]) for name in variables)
        ir.add_back_edges(nodes := list(variables.values()), next_values)
        if len(edges) == 1 and edges[0].test:
            self._add_trip_count(nodes, ir.strip_negations(edges[0].test)[0])

    def _add_trip_count(self, variables: list[Node], test: Node) -> None:
        """Match an exit `test` that compares an induction variable with a loop invariant."""
        if test.op not in ("less", "equal"):
            return
        add = partial(self.graph.add_node, "add", 64)
        for (counter, stop), variable in product((test.inputs, test.inputs[::-1]), variables):
            path = ir.find_add_path(variable, ir.strip_read(counter))
            if path is None or not (steps := get_addends(variable.update_path)):
                continue
            if ir.find_ancestors([stop, *get_addends(path), *steps]).isdisjoint(variables):
                start = reduce(add, get_addends(path), variable.inputs[0])
                # A countdown may end at -1, which the test reads as unsigned.
                end = ir.strip_read(stop) if test.op == "equal" else stop
                trip_count = self.graph.add_node("trip_count", 64, start, end, reduce(add, steps))
                trip_count = add(trip_count, self.graph.add_const(int(test.op == "less")))
                for node in variables:
                    node.inputs.append(trip_count)
                return

    def _add_outgoing_edges(self, block: Block) -> None:
        graph, last = self.graph, block.instructions[-1] if block.instructions else None
        for target, predicate_value in block.successors:
            edge = Edge(self._registers, graph.path_condition)
            if last and last.predicate and last.name in ("bra", "ret", "exit", "trap"):
                test = self._lower_operand(last.predicate)
                test = test if predicate_value else graph.add_node("not", 1, test)
                refined = graph.refine_operands(test)
                registers = {name: refined.get(n, n) for name, n in self._registers.items()}
                condition = graph.add_node("logical_and", 1, graph.path_condition, test)
                edge = Edge(registers, condition, test)
            self._edges[target].append(edge)

    def _lower_operand(self, operand: str, bits: int = 64) -> Node:
        graph = self.graph
        if operand in self._registers:
            return self._registers[operand]
        if operand[0] == "!":
            return graph.add_node("not", 1, self._lower_operand(operand[1:]))
        if match := _INTEGER.fullmatch(operand):
            sign_bit = 2 ** (bits - 1)
            return graph.add_const((int(match[1], 0) + sign_bit) % (2 * sign_bit) - sign_bit)
        if match := _SPECIAL_REGISTER.fullmatch(operand):
            index = (BLOCK_START if match[2] == "tid" else GRID_START) + "xyz".index(match[3])
            size = graph.add_node("input", 32, value=index)
            return size if match[1] else graph.add_node("index", 32, size)
        if operand == "WARP_SZ":
            return graph.add_const(32)
        if operand == "%laneid":
            return graph.add_node("index", 32, graph.add_const(32))
        if not re.match(r"[a-zA-Z_$]", operand):
            return graph.add_node("data", 0)
        self._forwarding.variable_names[variable := graph.add_node("static", 64)] = operand
        return variable

    def _lower_instruction(self, instruction: Instruction, is_high_half_zero: bool) -> None:
        graph, destinations = self.graph, instruction.destinations
        predicate, name, modifiers, operands, _ = instruction
        addresses = [re.split(r"[\[\]+,\s]+", o)[1] for o in operands if o[0] == "["]
        if predicate:
            graph.add_use(self._lower_operand(predicate))
        if "global" in modifiers or not any(word.startswith(_ON_CHIP_SPACES) for word in modifiers):
            for address in map(self._lower_operand, addresses):
                if address.bits == 64:
                    graph.add_use(address, is_address=True)
        forwarded = self._forwarding.forward_offsets(instruction, addresses)
        if not destinations:
            return
        bits, types, node = _get_result_bits(instruction), parse_types(instruction), None
        if addresses:
            inputs, node = [], self._lower_parameter_load(instruction)
        else:
            # Only the last operand of a wide multiply-add is wider than the instruction's type.
            width = 64 if "wide" in modifiers else max([32, *(n for _, n in types)])
            inputs = [self._lower_operand(operand, width) for operand in operands[1:]]
            if is_high_half_zero and (name, modifiers) == ("cvt", ("u32", "u64")):
                node = inputs[0]
            elif len(destinations) == 1 and inputs:
                node = lower_arithmetic(graph, instruction, inputs)
        for register in destinations:
            is_forwarded = forwarded and not register.startswith("%p")  # `shfl` sets a predicate.
            result = (forwarded if is_forwarded else node) or graph.add_node("data", bits, *inputs)
            previous = self._registers.get(register) if predicate else None
            self._registers[register] = self._add_phi([previous or result, result])

    def _lower_parameter_load(self, load: Instruction) -> Node | None:
        name, parameters = load.operands[-1].strip("[]"), self._kernel.parameters
        if load.name != "ld" or name not in parameters or len(load.destinations) > 1:
            return None
        node = self.graph.add_node("input", 64, value=ARGUMENT_START + parameters.index(name))
        if _get_result_bits(load) == 64:
            return node
        node = self.graph.add_node("trunc", 32, node)
        is_extended = load.destinations[0].startswith("%rd")
        return self.graph.add_read(node, "s32" in load.modifiers) if is_extended else node


def _get_result_bits(instruction: Instruction) -> int:
    if instruction.name == "setp" or "pred" in instruction.modifiers:
        return 1
    types = parse_types(instruction)
    return types[0][1] * (2 if "wide" in instruction.modifiers else 1) if types else 0
