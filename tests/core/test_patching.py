"""A guard installs completely or not at all, and its wrappers tolerate unknown arguments."""

import copy
import json
import os
import pickle
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import bigsafe
from bigsafe import guard_status
from bigsafe.patching import IncompatibleRuntimeError, Patch, Shim, install_shim, wrap_callable
from bigsafe.planning.calls import parse_release
from bigsafe.unparsed_calls import tolerate_unknown_arguments


def require_runtime(guard_name):
    spec = guard_status.GUARD_SPECS[guard_name]
    if not find_spec(spec.package):
        pytest.skip(f"needs {spec.package}, which .ci/native or .ci/oldest installs")
    return spec


@pytest.mark.parametrize("guard_name", guard_status.GUARD_SPECS)
def test_guard_installs_on_a_tested_release(guard_name):
    spec = require_runtime(guard_name)
    import_module(spec.trigger)
    guard = bigsafe.status().guards[guard_name]
    assert guard.state == "guarded", guard.detail
    assert "does not exist" not in guard.detail
    version_module = "pylibcudf._version" if guard_name == "cudf" else spec.package
    assert guard.version == import_module(version_module).__version__


@pytest.mark.parametrize("guard_name", guard_status.GUARD_SPECS)
def test_each_deleted_target_is_reported_and_leaves_nothing_half_patched(guard_name):
    require_runtime(guard_name)
    command = [sys.executable, Path(__file__).with_name("delete_patch_targets.py"), guard_name]
    environment = os.environ | {"BIGSAFE_MODE": "off"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    results = list(map(json.loads, output.stdout.splitlines()))
    assert results
    for result in results:
        if result["state"] == "failed":
            assert result["patched"] == []
            assert result["detail"].startswith(f"No call of {guard_name} is guarded")
        elif "Options." in result["target"]:  # Whichever setters exist are wrapped.
            assert len(result["patched"]) == len(results) - 1
        else:
            # These guards wrap whichever bindings exist, each independently of the others.
            assert guard_name in ("ggml", "llama.cpp", "cupy.cublas", "nvmath.cublas"), result
            assert len(result["patched"]) == len(results) - 1
            if "cublas" in guard_name:
                assert result["detail"].startswith(f"{len(results) - 1} GEMM and GEMV bindings")
            else:
                assert f"{result['target']} does not exist" in result["detail"]


def test_inductor_imports_unpatched_without_one_of_its_methods(python):
    script = """
        import wrapt, bigsafe

        @wrapt.when_imported("torch._inductor.index_propagation")
        def delete_method(module):
            del module.IndexPropagation.propagate_sympy

        import torch._inductor.graph
        from torch._inductor.codegen.common import CSEProxy
        print(bigsafe.status().guards["torch.compile"].detail, type(CSEProxy.scan).__name__)
    """
    result = python(script)
    assert "IndexPropagation.propagate_sympy does not exist. function" in result.stdout
    assert "torch.compile is NOT guarded" in result.stderr


def test_torch_calls_are_unchanged_after_a_failed_kernel_registration(python):
    script = """
        import torch
        register = torch.library.Library.impl

        def fail_at_topk(library, name, *args, **kwargs):
            if name == "topk":
                raise RuntimeError("cannot register")
            register(library, name, *args, **kwargs)

        torch.library.Library.impl = fail_at_topk
        import bigsafe
        x = torch.ones(3, 3)
        print(bigsafe.status().guards["torch"].state, (x @ x).cumsum(0)[2, 2].item())
        print(bigsafe.events(), type(torch.autograd._engine_run_backward).__name__)
    """
    result = python(script, BIGSAFE_MODE="strict", BIGSAFE_LIMIT="4")
    assert result.stdout == "failed 9.0\n[] function\n"


@pytest.mark.parametrize(("increment", "is_newer"), [(0, False), (1, True)])
def test_status_says_whether_a_runtime_is_newer_than_tested(monkeypatch, increment, is_newer):
    major, minor = guard_status.NEWEST_TESTED["torch"]
    version = f"{major}.{minor + increment}.7+cu132"
    monkeypatch.setattr("torch.__version__", version)
    guard = bigsafe.status().guards["torch"]
    assert (guard.version, guard.is_newer_than_tested) == (version, is_newer)
    assert (f"Version {version}, newer than the tested" in str(bigsafe.status())) == is_newer


def test_parse_release():
    assert [parse_release(v) for v in ("2.11.0+cu130", "14.3rc1", "")] == [
        (2, 11, 0),
        (14, 3, 0),
        (0, 0, 0),
    ]


class Runtime:
    def add(self, left, right=1):
        return left + right


class DerivedRuntime(Runtime):
    pass


def double_result(original, instance, args, kwargs):
    return 2 * original(*args, **kwargs)


def raise_error(*arguments):
    raise RuntimeError("cannot patch")


ADD_PATCHES = [
    wrap_callable(f"{__name__}:{owner}.add", double_result, "left")
    for owner in ("Runtime", "DerivedRuntime")
]


@pytest.mark.parametrize(
    ("shim", "message"),
    [
        (Shim("", ADD_PATCHES, activate=raise_error), "cannot patch"),
        (Shim("", ADD_PATCHES, [f"{__name__}:Runtime.subtract"]), "subtract does not exist"),
        (
            Shim("", [*ADD_PATCHES, Patch(f"{__name__}:Runtime", id, set_attribute=raise_error)]),
            "cannot patch",
        ),
        (
            Shim("", [ADD_PATCHES[0], ADD_PATCHES[1]._replace(parameters="right left")]),
            r"has the parameters \(self, left, right=1\), where \(right, left\) was expected",
        ),
    ],
)
def test_failed_installation_is_rolled_back(shim, message):
    before = dict(vars(Runtime)), dict(vars(DerivedRuntime))
    with pytest.raises((RuntimeError, IncompatibleRuntimeError), match=message):
        install_shim(shim)
    assert (vars(Runtime), vars(DerivedRuntime)) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_wrapped_method_is_copied_by_reference(monkeypatch, clone):
    monkeypatch.setattr(Runtime, "add", Runtime.add)  # Restores the method afterwards.
    install_shim(Shim("", ADD_PATCHES[:1]))
    assert (clone(Runtime.add)(Runtime(), 2), clone(Runtime().add)(2)) == (6, 6)


def test_unknown_argument_passes_when_small_and_is_refused_when_large(monkeypatch, events):
    def check_sum(array):
        raise TypeError("raised by the guard's own body")

    monkeypatch.setitem(guard_status.statuses, "cupy", bigsafe.status().guards["cupy"])
    guarded_sum = tolerate_unknown_arguments("cupy", "cupy.sum", np.sum, check_sum)
    with bigsafe.override(mode="strict", limit=4):
        assert guarded_sum(np.ones(4), initial=3) == 7
        assert "a call of cupy.sum" in bigsafe.status().guards["cupy"].gaps[-1]
        with pytest.raises(bigsafe.IndexOverflowError, match="cannot parse"):
            guarded_sum([np.ones(5)], initial=3)
        with pytest.raises(TypeError, match="own body"):
            guarded_sum(np.ones(4))
    assert [(event.op, event.value) for event in events] == [("cupy.sum", 5)]


def test_inductor_wrapper_forwards_parameters_that_it_does_not_know(python):
    script = """
        import torch
        from torch._inductor.index_propagation import IndexPropagation
        original = IndexPropagation.propagate_sympy
        IndexPropagation.propagate_sympy = lambda self, name, args, kwargs, more, *, new: more + new
        import bigsafe
        print(IndexPropagation.propagate_sympy(object(), "abs", (), kwargs={}, more=1, new=2))
        print(IndexPropagation.propagate_sympy(object(), "abs", (), {}, 1, new=2))
        import torch._inductor.graph
        print(IndexPropagation.propagate_sympy(object(), "abs", (), kwargs={}, more=1, new=2))
        print(bigsafe.status().guards["torch.compile"].state)
    """
    assert python(script).stdout == "3\n3\n3\nguarded\n"
