"""Real workers of each kind run a call for which torch silently returns a wrong result."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import find_free_port, run_server

WORKERS = Path(__file__).parent / "workers"
RUN = ["bigsafe", "run", sys.executable, "-m"]
UVICORN = ["uvicorn", "--port={port}", "--workers=2", "--lifespan=off", "--log-level=error"]
GUNICORN = ["gunicorn", "--bind=127.0.0.1:{port}", "--workers=2", "--timeout=300"]


@pytest.mark.parametrize(
    "command",
    [
        [*UVICORN, "large_stride_guarded:asgi"],
        [*RUN, *UVICORN, "large_stride:asgi"],
        [*GUNICORN, "--preload", "large_stride_guarded:wsgi"],
        [*RUN, *GUNICORN, "large_stride:wsgi"],
    ],
    ids=["uvicorn", "run uvicorn", "gunicorn with preload", "run gunicorn"],
)
def test_every_worker_of_a_server(command, tmp_path):
    responses, deadline = {}, time.monotonic() + 120
    with (
        run_server(command, WORKERS, HOME=str(tmp_path)) as (client, _),
        ThreadPoolExecutor(4) as pool,
    ):
        while len(responses) < 2 and time.monotonic() < deadline:
            responses |= dict(pool.map(lambda _: client.get("/").json(), range(8)))
    assert list(responses.values()) == [[1, 2]] * 2


def run_bigsafe(*arguments, **environment):
    command = [sys.executable, "-m", "bigsafe", "run", *arguments]
    return subprocess.run(
        command,
        cwd=WORKERS,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def collect_results(*arguments, **environment):
    process = run_bigsafe(*arguments, **environment)
    assert process.returncode == 0, process.stderr
    lines = process.stdout.splitlines()
    return [json.loads(line[7:]) for line in lines if line.startswith("result ")]


def assert_error_is_preserved(error):
    assert error[:3] == [True, "aten.cummax", 2**32 + 1]
    assert "aten.cummax is too large for 32-bit indexing" in error[3]


def test_the_program_is_wrong_unguarded():
    assert collect_results("--mode", "off", sys.executable, "large_stride.py", "inline") == [[1, 1]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pool(method):
    assert collect_results(sys.executable, "large_stride.py", method) == [[1, 2]]
    assert_error_is_preserved(
        *collect_results("--mode= Strict", "--", sys.executable, "large_stride.py", method)
    )


def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    assert collect_results(*torchrun, *address, "large_stride.py", "inline") == [[1, 2]] * 2


def test_ray(tmp_path):
    # Without this file, Ray asks cloud metadata addresses where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    local |= {"HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    assert collect_results(sys.executable, "large_stride.py", "ray", **local) == [[1, 2]]
    assert_error_is_preserved(
        *collect_results("--mode=strict", sys.executable, "large_stride.py", "ray", **local)
    )


@pytest.mark.parametrize(("mode", "expected"), [("", "False"), ("strict", "True strict")])
def test_vllm_entry_point(python, mode, expected):
    """As vllm.plugins.load_general_plugins does it, which may happen more than once."""
    script = """
        import sys
        from importlib.metadata import entry_points
        for plugin in [*entry_points(group="vllm.general_plugins")] * 2:
            plugin.load()()
        module = sys.modules.get("bigsafe")
        print(bool(module), *[module.status().mode] if module else [])
    """
    assert python(script, BIGSAFE_MODE=mode).stdout.strip() == expected


def test_run_keeps_arguments_exit_status_path_and_another_sitecustomize(tmp_path):
    (directory := tmp_path / "dossier été").mkdir()
    (directory / "sitecustomize.py").write_text("is_user_module = True")
    script = """import sys, sitecustomize
print(sys.argv[1:], sitecustomize.is_user_module, sys.modules["bigsafe"].status().limit)
sys.exit(7)"""
    process = run_bigsafe(
        "--limit", "2**12", sys.executable, "-c", script, "--mode", "a b", PYTHONPATH=str(directory)
    )
    assert (process.returncode, process.stderr) == (7, "")
    assert process.stdout == "['--mode', 'a b'] True 4096\n"


def test_run_warns_when_a_child_cannot_be_guarded():
    process = run_bigsafe("env", "BIGSAFE_MODE=invalid", sys.executable, "-c", "pass")
    assert "is NOT guarded" in process.stderr
    assert "valid modes are" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name a command"),
        (["--limit=lots", "true"], 2, "valid limits"),
        (["no such program"], 127, "cannot start 'no such program': No such file or directory\n"),
    ],
)
def test_run_names_the_cause_of_bad_input(arguments, status, cause):
    process = run_bigsafe(*arguments)
    assert process.returncode == status
    assert cause in process.stderr
