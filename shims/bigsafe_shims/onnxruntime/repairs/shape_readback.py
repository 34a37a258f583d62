"""Reads back data-dependent shapes through an auxiliary session that has them as extra outputs."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import onnx

from ..execution import memory
from ..execution.buffers import ADDRESSABLE_TYPES, HOST, Buffers, Destinations, RunOptions, Session
from ..execution.session_cache import captures_graph
from ..loaded_model import LoadedModel
from ..loading import ort_format, protobuf_reader
from ..shape_inference.symbolic_dims import Feeds
from ..shape_inference.symbolic_shapes import SymbolicShapes

# Each extra output can prevent the runtime from fusing a node.
_MAX_READBACK_TENSORS = 256
# The auxiliary session holds a second copy of the weights, which may not fit in memory.
_MAX_WEIGHT_BYTES = 2**30


def can_read_back(model: LoadedModel, session: Session, symbolic: SymbolicShapes) -> bool:
    if model.session_cache.get(symbolic):
        return True
    if model.session_cache.has_failed(symbolic) or session.get_session_options().enable_profiling:
        return False
    tensors = (*symbolic.feeds.values(), *symbolic.outputs.values())
    return (
        0 < len(symbolic.readback_tensors) <= _MAX_READBACK_TENSORS
        and len(symbolic.feeds) >= model.feed_count
        and all(tensor.dtype in ADDRESSABLE_TYPES for tensor in tensors)
        and model.initializers.nbytes <= _MAX_WEIGHT_BYTES
        and not captures_graph(session)
        and model.initializers.are_files_unchanged()
        and not ort_format.is_ort_format(protobuf_reader.map_contents(model.initializers.source))
    )


class ShapeReadback:
    """A run returns the outputs, and the `shape` of each of the `readback_tensors`."""

    def __init__(self, model: LoadedModel, session: Session, symbolic: SymbolicShapes) -> None:
        self.symbolic, self._output_names = symbolic, list(model.graph.outputs)
        self._sources = {f"bigsafe shape of {t.name}": t.name for t in symbolic.readback_tensors}
        self._session = model.session_cache.get(symbolic) or self._build_session(model, session)

    def _build_session(self, model: LoadedModel, session: Session) -> Session:
        extension, initializers = onnx.ModelProto(), model.initializers
        for output, name in self._sources.items():
            extension.graph.node.add(op_type="Shape", input=[name], output=[output])
            extension.graph.output.add(name=output)
        # Concatenated protobuf messages are parsed as one, with their repeated fields merged.
        data = protobuf_reader.map_contents(initializers.source)[:] + extension.SerializeToString()
        directory = initializers.model_directory if initializers.external_files else None
        return model.session_cache.build(session, self.symbolic, data, directory)

    def run(
        self, feeds: Buffers, outputs: Destinations, options: RunOptions
    ) -> tuple[Buffers, Feeds]:
        inputs = {name: memory.to_contiguous(feed) for name, feed in feeds.items()}
        outputs = {**outputs, **dict.fromkeys(self._sources, HOST)}
        results = memory.run_with_binding(self._session, inputs, outputs, options)
        return results, self._pop_shapes([results.pop(n).owner.numpy() for n in self._sources])

    def run_without_binding(
        self, output_names: Sequence[str] | None, feeds: Feeds, options: RunOptions
    ) -> tuple[list[object], Feeds]:
        """Has the arguments and outputs of `InferenceSession.run`, which avoids an IOBinding."""
        output_names = [*(output_names or self._output_names), *self._sources]
        results = self._session._sess.run(output_names, feeds, options)
        return results, self._pop_shapes(results)

    def _pop_shapes(self, arrays: list[Any]) -> Feeds:
        names = reversed(self._sources.values())
        return {name: SimpleNamespace(shape=tuple(arrays.pop().tolist())) for name in names}
