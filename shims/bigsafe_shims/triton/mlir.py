"""Reads and writes Triton IR in MLIR's generic form, where every op has the same syntax."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from .arguments import CompiledKernel

_OP_HEAD = re.compile(r'(?:(%[^\s:]+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_OP_TAIL = re.compile(r"(.*) : \(.*?\) -> (.*?) (loc\(.*\))")
_ARGUMENT = re.compile(r"(%[^\s:]+): (.*?) loc\(")


@dataclass(eq=False)
class Value:
    name: str
    type: str

    @property
    def element_type(self) -> str:
        return re.sub(r"^tensor<(?:\d+x)*(.*)>$", r"\1", self.type)

    @property
    def bits(self) -> int:
        """The width of an integer or a pointer, or else 0."""
        element = self.element_type
        return 64 if element.startswith("!tt.ptr") else int(element[1:]) if element[0] == "i" else 0


@dataclass(eq=False)
class Block:
    label: str
    arguments: list[Value]
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    properties: str = ""  # the text before the regions
    attributes: str = ""  # the text after the regions
    regions: list[list[Block]] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    location: str = ""

    def get_integer(self, key: str) -> int:
        return int(re.findall(rf"\b{key} = (-?\d+)", self.properties)[0])

    def walk_ops(self) -> Iterator["Op"]:
        yield self
        for block in chain.from_iterable(self.regions):
            for op in block.ops:
                yield from op.walk_ops()


class Module:
    def __init__(self, generic_ir: str) -> None:
        lines = [line.strip() for line in generic_ir.splitlines() if line.strip()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line[0] == "#")
        self._values: dict[str, Value] = {}
        self._lines = (line for line in lines if line[0] != "#")
        self.root = self._parse_op(next(self._lines))
        self.root.attributes = ""

    def get_source_line(self, op: Op) -> str:
        """Return the innermost ``file:line`` of `op` that is not in Triton's own library."""
        text = op.location
        while "#loc" in text:
            text = re.sub(r"#loc\d*", lambda alias: self._aliases[alias[0]], text)
        lines = [f"{file}:{line}" for file, line in re.findall(r'"([^"]*)":(\d+):', text)]
        return next((line for line in lines if "/triton/language/" not in line), "an unknown line")

    def __str__(self) -> str:
        aliases = [f"{alias} = {definition}" for alias, definition in self._aliases.items()]
        return "\n".join([*aliases, *_format_op(self.root)])

    def _parse_op(self, line: str) -> Op:
        if not (head := _OP_HEAD.fullmatch(line)):
            raise ValueError(f"unexpected Triton IR: {line}")
        result, count, name, operands, rest = head.groups()
        op = Op(name, [self._values[operand] for operand in operands.split(", ") if operand])
        if has_regions := rest.endswith("({"):
            op.properties = rest.removesuffix("({")
            rest = self._parse_regions(op)
        ((middle, types, op.location),) = _OP_TAIL.findall(rest)
        op.properties, op.attributes = (op.properties, middle) if has_regions else (middle, "")
        if result:
            names = [f"{result}#{k}" for k in range(int(count))] if count else [result]
            result_types = _split_types(types[1:-1]) if count else [types]
            op.results = list(map(self._define_value, names, result_types))
        return op

    def _parse_regions(self, op: Op) -> str:
        op.regions.append([])
        while not (line := next(self._lines)).startswith("})"):
            if line == "}, {":
                op.regions.append([])
            elif line[0] == "^":
                arguments = [self._define_value(*pair) for pair in _ARGUMENT.findall(line)]
                op.regions[-1].append(Block(re.split(r"[(:]", line)[0], arguments))
            else:
                op.regions[-1] = op.regions[-1] or [Block("^bb0", [])]
                op.regions[-1][-1].ops.append(self._parse_op(line))
        return line.removeprefix("})")

    def _define_value(self, name: str, type_name: str) -> Value:
        self._values[name] = Value(name, type_name)
        return self._values[name]


def load_module(text: str, context: Any) -> Any:
    """Parse `text`, in generic or custom form, into a Triton module."""
    from triton._C.libtriton import ir

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.ttir")
        path.write_text(text, "utf-8")
        module = ir.parse_mlir_module(str(path), context)
    module.context = context
    return module


def get_generic_ir(kernel: CompiledKernel) -> str:
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    context = ir.context()
    ir.load_dialects(context)
    make_backend(kernel.metadata.target).load_dialects(context)
    module = load_module(kernel.asm["ttir"], context)
    # Triton has no option for this form, but MLIR uses it to print an invalid module, and an
    # attribute with no dialect makes the module invalid.
    module.set_attr("generic", ir.builder(context).get_unit_attr())
    return str(module.str())


def _split_types(types: str) -> list[str]:
    parts = [""]
    for token in types.split(", "):
        is_nested = parts[-1].count("<") > parts[-1].count(">")
        parts[-1:] = [f"{parts[-1]}, {token}"] if is_nested else [parts[-1], token]
    return parts[1:]


def _format_op(op: Op) -> Iterator[str]:
    # Multiple results are named %x#0, %x#1 and so on, and are declared as %x:count.
    results = op.results[0].name.replace("#0", f":{len(op.results)}") + " = " if op.results else ""
    yield f'{results}"{op.name}"({", ".join(v.name for v in op.operands)}){op.properties}'
    for index, region in enumerate(op.regions):
        yield "}, {" if index else "({"
        for block in region:
            yield f"{block.label}({', '.join(f'{v.name}: {v.type}' for v in block.arguments)}):"
            for nested_op in block.ops:
                yield from _format_op(nested_op)
    inputs, outputs = (", ".join(v.type for v in values) for values in (op.operands, op.results))
    yield f"{'})' * bool(op.regions)}{op.attributes} : ({inputs}) -> ({outputs}) {op.location}"
