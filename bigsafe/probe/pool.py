"""Runs cases in parallel, each in its own process, within one memory budget."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from bigsafe.evidence.records import Record
from bigsafe.planning.calls import Call, Target
from bigsafe.probe.cases import Case
from bigsafe.probe.worker import MemoryRequest, Outcome, run_worker

# For the reference chunks and the op's workspace. A case that runs out is retried once with more.
_WORKSPACE_BYTES = 3 * 2**30
_RETRY_FACTOR = 4
_PRELOADS = {
    "torch": ["bigsafe_shims.torch.describe"],
    "onnxruntime": ["bigsafe.probe.run_onnx", "bigsafe_shims.onnxruntime.run_methods"],
    "cupy": ["bigsafe.probe.run_cupy"],
}


class PoolConfig(NamedTuple):
    targets: Mapping[str, Target]  # by op namespace
    provider: str
    hardware: str
    guarded: bool
    worker_count: int
    memory_bytes: int
    timeout: float

    def get_target(self, case: Case) -> Target:
        return self.targets[case.op.partition(".")[0]]


class CaseResult(NamedTuple):
    case: Case
    entry: Record
    request: MemoryRequest | None


@dataclass
class _WorkerProcess:
    case: Case
    memory_factor: int
    process: BaseProcess
    pipe: Connection
    start_time: float | None = field(default_factory=time.monotonic)  # None while waiting
    setup_seconds: float = 0
    request: MemoryRequest | None = None
    granted_bytes: int = 0
    is_finished: bool = False

    @property
    def elapsed(self) -> float:
        return 0 if self.start_time is None else time.monotonic() - self.start_time


def run_cases(cases: Sequence[Case], config: PoolConfig) -> Iterator[CaseResult]:
    # The fork server imports the runtimes, but never initializes the device.
    context = multiprocessing.get_context("forkserver")
    preloads = (name for runtime in {case.runtime for case in cases} for name in _PRELOADS[runtime])
    context.set_forkserver_preload([run_worker.__module__, *preloads])
    queue = deque((case, 1) for case in cases)
    workers: list[_WorkerProcess] = []
    try:
        while queue or workers:
            while queue and len(workers) < config.worker_count:
                case, memory_factor = queue.popleft()
                pipe, child_pipe = context.Pipe()
                args = case, config.get_target(case), config.provider, config.guarded, child_pipe
                process = context.Process(target=run_worker, args=args, daemon=True)
                process.start()
                child_pipe.close()
                workers.append(_WorkerProcess(case, memory_factor, process, pipe))
            handles = [w.process.sentinel if w.is_finished else w.pipe for w in workers]
            readable = wait(handles, timeout=0.1)
            for worker in list(workers):
                if worker.is_finished:  # Its memory is free only once the process has exited.
                    if not worker.process.is_alive():
                        _stop_worker(worker)
                        workers.remove(worker)
                elif outcome := _poll_worker(worker, worker.pipe in readable, config):
                    worker.is_finished = True
                    worker.process.kill()
                    can_grow = worker.granted_bytes < config.memory_bytes
                    if outcome.out_of_memory and worker.memory_factor == 1 and can_grow:
                        queue.append((worker.case, _RETRY_FACTOR))
                    else:
                        yield _build_result(worker, outcome, config)
            _grant_memory(workers, config.memory_bytes)
    finally:
        for worker in workers:
            _stop_worker(worker)


def _poll_worker(worker: _WorkerProcess, readable: bool, config: PoolConfig) -> Outcome | None:
    if not readable:
        timed_out = worker.elapsed > config.timeout
        return Outcome("timed out", f"after {config.timeout:g} s") if timed_out else None
    try:
        message = worker.pipe.recv()
    except (EOFError, ConnectionError):
        worker.process.join()
        exit_code = worker.process.exitcode or 0
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
        # SIGKILL comes from the OOM killer.
        crashed = worker.granted_bytes and exit_code != -signal.SIGKILL
        return Outcome("crash" if crashed else "skipped", f"the process ended with {cause}")
    if isinstance(message, Outcome):
        return message
    worker.request, worker.setup_seconds, worker.start_time = message, worker.elapsed, None
    if message.nbytes > config.memory_bytes:
        return Outcome("skipped", f"it needs {message.nbytes / 2**30:.1f} GiB of memory")
    return None


def _grant_memory(workers: list[_WorkerProcess], budget: int) -> None:
    """Oldest first, so that a large case is never starved."""
    free_bytes = budget - sum(worker.granted_bytes for worker in workers)
    for worker in workers:
        if worker.request and not (worker.granted_bytes or worker.is_finished):
            required = worker.memory_factor * (worker.request.nbytes + _WORKSPACE_BYTES)
            if (requested := min(required, budget)) > free_bytes:
                return
            worker.granted_bytes, worker.start_time = requested, time.monotonic()
            free_bytes -= requested
            worker.pipe.send(requested)


def _stop_worker(worker: _WorkerProcess) -> None:
    worker.process.kill()
    worker.process.join()
    worker.pipe.close()


def _build_result(worker: _WorkerProcess, outcome: Outcome, config: PoolConfig) -> CaseResult:
    case, request = worker.case, worker.request
    call = request.call if request else Call(case.op, config.get_target(case), (), ())
    seconds = round(worker.setup_seconds + worker.elapsed, 2)
    fields = f"bigsafe probe on {config.hardware}", case.name, outcome.detail, seconds
    return CaseResult(case, Record(call, outcome.verdict, *fields, config.guarded), request)
