"""Stops Dynamo from tracing a guard that a compiled function calls after a graph break."""

import sys
from collections.abc import Callable
from functools import partial

from bigsafe import instrumentation
from bigsafe.patching import Shim


def hide_from_dynamo(guard: Callable[..., object]) -> None:
    eval_frame = sys.modules["torch"]._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(guard.__code__, eval_frame._FrameExecStrategy(skip, skip))


def hide_on_torch_import(guard_name: str, guard: Callable[..., object]) -> None:
    """Call `hide_from_dynamo(guard)` when torch is imported, or immediately if it already is."""
    shim = Shim("launches inside torch.compile", (), activate=partial(hide_from_dynamo, guard))
    instrumentation.install_on_import(guard_name, "torch", shim)
