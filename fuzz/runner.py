"""Runs seeded cases in worker processes, so that a crash or a timeout ends one case only."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterator
from enum import StrEnum, auto
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Protocol

import bigsafe
from bigsafe import eventlog

_CASE_TIMEOUT_SECONDS = 120
# Bounds the memory that a runtime's caches accumulate in one worker.
_SEEDS_PER_WORKER = 1000


class Outcome(StrEnum):
    INVALID = auto()  # The runtime rejects the case, or crashes on it, without bigsafe.
    EXCLUDED = auto()  # The unguarded result is affected by a known bug of the runtime.
    UNCHANGED = auto()
    REPAIRED = auto()
    REFUSED = auto()
    WRONG = auto()
    ERROR = auto()
    CRASH = auto()


PASSING = Outcome.UNCHANGED, Outcome.REPAIRED, Outcome.REFUSED
FAILING = Outcome.WRONG, Outcome.ERROR, Outcome.CRASH


class KnownRuntimeBugError(Exception):
    """The unguarded result is no reference. The argument names the class of bug."""


class Case(Protocol):
    """`str(case)` describes the call well enough to reproduce it."""

    name: str  # The op or ops, by which results are grouped.

    def run_unguarded(self) -> object:
        """Return the expected result. Any exception but KnownRuntimeBugError means INVALID."""

    def check_guarded(self, expected: object) -> None:
        """Run under a lowered limit. Raise AssertionError if the result is not `expected`."""


class Result(NamedTuple):
    seed: int
    outcome: Outcome
    name: str = ""
    detail: str = ""


GenerateCase = Callable[[int], Case]


def run_case(
    generate_case: GenerateCase, seed: int, on_guarded_start: Callable[[Result], None] = id
) -> Result:
    """Run one case in this process. `on_guarded_start` gets the result to assume after a crash."""
    with bigsafe.override(mode="off"):
        case = generate_case(seed)
        try:
            expected = case.run_unguarded()
        except KnownRuntimeBugError as error:
            return Result(seed, Outcome.EXCLUDED, case.name, str(error))
        except (AttributeError, NameError):  # These come from the generator, not the runtime.
            return Result(seed, Outcome.ERROR, case.name, traceback.format_exc())
        except Exception as error:
            return Result(seed, Outcome.INVALID, case.name, repr(error))
    on_guarded_start(Result(seed, Outcome.CRASH, case.name, str(case)))
    counts_before = eventlog.get_counts()
    try:
        case.check_guarded(expected)
    except KnownRuntimeBugError as error:
        return Result(seed, Outcome.EXCLUDED, case.name, str(error))
    except bigsafe.IndexOverflowError as error:
        outcome = Outcome.REFUSED if error.event else Outcome.ERROR
        return Result(seed, outcome, case.name, f"{case}\n{error}")
    except Exception as error:
        outcome = Outcome.WRONG if isinstance(error, AssertionError) else Outcome.ERROR
        return Result(seed, outcome, case.name, f"{case}\n{traceback.format_exc()}")
    has_event = eventlog.get_counts() != counts_before
    return Result(seed, Outcome.REPAIRED if has_event else Outcome.UNCHANGED, case.name)


def _run_worker(generate_case: GenerateCase, seeds: range, connection: Connection) -> None:
    def send_provisional(result: Result) -> None:
        connection.send((False, result))

    for seed in seeds:
        signal.alarm(_CASE_TIMEOUT_SECONDS)
        connection.send((True, run_case(generate_case, seed, send_provisional)))


class _Worker:
    def __init__(self, generate_case: GenerateCase, seeds: range) -> None:
        self.remaining_seeds = seeds
        self.crash_result: Result | None = None
        context = multiprocessing.get_context("fork")
        self.connection, sender = context.Pipe(duplex=False)
        self.process = context.Process(
            target=_run_worker, args=(generate_case, seeds, sender), daemon=True
        )
        self.process.start()
        sender.close()

    def receive_result(self) -> Result | None:
        """Return the next final result, or None for a provisional one."""
        try:
            is_final, result = self.connection.recv()
        except EOFError:
            self.process.join()
            if self.process.exitcode == 1:
                raise RuntimeError(f"generating seed {self.remaining_seeds[0]} failed") from None
            is_final = True
            result = self.crash_result or Result(self.remaining_seeds[0], Outcome.INVALID, "crash")
            self.connection.close()
        self.crash_result = None if is_final else result
        if is_final:
            self.remaining_seeds = self.remaining_seeds[1:]
        return result if is_final else None


def run_cases(generate_case: GenerateCase, first_seed: int, job_count: int) -> Iterator[Result]:
    """Yield a result for every seed from `first_seed` on, until the iterator is closed."""
    workers: list[_Worker] = []
    next_seed = first_seed
    try:
        while True:
            while len(workers) < job_count:
                seeds = range(next_seed, next_seed + _SEEDS_PER_WORKER)
                workers.append(_Worker(generate_case, seeds))
                next_seed = seeds.stop
            ready = wait([worker.connection for worker in workers])
            for worker in [worker for worker in workers if worker.connection in ready]:
                if result := worker.receive_result():
                    yield result
                if worker.connection.closed or not worker.remaining_seeds:
                    workers.remove(worker)
                    worker.process.join()
                    if worker.remaining_seeds:
                        workers.append(_Worker(generate_case, worker.remaining_seeds))
    finally:
        for worker in workers:
            worker.process.kill()
