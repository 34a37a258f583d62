"""Selects the cases, runs those with no saved result, and appends each result to a file."""

import os
import platform
from argparse import Namespace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bigsafe import settings
from bigsafe.evidence.records import FAILURE_VERDICTS, read_records, read_shipped_records
from bigsafe.planning.calls import Target
from bigsafe.probe import cases, report
from bigsafe.probe.pool import PoolConfig, run_cases

_GIB = 2**30
_DEFAULT_TIMEOUTS = {"cuda": 30, "cpu": 120}


def run_probe(options: Namespace) -> int:
    """Raises ValueError or OSError for invalid `options` or input files."""
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device")
    config = _build_config(options, device)
    selected = _select_cases(options, device, config)
    path = options.results or Path(f"bigsafe-probe{'-guarded' * options.guarded}.jsonl")
    saved = read_records(path) if path.exists() else ()
    results = {(e.call.target, e.call.op, e.case): e for e in saved if e.guarded == options.guarded}
    keys = [(config.get_target(case), case.op, case.name) for case in selected]
    pending = [case for case, key in zip(selected, keys, strict=True) if key not in results]

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    exit_status = 0
    with path.open("a", encoding="utf-8") as file, Progress(*columns, console=console) as progress:
        task = progress.add_task("Probing", total=len(keys), completed=len(keys) - len(pending))
        try:
            for result in run_cases(pending, config):
                case, entry, _ = result
                results[entry.call.target, case.op, case.name] = entry
                print(entry.to_json(), file=file, flush=True)
                if options.scripts and entry.verdict in FAILURE_VERDICTS:
                    report.write_reproducer(result, config.provider, options.scripts)
                progress.advance(task)
        except KeyboardInterrupt:
            console.print("Interrupted. The same command resumes the probe.")
            exit_status = 130
    entries = [results[key] for key in keys if key in results]
    if options.json:
        print("[" + ",\n".join(entry.to_json() for entry in entries) + "]")
    else:
        report.print_tables(entries, Console())
    console.print(f"Results are in {str(path)!r}.", markup=False)
    return exit_status


def _select_cases(options: Namespace, device: str, config: PoolConfig) -> list[cases.Case]:
    paths = options.templates or sorted(cases.TEMPLATE_DIRECTORY.glob("*.jsonl"))
    templates = cases.read_templates(paths)

    def matches_any(name: str, globs: list[str]) -> bool:
        names = name.lower(), name.lower().partition(".")[2]
        return not globs or any(fnmatchcase(n, glob.lower()) for n in names for glob in globs)

    # A slow kernel delays concurrent cases, so the default run omits those known to be slow.
    slow_cases = {
        (entry.call.op, entry.case)
        for entry in read_shipped_records()
        if entry.call.target.device == device
        and (entry.verdict == "timed out" or entry.seconds > _DEFAULT_TIMEOUTS[device] / 4)
    }
    selected = [
        case
        for case in cases.generate_cases(templates, device, settings.get_settings().limit)
        if case.op.partition(".")[0] in config.targets
        and (options.full or (case.priority <= 1 and (case.op, case.name) not in slow_cases))
        and matches_any(case.op, options.op)
        and matches_any(case.name, options.case)
    ]
    if not selected:
        raise ValueError(f"no case matches among the runtimes that are installed for {device}")
    if options.seed is None:
        return selected
    return [cases.randomize_case(case, options.seed) for case in selected if case.element_count]


def _build_config(options: Namespace, device: str) -> PoolConfig:
    provider = options.provider or f"{device.upper()}ExecutionProvider"
    targets: dict[str, Target] = {}
    for runtime in options.runtime or set(cases.RUNTIMES.values()):
        available = _find_targets(runtime, device, provider) if find_spec(runtime) else {}
        if options.runtime and not available:
            raise ValueError(f"{runtime} is not installed for {device}")
        targets |= available
    core_count = os.cpu_count() or 1
    if device == "cuda":
        free_bytes, hardware = torch.cuda.mem_get_info()[0], torch.cuda.get_device_name()
        worker_count = options.jobs or max(min(core_count // 2, free_bytes // (18 * _GIB)), 1)
        memory = free_bytes - worker_count * _GIB  # Each CUDA context takes 1 GiB.
    else:
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        worker_count, hardware = options.jobs or 1, f"an {platform.machine()} CPU"
        memory = min(total_bytes * 3 // 4, 16 * 10**9)
    memory = int(options.memory * 10**9) if options.memory else memory
    timeout = options.timeout or _DEFAULT_TIMEOUTS[device]
    return PoolConfig(targets, provider, hardware, options.guarded, worker_count, memory, timeout)


def _find_targets(runtime: str, device: str, provider: str) -> dict[str, Target]:
    if runtime == "torch":
        from bigsafe_shims.torch.describe import get_target

        return {"aten": get_target(torch.device(device))}
    if runtime == "onnxruntime":
        import onnxruntime

        from bigsafe_shims.onnxruntime.loaded_model import get_provider_target

        is_available = provider in onnxruntime.get_available_providers()
        return {"onnx": get_provider_target(provider)} if is_available else {}
    if device != "cuda":
        return {}
    import cupy
    from cupy_backends.cuda.libs import cublas

    from bigsafe_shims.cublas.describe import format_version

    handle = cupy.cuda.device.get_cublas_handle()
    versions = {"cupy": cupy.__version__, "cublas": format_version(cublas.getVersion(handle))}
    return {name: Target(name, version, device) for name, version in versions.items()}
