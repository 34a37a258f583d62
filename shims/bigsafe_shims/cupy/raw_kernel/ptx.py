"""Parses one kernel from PTX: its parameters and its basic blocks."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from bigsafe.range_analysis.kernel_checker import IRUnavailableError

_STATEMENT = re.compile(r"\.loc\s[^\n]*|[\w$]+:(?!:)|(?:@!?%?\w+\s+)?[.a-z][^;]*;")
_INSTRUCTION = re.compile(r"(?:@(!?%?\w+)\s+)?([\w.:]+)\s*(.*);", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_TERMINATORS = ("bra", "brx", "ret", "exit", "trap")
_NO_RESULT_OPS = ("bra", "bar", "barrier", "call", "nanosleep")


class Instruction(NamedTuple):
    predicate: str  # empty if unconditional; a leading "!" negates it
    name: str
    modifiers: tuple[str, ...]
    operands: list[str]
    line: str

    @property
    def destinations(self) -> list[str]:
        has_no_result = self.name in _NO_RESULT_OPS and "red" not in self.modifiers
        if has_no_result or not self.operands or self.operands[0][0] == "[":
            return []
        return re.findall(r"[%\w$]+", self.operands[0])


@dataclass(eq=False)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    # Each successor, with the value of the last instruction's predicate that selects it.
    successors: list[tuple["Block", bool]] = field(default_factory=list)


class Kernel(NamedTuple):
    parameters: list[str]
    blocks: list[Block]  # in reverse postorder
    callees: set[str]  # functions of the same source that were not inlined


def parse_kernel(ptx: str, name: str) -> Kernel:
    files = dict(re.findall(r'^\s*\.file\s+(\d+)\s+"(.*?)"', ptx, re.MULTILINE))
    ptx = re.sub(r"//.*", "", ptx)
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)[^{{;]*\{{", ptx)
    if entry is None:
        raise IRUnavailableError(f"its PTX has no entry named {name}")
    parameters = re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", entry[1].strip())
    blocks = _parse_blocks(_extract_body(ptx, entry.end()), files)
    calls = (i for block in blocks for i in block.instructions if i.name == "call")
    callees = {next(o for o in call.operands if o[0] != "(") for call in calls}
    return Kernel(parameters, blocks, {f for f in callees if not re.match("__|vprintf", f)})


def find_loop_blocks(header: Block, blocks: list[Block]) -> list[Block]:
    """Return the blocks that have a path back to `header`."""
    candidates = blocks[blocks.index(header) :]
    loop: set[Block] = set()
    count = -1
    while count != (count := len(loop)):
        loop |= {b for b in candidates if any(to is header or to in loop for to, _ in b.successors)}
    return [block for block in candidates if block in loop]


def _extract_body(ptx: str, start: int) -> str:
    depth = 1
    for brace in re.finditer("[{}]", ptx[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return ptx[start : start + brace.start()]
    raise IRUnavailableError("its PTX is truncated")


def _parse_blocks(body: str, files: dict[str, str]) -> list[Block]:
    blocks, labels, jump_tables = [Block()], {}, {}
    line, label = "an unknown line", ""
    for statement in _STATEMENT.findall(body):
        if statement.split()[0] == ".loc":
            file, line_number = statement.split()[1:3]
            if line_number != "0" and "/include/" not in files.get(file, ""):
                line = f"line {line_number} of {files.get(file, '').rpartition('/')[2]}"
        elif statement.endswith(":"):
            blocks.append(Block())
            labels[label := statement[:-1]] = blocks[-1]
        elif statement.startswith(".branchtargets"):
            jump_tables[label] = re.findall(r"[\w$]+", statement)[1:]
        elif statement[0] != "." and (match := _INSTRUCTION.fullmatch(statement)):
            name, *modifiers = match[2].split(".")
            operands = _OPERAND.findall(match[3])
            instruction = Instruction(match[1] or "", name, tuple(modifiers), operands, line)
            blocks[-1].instructions.append(instruction)
            if name in _TERMINATORS:
                blocks.append(Block())
    for block, next_block in pairwise(blocks):
        last = block.instructions[-1] if block.instructions else None
        if last and last.name in ("bra", "brx"):
            targets = jump_tables.get(last.operands[-1], last.operands)
            block.successors += [(labels[target], True) for target in targets]
        if not last or last.predicate or last.name not in _TERMINATORS:
            block.successors.append((next_block, False))
    return _sort_reverse_postorder(blocks[0])


def _sort_reverse_postorder(entry: Block) -> list[Block]:
    postorder, visited, stack = [], {entry}, [entry]
    while stack:
        if unvisited := [to for to, _ in stack[-1].successors if to not in visited]:
            visited.add(unvisited[0])
            stack.append(unvisited[0])
        else:
            postorder.append(stack.pop())
    return postorder[::-1]
