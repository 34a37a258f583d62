"""Symbolic shapes evaluated for the feeds of one run."""

from collections import Counter
from math import prod
from typing import Any

from bigsafe.planning.calls import Axes, Call, Operand, Shape, Target
from bigsafe.planning.limits import find_violations
from bigsafe.planning.split_rules import Params

from ..loading.graph import Tensor
from ..split_rules.allow_lists import RepairKind, is_allowed
from ..split_rules.rules import SAFE_BY_CONSTRUCTION, compute_labels, get_rule
from .constant_propagation import UNKNOWN
from .symbolic_dims import VALUE_ERRORS, Feeds, is_formula
from .symbolic_shapes import InferredNode, SymbolicShapes

_INTERMEDIATE_NAME = "a tensor inside the node"


class ResolvedShapes:
    def __init__(self, symbolic: SymbolicShapes, feeds: Feeds) -> None:
        self.symbolic = symbolic = symbolic.specialize(feeds)
        self._evaluate = symbolic.create_evaluator(feeds)
        if not all(map(self._evaluate, symbolic.lowering_preconditions)):
            raise ValueError("the shapes of `feeds` violate a precondition of a decomposition")
        self.nodes = [
            inferred
            for inferred in symbolic.nodes
            if all(bool(self._evaluate(dim)) == taken for dim, taken in inferred.conditions)
        ]

    def get_shape(self, tensor: Tensor | None) -> Shape | None:
        if tensor is None or not self.symbolic.has_known_shape(tensor):
            return None
        return tuple(map(self._evaluate, tensor.shape or ()))

    def get_value(self, tensor: Tensor) -> list[object] | None:
        elements = UNKNOWN if tensor.value is None else self._resolve_value(list(tensor.value.flat))
        return None if elements is UNKNOWN else list(elements)

    def _resolve_value(self, value: Any) -> Any:
        """Evaluate the formulas in `value`, which may be a nested list, or return UNKNOWN."""
        if isinstance(value, list):
            items = list(map(self._resolve_value, value))
            return UNKNOWN if any(item is UNKNOWN for item in items) else items
        try:
            return self._evaluate(value) if is_formula(value) else value
        except VALUE_ERRORS:
            return UNKNOWN

    def resolve_params(self, inferred: InferredNode) -> Params:
        """Return `inferred.params`, with this run's value in place of each formula."""
        return {name: self._resolve_value(value) for name, value in inferred.params.items()}

    def label_axes(self, inferred: InferredNode) -> list[Axes] | None:
        """Return the split axes of each tensor of `inferred`, or None if they are unknown."""
        rule = get_rule(inferred.node)
        if rule is None or not is_allowed(RepairKind.RULE, inferred.node):
            return None
        if not all(self.symbolic.has_known_shape(tensor) for tensor in inferred.tensors if tensor):
            return None
        inputs, outputs = (
            [self.get_shape(t) for t in group] for group in (inferred.inputs, inferred.outputs)
        )
        try:
            return compute_labels(rule, inputs, outputs, self.resolve_params(inferred))
        except (LookupError, TypeError, ValueError):
            return None  # An axis depends on data, or this form of the op has no rule.

    def describe_oversized_nodes(
        self, target: Target, limit: int, fuses: bool = False
    ) -> dict[InferredNode, Call]:
        """Return the nodes that exceed a limit. `fuses` is whether the runtime fuses nodes."""
        calls: dict[InferredNode, Call] = {}
        for inferred in self.nodes:
            shapes = [*map(self.get_shape, inferred.tensors), *self._get_intermediates(inferred)]
            may_overflow = inferred.limits or any(prod(shape) > limit for shape in shapes if shape)
            if may_overflow and inferred.node.qualified_op not in SAFE_BY_CONSTRUCTION:
                call = self.describe_node(inferred, target, limit)
                calls |= {inferred: call} if find_violations(call, limit) else {}
        use_counts = Counter(
            t for inferred in calls for t in set(inferred.tensors) if self.count_elements(t) > limit
        )
        # Adjacent nodes may run as one fused kernel, which per-op evidence does not cover.
        for inferred, call in calls.items():
            if fuses and any(use_counts[tensor] > 1 for tensor in inferred.tensors):
                calls[inferred] = call._replace(variant=f"{call.variant} fusable")
        return calls

    def count_elements(self, tensor: Tensor | None) -> int:
        return prod(self.get_shape(tensor) or ())

    def _get_intermediates(self, inferred: InferredNode) -> list[Shape]:
        shapes = filter(self.symbolic.dims.are_known, inferred.intermediate_shapes)
        return [tuple(map(self._evaluate, shape)) for shape in shapes]

    def describe_node(self, inferred: InferredNode, target: Target, limit: int) -> Call:
        labels = self.label_axes(inferred)
        operands = [
            Operand.create(tensor.name, shape, tensor.itemsize, axes=labels[i] if labels else None)
            if tensor and (shape := self.get_shape(tensor)) is not None
            else None
            for i, tensor in enumerate(inferred.tensors)
        ]
        count = len(inferred.inputs)
        inputs, outputs = (tuple(filter(None, s)) for s in (operands[:count], operands[count:]))
        oversized_shapes = (s for s in self._get_intermediates(inferred) if prod(s) > limit)
        inputs += tuple(Operand.create(_INTERMEDIATE_NAME, shape, 4) for shape in oversized_shapes)
        # The labels already encode these attributes.
        ignored = ("axis", "axes", "keepdims") if labels else ()
        variant = " ".join(
            f"{name}={value}"
            for name, value in sorted(inferred.node.attributes.items())
            if isinstance(value, int | str | list) and name not in ignored
        )
        op, name = f"onnx.{inferred.node.op}", inferred.node.proto.name
        return Call(op, target, inputs, outputs, inferred.limits, variant, node=name)
