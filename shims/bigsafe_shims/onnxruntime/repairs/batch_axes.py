"""Finds an input axis along which an entire run can be split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bigsafe import policy
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand
from bigsafe.planning.limits import FLOAT32_EXACT
from bigsafe.planning.planner import ChunkPlan
from bigsafe.settings import Settings

from ..execution.buffers import Buffer, Buffers, Destinations, Device, RunOptions, Session
from ..loaded_model import LoadedModel
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from ..split_rules.independence import SHARED, SplitAxis, prove_independence
from .batch_split import BATCH_LABEL, SplitBuffer, run_chunks

FeedAxes = dict[str, int]  # The split axis of each of the feeds that are split together.
SplitRun = Callable[[Session, RunOptions], Buffers]
# Raised by evaluating a model's symbolic dimensions at sizes that it cannot run.
INVALID_SIZE_ERRORS = (ArithmeticError, TypeError, ValueError)


@dataclass(frozen=True)
class BatchSplitter:
    model: LoadedModel
    feeds: Buffers
    settings: Settings

    def describe_calls(self, shapes: ResolvedShapes) -> dict[InferredNode, Call]:
        model = self.model
        return shapes.describe_oversized_nodes(
            model.target, self.settings.limit, model.is_fusion_enabled
        )

    def _is_safe(self, shapes: ResolvedShapes) -> bool:
        return not policy.find_hazards(self.describe_calls(shapes).values(), self.settings)

    def find_split(
        self, hazards: Sequence[policy.Hazard], outputs: Destinations
    ) -> SplitRun | None:
        # The lower limit is for when a larger chunk would be launched with too small a grid.
        limits = dict.fromkeys([self.settings.limit, min(self.settings.limit, FLOAT32_EXACT)])
        for axes in self._iterate_candidates():
            for limit in limits:
                plan = _plan_chunks(hazards, self._get_extent(axes), limit)
                if plan and (run := self._split_along(axes, plan, outputs)):
                    return run
        return None

    def _iterate_candidates(self) -> Iterator[FeedAxes]:
        """Yield the groups of feed axes that might be one logical axis, outermost first."""
        shapes = {name: feed.shape for name, feed in self.feeds.items()}
        seen = []

        def get_dim(axis: int, name: str) -> object:
            declared_shape = self.model.declared_shapes[name]
            return declared_shape[axis] if declared_shape else None

        dynamic_axes = [
            (axis, name)
            for name, shape in shapes.items()
            for axis, n in enumerate(shape)
            if n > 1 and not isinstance(get_dim(axis, name), int)
        ]
        for axis, name in sorted(dynamic_axes, key=lambda pair: pair[0]):
            same_size = [(a, n) for a, n in dynamic_axes if shapes[n][a] == shapes[name][axis]]
            same_dim = [pair for pair in same_size[::-1] if get_dim(*pair) == get_dim(axis, name)]
            for group in (same_dim, [(a, n) for a, n in same_size if a == axis], []):
                axes = {name: axis} | {n: a for a, n in group if n != name}
                if axes not in seen:
                    seen.append(axes)
                    yield axes

    def _get_extent(self, axes: FeedAxes) -> int:
        name, axis = next(iter(axes.items()))
        return self.feeds[name].shape[axis]

    def _resolve_at_size(self, axes: FeedAxes, size: int) -> ResolvedShapes:
        feeds = dict(self.feeds)
        for name, axis in axes.items():
            shape = feeds[name].shape
            feeds[name] = replace(feeds[name], shape=(*shape[:axis], size, *shape[axis + 1 :]))
        return ResolvedShapes(self.model.infer_shapes(self.feeds), feeds)

    def format_size_hint(self) -> str | None:
        for axes in self._iterate_candidates():
            if size := self._find_largest_safe_size(axes):
                name, axis = next(iter(axes.items()))
                return planner.format_axis_hint(size, axis, name, self._get_extent(axes))
        return None

    def _find_largest_safe_size(self, axes: FeedAxes) -> int:
        try:
            return planner.find_largest_size(
                lambda n: self._is_safe(self._resolve_at_size(axes, n)), self._get_extent(axes)
            )
        except INVALID_SIZE_ERRORS:
            return 0

    def _split_along(
        self, axes: FeedAxes, plan: ChunkPlan, outputs: Destinations
    ) -> SplitRun | None:
        extent, size = self._get_extent(axes), plan.sizes[BATCH_LABEL]
        try:
            unsplit = ResolvedShapes(self.model.infer_shapes(self.feeds), self.feeds)
            chunks = {n: self._resolve_at_size(axes, n) for n in (size, extent % size or size)}
        except INVALID_SIZE_ERRORS:
            return None
        feeds = {
            name: SplitBuffer(feed, SplitAxis(axes[name]) if name in axes else SHARED)
            for name, feed in self.feeds.items()
        }
        results, split_axes = {}, prove_independence(unsplit, chunks, axes, extent)
        for name, output in outputs.items():
            tensor, split_axis = unsplit.symbolic.outputs[name], split_axes[name]
            shape = unsplit.get_shape(tensor)
            if split_axis is None or shape is None:
                return None
            buffer = Buffer(shape, tensor.dtype, output) if isinstance(output, Device) else output
            if (buffer.shape, buffer.dtype) != (shape, tensor.dtype):
                return None
            results[name] = SplitBuffer(buffer, split_axis)
        if (
            len(feeds) < self.model.feed_count  # Sequences and maps cannot be bound.
            or not all(buffer.can_slice(plan) for buffer in (*feeds.values(), *results.values()))
            or not all(map(self._is_safe, chunks.values()))
        ):
            return None
        return partial(run_chunks, feeds, results, plan)


def _plan_chunks(hazards: Sequence[policy.Hazard], extent: int, limit: int) -> ChunkPlan | None:
    """Assumes that the largest tensor is proportional to the chunk size. The caller checks that."""
    call, violation, _ = max(hazards, key=lambda hazard: hazard.violation.value)
    shape = extent, -(-violation.value // extent)
    rows = Operand.create("", shape, violation.operand.itemsize, axes=(BATCH_LABEL, None))
    return planner.plan_chunks(call._replace(inputs=(rows,), outputs=(), limits=()), limit)
