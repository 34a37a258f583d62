"""Describes a CuPy call to the core, and applies the policy to it."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy

from bigsafe import headroom, policy, settings
from bigsafe.eventlog import Action
from bigsafe.planning.calls import Call, Operand, Target

Array = Any  # CuPy has no type annotations.
Original = Callable[..., Any]
Thunk = Callable[[], Any]


def describe_call(
    name: str,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand] = (),
    limits: tuple[str, ...] = (),
    aliases: Sequence[str] = (),
) -> Call:
    target = Target("cupy", cupy.__version__, "rocm" if cupy.cuda.runtime.is_hip else "cuda")
    aliases = tuple(f"cupy.{alias}" for alias in aliases)
    return Call(f"cupy.{name}", target, tuple(inputs), tuple(outputs), limits, aliases=aliases)


def describe_array(name: str, array: Array) -> Operand:
    return Operand.create(name, array.shape, array.itemsize)


def can_skip_check(max_quantity: int) -> bool:
    current = settings.get_settings()
    return max_quantity <= current.limit or current.mode == "off"


def check_call(
    call: Call, run_original: Thunk, action: Action, find_repair: Callable[[], Thunk | None]
) -> Any:
    if headroom.is_tracking_enabled:
        headroom.record_headroom(lambda: [call])

    def build_repair() -> policy.Repair | None:
        return policy.Repair(action, run) if (run := find_repair()) else None

    repair = policy.check_calls([call], settings.get_settings(), build_repair)
    return repair.run() if repair else run_original()
