"""An op is guarded from every entry point."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher

import bigsafe
from bigsafe import settings
from tests.support.torch_samples import requires_torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def run_scan(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


class Scan(torch.nn.Module):
    def forward(self, x):
        return run_scan(x)


def run_in_thread(x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(run_scan, x).result()


def run_in_backward(x):
    leaf = torch.zeros_like(x, requires_grad=True)
    with bigsafe.override(mode="off"):
        y = run_scan(leaf)
    return torch.autograd.grad(y, leaf, x.flip(-1))[0].flip(-1)


def run_as_einsum(x):
    return torch.einsum("ik,kj->ij", x, torch.ones(5, 5).triu())


def run_with_python_dispatcher(x):
    """As when Inductor times a real call while it compiles."""
    with enable_python_dispatcher():
        return run_scan(x)


ENTRY_POINTS = {
    "Python dispatcher": run_with_python_dispatcher,
    "thread": run_in_thread,
    "inference mode": torch.inference_mode()(run_scan),
    "autocast": torch.autocast("cpu")(run_scan),
    "backward": run_in_backward,
    "vmap": torch.vmap(run_scan),
    "einsum": run_as_einsum,
    "export": lambda x: torch.export.export(Scan(), (x,)).module()(x),
    "compile": torch.compile(run_scan, backend="aot_eager", fullgraph=True),
}


TORCHSCRIPT_ENTRY_POINTS = {
    "TorchScript": lambda x: torch.jit.script(run_scan)(x),
    "trace": lambda x: torch.jit.trace(run_scan, x[:1])(x),
}


@pytest.mark.parametrize(
    "entry_point",
    [
        *ENTRY_POINTS,
        *(pytest.param(name, marks=requires_torchscript) for name in TORCHSCRIPT_ENTRY_POINTS),
    ],
)
def test_entry_point_is_guarded(entry_point, events, monkeypatch):
    x = torch.randn(9, 5)
    expected = run_scan(x)
    monkeypatch.setattr(settings, "_process_settings", settings.Settings(limit=30))
    monkeypatch.setattr(settings, "min_configured_limit", min(settings.min_configured_limit, 30))
    torch.testing.assert_close((ENTRY_POINTS | TORCHSCRIPT_ENTRY_POINTS)[entry_point](x), expected)
    op = "aten.bmm" if entry_point == "einsum" else "aten.cumsum"
    assert (events[-1].op, events[-1].action) == (op, "chunked")


def test_autocast_keeps_its_dtypes(events):
    layers = torch.nn.Sequential(
        torch.nn.Conv1d(3, 4, 3), torch.nn.GroupNorm(2, 4), torch.nn.Linear(98, 2)
    )
    x = torch.randn(1, 3, 100)
    with torch.autocast("cpu"):
        expected = layers(x)
        with bigsafe.override(limit=100):
            torch.testing.assert_close(layers(x), expected, rtol=0.05, atol=0.05)
    assert (expected.dtype, len(events)) == (torch.bfloat16, 3)


def test_transformer_fast_path(events):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(1, 30, 8)
    with torch.inference_mode():
        expected = layer(x)
        with bigsafe.override(limit=100), torch.profiler.profile() as profile:
            torch.testing.assert_close(layer(x), expected)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    ops = {event.op.removeprefix("aten.") for event in events}
    assert ops >= {"_transform_bias_rescale_qkv", "bmm", "_softmax", "native_layer_norm", "addmm"}


def test_names_bound_before_the_import(python):
    script = """
        import torch
        from torch import cummax
        method, overload = torch.Tensor.cummax, torch.ops.aten.cummax.default
        import bigsafe
        x = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)
        x[0], x[1] = 1, 2
        print([function(x, 0)[0].tolist() for function in (cummax, method, overload)])
    """
    assert python(script).stdout == "[[1, 2], [1, 2], [1, 2]]\n"


def run_scan_with_limit():
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork.
    with bigsafe.override(limit=10):
        return run_scan(torch.ones(9, 5))[-1].tolist(), bigsafe.events()[-1].action


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_process(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(run_scan_with_limit) == ([1, 2, 3, 4, 5], "chunked")
