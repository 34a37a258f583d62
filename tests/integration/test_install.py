import pytest

from bigsafe import cli

LARGE_STRIDE_SCRIPT = """
x = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)
x[0], x[1] = 1, 2
print(x.cummax(0).values.tolist())
"""


def test_import_loads_no_runtime(python):
    script = """
        import sys, bigsafe
        print(sorted({"torch", "onnx", "onnxruntime", "cupy", "numpy", "sympy"} & set(sys.modules)))
        print(bigsafe.status().guards["torch"].state)
    """
    assert python(script).stdout == "[]\nwaiting\n"


@pytest.mark.parametrize(
    "imports",
    [
        "import bigsafe, torch",
        "import torch, bigsafe",
        "import bigsafe_shims.torch.repairs.chunking, torch",
    ],
)
def test_any_import_order_repairs_a_real_bug(python, imports):
    assert python(imports + LARGE_STRIDE_SCRIPT).stdout == "[1, 2]\n"


def test_off_patches_nothing_until_turned_on(python):
    script = f"""
import bigsafe, onnxruntime, torch
print(type(onnxruntime.InferenceSession.run).__name__, bigsafe.status().guards["torch"].state)
print(torch._C._dispatch_has_kernel_for_dispatch_key("aten::cummax", "BackendSelect"))
bigsafe.configure(mode="repair")
{LARGE_STRIDE_SCRIPT}"""
    assert python(script, BIGSAFE_MODE="off").stdout == "function off\nFalse\n[1, 2]\n"


def test_broken_shim_warns_and_shows_in_status(python):
    script = """
        import sys, bigsafe
        sys.modules["bigsafe_shims.onnxruntime.hooks"] = None
        import onnxruntime
        print(bigsafe.status().guards["onnxruntime"].state)
    """
    result = python(script, PYTHONWARNINGS="error")
    assert result.stdout == "failed\n"
    assert "onnxruntime is NOT guarded" in result.stderr


def test_session_created_before_the_import_is_guarded(python):
    script = """
        import numpy as np, onnx.parser, onnxruntime
        text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y = Abs(x)}'
        session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        import bigsafe
        (y,) = session.run(None, {"x": -np.ones(9, np.float32)})
        print(y.sum(), bigsafe.events()[0].action)
    """
    assert python(script, BIGSAFE_LIMIT="4").stdout == "9.0 chunked\n"


def test_status_command(capsys):
    assert cli.main(["status"]) == 0
    assert "torch: guarded" in capsys.readouterr().out


def test_demo_shows_the_wrong_and_the_repaired_result(python):
    result = python(
        "from bigsafe import cli; raise SystemExit(cli.main(['demo']))",
        COLUMNS="200",
    )
    row = next(line for line in result.stdout.splitlines() if "cummax" in line)
    assert "1, 1 WRONG" in row
    assert "1, 2 right (chunked)" in row


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_garbage_collector_state_is_preserved(switch, python):
    script = f"import gc, bigsafe; gc.{switch}(); import onnxruntime; print(gc.isenabled())"
    assert python(script).stdout == f"{switch == 'enable'}\n"
