"""Reads a model in ONNX Runtime's own format, through the schema classes that it ships."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

_TENSOR_TYPE = 1


def is_ort_format(data: Any) -> bool:
    return bool(data[4:8] == b"ORTM")


def convert_model(data: Any, marker: str, max_inline_bytes: int) -> onnx.ModelProto:
    """A tensor above `max_inline_bytes` gets `marker` and its data offset as its doc string."""
    import onnxruntime.tools.ort_format_model  # noqa: F401  It adds the next module to sys.path.
    from ort_flatbuffers_py import fbs

    base_address = np.frombuffer(data, np.uint8).ctypes.data

    def convert_tensor(table: Any) -> onnx.TensorProto:
        proto = onnx.TensorProto(name=table.Name(), data_type=table.DataType())
        proto.dims.extend(_read_vector(table, "Dims"))
        proto.string_data.extend(_read_vector(table, "StringData"))
        if table.RawDataLength() > max_inline_bytes:
            proto.doc_string = f"{marker}{table.RawDataAsNumpy().ctypes.data - base_address}"
        elif table.RawDataLength():
            proto.raw_data = table.RawDataAsNumpy().tobytes()
        return proto

    def convert_attribute(table: Any) -> AttributeProto:
        readers: dict[int, Callable[[], object]] = {
            AttributeProto.FLOAT: table.F,
            AttributeProto.INT: table.I,
            AttributeProto.STRING: table.S,
            AttributeProto.TENSOR: lambda: convert_tensor(table.T()),
            AttributeProto.GRAPH: lambda: convert_graph(table.G()),
            AttributeProto.FLOATS: lambda: _read_vector(table, "Floats"),
            AttributeProto.INTS: lambda: _read_vector(table, "Ints"),
            AttributeProto.STRINGS: lambda: _read_vector(table, "Strings"),
        }
        name, attribute_type = table.Name().decode(), table.Type()
        return helper.make_attribute(name, readers[attribute_type](), attr_type=attribute_type)

    def convert_node(table: Any) -> onnx.NodeProto:
        return onnx.NodeProto(
            op_type=table.OpType(),
            domain=table.Domain(),
            name=table.Name(),
            input=_read_vector(table, "Inputs"),
            output=_read_vector(table, "Outputs"),
            attribute=map(convert_attribute, _read_vector(table, "Attributes")),
        )

    def convert_value(table: Any) -> onnx.ValueInfoProto:
        if not table.Type() or table.Type().ValueType() != _TENSOR_TYPE:
            return onnx.ValueInfoProto(name=table.Name())
        tensor_type, union = fbs.TensorTypeAndShape.TensorTypeAndShape(), table.Type().Value()
        tensor_type.Init(union.Bytes, union.Pos)
        shape_table = tensor_type.Shape()
        dims = [dim.Value() for dim in _read_vector(shape_table, "Dim")] if shape_table else []
        shape = [d and ((d.DimParam() or b"").decode() or d.DimValue() or None) for d in dims]
        return helper.make_tensor_value_info(table.Name().decode(), tensor_type.ElemType(), shape)

    def convert_graph(table: Any) -> onnx.GraphProto:
        values = {argument.Name(): argument for argument in _read_vector(table, "NodeArgs")}
        return onnx.GraphProto(
            name="graph",
            node=map(convert_node, _read_vector(table, "Nodes")),
            initializer=map(convert_tensor, _read_vector(table, "Initializers")),
            input=(convert_value(values[name]) for name in _read_vector(table, "Inputs")),
            output=(convert_value(values[name]) for name in _read_vector(table, "Outputs")),
        )

    model = fbs.InferenceSession.InferenceSession.GetRootAsInferenceSession(data, 0).Model()
    imports = _read_vector(model, "OpsetImport")
    opsets = [helper.make_opsetid(opset.Domain().decode(), opset.Version()) for opset in imports]
    return onnx.ModelProto(graph=convert_graph(model.Graph()), opset_import=opsets)


def _read_vector(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]
