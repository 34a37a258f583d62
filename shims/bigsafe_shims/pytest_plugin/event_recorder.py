"""Applies each test's settings, and attaches its guard events to its reports."""

import os
import traceback
import unittest.case
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pytest
import wrapt

import bigsafe
from bigsafe import Event, eventlog, headroom, settings

_OUTSIDE_TESTS = "Outside any test"


class GuardFixture:
    """The `bigsafe` fixture."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._unexpected: list[Event] = []  # refusals that the test has not expected yet
        self.configure = bigsafe.configure  # The recorder restores the settings after the test.

    @contextmanager
    def refusal(self) -> Iterator[None]:
        """A call in this block must be refused, whether or not the error propagates."""
        __tracebackhide__ = True
        start = len(self._unexpected)
        with suppress(bigsafe.IndexOverflowError):
            yield
        if len(self._unexpected) <= start:
            pytest.fail("bigsafe refused no call in this block")
        del self._unexpected[start:]


class EventRecorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._root = config, f"{config.rootpath}{os.sep}"
        self._is_guarding_session = False
        self._fixture = GuardFixture()
        self._saved_settings: settings.Settings | None = None
        self._unreported: deque[Event] = deque()
        self._records: dict[str, list[tuple[object, ...]]] = {"hazards": [], "headroom": []}
        self._gaps: set[str] = set()
        bigsafe.on_event(self._record_event)
        config.add_cleanup(lambda: eventlog.remove_hook(self._record_event))
        # pytest.raises and assertRaises receive an expected error in these methods.
        self._patches = pytest.MonkeyPatch()
        self._intercept(pytest.ExceptionInfo, "fill_unfilled", lambda exc_info: exc_info[1])
        raises = unittest.case._AssertRaisesContext
        self._intercept(raises, "__exit__", lambda kind, error, trace: error)
        config.add_cleanup(self._patches.undo)

    def guard_session(self, overrides: dict[str, Any]) -> None:
        self._config.add_cleanup(partial(bigsafe.configure, *settings.get_process_settings()))
        self._patches.setattr(headroom, "is_tracking_enabled", True)
        settings.lower_min_configured_limit(0)  # Small calls have headroom too.
        bigsafe.configure(**overrides)
        self._is_guarding_session = True

    def start_test(self, markers: Sequence[pytest.Mark]) -> None:
        self._collect_records(_OUTSIDE_TESTS)
        self._fixture = GuardFixture()
        if not markers:
            return
        self._saved_settings = settings.get_process_settings()
        overrides: dict[str, Any] = {}
        for marker in reversed(markers):  # The closest is applied last.
            overrides |= _parse_marker(*marker.args, **marker.kwargs)
        if not (self._is_guarding_session and overrides.keys() == {"allow"}):
            overrides.setdefault("mode", "repair" if "limit" in overrides else "strict")
        bigsafe.configure(**overrides)

    def create_fixture(self) -> GuardFixture:
        self._saved_settings = self._saved_settings or settings.get_process_settings()
        return self._fixture

    def _record_event(self, event: Event) -> None:
        self._unreported.append(event)
        self._fixture.events.append(event)
        if event.action == "raised":
            self._fixture._unexpected.append(event)

    def _intercept(self, owner: type, name: str, get_error: Callable[..., Any]) -> None:
        def mark_expected(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            __tracebackhide__ = True
            unexpected = self._fixture._unexpected
            if unexpected and (error := get_error(*args, **kwargs)):
                # Match by text, because TorchScript and user code wrap it in other errors.
                text = "".join(traceback.format_exception(error, limit=0))
                if matches := [event for event in unexpected if event.op in text]:
                    unexpected.remove(matches[-1])
            return method(*args, **kwargs)

        wrapper = wrapt.FunctionWrapper(getattr(owner, name), mark_expected)
        self._patches.setattr(owner, name, wrapper)

    def _format_event(self, event: Event) -> str:
        sizes = f"{event.quantity} {event.value:,}, limit {event.limit:,}"
        return f"{event.site.removeprefix(self._root)}: {event.action} {event.op}: {sizes}"

    def _collect_records(self, test_id: str | None) -> None:
        while self._unreported:
            line = self._format_event(self._unreported.popleft())
            self._records["hazards"].append((test_id, line))
        while headroom.records:
            *fields, site = headroom.records.popleft()
            self._records["headroom"].append((test_id, *fields, site.removeprefix(self._root)))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        self._collect_records(None)
        gaps = {f"{n}: {gap}" for n, guard in bigsafe.status().guards.items() for gap in guard.gaps}
        report.bigsafe = {**self._records, "gaps": sorted(gaps - self._gaps)}
        self._records, self._gaps = {"hazards": [], "headroom": []}, self._gaps | gaps
        swallowed, self._fixture._unexpected = self._fixture._unexpected, []
        if swallowed and report.passed:
            report.outcome = "failed"
            lines = "".join(f"  {self._format_event(event)}\n" for event in swallowed)
            report.longrepr = (
                f"An IndexOverflowError was raised and swallowed:\n{lines}"
                "If that is expected, put the call under the bigsafe fixture's refusal()."
            )
        if report.when == "teardown" and self._saved_settings:
            bigsafe.configure(*self._saved_settings)
            self._saved_settings = None
        return report


def _parse_marker(mode: Any = None, *, limit: Any = None, allow: Any = None) -> dict[str, Any]:
    overrides = {"mode": mode, "limit": limit, "allow": allow}
    return {name: value for name, value in overrides.items() if value is not None}
