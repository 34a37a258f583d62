"""A model's constants, mapped from its files when a repair needs them."""

import os
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from . import protobuf_reader
from .graph import Graph, Tensor, list_subgraphs


class Initializers:
    def __init__(self, source: str | bytes, graph: Graph) -> None:
        self.source = source
        self.model_directory = os.path.dirname(source) if isinstance(source, str) else None
        external = (proto for proto in _iterate_stored_tensors(graph) if uses_external_data(proto))
        self.external_files = sorted({ExternalDataInfo(proto).location for proto in external})
        self.nbytes = sum(map(_count_bytes, _iterate_stored_tensors(graph)))
        self._file_versions = self._read_file_versions()

    def _read_file_versions(self) -> list[tuple[int, int]] | None:
        """Return each file's modification time and size, or None if a file cannot be found."""
        if isinstance(self.source, bytes):
            return None if self.external_files else []
        try:
            stats = map(os.stat, [self.source, *map(self._resolve_path, self.external_files)])
            return [(stat.st_mtime_ns, stat.st_size) for stat in stats]
        except OSError:
            return None

    def _resolve_path(self, location: str) -> str:
        return os.path.join(self.model_directory or "", location)

    def are_files_unchanged(self) -> bool:
        return self._file_versions is not None and self._read_file_versions() == self._file_versions

    def _locate_raw_data(self, proto: TensorProto) -> tuple[protobuf_reader.Contents, int] | None:
        if uses_external_data(proto):
            info = ExternalDataInfo(proto)
            return protobuf_reader.map_contents(self._resolve_path(info.location)), info.offset or 0
        if proto.doc_string.startswith(protobuf_reader.RAW_DATA_MARKER):
            return protobuf_reader.map_contents(self.source), int(proto.doc_string.split()[-1])
        return None

    def load_array(self, proto: TensorProto) -> NDArray[Any]:
        if (raw := self._locate_raw_data(proto)) is None:
            return numpy_helper.to_array(self.load_tensor(proto))
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        return np.frombuffer(raw[0], dtype, prod(proto.dims), raw[1]).reshape(tuple(proto.dims))

    def load_tensor(self, proto: TensorProto) -> TensorProto:
        """Return a copy of `proto` that includes its data."""
        copy = TensorProto(name=proto.name, data_type=proto.data_type, dims=proto.dims)
        if raw := self._locate_raw_data(proto):
            copy.raw_data = raw[0][raw[1] : raw[1] + _count_bytes(proto)]
        elif proto.doc_string.startswith(protobuf_reader.MESSAGE_MARKER):
            start, end = map(int, proto.doc_string.split()[-2:])
            copy.ParseFromString(protobuf_reader.map_contents(self.source)[start:end])
            copy.name = proto.name
        else:
            copy.CopyFrom(proto)
        return copy

    def load_node_tensors(self, node: onnx.NodeProto) -> None:
        """Load the data of the tensors in the attributes and subgraphs of `node`, in place."""
        for attribute in node.attribute:
            for proto in [attribute.t] if attribute.HasField("t") else attribute.g.initializer:
                proto.CopyFrom(self.load_tensor(proto))
            for child in attribute.g.node:
                self.load_node_tensors(child)


def _count_bytes(proto: TensorProto) -> int:
    if proto.data_type == TensorProto.STRING:
        return 0
    return int(-(-onnx_ir.DataType(proto.data_type).bitwidth * prod(proto.dims) // 8))


def _iterate_stored_tensors(graph: Graph) -> Iterator[TensorProto]:
    attributes = (value for node in graph.nodes for value in node.attributes.values())
    for tensor in (*graph.constants.values(), *attributes):
        if isinstance(tensor, Tensor) and tensor.proto:
            yield tensor.proto
    for node in graph.nodes:
        for child in list_subgraphs(node):
            yield from _iterate_stored_tensors(child)
