"""Elementwise ops, copies and gathers on strided memory. elementwise.cu defines the op names."""

from collections.abc import Sequence
from math import prod

from bigsafe.kernels.launch import build_shape_divider, get_kernel
from bigsafe.kernels.view import VECTOR_BYTES, View

_BLOCK_SIZE = 256
# Loads per thread. One vector is enough where no load depends on an index.
_VECTOR_LOADS, _GATHER_VECTOR_LOADS, _SCALAR_LOADS = 1, 2, 4
_Accessor = tuple[str, list[int]]  # a C++ type and its fields


def apply_op(op: str, out: View, *inputs: View) -> None:
    """Compute ``out = op(*inputs)``, broadcasting `inputs` and casting to `out.dtype`."""
    if out.size:
        out, *operands = _coalesce_axes([out, *(view.broadcast_to(out.shape) for view in inputs)])
        width = _choose_vector_width(out, operands)
        _launch_op(op, out, width, _VECTOR_LOADS, [_build_accessor(v, width) for v in operands])


def copy_view(out: View, source: View) -> None:
    is_bitwise = out.dtype == source.dtype
    apply_op("Copy", *(view.as_bits() if is_bitwise else view for view in (out, source)))


def gather_slices(out: View, table: View, indices: View) -> None:
    """Compute ``out[i, j, k] = table[i, indices[j], k]``. `indices` is contiguous, and wraps."""
    if not out.size:
        return
    width = _choose_vector_width(out, [table])
    axes = [axis for axis in range(3) if axis == 1 or out.shape[axis] > 1]
    out, table = (_select_axes(view.as_bits(), axes) for view in (out, table))
    axis = axes.index(1)
    cpp_type = f"Strided<{table.dtype}, {len(axes)}, Indexed<{indices.dtype}, {axis}>>"
    fields = [table.pointer, *table.address_range, *table.strides]
    accessor = cpp_type, [*fields, indices.pointer, table.shape[axis]]
    _launch_op("Copy", out, width, _GATHER_VECTOR_LOADS, [accessor])


def _select_axes(view: View, axes: Sequence[int]) -> View:
    shape, strides = (tuple(values[a] for a in axes) for values in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


def _coalesce_axes(views: list[View]) -> list[View]:
    """Sort the axes by the strides of `views[0]`, and merge those that every view can merge."""
    first = views[0]
    order = sorted(range(len(first.shape)), key=lambda axis: -abs(first.strides[axis]))
    groups: list[list[int]] = []
    for axis in (axis for axis in order if first.shape[axis] > 1):
        if groups and all(
            v.strides[groups[-1][-1]] == v.strides[axis] * v.shape[axis] for v in views
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    shape = tuple(prod(first.shape[axis] for axis in group) for group in groups) or (1,)
    return [
        view._replace(shape=shape, strides=tuple(view.strides[g[-1]] for g in groups) or (1,))
        for view in views
    ]


def _choose_vector_width(out: View, inputs: Sequence[View]) -> int:
    """Vector loads are faster only if every innermost stride is 0 or 1."""
    width = VECTOR_BYTES // max(view.itemsize for view in (out, *inputs))
    is_vectorizable = all(view.strides[-1] in (0, 1) for view in (out, *inputs))
    return width if is_vectorizable and out.shape[-1] >= width else 1


def _build_accessor(view: View, width: int) -> _Accessor:
    if view.is_contiguous and not view.pointer % (width * view.itemsize):
        return f"Contiguous<{view.dtype}>", [view.pointer]
    fields = [view.pointer, *view.address_range, *view.strides, 0]
    return f"Strided<{view.dtype}, {len(view.shape)}>", fields


def _launch_op(op: str, out: View, width: int, vector_loads: int, inputs: list[_Accessor]) -> None:
    cpp_types, fields = zip(_build_accessor(out, width), *inputs, strict=True)
    loads = vector_loads if width > 1 else _SCALAR_LOADS
    instance = f"elementwise<{op}, {len(out.shape)}, {width}, {loads}, {', '.join(cpp_types)}>"
    kernel = get_kernel("elementwise.cu", instance, _BLOCK_SIZE)
    task_count = -(-out.size // (_BLOCK_SIZE * loads * width))
    kernel(task_count, out.size, build_shape_divider(out.shape), *fields)
