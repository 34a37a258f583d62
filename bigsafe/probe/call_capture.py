"""Describes a case as the guard would describe that call, for the evidence record."""

import re
from types import SimpleNamespace

import torch
from torch import Tensor

from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.probe.cases import Spec
from bigsafe.probe.differential_test import DifferentialTest, evaluate_expression
from bigsafe.settings import INT32_MAX


def describe_case(op: str, target: Target, test: DifferentialTest, n: int) -> Call:
    inputs, outputs = test.get_input_layouts(n, strided=True), test.get_output_layouts(n)
    call = None
    if op.startswith("aten."):
        call = _describe_aten(test, inputs, n)
    elif op.startswith("onnx."):
        call = _describe_onnx(op, target, test.spec, inputs)
    elif op.startswith("cublas."):
        call = _describe_cublas(op.removeprefix("cublas."), target, test.spec, inputs)
    call = call or Call(op, target, _build_operands("x", inputs), _build_operands("y", outputs))
    return call._replace(target=target)


def _build_operands(prefix: str, tensors: list[Tensor]) -> tuple[Operand, ...]:
    return tuple(
        Operand.create(f"{prefix}{i}", tuple(t.shape), t.element_size(), t.stride())
        for i, t in enumerate(tensors)
    )


class _CapturedCall(Exception):
    """Its `args` are the attribute path, the positional arguments and the keyword arguments."""


class _OpRecorder:
    """Replaces ``torch.ops.aten``, and raises `_CapturedCall` instead of calling an op."""

    def __init__(self, *path: str) -> None:
        self.path = path

    def __getattr__(self, name: str) -> "_OpRecorder":
        return _OpRecorder(*self.path, name)

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise _CapturedCall(self.path, args, kwargs)


def _describe_aten(test: DifferentialTest, inputs: list[Tensor], n: int) -> Call | None:
    from bigsafe_shims.torch import describe, overloads

    expression = test.spec["call"]
    if not expression.startswith("aten."):
        return None
    try:
        evaluate_expression(expression, inputs, test.get_sizes(n) | {"aten": _OpRecorder()})
    except _CapturedCall as captured:
        path, args, kwargs = captured.args
    overload = overloads.get_overload(".".join(path))
    # A factory is checked in its ``out=`` form, which takes other arguments.
    if not (
        overload.rule
        and overload.rule.signature
        and overload.tensor_parameters + overload.list_parameters
    ):
        return None
    call, _ = describe.describe_call(
        overload, overload.bind(args, kwargs), torch.device(test.device)
    )
    return call if call.outputs else None


def _describe_onnx(op: str, target: Target, spec: Spec, inputs: list[Tensor]) -> Call | None:
    from bigsafe.probe.run_onnx import build_model
    from bigsafe_shims.onnxruntime.loading import graph
    from bigsafe_shims.onnxruntime.shape_inference import resolved_shapes, symbolic_shapes

    model = graph.load_graph(build_model(spec["call"], inputs, getattr(torch, spec["dtype"])))
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    patterns = tuple((name, (None,) * x.dim()) for name, x in feeds.items())
    resolved = resolved_shapes.ResolvedShapes(
        symbolic_shapes.SymbolicShapes(model, patterns, target.device), feeds
    )
    nodes = [node for node in resolved.nodes if f"onnx.{node.node.op}" == op]
    return resolved.describe_node(nodes[-1], target, INT32_MAX) if nodes else None


def _describe_cublas(name: str, target: Target, spec: Spec, inputs: list[Tensor]) -> Call | None:
    from bigsafe.probe.run_cupy import build_cublas_arguments
    from bigsafe_shims.cublas import describe

    def mock_array(tensor: Tensor) -> SimpleNamespace:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        data = SimpleNamespace(ptr=0)
        return SimpleNamespace(shape=tensor.shape, strides=strides, itemsize=size, data=data)

    operands = [mock_array(inputs[int(i)]) for i in re.findall(r"\bx(\d)", spec["call"])]
    if len(operands) != 3:
        return None
    gemm = describe.Gemm.from_arguments(name[0], build_cublas_arguments(name, *operands))
    return gemm and describe.describe_gemm(name, gemm, target.version)
