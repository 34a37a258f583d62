"""Runs a session on one chunk, whose inputs and outputs are slices of large buffers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bigsafe.planning.calls import Shape
from bigsafe.planning.tiling import Slices

from ..errors import ShapeMismatchError
from . import memory
from .buffers import Buffer, Buffers, Destinations, RunOptions, Session
from .memory import BufferSlice

# The runtime's errors for a bound output that differs from the declared or the computed shape.
_SHAPE_REJECTION = re.compile(
    r"Invalid rank for output|invalid dimensions for output"
    r"|shape verification failed|but the computed output shape"
)


class Binding(NamedTuple):
    view: BufferSlice
    shape: Shape  # as bound to the session
    interior: Slices | None = None  # for an output with a halo: the slices to copy to `view`


def check_shape(tensor_name: str, planned: Shape | None, actual: Shape) -> None:
    if planned not in (None, actual):
        raise ShapeMismatchError(
            f"ONNX Runtime produced {tensor_name!r} with shape {actual}, "
            f"but the repair was planned for shape {planned}"
        )


def run_checked(
    session: Session,
    inputs: Buffers,
    outputs: Destinations,
    options: RunOptions,
    tensor_names: Mapping[str, str],
) -> dict[str, Buffer]:
    """Like `run_with_binding`, but raise ShapeMismatchError if a result does not fit its buffer.

    `tensor_names` gives the model's name for each output that the session names differently.
    """
    try:
        return memory.run_with_binding(session, inputs, outputs, options)
    except RuntimeError as error:
        if not _SHAPE_REJECTION.search(str(error)):
            raise
    # A declared shape can be wrong, and an output that the runtime allocates need not match it.
    buffers = {name: output for name, output in outputs.items() if isinstance(output, Buffer)}
    devices = {name: buffer.device for name, buffer in buffers.items()}
    results = memory.run_with_binding(session, inputs, {**outputs, **devices}, options)
    for name, buffer in buffers.items():
        check_shape(tensor_names.get(name, name), buffer.shape, results[name].shape)
        memory.copy_buffer(buffer, results[name])
    return results | buffers


def run_chunk(
    session: Session,
    inputs: Mapping[str, Binding],
    outputs: Mapping[str, Binding],
    options: RunOptions,
    tensor_names: Mapping[str, str],
) -> None:
    feeds = {name: view.to_contiguous().reshape(shape) for name, (view, shape, _) in inputs.items()}
    buffers, copies = {}, []
    for name, (view, shape, interior) in outputs.items():
        buffer = None if interior else view.as_buffer()
        if buffer is None:
            buffer = memory.allocate_scratch(shape, view.buffer.dtype, view.buffer.device)
            copies.append((view, buffer, interior))
        buffers[name] = buffer.reshape(shape)
    run_checked(session, feeds, buffers, options, tensor_names)
    for view, buffer, interior in copies:
        if interior:
            view.copy_from(BufferSlice(buffer, interior))
        else:
            view.copy_from(BufferSlice.from_buffer(buffer.reshape(view.shape)))
