"""Guards the pylibcudf calls that have a reported overflow."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from bigsafe import guard_status, headroom, policy
from bigsafe.patching import Shim, resolve_required, wrap_callable
from bigsafe.planning import planner
from bigsafe.planning.calls import Target
from bigsafe.settings import INT32_MAX, Settings, get_settings

from . import describe, repair
from .describe import FUNCTIONS, Arguments, describe_call


def declare_shim(plc: ModuleType) -> Shim:
    targets = {name: f"pylibcudf.{function.module}:{name}" for name, function in FUNCTIONS.items()}
    for target in targets.values():
        resolve_required(target)
    release = plc if hasattr(plc, "__version__") else import_module("pylibcudf._version")
    guard = CudfGuard(plc, release.__version__, plc.concatenate.concatenate)
    return Shim(
        f"Row counts in {', '.join(FUNCTIONS)} of pylibcudf. Other calls run unchecked. "
        "The limits come from reports: neither they nor the repairs were run on a GPU.",
        [wrap_callable(targets[name], partial(guard.check_call, name)) for name in FUNCTIONS],
    )


class CudfGuard:
    def __init__(self, plc: ModuleType, version: str, concatenate: repair.Launch) -> None:
        self._plc, self._concatenate = plc, concatenate
        self._target = Target("cudf", version, "cuda")
        self._parameters = {name: describe.get_parameter_names(plc, name) for name in FUNCTIONS}

    def check_call(self, name: str, launch: repair.Launch, _: None, args: Any, kwargs: Any) -> Any:
        settings = get_settings()
        if settings.mode == "off":
            return launch(*args, **kwargs)
        names = self._parameters[name][: len(args)]
        try:
            arguments = dict(zip(names, args, strict=True), **kwargs)
            limit = 0 if headroom.is_tracking_enabled else settings.limit
            call = describe_call(self._plc, name, arguments, self._target, limit)
        except Exception as error:
            result = launch(*args, **kwargs)  # Bad arguments get cuDF's own error.
            guard_status.record_unchecked(
                "cudf", f"a call of {name} that could not be read ({error!r})"
            )
            return result
        if call is None:
            return launch(*args, **kwargs)
        if headroom.is_tracking_enabled:
            headroom.record_headroom(lambda: [call])

        def launch_with(values: Arguments) -> Any:
            return launch(*(values[key] for key in names), **{key: values[key] for key in kwargs})

        def find_max_rows() -> int:
            count = FUNCTIONS[name].compute_count
            return planner.find_largest_size(
                lambda n: count(n, arguments) <= INT32_MAX, settings.limit + 1
            )

        def find_repair() -> policy.Repair | None:
            halo = FUNCTIONS[name].compute_halo(self._plc, arguments)
            if halo is None or not self._can_concatenate(arguments):
                return None
            if not (chunks := repair.plan_chunks(call, halo, find_max_rows())):
                return None
            run = partial(repair.run_chunked, self._plc, launch_with, self._concatenate, arguments)
            return policy.Repair("chunked", partial(run, chunks, halo))

        def format_size_hint() -> str:
            unit = "rows, or bytes of strings" if call.variant else "rows"
            return f"The largest size that fits is {find_max_rows()} {unit}."

        chosen_repair = policy.check_calls([call], settings, find_repair, format_size_hint)
        return chosen_repair.run() if chosen_repair else launch(*args, **kwargs)

    def _can_concatenate(self, arguments: Arguments) -> bool:
        """A repair ends in a concatenation at full size, which must be safe in this release."""
        objects = [arguments[key] for key in describe.get_row_counts(self._plc, arguments)]
        inputs = {"objects": objects[:1]}
        call = describe_call(self._plc, "concatenate", inputs, self._target, INT32_MAX)
        return not (call and policy.find_hazards([call], Settings()))
