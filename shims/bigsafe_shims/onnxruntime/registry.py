"""Keeps bigsafe's state outside the user's objects, so that pickling and copying are unchanged."""

import weakref
from typing import Any

# By the id of a session's native object, which the runtime replaces when the providers change.
guards_by_native_session: dict[int, Any] = {}


def attach_value[Value](registry: dict[int, Value], owner: object, value: Value) -> Value:
    """Store `value` under `id(owner)` until `owner` is freed. It must not refer to `owner`."""
    if id(owner) not in registry:
        weakref.finalize(owner, registry.pop, id(owner), None).atexit = False
    registry[id(owner)] = value
    return value
