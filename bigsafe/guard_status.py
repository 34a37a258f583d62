"""The state of each guard, and the calls that it could not check."""

import logging
import sys
from typing import NamedTuple

from bigsafe import settings
from bigsafe.eventlog import Action, get_counts, log_once
from bigsafe.planning.calls import parse_release


class _GuardSpec(NamedTuple):
    trigger: str  # the module whose import installs the guard
    shim_module: str  # in bigsafe_shims; it defines `declare_shim`
    package: str  # the one whose `__version__` is the runtime's


GUARD_SPECS = {
    "torch": _GuardSpec("torch", "torch.hooks", "torch"),
    "onnxruntime": _GuardSpec("onnxruntime", "onnxruntime.hooks", "onnxruntime"),
    "cupy": _GuardSpec("cupy", "cupy.hooks", "cupy"),
    "cupy.cublas": _GuardSpec("cupy_backends.cuda.libs.cublas", "cublas.hooks", "cupy"),
    "nvmath.cublas": _GuardSpec("nvmath.bindings.cublas", "cublas.hooks", "nvmath"),
    "nvmath.cublasLt": _GuardSpec("nvmath.bindings.cublasLt", "cublas.lt_hooks", "nvmath"),
    "ggml": _GuardSpec("ggml", "ggml.hooks", "ggml"),
    "llama.cpp": _GuardSpec("llama_cpp", "ggml.llama_hooks", "llama_cpp"),
    "cudf": _GuardSpec("pylibcudf", "cudf.hooks", "pylibcudf"),
    "cupy.RawKernel": _GuardSpec("cupy", "cupy.raw_kernel.hooks", "cupy"),
    "triton": _GuardSpec("triton", "triton.hooks", "triton"),
    "torch.compile": _GuardSpec("torch._inductor.graph", "inductor.hooks", "torch"),
}
# The newest release of each package that CI tests. Version numbers past these do not count.
NEWEST_TESTED = {
    "cupy": (14, 3),
    "ggml": (0, 0, 45),
    "llama_cpp": (0, 3, 16),
    "nvmath": (1, 1),
    "onnxruntime": (1, 32),
    "pylibcudf": (24, 12),
    "torch": (2, 16),
    "triton": (3, 9),
}
_MAX_GAPS = 100


class GuardStatus(NamedTuple):
    """One runtime's guard. `gaps` lists what it met in this process and could not check."""

    state: str  # "guarded", "waiting", "off" or "failed"
    detail: str
    gaps: tuple[str, ...] = ()
    version: str | None = None  # the runtime's, once it is imported
    is_newer_than_tested: bool = False


class Status(NamedTuple):
    mode: str
    limit: int
    allow: tuple[str, ...]
    guards: dict[str, GuardStatus]
    counts: dict[tuple[str, Action], int]  # of this process's events, by op and action

    def __str__(self) -> str:
        lines = [f"mode {self.mode}, limit {self.limit:,}, allow {', '.join(self.allow) or 'none'}"]
        for name, guard in self.guards.items():
            caveat = ", newer than the tested releases" * guard.is_newer_than_tested
            version = f" Version {guard.version}{caveat}." if guard.version else ""
            lines.append(f"{name}: {guard.state}. {guard.detail}{version}")
            lines.extend(f"  not checked: {gap}" for gap in guard.gaps)
        lines.extend(f"{op}: {n:,} {action}" for (op, action), n in sorted(self.counts.items()))
        return "\n".join(lines)


statuses = {
    name: GuardStatus("waiting", f"The guard is installed when {spec.trigger} is imported.")
    for name, spec in GUARD_SPECS.items()
}


def status() -> Status:
    """Return what is guarded in this process, what is not, and why."""
    active_settings = settings.get_settings()
    guards = dict(statuses)
    if active_settings.mode == "off":
        guards = dict.fromkeys(guards, GuardStatus("off", "The mode is off."))
    versioned = {name: _add_version(guard, name) for name, guard in guards.items()}
    return Status(*active_settings, versioned, get_counts())


def _add_version(guard: GuardStatus, name: str) -> GuardStatus:
    package = GUARD_SPECS[name].package
    # Some releases of pylibcudf have their version only in a submodule.
    modules = map(sys.modules.get, (package, f"{package}._version"))
    version = next(filter(None, (getattr(module, "__version__", None) for module in modules)), None)
    if version is None:
        return guard
    tested = NEWEST_TESTED[package]
    is_newer = parse_release(str(version))[: len(tested)] > tested
    return guard._replace(version=str(version), is_newer_than_tested=is_newer)


def record_unchecked(name: str, gap: str) -> None:
    """Add `gap` to the status of the guard `name`, and log it once."""
    guard = statuses[name]
    if gap not in guard.gaps:
        statuses[name] = guard._replace(gaps=(*guard.gaps, gap)[-_MAX_GAPS:])
    log_once(logging.WARNING, f"{name}: not checked: {gap}")
