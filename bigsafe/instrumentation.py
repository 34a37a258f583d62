"""Installs each runtime's shim once that runtime is imported."""

import gc
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType

import wrapt

from bigsafe import settings
from bigsafe.eventlog import log_once
from bigsafe.guard_status import GUARD_SPECS, GuardStatus, record_unchecked, statuses
from bigsafe.patching import IncompatibleRuntimeError, Shim, install_shim

_hooks_registered = threading.Lock()


def configure(
    mode: str | None = None,
    limit: int | str | None = None,
    allow: str | Iterable[str] | None = None,
) -> None:
    """Change the settings for the process. An omitted argument keeps its value."""
    settings.update_process_settings(mode=mode, limit=limit, allow=allow)
    _install_unless_off()


@contextmanager
def override(
    mode: str | None = None,
    limit: int | str | None = None,
    allow: str | Iterable[str] | None = None,
) -> Iterator[None]:
    """Change the settings for this thread or task, until the block ends."""
    with settings.override_settings(mode=mode, limit=limit, allow=allow):
        _install_unless_off()
        yield


def install_on_import(name: str, trigger: str, shim: Shim) -> None:
    """Install `shim`, a part of the guard `name`, once the module `trigger` is imported.

    If that fails, `shim.description` becomes one of the guard's gaps.
    """

    def install(_: ModuleType) -> None:
        try:
            install_shim(shim)
        except Exception as error:  # An internal error must not fail the user's import.
            record_unchecked(name, f"{shim.description}: {error!r}")

    wrapt.register_post_import_hook(install, trigger)


def declare_guard(name: str) -> Shim:
    """Return what the guard `name` would patch. Its runtime must be imported."""
    spec = GUARD_SPECS[name]
    shim_module = import_module(f"bigsafe_shims.{spec.shim_module}")
    shim: Shim = shim_module.declare_shim(sys.modules[spec.trigger])
    return shim


def _install_unless_off() -> None:
    if settings.get_settings().mode != "off" and _hooks_registered.acquire(blocking=False):
        for name, spec in GUARD_SPECS.items():
            wrapt.register_post_import_hook(partial(_install_guard, name), spec.trigger)


def _install_guard(name: str, _: ModuleType) -> None:
    # A collection over a runtime's new objects would take twice as long as the installation.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        shim = declare_guard(name)
        install_shim(shim)
        statuses[name] = statuses[name]._replace(state="guarded", detail=shim.description)
    except Exception as error:  # An internal error must not fail the user's import.
        reason = error if isinstance(error, IncompatibleRuntimeError) else repr(error)
        detail = f"No call of {name} is guarded, and nothing was patched: {reason}."
        statuses[name] = GuardStatus("failed", detail)
        log_once(logging.WARNING, f"{name} is NOT guarded: {reason}")
    finally:
        if was_collecting:
            gc.enable()
