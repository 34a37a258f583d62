"""What the guards did: recent events, hooks and log lines."""

import logging
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Literal, NamedTuple

Action = Literal["chunked", "rerouted", "raised", "reported"]
MAX_RECENT_EVENTS = 1000
_LIBRARY_PACKAGES = {
    *("bigsafe", "bigsafe_shims", "wrapt", "torch", "onnxruntime", "cupy", "cupyx", "nvmath"),
    *("triton", "ggml", "llama_cpp", "pylibcudf", "cudf"),
}

logger = logging.getLogger("bigsafe")


class Event(NamedTuple):
    """One call that passed a limit, and what was done about it."""

    op: str
    action: Action
    shapes: tuple[tuple[int, ...], ...]
    quantity: str
    value: int
    limit: int
    site: str


_recent_events: deque[Event] = deque(maxlen=MAX_RECENT_EVENTS)
_hooks: list[Callable[[Event], object]] = []
_counts: Counter[tuple[str, Action]] = Counter()
_logged_keys: set[tuple[str, Action, str]] = set()
_counts_lock = threading.Lock()


def _reset_after_fork() -> None:
    """A forked worker counts its own calls. The lock may be held by a thread of the parent."""
    global _counts_lock
    _counts_lock = threading.Lock()
    _counts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def get_counts() -> dict[tuple[str, Action], int]:
    """Return the number of events so far, by op and action."""
    with _counts_lock:
        return dict(_counts)


def events() -> list[Event]:
    """Return the most recent events of this process, oldest first."""
    return list(_recent_events.copy())


def on_event[Hook: Callable[[Event], object]](callback: Hook) -> Hook:
    """Call `callback(event)` for each event from now on, in the thread of the guarded call."""
    if not callable(callback):
        raise TypeError(f"bigsafe.on_event needs a callable, not {callback!r}")
    _hooks.append(callback)
    return callback


def remove_hook(callback: Callable[[Event], object]) -> None:
    _hooks.remove(callback)


def record_event(event: Event) -> None:
    _recent_events.append(event)
    with _counts_lock:
        _counts[event.op, event.action] += 1
        log_key = event.op, event.action, event.site
        is_new = log_key not in _logged_keys
        _logged_keys.add(log_key)
    if is_new:
        level = logging.WARNING if event.action == "reported" else logging.INFO
        log_arguments = event.action, event.op, event.site, event.quantity
        logger.log(level, "bigsafe: %s %s at %s: too large by %s", *log_arguments)
    for hook in tuple(_hooks):
        try:
            hook(event)
        except Exception:
            logger.exception("bigsafe: event hook %r failed", hook)


@lru_cache(maxsize=4096)
def log_once(level: int, message: str) -> None:
    logger.log(level, "bigsafe: %s", message)


def find_user_site() -> str:
    """Return the innermost line on the stack that belongs to neither bigsafe nor a runtime."""
    frame: FrameType | None = sys._getframe()
    while frame:
        # Code that Inductor generates can lack a name.
        if str(frame.f_globals.get("__name__", "torch")).partition(".")[0] not in _LIBRARY_PACKAGES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "a thread of the runtime"
