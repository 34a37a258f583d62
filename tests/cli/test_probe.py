"""The probe, through its command line, at sizes that a lowered limit scales down."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from rich.console import Console

from bigsafe.evidence.records import FAILURE_VERDICTS, SHIPPED_DIRECTORY, VERDICTS, read_records
from bigsafe.probe import cases, report

# Each fails only above the lowered limit of 2^16.
IS_LARGE = "x0.numel() > 2**16"
CALLS_BY_VERDICT = {
    "right": "x0 * 2",
    "silent": "[y := x0.new_empty(x0.shape), y.view(-1)[:2**16].copy_(x0.view(-1)[:2**16])][0]",
    "crash": f"__import__('ctypes').string_at(0) if {IS_LARGE} else x0 * 2",
    "timed out": f"__import__('time').sleep(600) if {IS_LARGE} else x0 * 2",
    "loud": f"x0.view(7) if {IS_LARGE} else x0 * 2",
    "skipped": f"torch.ones(2**33) if {IS_LARGE} else x0 * 2",
}


def build_command(directory, *arguments):
    base_arguments = "-m", "bigsafe", "probe", "--device", "CPU", "--json", "--case", "*2^31"
    environment = os.environ | {"BIGSAFE_LIMIT": "2**16"}
    return {
        "args": [sys.executable, *base_arguments, *arguments],
        "cwd": directory,
        "env": environment,
    }


def run_probe(directory, *arguments):
    result = subprocess.run(
        **build_command(directory, *arguments), capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def write_templates(directory, calls):
    inputs = [{"shape": ["N", 64]}]
    templates = [
        {"op": f"aten.{name}", "call": call, "inputs": inputs, "dtypes": ["float32"]}
        for name, call in calls.items()
    ]
    (directory / "injected.jsonl").write_text("\n".join(map(json.dumps, templates)))
    return "--templates", "injected.jsonl"


def test_injected_bugs_get_verdicts_and_reproducers(tmp_path):
    options = "--timeout", "8", "--memory", "8", "--jobs", "2", "--scripts", "for upstream"
    results = run_probe(tmp_path, *write_templates(tmp_path, CALLS_BY_VERDICT), *options)
    assert {result["op"]: result["verdict"] for result in results} == {
        f"aten.{verdict}": verdict for verdict in CALLS_BY_VERDICT
    }
    scripts = sorted((tmp_path / "for upstream").iterdir())
    assert [script.name.split("_")[1] for script in scripts] == ["crash", "loud", "silent"]
    assert "import bigsafe" not in scripts[2].read_text()
    output = subprocess.check_output([sys.executable, scripts[2]], text=True)
    overflow_count = results[1]["inputs"][0][1][0] * 64 - 2**16
    # malloc may return zeros, not the poisoned block, and 2% of the correct values are near zero.
    assert (
        0.95 * overflow_count < int(output.removesuffix(" elements are wrong\n")) <= overflow_count
    )


def test_interrupted_probe_keeps_its_results_and_resumes(tmp_path):
    blocking_call = (
        "__import__('time').sleep(600) if not __import__('os').path.exists('go') else x0 * 2"
    )
    templates = write_templates(tmp_path, {"first": "x0 * 2", "second": blocking_call})
    results_path = tmp_path / "bigsafe-probe.jsonl"
    with subprocess.Popen(
        **build_command(tmp_path, *templates), stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (results_path.exists() and results_path.read_text()):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    first = results_path.read_text()
    assert (process.returncode, first.count("\n")) == (130, 1)
    (tmp_path / "go").touch()
    assert [result["verdict"] for result in run_probe(tmp_path, *templates)] == ["right", "right"]
    assert results_path.read_text().startswith(first)
    assert results_path.read_text().count("\n") == 2


def test_guarded_run_of_shipped_templates(tmp_path):
    results = run_probe(tmp_path, "--guarded", "--op", " CumSum, onnx.Erf")
    assert {(r["op"], r["verdict"], r["detail"], r["guarded"]) for r in results} == {
        (op, "right", "chunked", True) for op in ("aten.cumsum", "onnx.CumSum", "onnx.Erf")
    }


def test_seed_gives_the_same_random_shapes_with_and_without_the_guard(tmp_path):
    options = [(), ("--seed", "1"), ("--seed", "1", "--guarded")]
    runs = [run_probe(tmp_path, "--op", "aten.cummin", *extra) for extra in options]
    default, seeded, guarded = ([result["inputs"][0][1] for result in run] for run in runs)
    assert default != seeded == guarded


def test_finds_a_real_bug_at_real_size(tmp_path):
    results = run_probe(tmp_path, "--op", "aten.cummax", "--case", "*along the scan")
    assert [r["verdict"] for r in results if "stride" in r["case"]] == ["silent"]


def test_filter_without_matches_is_an_error(tmp_path):
    result = subprocess.run(
        **build_command(tmp_path, "--op", "nothing"), capture_output=True, check=False
    )
    assert result.returncode == 2
    assert b"no case matches" in result.stderr


def test_tables_are_not_truncated_in_a_narrow_terminal(capsys):
    report.print_tables(list(read_records(SHIPPED_DIRECTORY / "cuda.jsonl")), Console(width=80))
    output = capsys.readouterr().out
    assert "\N{HORIZONTAL ELLIPSIS}" not in output
    assert {"onnxruntime", *" ".join(VERDICTS).split()} <= set(output.split())


def test_case_names_are_unique():
    templates = cases.read_templates(sorted(cases.TEMPLATE_DIRECTORY.glob("*.jsonl")))
    names = [case.id for case in cases.generate_cases(templates, "cuda", 2**31 - 1)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("prefixes", "min_count"), [("aten", 150), ("onnx", 80), (("cupy", "cublas"), 40)]
)
def test_shipped_cuda_evidence_covers_enough_ops(prefixes, min_count):
    entries = read_records(SHIPPED_DIRECTORY / "cuda.jsonl")
    measured_ops = {e.call.op for e in entries if e.verdict in ("right", *FAILURE_VERDICTS)}
    assert sum(op.startswith(prefixes) for op in measured_ops) >= min_count
