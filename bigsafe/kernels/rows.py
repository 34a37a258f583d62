"""Softmax, log-softmax, layer norm and RMS norm, over contiguous rows of any count and length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy

from bigsafe.kernels.elementwise import copy_view
from bigsafe.kernels.launch import Kernel, get_kernel
from bigsafe.kernels.view import FLOAT_ITEMSIZES, VECTOR_BYTES, View

_TEMPLATES = {
    "softmax": "softmax<{}, false>",
    "log_softmax": "softmax<{}, true>",
    "layer_norm": "normalize<{}, true, {}, {}>",
    "rms_norm": "normalize<{}, false, {}, {}>",
}
_MIN_GROUP_SIZE = 4
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 128, 1024
_MAX_CLUSTER_SIZE = 8
_MAX_CACHED_PACKS = 9  # Eight packs, and one more for a row that starts inside a pack.


class Layout(NamedTuple):
    """The template parameters of ``Layout`` in rows.cu."""

    dtype: str
    vector_width: int
    thread_count: int
    cluster_size: int
    cached_packs: int
    is_unaligned: bool


def _choose_layout(dtype: str, length: int, pointers: Sequence[int]) -> Layout:
    """`pointers` holds the addresses of the input, the output, and any weight and bias."""
    itemsize = FLOAT_ITEMSIZES[dtype]
    width = VECTOR_BYTES // itemsize
    if length < width or (pointers[0] - pointers[1]) % VECTOR_BYTES:
        width = 1
    is_unaligned = bool(length % width or any(p % (width * itemsize) for p in pointers))
    packs = (length + 2 * width - 2) // width if is_unaligned else length // width
    # The fewer threads share a row, the less time their reductions take.
    min_threads = max(-(-packs // _MAX_CACHED_PACKS), min(packs, _MIN_GROUP_SIZE), 1)
    group_size = 1 << (min_threads - 1).bit_length()  # the next power of two
    threads = min(group_size, _MAX_BLOCK_SIZE)
    has_clusters = not cupy.cuda.runtime.is_hip and int(cupy.cuda.Device().compute_capability) >= 90
    max_blocks = _MAX_CLUSTER_SIZE if has_clusters else 1
    if (blocks := group_size // threads) > max_blocks:
        return Layout(dtype, width, _MAX_BLOCK_SIZE // 2, max_blocks, 0, is_unaligned)
    return Layout(dtype, width, threads, blocks, -(-packs // group_size), is_unaligned)


class RowKernel(NamedTuple):
    """A kernel for one op, dtype, row length and alignment. It takes device addresses."""

    kernel: Kernel
    layout: Layout
    length: int
    vectors: tuple[int, ...]  # the addresses of a norm's weight and bias, each 0 if absent

    def __call__(
        self, x: int, y: int, row_count: int, eps: float = 0, means: int = 0, rstds: int = 0
    ) -> None:
        vectors, stride, width = list(self.vectors), 0, self.layout.vector_width
        if self.layout.is_unaligned and self.layout.cached_packs:
            stride = (self.length // width + 2) * width + 1
            buffers = [self._copy_per_alignment(v, stride) if v else None for v in vectors]
            vectors = [0 if buffer is None else buffer.ptr for buffer in buffers]
        norm_arguments = (*vectors, stride, means, rstds, float(eps)) if vectors else ()
        task_count = -(-row_count // max(_MIN_BLOCK_SIZE // self.layout.thread_count, 1))
        self.kernel(task_count, x, y, row_count, self.length, *norm_arguments)

    def _copy_per_alignment(self, vector: int, stride: int) -> Any:
        """Return a buffer with a copy of `vector` for each offset of a row within a pack."""
        dtype, shape = self.layout.dtype, (self.layout.vector_width, self.length)
        buffer = cupy.cuda.alloc(shape[0] * stride * FLOAT_ITEMSIZES[dtype])
        copy_view(View(buffer.ptr, shape, (stride, 1), dtype), View(vector, shape[1:], (1,), dtype))
        return buffer


def get_row_kernel(op: str, dtype: str, length: int, x: int, y: int, *vectors: int) -> RowKernel:
    """Return a kernel for any input and output with the alignments of `x` and `y`."""
    layout = _choose_layout(dtype, length, (x, y, *vectors))
    vectors = (*vectors, 0, 0)[:2] if op.endswith("norm") else ()
    layout_type = f"Layout<{', '.join(map(str, layout)).lower()}>"
    instance = _TEMPLATES[op].format(layout_type, *(int(bool(vector)) for vector in vectors))
    block_size = max(layout.thread_count, _MIN_BLOCK_SIZE)
    kernel = get_kernel("rows.cu", instance, block_size, layout.cluster_size)
    return RowKernel(kernel, layout, length, vectors)
