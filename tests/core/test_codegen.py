"""Text from a model, a schema or a file never becomes source."""

import ast
import math
from pathlib import Path

import pytest

from bigsafe import codegen
from bigsafe.codegen import define_function, evaluate_source, format_source, validate_polynomial

ROOT = Path(__file__).parents[2]
# The probe's templates are programs by design: they give the expression that calls an op.
EVALUATING_FILES = {"codegen.py", "differential_test.py", "run_cupy.py"}


def evaluates_source(path):
    text = path.read_text()
    names = {"eval", "exec", "compile", "sympy.parse_expr"}
    names |= {"Source"} if "bigsafe.codegen import" in text else set()
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func) in names for call in calls)


def test_only_the_helper_evaluates_source():
    paths = [*ROOT.glob("bigsafe/**/*.py"), *ROOT.glob("shims/**/*.py")]
    assert {path.name for path in paths if evaluates_source(path)} == EVALUATING_FILES


@pytest.mark.parametrize("field", ["1", b"1", [1], object()])
def test_field_that_is_no_number_is_rejected(field):
    with pytest.raises(TypeError, match="numbers only"):
        format_source("{}", field)
    with pytest.raises(TypeError, match="numbers only"):
        codegen.join_source(", ", [1, field])
    with pytest.raises(TypeError, match="numbers only"):
        evaluate_source(field, {})


@pytest.mark.parametrize("text", ["print(1)", "d0.real", "d", "d0 or 1", "", "d0\nd1"])
def test_text_that_is_no_polynomial_is_rejected(text):
    with pytest.raises(TypeError, match="polynomials only"):
        validate_polynomial(text)


@pytest.mark.parametrize("number", [0, -3, 2**70, 0.1, 1e-300, math.inf, -math.inf, math.nan, True])
def test_number_keeps_its_value_and_type(number):
    assert repr(evaluate_source(format_source("({})", number), {})) == repr(number)


def test_parameter_names_are_data():
    names = ["from", "x): print(1) #"]
    function = define_function(names, [format_source("return p0 - p1")], {})
    assert function(**{names[1]: 1, names[0]: 5}) == 4
