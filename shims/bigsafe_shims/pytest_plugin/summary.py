"""The terminal summary. It reads only test reports, which are all that xdist workers return."""

from __future__ import annotations  # Old releases of pytest lack some of the types.

from collections import Counter
from typing import Any

import pytest

_MAX_OPS = 5
_MAX_LINES = 50


class Summary:
    def __init__(self) -> None:
        self.hazards: dict[str, Counter[str]] = {}
        self.headroom: dict[str, tuple[Any, ...]] = {}
        self.gaps: dict[str, None] = {}
        self.is_enabled = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        records = getattr(report, "bigsafe", None)
        if records is None:
            return
        self.is_enabled = True
        for test, line in records["hazards"]:
            self.hazards.setdefault(test or report.nodeid, Counter())[line] += 1
        for test, factor, op, *rest in records["headroom"]:
            record = factor, op, *rest, test or report.nodeid
            self.headroom[op] = min(record, self.headroom.get(op, record))
        self.gaps |= dict.fromkeys(records["gaps"])

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.is_enabled:
            return
        lines = []
        for test, calls in sorted(self.hazards.items()):
            lines += [test, *(f"  {line}" + f" ({n} times)" * (n > 1) for line, n in calls.items())]
        if len(lines) > _MAX_LINES and terminalreporter.verbosity < 1:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more lines, which -v shows"]
        lines = lines or ["No call exceeded a limit without being verified by evidence."]
        lines += [f"Not checked: {gap}" for gap in self.gaps]
        lines += ["Closest to a real limit:"] * bool(self.headroom)
        closest = sorted(self.headroom.values())[:_MAX_OPS]
        for factor, op, quantity, value, limit, site, test in closest:
            status = f"{factor:,.1f} times under" if factor >= 1 else "past"
            lines.append(f"  {op}, {status}: {quantity} {value:,} of {limit:,} at {site} in {test}")
        terminalreporter.section("bigsafe")
        for line in lines:
            terminalreporter.write_line(line if line.isprintable() else repr(line))
