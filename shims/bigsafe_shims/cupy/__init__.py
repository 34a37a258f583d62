"""The shim for CuPy's own routines."""
