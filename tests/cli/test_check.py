import json

import pytest

from bigsafe import cli
from tests.support import onnx_models


@pytest.fixture
def run_check(tmp_path, capsys):
    def run_command(model, *arguments):
        path = tmp_path / "mon modèle.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        try:
            exit_status = cli.main(["check", str(path), *arguments])
        except SystemExit as exit_error:
            exit_status = exit_error.code
        output = capsys.readouterr()
        return exit_status, json.loads(
            output.out
        ) if "--json" in arguments else output.out + output.err

    return run_command


def test_hazard_with_its_formula_limits_and_repair(run_check):
    exit_status, report = run_check(
        onnx_models.build_long_attention(clip=True), "--shape", "x=1,20000,128", "--json"
    )
    assert (exit_status, report["hazard"], report["repair"]) == (1, True, "regions in chunks: 1")
    assert {node["elements"] for node in report["nodes"]} == {"16*B*S^2"}
    assert "onnx.Clip" in {node["op"] for node in report["nodes"]}
    assert {axis["axis"]: axis["largest_safe"] for axis in report["axes"]} == {"B": 0, "S": 11585}


@pytest.mark.parametrize("dims", ["8500,128,128", " 8500 X 128 x 128", "[8500, 128, 128]"])
def test_shape_syntax_variants(run_check, dims):
    arguments = "--shape", f"x ={dims}", "--provider", " CUDAExecutionProvider"
    exit_status, text = run_check(onnx_models.build_attention(clip=True), *arguments)
    assert exit_status == 1
    assert all(part in text for part in ("8,191", "262144*B", "the entire run in chunks"))


@pytest.mark.parametrize(("length", "largest"), [(256, 2730), (20480, 44)])
def test_no_hazard_still_gives_the_largest_sizes(run_check, length, largest):
    shape = f"x=2,{length},128"
    exit_status, report = run_check(
        onnx_models.build_windowed_attention(), "--shape", shape, "--provider", "rocm", "--json"
    )
    assert (exit_status, report["nodes"], report["axes"][0]["largest_safe"]) == (0, [], largest)


@pytest.mark.parametrize(
    "text",
    [
        '(int64 n) => (y) { y = Range<delta = "print(12345) or 1">(n, n) }',
        '(float[N,4] x) => (y) { y = Flatten<axis = "print(12345) or 1">(x) }',
    ],
)
def test_string_value_of_numeric_attribute_is_rejected(run_check, text):
    exit_status, output = run_check(onnx_models.build_model(text))
    assert exit_status == 2
    assert "the attribute" in output
    assert "12345" not in output


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention", "MatMulNBits"])
def test_string_attribute_of_an_op_without_a_schema_is_not_evaluated(run_check, op):
    attributes = ", ".join(f'{name} = "print(12345) or 1"' for name in ("num_heads", "N", "K"))
    text = f"(float[1,S,12] x) => (y) {{ y = com.microsoft.{op}<{attributes}>(x, x, x) }}"
    _, output = run_check(onnx_models.build_model(text))
    assert "12345\n" not in output


def test_control_characters_in_names_are_escaped(run_check):
    model = onnx_models.build_model("(float[N] x) => (float[N] y) { y = Erf(x) }")
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = (
        "[red]\x1b[2J"
    )
    exit_status, text = run_check(model, "--shape", f"x={2**40}")
    assert (exit_status, "\x1b" in text, "[red]" in text) == (1, False, True)


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (b"not a model", (), "not a model that can be read"),
        (b"", (), "not a model that can be read"),
        (onnx_models.build_attention(), ("--shape", "y=1"), "no input is called 'y'"),
        (onnx_models.build_attention(), ("--shape", "x=1,2,3"), "has the shape"),
        (onnx_models.build_attention(), ("--shape", "x=-1"), "is not of the form"),
        (onnx_models.build_attention(), ("--provider", "gpu"), "valid providers"),
    ],
    ids=range(6),
)
def test_bad_input_names_its_cause(run_check, model, arguments, cause):
    exit_status, text = run_check(model, *arguments)
    assert (exit_status, cause in text) == (2, True)
