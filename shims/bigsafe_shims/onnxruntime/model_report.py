"""The static analysis behind `bigsafe check`. The fields of the reports are its JSON keys."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from google.protobuf.message import DecodeError

from bigsafe import policy, settings
from bigsafe.planning import planner
from bigsafe.planning.calls import Shape

from .execution.buffers import HOST, Buffer, Buffers
from .loaded_model import LoadedModel, get_provider_target
from .repairs.batch_axes import INVALID_SIZE_ERRORS, BatchSplitter
from .repairs.selection import OversizedRun
from .shape_inference.resolved_shapes import ResolvedShapes
from .shape_inference.symbolic_shapes import InferredNode

_SEARCH_SIZES = [2**power for power in range(41)]  # An axis safe at each one is unbounded.
_STAGE_LABELS = {"chunked": "regions in chunks", "rerouted": "nodes rerouted"}


@dataclass
class NodeReport:
    node: str | None
    op: str
    tensor: str
    elements: str  # a formula of the dynamic axes
    quantity: str
    value: int
    limit: int


@dataclass
class AxisReport:
    axis: str
    now: int  # the size that was checked
    largest_safe: int | None
    nodes: list[NodeReport]  # the hazards at `largest_safe + 1`


@dataclass
class ModelReport:
    target: str
    shapes: dict[str, list[int]]
    hazard: bool
    nodes: list[NodeReport]
    repair: str | None
    axes: list[AxisReport]
    not_sized: list[str]


class _PlaceholderBuffer(Buffer):
    def item(self, position: int) -> int:
        return 1  # The value that is assumed where a shape depends on an input's data.


class ModelAnalyzer:
    """Raises ValueError or OSError if the model or `input_shapes` is invalid."""

    def __init__(self, path: Path, provider: str, input_shapes: Mapping[str, Shape]) -> None:
        try:
            self.model = model = LoadedModel(os.path.abspath(path), get_provider_target(provider))
        except (DecodeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{str(path)!r} is not a model that can be read: {error!r}") from None
        self.input_shapes, self.settings = input_shapes, settings.get_settings()
        required = list(model.default_shapes.feeds)
        if unknown := input_shapes.keys() - model.declared_shapes.keys():
            raise ValueError(f"no input is called {min(unknown)!r}; the inputs are {required}")
        self.input_dims = {name: list(self._name_dims(name)) for name in [*required, *input_shapes]}
        # Axes of the same name share a size, which defaults to 1.
        all_dims = (dim for dims in self.input_dims.values() for dim in dims)
        self.axis_sizes = {dim: 1 for dim in all_dims if isinstance(dim, str)}
        for name, shape in input_shapes.items():
            dims = self.input_dims[name]
            pairs = list(zip(dims, shape, strict=False))
            if len(shape) != len(dims) or any(d != n for d, n in pairs if isinstance(d, int)):
                raise ValueError(f"{name!r} has the shape {dims}, not {list(shape)}")
            self.axis_sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}

    def build_report(self) -> ModelReport:
        feeds = self._create_feeds({})
        shapes = {name: list(feed.shape) for name, feed in feeds.items()}
        nodes = list(self._report_nodes(feeds))
        repair = self._describe_repair(feeds) if nodes else None
        axes = [self._report_axis(axis) for axis in self.axis_sizes]
        ops = sorted({node.op for node in self.model.infer_shapes(feeds).unresolved_nodes})
        return ModelReport(str(self.model.target), shapes, bool(nodes), nodes, repair, axes, ops)

    def _name_dims(self, name: str) -> Iterator[int | str]:
        dims = self.model.declared_shapes[name] or [None] * len(self.input_shapes.get(name, ()))
        for axis, dim in enumerate(dims):
            yield f"{name}[{axis}]" if dim is None or (isinstance(dim, int) and dim < 0) else dim

    def _create_feeds(self, overrides: Mapping[int | str, int]) -> Buffers:
        feeds: dict[str, Buffer] = {}
        for name, dims in self.input_dims.items():
            defaults = (self.axis_sizes[dim] if isinstance(dim, str) else dim for dim in dims)
            shape = tuple(map(overrides.get, dims, self.input_shapes.get(name, defaults)))
            feeds[name] = _PlaceholderBuffer(shape, self.model.graph.inputs[name])
        return feeds

    def _find_hazards(self, feeds: Buffers) -> dict[InferredNode, policy.Hazard]:
        resolved = ResolvedShapes(self.model.infer_shapes(feeds), feeds)
        calls = BatchSplitter(self.model, feeds, self.settings).describe_calls(resolved)
        return {n: h for n in calls for h in policy.find_hazards([calls[n]], self.settings)}

    def _report_axis(self, axis: str) -> AxisReport:
        def is_safe(size: int) -> bool:
            feeds = self._create_feeds({axis: size})
            try:
                count = self.model.infer_shapes(feeds).compute_max_element_count(feeds)
                hazards = () if count <= self.settings.limit else self._find_hazards(feeds).values()
            except INVALID_SIZE_ERRORS:
                return True  # The model cannot run at this size.
            # A grid or broadcast bug that occurs only at isolated sizes sets no upper bound.
            return not any(hazard.violation.bound == self.settings.limit for hazard in hazards)

        unsafe_size = next((size for size in _SEARCH_SIZES if not is_safe(size)), None)
        if unsafe_size is None:
            return AxisReport(axis, self.axis_sizes[axis], None, [])
        safe_size = planner.find_largest_size(is_safe, unsafe_size)
        nodes = self._report_nodes(self._create_feeds({axis: safe_size + 1}))
        return AxisReport(axis, self.axis_sizes[axis], safe_size, list(nodes))

    def _report_nodes(self, feeds: Buffers) -> Iterator[NodeReport]:
        shapes = self.model.infer_shapes(feeds)
        dim_names = {
            dim: name
            for feed, tensor in shapes.feeds.items()
            for dim, name in zip(tensor.shape or (), self.input_dims[feed], strict=True)
            if isinstance(name, str)
        }
        for node, (call, violation, _) in self._find_hazards(feeds).items():
            name = violation.operand.name
            tensor = next((t for t in node.tensors if t and t.name == name), None)
            shape = (tensor.shape or ()) if tensor else node.intermediate_shapes[-1]
            formula = shapes.dims.format_for_display(prod(shape), dim_names)
            measurement = violation.quantity, violation.value, violation.bound
            yield NodeReport(call.node, call.op, name, formula, *measurement)

    def _describe_repair(self, feeds: Buffers) -> str:
        outputs = dict.fromkeys(self.model.graph.outputs, HOST)
        hazards = list(self._find_hazards(feeds).values())
        if BatchSplitter(self.model, feeds, self.settings).find_split(hazards, outputs):
            return "the entire run in chunks"
        plan = OversizedRun(self.model, None, feeds, outputs, None, self.settings).get_staged_plan()
        if plan is None:
            return "none: the run is refused"
        counts = Counter[str | None](stage.action for stage in plan.stages)
        return ", ".join(f"{text}: {counts[a]}" for a, text in _STAGE_LABELS.items() if counts[a])
