"""The shim for PyTorch."""

# Installing the guard imports this package's modules, so it must not start during their import.
import torch  # noqa: F401

import bigsafe  # noqa: F401
