"""Random ONNX graphs, run under a lowered limit and compared with the unguarded run."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import bigsafe
from bigsafe.eventlog import logger
from bigsafe_shims.onnxruntime.loaded_model import LoadedModel
from bigsafe_shims.onnxruntime.run_methods import get_guard
from bigsafe_shims.onnxruntime.shape_inference.resolved_shapes import ResolvedShapes
from fuzz import onnx_builder
from fuzz.onnx_builder import GENERATORS, Array, GraphBuilder, Value
from fuzz.onnx_runtime_bugs import GRAPH_DIFFERS_FROM_NODES, find_runtime_bug
from fuzz.runner import KnownRuntimeBugError

for _family in ("layout", "math", "sequence", "spatial"):
    import_module(f"fuzz.onnx_{_family}_ops")

# Consecutive seeds share a model. They differ in limit, feed layouts and requested outputs.
CASES_PER_MODEL = 2
_MAX_ATTEMPTS = 12
# Ops with many forms are drawn this many times as often as the others.
_OP_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "AveragePool", "MaxPool", "Resize", "Shape"), 8),
    **dict.fromkeys(("Reshape", "Slice", "Pad", "MatMul", "Add", "Transpose", "Einsum"), 6),
    **dict.fromkeys(("Gather", "GatherElements", "Concat", "Split", "Expand", "Softmax"), 4),
    **dict.fromkeys(("LayerNormalization", "LpPool", "MatMulInteger", "Attention"), 4),
    **{op: 3 for op in GENERATORS if op.startswith(onnx_builder.CONTRIB)},
}
_OPS = [op for op in sorted(GENERATORS) for _ in range(_OP_WEIGHTS.get(op, 1))]


def build_graph(
    model_seed: int, first_op: str | None = None, extra_op_count: int | None = None
) -> GraphBuilder:
    """Return a graph of one to four ops. It is empty if no valid form of `first_op` was drawn."""
    generator = random.Random(model_seed)
    first_op = first_op or generator.choice(_OPS)
    versions = [schema.since_version for schema in onnx_builder.get_schemas()[first_op]]
    oldest = max(min(versions), onnx_builder.OLDEST_OPSET)
    for _ in range(_MAX_ATTEMPTS):
        opset = generator.randint(oldest, onnx_builder.NEWEST_OPSET)
        graph = GraphBuilder(generator, opset, has_non_finite_values=generator.random() < 0.12)
        if graph.add_op(first_op):
            break
    else:
        return graph
    if extra_op_count is None:
        extra_op_count = generator.choice((0, 0, 0, 1, 1, 2, 3))
    for _ in range(extra_op_count):
        any(graph.add_op(generator.choice(_OPS)) for _ in range(_MAX_ATTEMPTS))
    return graph


class FuzzModel:
    """A model with its session and its unguarded results."""

    def __init__(self, model_seed: int) -> None:
        self.graph = build_graph(model_seed)
        self.proto = self.graph.build_model()
        self.optimization_level = self.graph.choose(*onnx_builder.OPTIMIZATION_LEVELS)
        self.output_names = [output.name for output in self.proto.graph.output]
        self.values = {
            value.name: value
            for node in self.graph.nodes
            for value in (*node.inputs, *node.outputs)
            if value
        }

    @cached_property
    def session(self) -> Any:
        return onnx_builder.create_session(self.proto, self.optimization_level)

    @cached_property
    def expected(self) -> dict[str, Array]:
        return dict(zip(self.output_names, self.session.run(None, self.graph.feeds), strict=True))

    def check_predictions(self) -> None:
        """Compare each predicted shape, type and small value with ONNX Runtime's."""
        model: LoadedModel | None = get_guard(self.session).model
        assert model is not None, "bigsafe could not read the model"
        feeds = model.to_buffers(self.graph.feeds)
        analysis = model.infer_shapes(feeds)
        sizes, peak = ResolvedShapes(analysis, feeds), analysis.compute_max_element_count(feeds)
        for node in self.graph.nodes:
            for value in node.outputs:
                tensor = sizes.symbolic.tensors_by_name[value.name]
                label = f"{node.proto.op_type} {value.name}"
                if (shape := sizes.get_shape(tensor)) is None:
                    continue
                assert shape == value.shape, f"{label}: predicted {shape}, got {value.shape}"
                assert peak >= value.array.size, f"{label}: larger than the peak of {peak}"
                dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
                assert tensor.dtype in (0, dtype), f"{label}: predicted type {tensor.dtype}"


@np.errstate(invalid="ignore")
def assert_close(actual: Array, expected: Array, value: Value) -> None:
    """Compare exactly, unless `value` is subject to rounding."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{value.name}: expected {expected.dtype}{expected.shape}, got {actual.dtype}{actual.shape}"
    )
    if np.array_equal(actual, expected, equal_nan=True):
        return
    assert value.tolerance, f"{value.name}: {(actual != expected).sum()} elements differ"
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, 0, value.tolerance, err_msg=value.name)


def draw_layout(generator: random.Random, array: Array) -> Array:
    """Return an array equal to `array`, with random strides."""
    match generator.choice(("contiguous",) * 3 + ("transposed", "strided", "reversed")):
        case "transposed" if array.ndim:
            return np.asfortranarray(array)
        case "strided" if array.ndim:
            return np.repeat(array, 2, axis=-1)[..., ::2]
        case "reversed" if array.ndim:
            return array[::-1].copy()[::-1]
    return array.copy()


@contextmanager
def fail_on_internal_errors() -> Iterator[None]:
    """Raise the errors that bigsafe logs, or converts to a refusal, while it repairs a run."""
    handler = BufferingHandler(capacity=100)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    except bigsafe.IndexOverflowError as error:
        if error.__cause__:
            raise error.__cause__ from None
        raise
    finally:
        logger.removeHandler(handler)
        for record in handler.buffer:
            raise RuntimeError(handler.format(record))


class GraphCase:
    def __init__(self, model: FuzzModel, seed: int) -> None:
        generator = random.Random(seed)
        self.model = model
        self.name = "+".join(node.proto.op_type for node in model.graph.nodes)
        largest = max((value.array.size for value in model.values.values()), default=1)
        divisor = generator.choice(
            ((1.01, 2), (3, 4, 8))[seed % CASES_PER_MODEL]
        ) * generator.uniform(1, 1.7)
        self.limit = max(int(largest / divisor), 4)
        self.feeds = {name: draw_layout(generator, x) for name, x in model.graph.feeds.items()}
        names = model.output_names
        self.output_names: Sequence[str] | None = None
        if names and generator.random() < 0.3:
            self.output_names = generator.sample(names, generator.randint(1, len(names)))

    def __str__(self) -> str:
        graph = self.model.graph
        lines = [f"opset {graph.opset}, {self.model.optimization_level.name}, limit {self.limit}"]
        lines += [
            f"{name}: {x.dtype}{x.shape} strides {x.strides}" for name, x in self.feeds.items()
        ]
        for node in graph.nodes:
            inputs, outputs = (
                ", ".join(map(_describe, side)) for side in (node.inputs, node.outputs)
            )
            lines.append(f"{outputs} = {node.proto.op_type}{node.attributes}({inputs})")
        return "\n".join([*lines, f"outputs {self.output_names or self.model.output_names}"])

    def run_unguarded(self) -> dict[str, Array]:
        return self.model.expected

    def check_guarded(self, expected: Any) -> None:
        try:
            self._compare(expected)
        except (bigsafe.IndexOverflowError, KnownRuntimeBugError):
            raise
        except Exception:
            if bug := find_runtime_bug(self.model.graph.nodes):
                raise KnownRuntimeBugError(bug) from None
            raise

    def _compare(self, expected: dict[str, Array]) -> None:
        model = self.model
        with bigsafe.override(mode="repair", limit=self.limit), fail_on_internal_errors():
            model.check_predictions()
            results = model.session.run(self.output_names, self.feeds)
        for name, result in zip(self.output_names or model.output_names, results, strict=True):
            value = model.values[name]
            try:
                assert_close(result, expected[name], value)
            except AssertionError:
                assert_close(result, value.array, value)
                raise KnownRuntimeBugError(GRAPH_DIFFERS_FROM_NODES) from None
        for name, feed in self.feeds.items():
            assert feed.tobytes() == model.graph.feeds[name].tobytes(), f"{name} was overwritten"


def _describe(value: Value | None) -> str:
    if value is None:
        return "None"
    contents = (
        f"={value.array.tolist()}"
        if 0 < value.array.size <= 10 and (value.dtype.kind != "f" or value.rank < 2)
        else ""
    )
    return f"{value.name}:{value.dtype}{list(value.shape)}{contents}"


_get_model = lru_cache(maxsize=1)(FuzzModel)


def generate_case(seed: int) -> GraphCase:
    # Thousands of expected warnings would hide the failures.
    logger.handlers, logger.propagate = [logging.NullHandler()], False
    onnxruntime.set_default_logger_severity(4)
    return GraphCase(_get_model(seed // CASES_PER_MODEL), seed)
