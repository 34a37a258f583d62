"""Reads an ONNX file without its weights, by skipping them in the protobuf encoding."""

import mmap
from collections.abc import Iterator

import onnx

from . import ort_format

_MAX_INLINE_BYTES = 4096
# A stripped tensor's doc string holds the offset of its raw data, or the span of its message.
RAW_DATA_MARKER, MESSAGE_MARKER = "bigsafe raw data at ", "bigsafe message at "
_RAW_DATA, _DOC_STRING = 9, 12
# The fields that lead to tensors, by message and field number.
_NESTED_MESSAGES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_TENSOR_DATA = {4, 5, 6, 7, 9, 10, 11}
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}

Contents = bytes | mmap.mmap


def load_without_initializer_data(source: str | bytes) -> onnx.ModelProto:
    """Parse `source`, a path or bytes. Large tensors keep their name, type and shape."""
    data = map_contents(source)
    if ort_format.is_ort_format(data):
        return ort_format.convert_model(data, RAW_DATA_MARKER, _MAX_INLINE_BYTES)
    return onnx.load_model_from_string(_strip_tensor_data(data, 0, len(data), "model"))


def map_contents(source: str | bytes) -> Contents:
    """Memory-map `source` if it is a path, so that only the accessed pages are read."""
    if isinstance(source, bytes):
        return source
    with open(source, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _strip_tensor_data(data: Contents, start: int, end: int, message: str) -> bytes:
    parts, marker = [], f"{MESSAGE_MARKER}{start} {end}"
    for number, field_start, payload_start, field_end in _iterate_fields(data, start, end):
        if message == "tensor" and number in _TENSOR_DATA:
            marker = f"{RAW_DATA_MARKER}{payload_start}" if number == _RAW_DATA else marker
        elif number in _NESTED_MESSAGES[message] and field_end - payload_start > _MAX_INLINE_BYTES:
            child = _NESTED_MESSAGES[message][number]
            inner = _strip_tensor_data(data, payload_start, field_end, child)
            parts.append(_encode_field(number, inner))
        else:
            parts.append(data[field_start:field_end])
    if message == "tensor":
        parts.append(_encode_field(_DOC_STRING, marker.encode()))
    return b"".join(parts)


def _encode_field(number: int, content: bytes) -> bytes:
    return _encode_varint(number << 3 | _DELIMITED) + _encode_varint(len(content)) + content


def _iterate_fields(data: Contents, offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number, start offset, payload offset and end offset."""
    while offset < end:
        field_start = offset
        tag, payload_start = _decode_varint(data, offset)
        if tag & 7 == _VARINT:
            _, offset = _decode_varint(data, payload_start)
        elif tag & 7 == _DELIMITED:
            length, payload_start = _decode_varint(data, payload_start)
            offset = payload_start + length
        else:
            offset = payload_start + _FIXED_WIDTHS[tag & 7]
        yield tag >> 3, field_start, payload_start, offset


def _decode_varint(data: Contents, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[offset] & 0x7F) << shift
        offset += 1
        if data[offset - 1] < 0x80:
            return value, offset
    raise ValueError(f"the protobuf varint before offset {offset} is longer than 10 bytes")


def _encode_varint(value: int) -> bytes:
    remaining = value >> 7
    return bytes([value & 0x7F | 0x80]) + _encode_varint(remaining) if remaining else bytes([value])
