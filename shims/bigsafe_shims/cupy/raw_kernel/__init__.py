"""The shim for `cupy.RawKernel`."""
