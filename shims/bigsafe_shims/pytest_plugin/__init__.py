"""The pytest plugin. Every test run loads it, so it imports bigsafe only when enabled."""

from __future__ import annotations  # Old releases of pytest lack some of the types.

from typing import TYPE_CHECKING, cast

import pytest

from .summary import Summary

if TYPE_CHECKING:
    from .event_recorder import EventRecorder, GuardFixture

_MODES = ("repair", "strict", "report", "off")
_HELP = {
    "mode": f"{', '.join(_MODES)}; strict if no value is given",
    "limit": "a lowered limit, such as 4096 or 2**20; alone, it means repair",
    "allow": "op names or globs that run unchanged, separated by commas",
}
_RECORDER_NAME = "bigsafe-recorder"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bigsafe", "guards against 32-bit index overflow")
    for name, text in _HELP.items():
        flag = f"--bigsafe-{name}".removesuffix("-mode")
        optional = {"nargs": "?", "const": "strict"} if name == "mode" else {}
        group.addoption(flag, dest=f"bigsafe_{name}", metavar=name.upper(), help=text, **optional)
        parser.addini(f"bigsafe_{name}", f"The default of {flag}")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    options = early_config.known_args_namespace
    if "--bigsafe" in args:  # The path in "--bigsafe tests" must not be parsed as a mode.
        args[:] = [
            "--bigsafe=strict" if arg == "--bigsafe" and next_arg.lower() not in _MODES else arg
            for arg, next_arg in zip(args, [*args[1:], ""], strict=True)
        ]
        reparsed = parser.parse_known_args(args)
        options.bigsafe_mode, options.file_or_dir = reparsed.bigsafe_mode, reparsed.file_or_dir
    overrides = {
        name: getattr(options, f"bigsafe_{name}") or early_config.getini(f"bigsafe_{name}") or None
        for name in _HELP
    }
    if any(overrides.values()):
        try:
            _get_recorder(early_config).guard_session(overrides)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    marker = "bigsafe(mode, limit, allow): guard this test; strict if it has no arguments"
    config.addinivalue_line("markers", marker)
    config.pluginmanager.register(Summary())


def _get_recorder(config: pytest.Config) -> EventRecorder:
    if not config.pluginmanager.has_plugin(_RECORDER_NAME):
        from .event_recorder import EventRecorder

        config.pluginmanager.register(EventRecorder(config), _RECORDER_NAME)
    return cast("EventRecorder", config.pluginmanager.get_plugin(_RECORDER_NAME))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    markers = list(item.iter_markers("bigsafe"))
    if markers or item.config.pluginmanager.has_plugin(_RECORDER_NAME):
        _get_recorder(item.config).start_test(markers)


@pytest.fixture
def bigsafe(request: pytest.FixtureRequest) -> GuardFixture:
    """Guards this test, and provides `events`, `configure()` and `refusal()`."""
    return _get_recorder(request.config).create_fixture()
