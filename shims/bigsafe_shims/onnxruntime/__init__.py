"""The shim for ONNX Runtime."""

# Installing the guard imports this package's modules, so it must not start halfway through one.
import onnxruntime  # noqa: F401

import bigsafe  # noqa: F401
