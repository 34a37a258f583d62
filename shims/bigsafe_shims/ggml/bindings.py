"""Helpers for the ctypes bindings of ggml-python and llama-cpp-python."""

import ctypes
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from bigsafe.patching import Shim, Wrapper, wrap_callable

Tensor = Any  # a ctypes `ggml_tensor`
Graph = Any  # a ctypes `ggml_cgraph`


def declare_wrappers(package: ModuleType, summary: str, wrappers: Mapping[str, Wrapper]) -> Shim:
    """Releases differ in their bindings, so the missing ones are appended to `summary`."""
    patches = []
    # Each binding is defined in the submodule `package.package`, and re-exported.
    for module in (package, sys.modules[f"{package.__name__}.{package.__name__}"]):
        for name, wrapper in wrappers.items():
            if hasattr(module, name):
                patches.append(wrap_callable(f"{module.__name__}:{name}", wrapper))
            else:
                summary += f" {module.__name__}:{name} does not exist, so it is not guarded."
    return Shim(summary, patches)


def bind_function(library: ctypes.CDLL, name: str, restype: Any, *argtypes: Any) -> Any:
    """Bind the C function `name` with a private prototype, so the user's binding is unchanged."""
    address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return ctypes.CFUNCTYPE(restype, *argtypes)(address or 0)


def get_version(library: ctypes.CDLL) -> str:
    """A release without `ggml_version` counts as older than any fix."""
    if not hasattr(library, "ggml_version"):
        return "0"
    return str(bind_function(library, "ggml_version", ctypes.c_char_p)().decode())


def parse_device_name(name: bytes) -> str:
    """Strip the device index from a backend's `name`: "cuda" for b"CUDA0"."""
    device = name.decode().rstrip("0123456789").lower()
    return "cpu" if device == "blas" else device
