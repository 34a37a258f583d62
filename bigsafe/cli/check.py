import json
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from bigsafe_shims.onnxruntime.model_report import ModelReport


def run_command(parser: ArgumentParser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("model", type=Path, help="an .onnx or .ort file")
    add("--shape", type=_parse_shape, action="append", metavar="NAME=DIMS", help="of an input")
    add("--provider", type=_parse_provider, default="cuda", help="such as cpu; default: cuda")
    add("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    from bigsafe_shims.onnxruntime.model_report import ModelAnalyzer

    try:
        analyzer = ModelAnalyzer(options.model, options.provider, dict(options.shape or ()))
        report = analyzer.build_report()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print_report(report, Console(markup=False, highlight=False, emoji=False))
    return report.hazard


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition("=")
    dims = dims.lower().strip(" []()")
    sizes = re.split(r"\s*[,x\s]\s*", dims) if dims else []
    if not name.strip() or not all(size.isdecimal() for size in sizes):
        raise ArgumentTypeError(f"{text!r} is not of the form input_ids=64,512")
    return name.strip(), tuple(map(int, sizes))


def _parse_provider(text: str) -> str:
    if not find_spec("onnxruntime"):
        raise ArgumentTypeError("the check needs onnxruntime: the result depends on its version")
    from onnxruntime import get_all_providers

    providers = [name.lower().removesuffix("executionprovider") for name in get_all_providers()]
    if (name := text.strip().lower().removesuffix("executionprovider")) not in (*providers, "rocm"):
        raise ArgumentTypeError(f"valid providers are {', '.join(sorted(providers))}")
    return name


def _print_report(report: "ModelReport", console: Console) -> None:
    console.print(f"{report.target}, with {report.shapes!r}")
    node_groups = defaultdict(list)  # Layers repeat, so nodes of one op and size share a row.
    for node in report.nodes:
        node_groups[node.op, node.elements, node.value].append(node.node or node.tensor)
    if report.hazard:
        table = _create_table("Nodes at risk", "Op", "Elements", "Value", "Node")
        for key, (name, *others) in node_groups.items():
            _add_row(table, *key, f"{name} and {len(others)} more" if others else name)
        console.print(table)
    title = "Dynamic axes, each with the others held constant"
    table = _create_table(title, "Axis", "Size", "Largest safe", "First at risk")
    for axis in report.axes:
        first_nodes = dict.fromkeys(f"{node.op} at {node.elements}" for node in axis.nodes[:3])
        largest_safe = "any" if axis.largest_safe is None else axis.largest_safe
        _add_row(table, axis.axis, axis.now, largest_safe, "; ".join(first_nodes))
    console.print(table)
    if report.not_sized:
        console.print(f"The output shapes of {report.not_sized!r} are known only at run time.")
    console.print(f"Hazard. Repair: {report.repair}." if report.hazard else "No hazard.")


def _create_table(title: str, *headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, title=title, title_justify="left")


def _add_row(table: Table, *cells: int | str) -> None:
    """Names come from the model, so terminal control characters in `cells` are escaped."""
    texts = (f"{cell:,}" if isinstance(cell, int) else cell for cell in cells)
    table.add_row(*(Text(text if text.isprintable() else repr(text)) for text in texts))
