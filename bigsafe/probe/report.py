"""The probe's table, and scripts that reproduce its failures."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from pprint import pformat
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bigsafe.evidence.records import FAILURE_VERDICTS, VERDICTS, Record
from bigsafe.probe.pool import CaseResult

_VERDICT_STYLES = {"silent": "bold red", "crash": "red", "loud": "yellow"}


def _create_table(*headers: str, title: str | None = None) -> Table:
    """The table fits 80 columns. Long names are wrapped, never truncated."""
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, title=title, box=box.SIMPLE_HEAD, padding=0)


def print_tables(entries: Sequence[Record], console: Console) -> None:
    failures = _create_table("Op", "Case", "Verdict", "Detail", title="Failures")
    by_target = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.call.op, entry.case)):
        by_target[entry.call.target].append(entry)
        if entry.verdict in FAILURE_VERDICTS:
            verdict = Text(entry.verdict, _VERDICT_STYLES[entry.verdict])
            detail = Text(entry.detail[:80])
            failures.add_row(Text(entry.call.op), Text(entry.case), verdict, detail)
    totals = _create_table("Library", "Ops", *VERDICTS, "Median s")
    for target, group in by_target.items():
        counts = Counter(entry.verdict for entry in group)
        executed = [entry for entry in group if entry.verdict != "skipped"]
        seconds = f"{median(entry.seconds for entry in executed):.2f}" if executed else ""
        op_count = len({entry.call.op for entry in executed})
        totals.add_row(str(target), str(op_count), *(str(counts[v]) for v in VERDICTS), seconds)
    if failures.rows:
        console.print(failures)
    console.print(totals)


def write_reproducer(result: CaseResult, provider: str, output_directory: Path) -> None:
    """Write the differential test and the case of `result` as a script that needs no bigsafe."""
    case, entry, request = result
    if request is None:
        return
    runner = {"torch": "run_torch", "onnxruntime": "run_onnx", "cupy": "run_cupy"}[case.runtime]
    files = ["differential_test.py"] + ([] if case.runtime == "torch" else [f"{runner}.py"])
    if case.runtime == "onnxruntime":
        runner = f"lambda *args: run_onnx({provider!r}, *args)"
    summary = f"{case.id} with {entry.call.target}: {entry.verdict}. {entry.detail}"
    parts = [
        f"# {summary!a}\nCASE = {pformat(request.spec, width=100)}\nSIZE = {request.n}\n",
        *(Path(__file__).with_name(name).read_text("utf-8") for name in files),
        f"test = DifferentialTest(CASE, {runner})\n"
        "test.run_small()\n"
        'print(test.check_outputs(*test.run_large(SIZE), SIZE), "elements are wrong")\n',
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W+", "_", case.id, flags=re.ASCII).strip("_")
    (output_directory / f"{name}.py").write_text("\n\n".join(parts), "utf-8")
