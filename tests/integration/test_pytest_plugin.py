"""The plugin, in pytest subprocesses."""

import pytest

pytest_plugins = ["pytester"]

SETTINGS_HELPER = """
import os, sys, pytest

def format_settings():
    status = sys.modules["bigsafe"].status()
    return f"{status.mode} {status.limit} {','.join(status.allow)}".strip()
"""
# ONNX Runtime, since it is quicker to import than torch.
MODEL_HELPER = """
import numpy as np, onnx.parser, onnxruntime, pytest

def run_abs(n):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y = Abs(x)}'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    return session.run(None, {"x": -np.ones(n, np.float32)})[0].sum()
"""
INT32_MAX = 2**31 - 1


@pytest.fixture
def run_pytest(pytester):
    return lambda *arguments: pytester.runpytest_subprocess("-p", "no:hypothesispytest", *arguments)


def test_inactive_unless_enabled(pytester, run_pytest, monkeypatch):
    monkeypatch.setenv("BIGSAFE_MODE", "strict")
    pytester.makepyfile("""
        import sys, unittest.case, onnxruntime, pytest

        def test_untouched(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("bigsafe")
            assert not {"bigsafe", "wrapt"} & sys.modules.keys()
            assert type(onnxruntime.InferenceSession.run).__name__ == "function"
    """)
    result = run_pytest()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("=* bigsafe =*")


@pytest.mark.parametrize(
    ("arguments", "ini", "environment", "expected"),
    [
        ("--bigsafe", "", {}, f"strict {INT32_MAX}"),
        ("--bigsafe deep/tests", "", {}, f"strict {INT32_MAX}"),
        ("--bigsafe Report", "", {}, f"report {INT32_MAX}"),
        ("--bigsafe-limit=2**12", "", {}, "repair 4096"),
        ("", "addopts = --bigsafe", {}, f"strict {INT32_MAX}"),
        ("--bigsafe-limit=9", "bigsafe_mode = strict\nbigsafe_limit = 5", {}, "strict 9"),
        (
            "--bigsafe=off",
            "bigsafe_mode = strict\nbigsafe_allow = onnx.*",
            {},
            f"off {INT32_MAX} onnx.*",
        ),
        ("", "bigsafe_mode = report", {"MODE": "off", "LIMIT": "7"}, "report 7"),
    ],
)
def test_precedence_applies_before_conftests(
    pytester, run_pytest, monkeypatch, arguments, ini, environment, expected
):
    for name, value in environment.items():
        monkeypatch.setenv(f"BIGSAFE_{name}", value)
    pytester.makeini(
        f"[pytest]\n{ini}\ntestpaths = {'nowhere' if 'deep' in arguments else 'deep/tests'}"
    )
    header_hook = "def pytest_report_header(): return 'saw ' + SEEN"
    conftest = f"{SETTINGS_HELPER}\nSEEN = format_settings()\n{header_hook}"
    pytester.makepyfile(
        **{"deep/tests/conftest": conftest, "deep/tests/test_a": "def test(): pass"}
    )
    result = run_pytest(*arguments.split())
    result.assert_outcomes(passed=1)
    assert f"saw {expected}" in result.outlines


@pytest.mark.parametrize(
    ("arguments", "default_mode"), [("--bigsafe=report", "report"), ("-q", "repair")]
)
def test_marker_and_fixture_come_first_and_end_with_their_test(
    pytester, run_pytest, arguments, default_mode
):
    pytester.makepyfile(f"""{SETTINGS_HELPER}
from concurrent.futures import ThreadPoolExecutor

def test_fixture(bigsafe):
    bigsafe.configure(limit=3)
    assert format_settings() == "{default_mode} 3"

@pytest.mark.bigsafe
def test_bare():
    assert ThreadPoolExecutor().submit(format_settings).result() == "strict {INT32_MAX}"

@pytest.mark.bigsafe(limit=64, allow=["aten.mm"])
class TestInherited:
    def test_limit_alone(self):
        assert format_settings() == "repair 64 aten.mm"

    @pytest.mark.bigsafe("strict", limit="2**4")
    def test_closest(self, bigsafe):
        assert format_settings() == "strict 16 aten.mm"
        bigsafe.configure(mode="off")
        assert format_settings() == "off 16 aten.mm"

@pytest.mark.bigsafe("invalid")
def test_bad_marker(): ...

def test_afterwards():
    assert format_settings() == "{default_mode} {INT32_MAX}"
    sys.modules["bigsafe"].configure(limit=8)

def test_what_the_suite_itself_configures_stays():
    assert format_settings() == "{default_mode} 8"
""")
    result = run_pytest(arguments, "--strict-markers")
    result.assert_outcomes(passed=6, errors=1)
    result.stdout.fnmatch_lines(["*valid modes are*"])


def test_bad_option_lists_the_valid_values(run_pytest):
    result = run_pytest("--bigsafe=invalid")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*valid modes are repair, strict, report, off"])


@pytest.mark.parametrize("workers", ["0", "2"])
def test_swallowed_errors_and_the_summary(pytester, run_pytest, workers):
    pytester.makepyfile(
        test_sizes=f"""{MODEL_HELPER}
import contextlib, unittest

def swallow_errors(n):
    with contextlib.suppress(Exception):
        run_abs(n)

swallow_errors(21)

def test_swallowed():
    swallow_errors(20)

def test_one_of_two_swallowed():
    swallow_errors(20)
    with pytest.raises(OverflowError):
        run_abs(20)

def test_expected():
    with pytest.raises(OverflowError, match="too large"):
        run_abs(20)

class TestOldStyle(unittest.TestCase):
    def test_expected(self):
        self.assertRaises(OverflowError, run_abs, 20)

def test_handled(bigsafe):
    with bigsafe.refusal():
        swallow_errors(20)

def test_not_refused(bigsafe):
    with bigsafe.refusal():
        run_abs(2)

@pytest.mark.bigsafe(limit=2**19)
def test_large(bigsafe):
    assert run_abs(2**20) == run_abs(2**20) == 2**20
    assert [event.action for event in bigsafe.events] == ["chunked"] * 2
"""
    )
    result = run_pytest("--bigsafe", "--bigsafe-limit=10", "-n", workers, "-rf")
    result.assert_outcomes(passed=4, failed=3)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    for name in ("test_swallowed", "test_one_of_two_swallowed", "test_not_refused"):
        result.stdout.fnmatch_lines([f"FAILED test_sizes.py::{name}*"])
    result.stdout.fnmatch_lines(
        [
            "An IndexOverflowError was raised and swallowed:",
            "*= bigsafe =*",
            "Outside any test",
            "  test_sizes.py:6: raised onnx.Abs: elements 21, limit 10*",
            "test_sizes.py::test_large",
            "  test_sizes.py:6: chunked onnx.Abs: elements 1,048,576, limit 524,288 (2 times)",
            "Closest to a real limit:",
            "  onnx.Abs, 2,048.0 times under: elements 1,048,576 of 2,147,483,647 at *:6 in *large",
        ]
    )


def test_example_suite(run_pytest, pytestconfig):
    result = run_pytest(pytestconfig.rootpath / "examples/test_suite", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["  aten.bmm, past: *", "  aten._softmax, 1,024.0 times under: *small*"]
    )
