"""Proves that running slices of the feeds gives slices of the outputs.

States are propagated through the graph at the unsplit sizes and at each chunk's. A tensor's state
is `SHARED` if every chunk sees all of it, or a `SplitAxis` if each chunk sees its own slice. It is
None if the tensor mixes rows or depends on the chunk size; it may then serve only as a shape.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from bigsafe.planning.calls import Shape

from ..loading.graph import Tensor, list_subgraphs
from ..shape_inference.constant_propagation import RESHAPE_OPS
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from .allow_lists import RepairKind, is_allowed
from .rules import SHAPE_INPUTS, get_rule


class SplitAxis(NamedTuple):
    """The split axis lies inside `axis`, after factors of that axis that multiply to `outer`."""

    axis: int
    outer: int = 1


SHARED = SplitAxis(axis=-1)
SplitState = SplitAxis | None
_RANDOM_OP_PREFIXES = ("Bernoulli", "Dropout", "Multinomial", "Random")


def prove_independence(
    unsplit: ResolvedShapes,
    chunks: Mapping[int, ResolvedShapes],
    axes: Mapping[str, int],
    extent: int,
) -> dict[str, SplitState]:
    """Return each output's state when the feeds are split along `axes` into `chunks`, by size."""
    return _Proof(unsplit, chunks, extent).propagate(axes)


class _Proof(NamedTuple):
    unsplit: ResolvedShapes
    chunks: Mapping[int, ResolvedShapes]
    extent: int

    def propagate(self, axes: Mapping[str, int]) -> dict[str, SplitState]:
        symbolic, feeds = self.unsplit.symbolic, self.unsplit.symbolic.feeds
        states: dict[Tensor | None, SplitState] = {feeds[n]: SplitAxis(a) for n, a in axes.items()}
        if any(chunk.nodes != self.unsplit.nodes for chunk in self.chunks.values()):
            return dict.fromkeys(symbolic.outputs)  # A chunk would take another branch.
        for node in self.unsplit.nodes:
            inputs = [states.get(tensor, SHARED) for tensor in node.inputs]
            outputs = {t: index for index, t in enumerate(node.outputs, len(inputs)) if t}
            for tensor, index in outputs.items():
                state = self._derive_state(node, inputs, index, tensor)
                states[tensor] = state if state and self._has_shape(tensor, state) else None
            # The runtime runs every node, and this one could fail on a chunk.
            if not any(states[t] or self.unsplit.get_value(t) is not None for t in outputs):
                return dict.fromkeys(symbolic.outputs)
        return {name: states.get(tensor, SHARED) for name, tensor in symbolic.outputs.items()}

    def _derive_state(
        self, node: InferredNode, inputs: list[SplitState], index: int, output: Tensor
    ) -> SplitState:
        op, value = node.node.op, self.unsplit.get_value(output)
        if value is not None and all(c.get_value(output) == value for c in self.chunks.values()):
            return SHARED
        if list_subgraphs(node.node) or (node.node.domain and not get_rule(node.node)):
            return None
        if all(state == SHARED for state in inputs):
            return None if is_random(node) else SHARED
        # Chunks would draw other numbers from a seed than the unsplit run does.
        if not is_allowed(RepairKind.RULE, node.node) or has_seeded_draws(node):
            return None
        shape_index = SHAPE_INPUTS.get(op)
        data = [(state or SHARED) if i == shape_index else state for i, state in enumerate(inputs)]
        splits = [state for state in data if state and state != SHARED]
        if None in data:
            return None
        if not splits:
            return self._derive_broadcast(node, output)
        if op in RESHAPE_OPS:
            # Without axes, Squeeze would also drop the split axis of a one-row chunk.
            squeezes_all = op == "Squeeze" and not node.params.get("axes")
            is_safe = data == [splits[0], *[SHARED] * (len(data) - 1)] and not squeezes_all
            return self._derive_reshape(node, splits[0], output) if is_safe else None
        return self._derive_by_rule(node, data, index)

    def _derive_broadcast(self, node: InferredNode, output: Tensor) -> SplitState:
        """Handle shared data in a shape that depends on the chunk size."""
        input_shape, output_shape = map(self.unsplit.get_shape, (node.inputs[0], output))
        if input_shape is None or output_shape is None or node.node.op == "Resize":
            return None
        if node.node.op == "Reshape":
            return SHARED
        if node.node.op == "ConstantOfShape":
            input_shape = ()
        input_shape = (1,) * (len(output_shape) - len(input_shape)) + input_shape
        repeats = (SplitAxis(axis) for axis, size in enumerate(input_shape) if size == 1)
        return next((split for split in (SHARED, *repeats) if self._has_shape(output, split)), None)

    def _derive_reshape(self, node: InferredNode, split: SplitAxis, output: Tensor) -> SplitState:
        input_shape, output_shape = map(self.unsplit.get_shape, (node.inputs[0], output))
        if input_shape is None or output_shape is None or 0 in output_shape:
            return None
        outer_count = prod(input_shape[: split.axis]) * split.outer
        for axis in range(len(output_shape)):
            start, end = prod(output_shape[:axis]), prod(output_shape[: axis + 1])
            if outer_count % start == 0 and end % (outer_count * self.extent) == 0:
                return SplitAxis(axis, outer_count // start)
        return None

    def _derive_by_rule(
        self, node: InferredNode, inputs: Sequence[SplitState], index: int
    ) -> SplitState:
        labels = self.unsplit.label_axes(node)
        if labels is None:
            return None
        pairs = list(zip(inputs, labels, strict=False))
        split_labels = {(axes[s.axis], s.outer) for s, axes in pairs if s and s != SHARED}
        if len(split_labels) != 1:
            return None
        ((label, outer),) = split_labels
        # A shared tensor with that axis, such as a bias for each row, would need slicing too.
        if label is None or any(axes.count(label) != (split != SHARED) for split, axes in pairs):
            return None
        return SplitAxis(labels[index].index(label), outer) if label in labels[index] else None

    def _has_shape(self, tensor: Tensor, state: SplitAxis) -> bool:
        shape = self.unsplit.get_shape(tensor)
        if shape is None:
            return state == SHARED
        if state != SHARED and shape[state.axis] % (state.outer * self.extent):
            return False
        return all(
            chunk.get_shape(tensor) == compute_chunk_shape(shape, state, size, self.extent)
            for size, chunk in self.chunks.items()
        )


def is_random(node: InferredNode) -> bool:
    is_active = node.node.op != "Dropout" or bool(node.params.get("training_mode"))
    return is_active and node.node.op.startswith(_RANDOM_OP_PREFIXES)


def has_seeded_draws(node: InferredNode) -> bool:
    return is_random(node) and "seed" in node.params


def compute_chunk_shape(shape: Shape, split: SplitAxis, size: int, extent: int) -> Shape:
    return tuple(n // extent * size if axis == split.axis else n for axis, n in enumerate(shape))
