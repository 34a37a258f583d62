import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("torch_repair.py", "cummax: [1, 2]"), ("onnx_strict.py", "fits is 8191 on axis 0 of 'x'")],
)
def test_example(name, expected, capsys):
    runpy.run_path(str(EXAMPLES / name))
    assert expected in capsys.readouterr().out
