"""Sends large launches of a user-defined Triton kernel through Triton's launcher, which is guarded.

In a compiled graph Inductor launches such a kernel by itself, without `JITFunction.run`.
"""

from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.runtime.triton_heuristics import GridExpr

from bigsafe import policy, settings
from bigsafe.guard_status import record_unchecked
from bigsafe.planning.calls import Operand

from ..hooks import GUARD_NAME
from ..kernel_state import compute_spans
from ..method_patches import Wrapped, wrap_method
from ..symbolic_bounds import compute_max, is_within_limit
from . import launches

_OP = "inductor.user_kernel"


def _check_kernel(wrapped: Wrapped, _: object, kernel: Any, configs: Any, arguments: Any) -> Any:
    definition, current = wrapped(kernel, configs, arguments), settings.get_settings()
    tensors = [a for a in arguments.values() if isinstance(a, ir.Buffer | ir.ReinterpretView)]
    span = compute_max(compute_spans(t for t in tensors if not isinstance(t, ir.TMADescriptor)))
    if is_within_limit(span, current.limit):
        return definition
    if launches.has_python_wrapper():
        launches.emit_call_above_limit(span, install_launcher, definition[0])
    elif current.mode != "off":
        description = f"the Triton kernel {kernel.__name__} in a graph that is not run from Python"
        record_unchecked(GUARD_NAME, description)
        if span.is_Number:
            policy.refuse_if_strict(_OP, description, current)
    return definition


def install_launcher(autotuner: Any) -> None:
    """Called by a compiled graph before it launches `autotuner` on a large operand."""
    if not isinstance(autotuner.run, _GuardedLauncher):
        autotuner.run = _GuardedLauncher(autotuner)


class _GuardedLauncher:
    def __init__(self, autotuner: Any) -> None:
        self.run_unchecked = autotuner.run
        self.autotuner = autotuner

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the autotuner, as for Inductor's cache, gets the original `run` method."""
        return getattr, (self.autotuner, "run")

    def __call__(self, *args: Any, stream: Any, **kwargs: Any) -> Any:
        current = settings.get_settings()
        tensors = (a for a in args if isinstance(a, torch.Tensor))
        operands = (
            Operand.create("", tuple(t.shape), t.element_size(), t.stride()) for t in tensors
        )
        is_large = any(operand.span > current.limit for operand in operands)
        if not is_large or current.mode == "off" or current.allows([_OP]):
            return self.run_unchecked(*args, stream=stream, **kwargs)
        meta, signature = self.autotuner.inductor_meta, self.autotuner.triton_meta["signature"]
        constexprs = {p.name for p in self.kernel.fn.params if p.is_constexpr}
        names = [name for name in signature if name not in constexprs]
        sizes = dict(zip(meta["extra_launcher_args"], args[len(names) :], strict=True))
        values = dict(zip(names, args, strict=False)) | self.autotuner.triton_meta["constants"]
        tuned_names = {name for config in self.kernel.configs for name in config.kwargs}

        def compute_grid(options: dict[str, Any]) -> tuple[int, int, int]:
            configs = self.kernel.configs
            config = next(c for c in configs if (c.kwargs | options).items() >= c.kwargs.items())
            return GridExpr.from_meta(meta, config).eval_slow(sizes)

        untuned = {name: value for name, value in values.items() if name not in tuned_names}
        return self.kernel[compute_grid](**untuned)

    @cached_property
    def kernel(self) -> Any:
        autotuner, meta = self.autotuner, self.autotuner.triton_meta
        # A kernel that was compiled in a worker, or came from the cache, has lost its function.
        function = autotuner.fn if autotuner.fn.fn else autotuner._reload_kernel().fn
        return import_module("triton").autotune(
            [launcher.config for launcher in autotuner.launchers] or autotuner.configs,
            key=[],
            reset_to_zero=meta.get("reset_to_zero"),
            restore_value=meta.get("restore_value"),
        )(function)


PATCHES = [
    wrap_method(
        "codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel",
        _check_kernel,
        "kernel configs kwargs",
    )
]
