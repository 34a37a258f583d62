"""Applies an `override` to the backward pass, which torch otherwise runs on worker threads."""

from collections.abc import Callable
from typing import Any

import torch

from bigsafe import settings
from bigsafe.patching import wrap_callable


def _run_backward(original: Callable[..., object], _: None, args: Any, kwargs: Any) -> object:
    if not settings.is_overridden():
        return original(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)


PATCH = wrap_callable("torch.autograd:_engine_run_backward", _run_backward)
