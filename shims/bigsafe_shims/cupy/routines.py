"""Guards for CuPy's routines with 32-bit counters. Each takes the original, then its arguments."""

from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bigsafe import headroom, settings
from bigsafe.kernels.view import View
from bigsafe.planning import tiling
from bigsafe.planning.calls import Operand, Shape
from bigsafe.planning.split_rules import Rule, along
from bigsafe.unparsed_calls import run_unparsed

from .describe import Array, Original, can_skip_check, check_call, describe_array, describe_call

_SCAN_RULE = Rule("... -> ...", along("axis"))
_SCAN_TILE_SIZE = 2**25
_SCAN_SUM = 0


def check_scan(
    original: Original, a: Array, axis: Any, op: int, dtype: Any = None, out: Array = None
) -> Array:
    """If `axis` is None, CuPy uses another kernel, which is 64-bit."""
    size = getattr(a if out is None else out, "size", 0)
    is_small = size <= settings.min_configured_limit or (
        can_skip_check(size) and not headroom.is_tracking_enabled
    )
    if is_small or axis is None or not isinstance(a, cupy.ndarray) or not a.size:
        return original(a, axis, op, dtype, out)
    # A dry run on one element validates the arguments and gives the output dtype.
    prototype = original(a[(slice(0, 1),) * a.ndim], axis, op, dtype if out is None else out.dtype)
    x = a if out is None else cupy.broadcast_to(a, out.shape)
    axis = axis % a.ndim
    axes = _SCAN_RULE.label_axes([x.shape], [x.shape], {"axis": axis})[0]
    inputs = [Operand.create("a", x.shape, a.itemsize, axes=axes)]
    outputs = [Operand.create("out", x.shape, prototype.itemsize, axes=axes)]
    name, combine = ("cumsum", cupy.add) if op == _SCAN_SUM else ("cumprod", cupy.multiply)

    def run_tiles() -> Array:
        result = _allocate_scan_output(x.shape, axis, prototype.dtype) if out is None else out
        shares_memory = cupy.may_share_memory(x, result)
        overlaps = shares_memory and View.from_array(x, True) != View.from_array(result, True)
        source, limit = x.copy() if overlaps else x, settings.get_settings().limit
        is_split = x.shape[axis] > min(limit, _SCAN_TILE_SIZE)
        split_axes, unsplit_axes = ([axis], []) if is_split else ([], [axis])
        for group in tiling.iterate_tile_groups(
            x.shape, limit, split_axes, unsplit_axes, max_elements=_SCAN_TILE_SIZE
        ):
            carry = None
            for slices in group:
                tile = original(source[slices], axis, op, prototype.dtype)
                if carry is not None:
                    combine(tile, carry, out=tile)
                result[slices] = tile
                carry = tile[(*[slice(None)] * axis, slice(-1, None))]
        return result

    call = describe_call(name, inputs, outputs)
    return check_call(call, lambda: original(a, axis, op, dtype, out), "chunked", lambda: run_tiles)


def _allocate_scan_output(shape: Shape, axis: int, dtype: np.dtype) -> Array:
    """Match CuPy's layout, in which a scanned middle axis is innermost in memory."""
    outer, inner = shape[:axis], shape[axis + 1 :]
    if min(prod(outer), prod(inner)) == 1:
        return cupy.empty(shape, dtype)
    return cupy.moveaxis(cupy.empty((*outer, *inner, shape[axis]), dtype), -1, axis)


def check_take(argument_count: int, original: Original, *arguments: Any) -> Array:
    """The kernel of `take` and of indexing is 32-bit whenever `table` is small."""
    if len(arguments) != argument_count:
        return run_unparsed("cupy", "cupy.take", original, arguments, {})
    table, indices, *_, inner_size, extent, out = arguments
    if not out.size or (
        out.size <= settings.min_configured_limit and table.size <= settings.min_configured_limit
    ):
        return original(*arguments)
    outer_size = out.size // (indices.size * inner_size)
    # `extent` can exceed the limit too: CuPy indexes a table of exactly 2^31 bytes in 32 bits.
    max_counter = max(indices.size * inner_size if outer_size > 1 else 0, extent, inner_size)
    if can_skip_check(max_counter) or not table._index_32_bits or indices.dtype.kind not in "biu":
        return original(*arguments)
    inputs = (
        Operand.create("a", (outer_size, extent, inner_size), table.itemsize),
        Operand.create("indices", (indices.size,), indices.itemsize),
    )
    output = Operand.create("out", (outer_size, indices.size, inner_size), out.itemsize)

    def run_kernel() -> Array:
        from bigsafe.kernels.elementwise import gather_slices

        can_write_out = out.flags.c_contiguous and out.dtype == table.dtype
        result = out if can_write_out else cupy.empty(out.shape, table.dtype)
        source, dense = table.reshape(inputs[0].shape), cupy.ascontiguousarray(indices)
        gather_slices(
            View.from_array(result.reshape(output.shape), True),
            View.from_array(source, True),
            View.from_array(dense),
        )
        if result is not out:
            out[...] = result
        return out

    call = describe_call("take", inputs, [output], aliases=["getitem", "take_along_axis"])
    return check_call(call, lambda: original(*arguments), "rerouted", lambda: run_kernel)


def check_tri(original: Original, column_count: int, diagonal: int, out: Array) -> Array:
    """The kernel's row and column indices are 32-bit, though its offsets are not."""
    run_original = partial(original, column_count, diagonal, out)
    shifted_row_count = len(out) + max(int(diagonal), 0)
    if can_skip_check(max(shifted_row_count, column_count)):
        return run_original()

    def run_tiles() -> Array:
        for rows, columns in tiling.iterate_tiles(
            out.shape, settings.get_settings().limit, max_elements=2**28
        ):
            tile, tile_diagonal = out[rows, columns], int(diagonal) + rows.start - columns.start
            original(tile.shape[1], min(max(tile_diagonal, -len(tile)), tile.shape[1]), tile)
        return out

    inputs = [Operand.create("rows and diagonal", (shifted_row_count,), 1)]
    call = describe_call("tri", inputs, [describe_array("out", out)], aliases=["tril", "triu"])
    return check_call(call, run_original, "chunked", lambda: run_tiles)


def check_packbits(original: Original, bits: Array, size: int, out: Array) -> Array:
    if can_skip_check(size):
        return original(bits, size, out)

    def run_tiles() -> Array:
        for (tile,) in tiling.iterate_tiles(
            out.shape, max(settings.get_settings().limit // 8, 1), max_elements=2**27
        ):
            chunk = bits[8 * tile.start : 8 * tile.stop]
            original(chunk, chunk.size, out[tile])
        return out

    call = describe_call("packbits", [describe_array("a", bits)], [describe_array("out", out)])
    return check_call(call, lambda: original(bits, size, out), "chunked", lambda: run_tiles)


def check_nanmedian(original: Original, a: Array, axis: Any, *args: Any) -> Array:
    """CuPy counts the non-NaN elements of each row in 32 bits."""
    if not can_skip_check(a.size):
        axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
        row = Operand.create("one row", (prod(a.shape[i] for i in axes),), a.itemsize)
        check_call(describe_call("nanmedian", [row]), lambda: None, "chunked", lambda: None)
    return original(a, axis, *args)


def check_randint(original: Original, cumulative_counts: Array, indices: Array, size: int) -> Array:
    """The kernel writes the `indices` of the rejected samples, which `randint` draws again."""
    run_original = partial(original, cumulative_counts, indices, size=size)
    if can_skip_check(indices.size):
        return run_original()

    def run_tiles() -> Array:
        for (tile,) in tiling.iterate_tiles(indices.shape, settings.get_settings().limit):
            ranks = cupy.arange(tile.start + 1, tile.stop + 1, dtype=cumulative_counts.dtype)
            indices[tile] = cupy.searchsorted(cumulative_counts, ranks)
        return indices

    call = describe_call("randint", [], [describe_array("draws", indices)])
    return check_call(call, run_original, "rerouted", lambda: run_tiles)
