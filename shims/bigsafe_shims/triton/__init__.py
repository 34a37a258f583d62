"""The shim for Triton."""
