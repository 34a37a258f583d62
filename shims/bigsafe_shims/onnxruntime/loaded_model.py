"""A model's graph, initializers and cached analyses, for one provider."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx.external_data_helper import uses_external_data

from bigsafe.bounded_cache import BoundedCache
from bigsafe.planning.calls import Target

from .execution.buffers import Buffer, Buffers, Session
from .execution.session_cache import SessionCache
from .loading import graph
from .loading.initializers import Initializers
from .loading.validation import validate_attributes
from .session_options import SessionConfig, get_session_config
from .shape_inference.symbolic_shapes import FeedPatterns, ShapePattern, SymbolicShapes


def get_provider_target(provider: str) -> Target:
    device = provider.strip().lower().removesuffix("executionprovider")
    return Target("onnxruntime", onnxruntime.__version__, device)


def get_session_target(session: Session) -> Target:
    return get_provider_target(session.get_providers()[0])


def get_model_name(session: Session) -> str:
    path = getattr(session, "_model_path", None)
    return repr(os.fsdecode(path)) if path else "a model given as bytes"


class LoadedModel:
    def __init__(self, source: str | bytes, target: Target, session: Session | None = None) -> None:
        self.target, self.graph = target, graph.load_graph(source)
        if session:
            _forget_replaced_values(self.graph, get_session_config(session))
        else:  # A session has had its model validated by the runtime.
            validate_attributes(self.graph)
        self.initializers, self.session_cache = Initializers(source, self.graph), SessionCache()
        self.plans = BoundedCache[object, Any](capacity=16)
        self._infer_cached = lru_cache(32)(
            partial(SymbolicShapes, self.graph, device=target.device)
        )
        declared, self.is_fusion_enabled = self.graph.declared_shapes, True
        required = [name for name in declared if name not in self.graph.constants]
        if session:  # Its view of the inputs has free-dimension overrides applied.
            inputs = session.get_inputs()
            required = [argument.name for argument in inputs]
            declared = {a.name: a.shape for a in (*inputs, *session.get_overridable_initializers())}
            level = session.get_session_options().graph_optimization_level
            self.is_fusion_enabled = level != onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.declared_shapes = {
            name: shape for name, shape in declared.items() if self.graph.inputs[name]
        }
        self.feed_count = len(required)
        self.has_overridable_inputs = len(declared) > len(required)
        patterns = (
            (name, _to_pattern(declared[name])) for name in required if name in self.declared_shapes
        )
        self.default_shapes = self._infer_cached(tuple(sorted(patterns)))

    @classmethod
    def from_session(cls, session: Session) -> "LoadedModel":
        path = session._model_path
        source = os.path.abspath(os.fsdecode(path)) if path else session._model_bytes
        return cls(source, get_session_target(session), session)

    def to_buffers(self, feeds: Mapping[str, object]) -> Buffers:
        if missing := self.default_shapes.feeds.keys() - feeds.keys():
            raise ValueError(f"the feeds lack the required inputs {sorted(missing)}")
        dtypes = self.graph.inputs
        return {n: Buffer.from_value(feed, dtypes[n]) for n, feed in feeds.items() if dtypes[n]}

    def validate_arguments(self, feeds: Buffers, output_names: Iterable[str]) -> None:
        """Raise ValueError if ONNX Runtime will reject `feeds` or `output_names`."""
        for name, pattern in self._build_patterns(feeds):
            shape, dtype, expected = feeds[name].shape, feeds[name].dtype, self.graph.inputs[name]
            if dtype != expected:
                raise ValueError(f"feed {name!r} has element type {dtype}, expected {expected}")
            pairs = zip(pattern, shape, strict=False)
            if len(pattern) != len(shape) or any(dim not in (None, n) for dim, n in pairs):
                raise ValueError(
                    f"feed {name!r} has shape {shape}, expected {self.declared_shapes[name]}"
                )
        for name in output_names:
            if name not in (outputs := self.default_shapes.outputs):
                message = f"output_names contains {name!r}, but the model's outputs are"
                raise ValueError(f"{message} {list(outputs)}")

    def infer_shapes(self, feeds: Buffers, **options: bool) -> SymbolicShapes:
        """Return the cached analysis for the ranks of `feeds`. `SymbolicShapes` takes `options`."""
        return self._infer_cached(
            self._build_patterns(feeds), **{k: True for k in options if options[k]}
        )

    def _build_patterns(self, feeds: Buffers) -> FeedPatterns:
        # An input that is declared with no shape may have any rank.
        return tuple(
            (name, _to_pattern(self.declared_shapes[name] or [None] * len(feeds[name].shape)))
            for name in sorted(feeds)
        )


def _forget_replaced_values(model_graph: graph.Graph, config: SessionConfig) -> None:
    """Sizes must not be derived from a constant of the file that the options replace."""
    for name, tensor in model_graph.constants.items():
        is_external = tensor.proto is not None and uses_external_data(tensor.proto)
        stored: Any = tensor.value
        supplied = config.supplied_initializers.get(name, stored)
        is_same = supplied is stored or np.array_equal(supplied, stored)
        if not is_same or (is_external and config.replaces_external_data):
            tensor.value = None
    for node in model_graph.nodes:
        for subgraph in graph.list_subgraphs(node):
            _forget_replaced_values(subgraph, config)


def _to_pattern(shape: Sequence[object]) -> ShapePattern:
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in shape)
