"""The three settings: their valid values, and those that are active in the current context."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

MODES = ("repair", "strict", "report", "off")
INT32_MAX = 2**31 - 1


class Settings(NamedTuple):
    mode: str = "repair"
    limit: int = INT32_MAX
    allow: tuple[str, ...] = ()

    def allows(self, names: Iterable[str]) -> bool:
        return any(fnmatchcase(n.lower(), glob.lower()) for n in names for glob in self.allow)


def parse_mode(value: object) -> str:
    mode = str(value).strip().lower()
    if mode not in MODES:
        raise ValueError(f"valid modes are {', '.join(MODES)}")
    return mode


def parse_limit(value: object) -> int:
    text = re.sub(r"[\s_]", "", str(value))
    match = re.fullmatch(r"(\d{1,12})(?:(?:\*\*|\^)(\d{1,2}))?([+-]\d{1,12})?", text)
    limit = int(match[1]) ** int(match[2] or 1) + int(match[3] or 0) if match else 0
    if not 1 <= limit <= INT32_MAX:
        raise ValueError("valid limits are whole numbers from 1 to 2**31-1, such as 4096 or 2**20")
    return limit


def parse_allow(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = ",".join(map(str, items)).replace("::", ".").split(",")
    globs = [name.strip() for name in names if name.strip()]
    if not all(re.fullmatch(r"\S*(\.\S|[*?])\S*", glob) for glob in globs):
        raise ValueError(
            "valid values are op names or globs with their library, separated by commas, "
            "such as aten.sort, onnx.Conv or cupy.*"
        )
    return tuple(globs)


_PARSERS: dict[str, Callable[[object], Any]] = {
    "mode": parse_mode,
    "limit": parse_limit,
    "allow": parse_allow,
}
Changes = tuple[tuple[str, Any], ...]


def _parse_changes(values: dict[str, object], format_name: Callable[[str], str] = str) -> Changes:
    changes = []
    for name, value in values.items():
        if value is not None:
            try:
                changes.append((name, _PARSERS[name](value)))
            except ValueError as error:
                raise ValueError(f"bigsafe: bad {format_name(name)} {value!r}: {error}") from None
    return tuple(changes)


@lru_cache(maxsize=256)
def _apply_changes(settings: Settings, changes: Changes) -> Settings:
    return settings._replace(**dict(changes))


def get_variable_name(name: str) -> str:
    return f"BIGSAFE_{name.upper()}"


_environment = {
    name: os.environ.get(get_variable_name(name), "").strip() or None for name in _PARSERS
}
_process_settings = _apply_changes(Settings(), _parse_changes({**_environment}, get_variable_name))
_overrides: ContextVar[Changes] = ContextVar("bigsafe_overrides", default=())

# No thread has had a lower limit, so the fast paths test this before they read the settings.
min_configured_limit = _process_settings.limit
_min_limit_lock = threading.Lock()


def lower_min_configured_limit(limit: int) -> None:
    global min_configured_limit
    if limit < min_configured_limit:
        with _min_limit_lock:
            min_configured_limit = min(min_configured_limit, limit)


def get_settings() -> Settings:
    """Return the settings of this thread or task."""
    changes = _overrides.get()
    return _apply_changes(_process_settings, changes) if changes else _process_settings


def get_process_settings() -> Settings:
    return _process_settings


def is_overridden() -> bool:
    return bool(_overrides.get())


def update_process_settings(**values: object) -> None:
    global _process_settings
    changed = _apply_changes(_process_settings, _parse_changes(values))
    lower_min_configured_limit(changed.limit)
    _process_settings = changed


@contextmanager
def override_settings(**values: object) -> Iterator[None]:
    changes = dict(_overrides.get() + _parse_changes(values))
    lower_min_configured_limit(changes.get("limit", INT32_MAX))
    token = _overrides.set(tuple(changes.items()))
    try:
        yield
    finally:
        _overrides.reset(token)
