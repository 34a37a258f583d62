"""Errors that an ONNX repair raises in place of a result."""


class ShapeMismatchError(Exception):
    """ONNX Runtime produced a shape other than the one that the repair was planned for."""
