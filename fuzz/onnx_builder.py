"""Builds a random ONNX graph, and evaluates each node on its own as it is added."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state

CONTRIB = "com.microsoft"
OLDEST_OPSET = 7
NEWEST_OPSET = max(
    schema.since_version for schema in _pybind_state.get_all_operator_schema() if not schema.domain
)
# Some bugs of ONNX Runtime 1.27 are fixed in 1.32.
IS_BEFORE_1_32 = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
OPTIMIZATION_LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())
DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    **{
        f"tensor({name})": name
        for name in ("float16", "bool", "int8", "uint8", "int16", "int32", "int64", "uint64")
    },
}
_MAX_INPUT_ELEMENTS = 2500
_MAX_OUTPUT_ELEMENTS = 40_000

Array = NDArray[Any]


class RejectedNodeError(Exception):
    """The node does not suit its operand or the opset, or ONNX Runtime cannot run it."""


@dataclass(eq=False)
class Value:
    name: str
    array: Array
    # An upper bound on its rounding error, which may differ between two valid runs.
    tolerance: float = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype


class EvaluatedNode(NamedTuple):
    proto: onnx.NodeProto
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]


class OpGenerator(NamedTuple):
    add_nodes: Callable[["GraphBuilder", str], object]
    rounds: bool  # The order of its floating-point operations can depend on the shapes.
    is_stable: bool  # It does not amplify a rounding error in its operand.


GENERATORS: dict[str, OpGenerator] = {}


def register_ops[F: Callable[["GraphBuilder", str], object]](
    ops: str, rounds: bool = False, is_stable: bool = True
) -> Callable[[F], F]:
    """Register the decorated function for each of `ops`. A contrib op is named with its domain."""

    def register(add_nodes: F) -> F:
        GENERATORS.update(dict.fromkeys(ops.split(), OpGenerator(add_nodes, rounds, is_stable)))
        return add_nodes

    return register


@cache
def get_schemas() -> dict[str, list[Any]]:
    """Return ONNX Runtime's schemas of each op, oldest first."""
    schemas = defaultdict(list)
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda s: s.since_version):
        schemas[f"{schema.domain}.{schema.name}".removeprefix(".")].append(schema)
    return schemas


def create_session(
    model: onnx.ModelProto, level: Any = OPTIMIZATION_LEVELS[0]
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level, options.enable_cpu_mem_arena = level, False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
    )


def compute_magnitude(array: Array) -> float:
    """Return the largest finite absolute value in `array`."""
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


@dataclass
class GraphBuilder:
    random: random.Random
    opset: int
    has_non_finite_values: bool
    nodes: list[EvaluatedNode] = field(default_factory=list)
    feeds: dict[str, Array] = field(default_factory=dict)
    operand: Value | None = None  # The tensor that the next op reads.
    _declared_shapes: dict[str, list[int | str | None] | None] = field(default_factory=dict)
    _constants: dict[str, Array] = field(default_factory=dict)
    _generator: OpGenerator = field(init=False)
    _value_count: int = 0

    def __post_init__(self) -> None:
        self.numpy_random = np.random.default_rng(self.random.getrandbits(64))
        self._static_axis_probability = self.choose(0, 0, 0.5, 1, 1)

    def choose[T](self, *options: T) -> T:
        return self.random.choice(options)

    def draw_bool(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def draw_optional[T](self, value: T, probability: float = 0.5) -> T | None:
        return value if self.draw_bool(probability) else None

    def draw_flag(self) -> int | None:
        return self.choose(None, 0, 1)

    def draw_integers(self, low: int, high: int, count: int) -> list[int]:
        return [self.random.randint(low, high) for _ in range(count)]

    def draw_axis(self, rank: int) -> int:
        return self.random.randrange(-rank if self.opset >= 11 else 0, rank or 1)

    def draw_axes(self, rank: int, min_count: int = 1) -> list[int]:
        axes = self.random.sample(range(rank), self.random.randint(min(min_count, rank), rank))
        return [axis - rank * (self.opset >= 11 and self.draw_bool(0.3)) for axis in axes]

    def draw_shape(self, rank: int) -> list[int]:
        """Draw a shape with short axes and some long ones. Equal lengths and 1 are frequent."""
        shape = [self.choose(1, 1, 2, 2, 3, 4, 4, 5, 6, 8) for _ in range(rank)]
        for axis in self.random.sample(range(rank), min(rank, self.choose(1, 1, 2))):
            length = self.random.randint(9, 48 if rank > 1 else 300)
            shape[axis] = self.choose(length, length, length, max(shape))
        while prod(shape) > _MAX_INPUT_ELEMENTS:
            shape[self.random.randrange(rank)] //= 2
            shape = [length or 1 for length in shape]
        if rank and self.draw_bool(0.04):
            shape[self.random.randrange(rank)] = 0
        return shape

    def draw_broadcast_shape(self, shape: Sequence[int], may_grow: bool = True) -> list[int]:
        """Draw a shape that broadcasts with `shape`; only to `shape`, unless `may_grow`."""
        if self.draw_bool(0.3):
            return list(shape)
        lengths = [
            self.choose(1, 1, 2, 5, 3, 7, 0) if n == 1 and may_grow else self.choose(n, n, 1)
            for n in shape
        ]
        if may_grow and self.draw_bool(0.15):
            return [self.choose(1, 3), *lengths]
        return lengths[self.choose(0, self.random.randint(0, len(shape))) :]

    def draw_array(self, shape: Sequence[int], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.numpy_random.random(shape) < 0.5)
        if dtype.kind in "iu":
            # Past 2**53, a detour through float64 loses bits.
            high = 2**60 if dtype.itemsize == 8 and self.draw_bool(0.1) else 100
            return self.numpy_random.integers(-high * (dtype.kind == "i"), high, shape, dtype)
        array = np.asarray(self.numpy_random.normal(size=shape))
        if self.draw_bool(0.3):  # Ties and zeros.
            array = np.asarray(np.round(array * 2) / 2)
        if self.has_non_finite_values and array.size > 4:
            special = self.choose([np.nan], [np.inf], [-np.inf], [np.nan, np.inf, -np.inf])
            array.flat[self.numpy_random.integers(array.size, size=len(special))] = special
        return array.astype(dtype)

    def _create_value(self, array: Array) -> Value:
        self._value_count += 1
        return Value(f"v{self._value_count}", array)

    def add_feed(self, array: Array, is_static: bool = False) -> Value:
        value = self._create_value(array)
        self.feeds[value.name] = array
        self._declared_shapes[value.name] = self.draw_optional(
            [
                length
                if is_static or self.draw_bool(self._static_axis_probability)
                else self.choose(f"length_{length}", f"axis_{axis}", None)
                for axis, length in enumerate(array.shape)
            ],
            1 if is_static else 0.97,
        )
        return value

    def add_constant(self, contents: Any, dtype: Any = None) -> Value:
        value = self._create_value(np.asarray(contents, dtype))
        self._constants[value.name] = value.array
        return value

    def add_argument(self, contents: Any, dtype: Any = "int64") -> Value:
        """Add a small input, such as axes or pads, as a constant or as a feed."""
        if self.draw_bool(0.8):
            return self.add_constant(contents, dtype)
        return self.add_feed(np.asarray(contents, dtype), is_static=self.draw_bool(0.9))

    def add_array(self, array: Array, feed_probability: float = 0.5) -> Value:
        return (self.add_feed if self.draw_bool(feed_probability) else self.add_constant)(array)

    def add_tensor(self, shape: Sequence[int], dtype: Any) -> Value:
        """Add random data: a feed, an initializer, or an earlier tensor of that shape and type."""
        candidates = [
            value
            for node in self.nodes
            for value in (*node.inputs[:1], *node.outputs)
            if value and (value.shape, value.dtype) == (tuple(shape), dtype)
            if self._generator.is_stable or not value.tolerance
        ]
        if candidates and self.draw_bool(0.4):
            return self.choose(*candidates)
        return self.add_array(self.draw_array(shape, dtype), 0.65)

    def add_weight(self, shape: Sequence[int], dtype: Any) -> Value:
        return self.add_array(self.draw_array(shape, dtype), 0.2)

    def add_scale(self, shape: Sequence[int], dtype: Any = "float32") -> Value:
        return self.add_array(self.numpy_random.uniform(0.02, 0.2, shape).astype(dtype), 0.2)

    def add_indices(self, shape: Sequence[int], low: int, high: int, dtype: Any = "int64") -> Value:
        return self.add_array(
            self.numpy_random.integers(low, max(high, low + 1), shape, dtype), 0.7
        )

    def get_schema(self, op: str) -> Any:
        schemas = [schema for schema in get_schemas()[op] if schema.since_version <= self.opset]
        if not schemas:
            raise RejectedNodeError(f"{op} is not in opset {self.opset}")
        return schemas[-1]

    def get_operand(
        self,
        op: str,
        ranks: Collection[int] = (1, 2, 2, 3, 3, 4, 5),
        multiples: Sequence[int] = (),
        dtypes: Sequence[str] = (),
    ) -> Value:
        """Return the previous result, or a new feed. Its last axes are divisible by `multiples`."""
        types = self.get_schema(op).inputs[0].types
        dtypes = dtypes or [dtype for name, dtype in DTYPES.items() if name in types]
        if (operand := self.operand) is None:
            shape = self.draw_shape(self.choose(*ranks))
            for axis, multiple in enumerate(multiples, -len(multiples)):
                shape[axis] = -(-shape[axis] // multiple) * multiple
            dtype = dtypes[0] if self.draw_bool(0.5) else self.choose(*dtypes)
            return self.add_feed(self.draw_array(shape, dtype))
        if (
            operand.rank not in ranks
            or operand.dtype.name not in dtypes
            or (operand.tolerance and not self._generator.is_stable)
            or any(n % m for n, m in zip(operand.shape[::-1], multiples[::-1], strict=False))
        ):
            raise RejectedNodeError(f"{op} does not take {operand.dtype}{operand.shape}")
        return operand

    def add_node(self, op: str, *inputs: Value | None, **parameters: Any) -> Value:
        """Add and evaluate a node, and return its first output.

        Each of `parameters` becomes an attribute or an input, as the opset requires. It is omitted
        if it is None, or if the opset has neither. `output_count` sets the number of outputs.
        """
        schema, arguments, attributes = self.get_schema(op), dict(enumerate(inputs)), {}
        output_count = parameters.pop("output_count", 1)
        input_names = [formal.name for formal in schema.inputs]
        for name, value in parameters.items():
            if value is not None and name in schema.attributes:
                attributes[name] = value.tolist() if hasattr(value, "dtype") else value
            elif value is not None and name in input_names:
                dtype = getattr(value, "dtype", "int64")
                arguments[input_names.index(name)] = self.add_argument(value, dtype)
        count = max((index + 1 for index, value in arguments.items() if value), default=0)
        operands = [arguments.get(index) for index in range(min(count, schema.max_input))]
        outputs = [
            self._create_value(np.empty(0)) for _ in range(min(output_count, schema.max_output))
        ]
        proto = onnx.NodeProto(
            op_type=schema.name,
            domain=schema.domain,
            input=[value.name if value else "" for value in operands],
            output=[value.name for value in outputs],
            attribute=[
                helper.make_attribute(name, value, attr_type=int(schema.attributes[name].type))
                for name, value in attributes.items()
            ],
        )
        node = EvaluatedNode(proto, operands, outputs, attributes)
        self._evaluate(node)
        self.nodes.append(node)
        return outputs[0]

    def _evaluate(self, node: EvaluatedNode) -> None:
        operands = {value.name: value for value in node.inputs if value}
        graph = onnx.GraphProto(name="node", node=[node.proto])
        for name, value in operands.items():
            # With no declared shape, only the kernel decides. Some contrib ops require one.
            shape = list(value.shape) if node.proto.domain else None
            graph.input.append(_declare(name, value.array, shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.proto.output)
        try:
            session = create_session(self._wrap_graph(graph))
            arrays = session.run(None, {name: value.array for name, value in operands.items()})
        except Exception as error:
            raise RejectedNodeError(str(error)) from None
        if any(array is None or array.size > _MAX_OUTPUT_ELEMENTS for array in arrays):
            raise RejectedNodeError("an output is missing or too large")
        tolerance = max(value.tolerance for value in operands.values())
        floats = [
            a for a in (*arrays, *(v.array for v in operands.values())) if a.dtype.kind == "f"
        ]
        if self._generator.rounds and floats:
            # The rounding error of a sum grows with the square root of its length.
            term_count = max(array.size for array in floats) / max(arrays[0].size, 1)
            growth = max(term_count**0.5 / 4, 1)
            # Several double-precision kernels hold their coefficients in float32.
            epsilon = 2e-3 if any(array.itemsize == 2 for array in floats) else 4e-6 * growth
            gain = max(1, *map(compute_magnitude, floats))
            tolerance = tolerance * min(gain, 4) * growth + epsilon * gain
        for value, array in zip(node.outputs, arrays, strict=True):
            value.array, value.tolerance = array, tolerance if array.dtype.kind == "f" else 0

    def add_op(self, op: str) -> bool:
        """Try to extend the graph by `op`, and return whether that succeeded."""
        self._generator, node_count = GENERATORS[op], len(self.nodes)
        try:
            self._generator.add_nodes(self, op)
        except RejectedNodeError:
            del self.nodes[node_count:]
            return False
        self.operand = self.nodes[-1].outputs[0]
        return True

    def _wrap_graph(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(CONTRIB, 1)]
        return onnx.ModelProto(ir_version=10, graph=graph, opset_import=opsets)

    def build_model(self) -> onnx.ModelProto:
        """Return the graph. Its outputs are the unread results and a few of the others."""
        graph = onnx.GraphProto(name="case")
        read_names = {name for node in self.nodes for name in node.proto.input}
        self.feeds = {name: array for name, array in self.feeds.items() if name in read_names}
        for name, array in self.feeds.items():
            graph.input.append(_declare(name, array, self._declared_shapes[name]))
        for name in sorted(self._constants.keys() & read_names):
            tensor = numpy_helper.from_array(self._constants[name], name)
            if self.opset >= 9 and self.draw_bool(0.15):
                graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
            else:
                graph.initializer.append(tensor)
        for node in self.nodes:
            graph.node.append(node.proto)
            for value in node.outputs:
                if value.name not in read_names or self.draw_bool(0.15):
                    graph.output.append(_declare(value.name, value.array, None))
        return self._wrap_graph(graph)


def _declare(name: str, array: Array, shape: list[Any] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
