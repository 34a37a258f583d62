"""A quick, seeded share of the differential fuzzers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("runtime", "case_count"), [("torch", 2000), ("onnx", 1000)])
def test_guarded_results_equal_unguarded_ones(runtime, case_count):
    command = [sys.executable, "-m", "fuzz", runtime, f"--cases={case_count}", "--seed=0"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert int(re.search(r"(\d+) repaired", result.stdout)[1]) > case_count // 2
