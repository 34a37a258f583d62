"""Infers the output shapes of one node with the onnx-shape-inference library."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir
import sympy
from onnx_shape_inference import ShapeInferenceContext, registry

from bigsafe.planning.split_rules import Params

from ..loading.graph import INTEGER_TYPES, Node, Tensor
from .symbolic_dims import (
    Dim,
    Dims,
    SymbolicDims,
    format_dim,
    has_integer_coefficients,
    is_formula,
    simplify_dim,
)

type Inputs = Sequence[Tensor | None]
type OutputType = tuple[int, Dims | None]  # dtype and shape
type OutputTypes = list[OutputType]
_MAX_OPSET = 1000
_SAMPLE_LENGTH = 64
_MISINFERRED_OPS = ("Compress", "MelWeightMatrix", "Unique")  # The runtime's shapes differ.

registry.collect()


class InferenceContext(NamedTuple):
    """The inputs of a shape function. An omitted input has dtype 0 and shape ()."""

    dtypes: list[int]
    shapes: list[Dims]
    params: Params
    dims: SymbolicDims

    @classmethod
    def from_inputs(cls, inputs: Inputs, params: Params, dims: SymbolicDims) -> Self:
        shapes = [(tensor.shape or ()) if tensor else () for tensor in inputs]
        return cls([tensor.dtype if tensor else 0 for tensor in inputs], shapes, params, dims)


def infer_outputs(node: Node, inputs: Inputs, dims: SymbolicDims) -> OutputTypes:
    """Dimensions that the library infers only from concrete inputs are inferred at run time."""
    outputs = _run_inference(node, inputs)
    computed = {name for name, t in zip(node.input_names, inputs, strict=False) if _is_computed(t)}
    # The library treats a non-constant argument as omitted.
    if "axes" in computed or node.op in _MISINFERRED_OPS:
        return [(dtype, None) for dtype, _ in outputs]
    stretches = node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_reliable = stretches and "split" not in computed
    supports_concrete = is_reliable or all(t.value is not None for t in inputs[1:] if t)
    formulas = tuple(dict.fromkeys(chain(*map(_list_formulas, filter(None, inputs)))))

    @lru_cache(maxsize=1024)
    def infer_concrete(*numbers: float) -> list[Any]:
        values = dict(zip(formulas, numbers, strict=True))
        concrete_inputs = [_substitute_values(t, values) if t else None for t in inputs]
        return [shape for _, shape in _run_inference(node, concrete_inputs)]

    def can_resolve(index: int, axis: int) -> bool:
        try:
            return isinstance(infer_concrete(*[_SAMPLE_LENGTH] * len(formulas))[index][axis], int)
        except (TypeError, IndexError):
            return False
        except ValueError:
            return True  # The library validates the values, and the sample's are inconsistent.

    def resolve_dim(index: int, axis: int, library_dim: Any) -> Dim:
        if is_reliable and (dim := _import_dim(library_dim, dims)) is not None:
            return dim
        if not (supports_concrete and can_resolve(index, axis)):
            return dims.create_unknown()
        fields = dims.capture(infer_concrete), formulas, index, axis
        return dims.define("int({}(*{})[{}][{}])", *fields, nonnegative=True)

    return [
        (dtype, shape and tuple(resolve_dim(index, *item) for item in enumerate(shape)))
        for index, (dtype, shape) in enumerate(outputs)
    ]


def _is_computed(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.value is None or any(map(is_formula, tensor.value.flat)))


def _list_formulas(tensor: Tensor) -> list[Dim]:
    elements = () if tensor.value is None else tensor.value.flat
    return list(filter(is_formula, chain(tensor.shape or (), elements)))


def _substitute_values(tensor: Tensor, values: dict[Dim, float]) -> Tensor:
    shape = tensor.shape and tuple(values.get(dim, dim) for dim in tensor.shape)
    value = tensor.value
    if value is not None:
        value = np.array([values.get(v, v) for v in value.flat], dtype=object).reshape(value.shape)
    return Tensor(tensor.name, tensor.dtype, shape, value)


def _run_inference(node: Node, inputs: Inputs) -> OutputTypes:
    # Optimised models use some ops, such as LayerNormalization, before their opset or domain.
    function = (
        registry.get(node.domain, node.op, node.opset)
        or registry.get(node.domain, node.op, _MAX_OPSET)
        or (None if node.domain else registry.get("com.microsoft", node.op, 1))
    )
    outputs = [ir.Value(name=name) for name in node.proto.output]
    if function:
        context = ShapeInferenceContext({node.domain: node.opset}, policy="override")
        values = [_to_ir_value(tensor, context) if tensor else None for tensor in inputs]
        attributes = map(ir.serde.deserialize_attribute, node.proto.attribute)
        function(context, ir.Node(node.domain, node.op, values, attributes, outputs=outputs))
    return [(int(v.dtype or 0), None if v.shape is None else v.shape.dims) for v in outputs]


def _to_ir_value(tensor: Tensor, context: ShapeInferenceContext) -> ir.Value:
    def export_dim(dim: Dim) -> int | ir.SymbolicDim:
        return ir.SymbolicDim(str(format_dim(dim))) if is_formula(dim) else dim

    value = ir.Value(name=tensor.name)
    if tensor.dtype:
        value.dtype = ir.DataType(tensor.dtype)
    if tensor.shape is not None:
        value.shape = ir.Shape(map(export_dim, tensor.shape))
    if tensor.value is not None and value.dtype:
        if not any(map(is_formula, tensor.value.flat)):
            value.const_value = ir.tensor(tensor.value.astype(value.dtype.numpy()))
        elif tensor.dtype in INTEGER_TYPES and tensor.value.ndim <= 1:
            context.set_symbolic_value(value, list(map(export_dim, tensor.value.flat)))
    return value


def _import_dim(dim: Any, dims: SymbolicDims) -> Dim | None:
    """Convert the library's `dim` to the symbols of `dims`, or return None if unsupported."""
    if isinstance(dim, int):
        return dim
    if dim.value in dims.symbols_by_name:
        return dims.symbols_by_name[dim.value]
    names = dim.free_symbols()
    if not names or not names <= dims.symbols_by_name.keys():
        return None
    expression = dim._expr.xreplace(
        {s: dims.symbols_by_name[s.name] for s in dim._expr.free_symbols}
    )
    for rounded in sympy.postorder_traversal(expression):
        if isinstance(rounded, sympy.floor | sympy.ceiling):
            dividend, divisor = sympy.fraction(sympy.together(rounded.args[0]))
            if not (_is_polynomial(dividend) and _is_polynomial(divisor)):
                return None
            template = "{} // {}" if isinstance(rounded, sympy.floor) else "-(-{} // {})"
            expression = expression.xreplace({rounded: dims.define(template, dividend, divisor)})
    return simplify_dim(expression) if _is_polynomial(expression) else None


def _is_polynomial(expression: sympy.Expr) -> bool:
    if expression.atoms(sympy.Function, sympy.Max, sympy.Min):
        return False
    return has_integer_coefficients(expression) and bool(expression.is_polynomial())
