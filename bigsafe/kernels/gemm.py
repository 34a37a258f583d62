"""Matrix products with any strides, for integers and sizes that cuBLAS does not support."""

from bigsafe.kernels.launch import build_shape_divider, get_kernel
from bigsafe.kernels.view import FLOAT_ITEMSIZES, View, get_opmath_dtype

TILE_SIZE = 64
_BLOCK_SIZE = 256


def multiply_matrices(out: View, a: View, b: View) -> None:
    """Compute ``out[i] = a[i] @ b[i]``. Integers wrap around, and booleans are summed by OR."""
    if not out.size:
        return
    batch, rows, columns = out.shape
    tiles = batch, -(-rows // TILE_SIZE), -(-columns // TILE_SIZE)
    instance = f"multiply<{a.dtype}, {_get_accumulation_dtype(out)}, {out.dtype}>"
    matrices = ([view.pointer, *view.strides] for view in (a, b, out))
    arguments = build_shape_divider(tiles), rows, columns, a.shape[2], *matrices
    get_kernel("gemm.cu", instance, _BLOCK_SIZE)(batch * tiles[1] * tiles[2], *arguments)


def _get_accumulation_dtype(out: View) -> str:
    if out.dtype in FLOAT_ITEMSIZES:
        return get_opmath_dtype(out.dtype)
    return "bool" if out.dtype == "bool" else "uint64" if out.itemsize == 8 else "uint32"
