import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def run_command(parser: ArgumentParser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("--full", action="store_true", help="run every case, not only those of high priority")
    add("--guarded", action="store_true", help="run the cases under bigsafe")
    add("--seed", type=int, help="randomize the sizes and row lengths")
    add("--device", type=_parse_name, choices=("cuda", "cpu"), help="default: cuda if available")
    add("--runtime", type=_parse_name, action="append", choices=("torch", "onnxruntime", "cupy"))
    add("--provider", help="the ONNX Runtime provider; default: the device's")
    add("--op", type=_parse_list, action="extend", default=[], help="globs, such as aten.cum*")
    add("--case", action="append", default=[], help="a glob on case names, such as '*stride*'")
    add("--results", type=Path, metavar="FILE", help="default: bigsafe-probe.jsonl")
    add("--scripts", type=Path, metavar="DIRECTORY", help="write a reproducer for each failure")
    add("--json", action="store_true", help="print the results as JSON, not as a table")
    add("--templates", type=Path, action="append", metavar="FILE", help="probe your own calls")
    add("--timeout", type=_parse_positive, metavar="SECONDS", help="for each case")
    add("--memory", type=_parse_positive, metavar="GB", help="for all running cases together")
    add("--jobs", type=int, choices=range(1, 65), metavar="N", help="cases to run in parallel")
    options = parser.parse_args(argv)
    if not find_spec("torch"):
        parser.error("the probe needs torch to create and compare its tensors")
    from bigsafe.probe.command import run_probe

    try:
        return run_probe(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def _parse_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_name(text: str) -> str:
    return text.strip().lower()


def _parse_positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a positive number")
