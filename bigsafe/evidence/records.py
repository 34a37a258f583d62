"""Evidence format 1. Each record is a measured run or a cited report."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from bigsafe.planning.calls import Call, Operand, Target

FORMAT = 1
SHIPPED_DIRECTORY = Path(__file__).parent / "data"
FAILURE_VERDICTS = ("silent", "crash", "loud")
VERDICTS = ("right", *FAILURE_VERDICTS, "refused", "timed out", "skipped")

_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("op", *Target._fields, "variant", "verdict", "source", "case"), (str,)),
    **dict.fromkeys(("inputs", "outputs"), (list,)),
    "detail": (str,),
    "seconds": (float, int),
    "guarded": (bool,),
}


def _check_type(name: str, value: object, expected: tuple[type, ...]) -> None:
    if type(value) not in expected:
        raise TypeError(f"{name} must be of type {expected[0].__name__}, not {value!r}")


def _parse_operand(fields: list[Any]) -> Operand:
    _check_type("an operand", fields, (list,))
    name, shape, strides, itemsize, axes = fields
    _check_type("an operand's name", name, (str,))
    _check_type(f"the itemsize of {name!r}", itemsize, (int,))
    for field, values, expected in (
        ("shape", shape, (int,)),
        ("strides", strides, (int,)),
        ("axes", axes, (str, NoneType)),
    ):
        _check_type(f"the {field} of {name!r}", values, (list,))
        for value in values:
            _check_type(f"each item in the {field} of {name!r}", value, expected)
    if not len(shape) == len(strides) == len(axes) or min([itemsize - 1, *shape]) < 0:
        raise ValueError(
            f"{name!r} needs a positive itemsize, and a size, stride and label per axis"
        )
    return Operand(name, tuple(shape), tuple(strides), itemsize, tuple(axes))


class Record(NamedTuple):
    call: Call
    verdict: str
    source: str  # the hardware of the run, or the URL of the report
    case: str = ""
    detail: str = ""
    seconds: float = 0
    guarded: bool = False  # A guarded run is no evidence about the library itself.

    def to_json(self) -> str:
        call = self.call
        fields = {"format": FORMAT, "op": call.op, **call.target._asdict(), **self._asdict()}
        fields |= {"variant": call.variant, "inputs": call.inputs, "outputs": call.outputs}
        del fields["call"]
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, line: str) -> "Record":
        fields = json.loads(line)
        if fields["format"] != FORMAT:
            raise ValueError(f"format {fields['format']!r} needs a newer bigsafe")
        for name, expected in _FIELD_TYPES.items():
            _check_type(name, fields[name], expected)
        if fields["verdict"] not in VERDICTS:
            raise ValueError(f"valid verdicts are {', '.join(VERDICTS)}")
        inputs, outputs = (tuple(map(_parse_operand, fields[s])) for s in ("inputs", "outputs"))
        target = Target(*(fields[name] for name in Target._fields))
        call = Call(fields["op"], target, inputs, outputs, variant=fields["variant"])
        return cls(call, *(fields[name] for name in cls._fields[1:]))


def read_records(path: Path) -> Iterator[Record]:
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if line.strip():
            try:
                yield Record.from_json(line)
            except (ValueError, KeyError, TypeError) as error:
                message = f"{os.fspath(path)!r}, line {number}, is not evidence: {error}"
                raise ValueError(message) from None


def read_shipped_records() -> Iterator[Record]:
    return (
        record
        for path in sorted(SHIPPED_DIRECTORY.glob("*.jsonl"))
        for record in read_records(path)
    )
