"""The shim for cuBLAS, as CuPy and nvmath-python bind it."""
