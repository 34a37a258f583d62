"""`torch.compile` on the CPU: its C++ kernels run, and the source of its Triton kernels is read."""

import re
from contextlib import suppress

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.nn import functional

import bigsafe

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with config.patch(compile_threads=1, cpp_cache_precompile_headers=False):
        yield


@pytest.fixture
def codegen(monkeypatch):
    """A function that returns the Triton module that Inductor generates, without loading it."""

    class CodeGenerated(BaseException):
        pass

    def generate_source(function, *arguments, dynamic=False):
        modules = []

        def capture_source(graph):
            modules.append(graph.codegen()[0].value)
            raise CodeGenerated

        monkeypatch.setattr(GraphLowering, "compile_to_module", capture_source)
        torch.compiler.reset()
        with config.patch(cpu_backend="triton", fx_graph_cache=False), suppress(CodeGenerated):
            torch.compile(function, dynamic=dynamic, fullgraph=True)(*arguments)
        return modules[0]

    # This is all that code generation needs from Triton and from a device.
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
    return generate_source


def extract_kernels(module):
    return [part.partition("'''")[0] for part in module.split("@triton.jit")[1:]]


def run_checks(module, size=None):
    """Run the lines that precede the launches, with every dynamic size equal to `size`."""
    for line in re.findall(r"if .* import check_overflow.*", module):
        exec(line, dict.fromkeys(re.findall(r"\bs\d+", line), size))


def make_large_steps():
    return torch.arange(4) * 2_000_000_000


def make_strided_rows(rows, stride):
    return torch.empty_strided((rows, 4), (stride, 1), dtype=torch.uint8)


# The function, its arguments, its largest intermediate value, and the repair in its kernel.
OVERFLOWS = {
    "arange": (make_large_steps, (), 6 * 10**9, r"2000000000\*tl.cast\(x0, tl.int64\)"),
    "inside an address": (
        lambda x: x[torch.arange(1000) * 1_000_000_007 % 1000],
        (torch.ones(1000),),
        999 * 1_000_000_007,
        r"1000000007\*tl.cast\(x0, tl.int64\)",
    ),
    "argmax": (
        lambda x: x.argmax(1) ** 4,
        (torch.ones(2, 500),),
        499**4,
        r"(tmp\d+) = tmp\d+.to\(tl.int64\)\n.* = \1 \* \1",
    ),
    "constant address": (
        lambda x: x.index_put_((torch.tensor([2]), torch.tensor([1])), x[0, :1] + 1),
        (make_strided_rows(3, 2**30),),
        2**31 + 1,
        r"tl.full\(.*2147483649, tl.int64\)",
    ),
    "loop counter": (
        torch.argmax,
        (torch.empty(2**31 - 1, dtype=torch.int8),),
        2**31 - 1 + 2**16,
        r"R0_BLOCK\)\[None, :\].to\(tl.int64\)",
    ),
    "random numbers": (
        lambda: torch.rand(2**32 + 8),
        (),
        2**32 + 7,
        r"x0 // 4294967296",
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflow_is_widened(name, codegen, events):
    function, arguments, value, repair = OVERFLOWS[name]
    module = codegen(function, *arguments)
    assert re.search(repair, module)
    run_checks(module)
    assert [(e.op, e.action, e.value) for e in events] == [("inductor.kernel", "rerouted", value)]


def test_modes(codegen, events):
    repaired = codegen(make_large_steps)
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError, match="x0"):
        run_checks(repaired)
    for changes in ({"mode": "off"}, {"allow": "inductor.kernel"}, {"mode": "report"}):
        with bigsafe.override(**changes):
            module = codegen(make_large_steps)
            run_checks(module)
        assert "2000000000*x0" in module
    assert [event.action for event in events] == ["raised", "reported"]
    with pytest.raises(bigsafe.IndexOverflowError, match="compiled while repairs were off"):
        run_checks(module)


def test_dynamic_size_is_checked_at_each_launch(codegen, events):
    module = codegen(lambda x: torch.arange(len(x)) * 10**8, torch.ones(8), dynamic=True)
    assert "tl.cast(x0, tl.int64)" in module
    run_checks(module, size=22)
    assert events == []
    run_checks(module, size=23)
    assert [event.value for event in events] == [22 * 10**8]


def test_lowered_limit(codegen, events):
    with bigsafe.override(limit=100):
        run_checks(codegen(lambda x: x + 1, torch.ones(500)))
        run_checks(codegen(lambda: torch.arange(50) * 3))
    assert [(event.value, event.limit) for event in events] == [(147, 100)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_within_the_limit_are_unchanged(dynamic, codegen):
    def function(x, tokens):
        y = functional.layer_norm(x[tokens] + torch.arange(x.shape[1]), x.shape[1:])
        return functional.pad(torch.cat([y, y.flip(0)]).tril(), (1, 1)).softmax(1), x.argmax()

    arguments = torch.ones(50, 48), torch.arange(0, 50, 3)
    with bigsafe.override(mode="off"):
        unguarded = codegen(function, *arguments, dynamic=dynamic)
    guarded = codegen(function, *arguments, dynamic=dynamic)
    assert extract_kernels(guarded) == extract_kernels(unguarded) != []
    assert "check_overflow" not in guarded


def test_correct_inductor_code_gets_no_check(codegen):
    def function(x, rows):
        return x + 1, x[rows], x[2, 1] + x[0]

    assert "check_overflow" not in codegen(function, make_strided_rows(3, 2**30), torch.arange(2))


def test_declared_range_gets_no_guard(codegen):
    x = torch.ones(500)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=2**31 - 1)
    assert "loop counter" in codegen(torch.argmax, x, dynamic=None)


def test_cpp_kernel_in_each_mode(events):
    def function():
        return make_large_steps(), (torch.arange(4, dtype=torch.int32) * 2_000_000_000).long()

    compiled = torch.compile(function, fullgraph=True)
    with bigsafe.override(mode="report"):
        compiled()
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        compiled()
    torch.testing.assert_close(compiled(), function())  # The int32 product must still wrap.
    assert [event.action for event in events] == ["reported", "raised", "rerouted"]
    assert counters["stats"]["unique_graphs"] == 2


def test_assignment_past_the_limit(codegen, events):
    x = torch.empty(2**31 + 64, dtype=torch.int8)
    module = codegen(lambda x: x.select_scatter(x[0] + 1, 0, -1), x)
    assert re.search(rf"{len(x) - 1}, tl.int64", module)
    assert [(event.action, event.value) for event in events] == [("rerouted", len(x))]


def test_extern_and_fallback_calls_are_guarded(events):
    def function(x):
        return (x @ x.T).cummax(1)[0]

    x, compiled = torch.randn(9, 5), torch.compile(function, fullgraph=True)
    with bigsafe.override(limit=40):
        result = compiled(x)
    torch.testing.assert_close(result, function(x))
    assert {event.op for event in events} == {"aten.mm", "aten.cummax"}
    with bigsafe.override(mode="strict", limit=40), pytest.raises(bigsafe.IndexOverflowError):
        compiled(x)


def test_cache_keys_separate_guarded_and_unguarded_code(python, tmp_path):
    script = """
        import torch, bigsafe
        from torch._dynamo.utils import counters
        for mode in {}:
            torch.compiler.reset()
            counters.clear()
            with bigsafe.override(mode=mode):
                torch.compile(lambda x: x @ x)(torch.ones(3, 3))
            hits = counters["aot_autograd"]["autograd_cache_hit"]
            print(mode, bool(hits + counters["inductor"]["fxgraph_cache_hit"]))
    """
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    first = python(script.format(["off", "off", "repair"]), BIGSAFE_MODE="off", **cache)
    assert first.stdout.splitlines() == ["off False", "off True", "repair False"]
    second = python(script.format(["repair", "report"]), **cache)
    assert second.stdout.splitlines() == ["repair True", "report False"]
    assert bigsafe.status().guards["torch.compile"].state == "guarded"
