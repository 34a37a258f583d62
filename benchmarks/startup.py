"""The time that bigsafe adds to imports and to session creation, each in a new process."""

import compileall
import os
import statistics
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table

import bigsafe
import bigsafe_shims

ROUNDS = 5
CREATE_SESSION = "onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"
# For each step, the setup code and the timed statement.
STEPS = {
    "import bigsafe, after wrapt": ("import wrapt", "import bigsafe"),
    "import bigsafe and wrapt, after torch": ("import torch", "import bigsafe"),
    "The first session, of MiniLM": ("import bigsafe, onnxruntime", CREATE_SESSION),
    "A later session": (f"import bigsafe, onnxruntime; {CREATE_SESSION}", CREATE_SESSION),
}


def time_statement(setup: str, statement: str, model_path: str, mode: str) -> float:
    script = f"import sys; from time import perf_counter; {setup}"
    script += f"; start = perf_counter(); {statement}; print(perf_counter() - start)"
    environment = os.environ | {"BIGSAFE_MODE": mode}
    command = [sys.executable, "-c", script, model_path]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    for package in (bigsafe, bigsafe_shims):  # As pip does.
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    model_path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    table = Table("Step", "Mode off, ms", "Guarded, ms")
    for name, step in STEPS.items():
        rounds = [
            [time_statement(*step, model_path, mode) for mode in ("off", "repair")]
            for _ in range(ROUNDS)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        table.add_row(name, *(f"{1000 * median:.0f}" for median in medians))
    Console().print(table)


if __name__ == "__main__":
    main()
