"""Builds the core's `Call` from the arguments of an aten call."""

import warnings
from enum import Enum, auto
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bigsafe.planning.calls import Axes, Call, Operand, Shape, Target
from bigsafe.planning.split_rules import MismatchError, Rule
from bigsafe.settings import INT32_MAX

from .overloads import Arguments, Overload

INTERMEDIATE_NAME = "a size inside the kernel"
# Arguments that select a kernel, each with the value that is omitted from `Call.variant`.
_VARIANT_DEFAULTS = {
    "accumulate": False,
    "groups": 1,
    "mode": 0,
    "reduce": None,
    "reduction": 1,
    "train": True,
    "training": True,
    "transposed": False,
}
_ATTENTION_MASKS = ("attn_bias", "bias")
Operands = tuple[Operand, ...]


class ShapeStatus(Enum):
    RULE = auto()  # The call matches its op's rule, which gives the output shapes and split axes.
    INFERRED = auto()  # The output shapes are known, but no axis can be split.
    UNKNOWN = auto()  # The output shapes are known only after the op runs.
    INVALID = auto()  # torch is expected to raise its own error.


class Description(NamedTuple):
    call: Call
    shape_status: ShapeStatus


def get_target(device: torch.device) -> Target:
    device_type = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    return Target("torch", str(torch.__version__), device_type)


def describe_tensor(name: str, tensor: Tensor, axes: Axes | None = None) -> Operand:
    return Operand.create(name, tuple(tensor.shape), tensor.element_size(), tensor.stride(), axes)


def undo_expansion(mask: Tensor) -> Tensor:
    """Narrow the broadcast axes of `mask`, which attention kernels read with stride 0."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]


def list_tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def describe_call(
    overload: Overload, arguments: Arguments, device: torch.device | None = None
) -> Description:
    if overload.rule and overload.rule.signature:
        try:
            inputs, outputs = _apply_rule(overload, overload.rule, arguments)
        except MismatchError:
            pass
        else:
            call = _build_call(overload, arguments, device, inputs, outputs)
            return Description(call, ShapeStatus.RULE)
    status, outputs = _run_meta_kernel(overload, arguments)
    return Description(describe_unsplit_call(overload, arguments, outputs, device), status)


def describe_unsplit_call(
    overload: Overload, arguments: Arguments, outputs: Any = (), device: torch.device | None = None
) -> Call:
    """Describe a call with no split axes. Its tensors may have any layout."""
    inputs = _describe_arguments([n for n in overload.parameters if n in arguments], arguments)
    output_operands = tuple(_describe_storage("output", t) for t in list_tensors(outputs))
    call = _build_call(overload, arguments, device, inputs, output_operands)
    layouts = sorted({_get_layout_name(t) for t in list_tensors(arguments)} - {"strided"})
    return call._replace(variant=" ".join([*layouts, *call.variant.split()]))


def _get_layout_name(tensor: Tensor) -> str:
    special = "nested" * tensor.is_nested + "quantized" * tensor.is_quantized
    return special or str(tensor.layout).removeprefix("torch.")


def _describe_arguments(names: list[str], arguments: Arguments) -> Operands:
    return tuple(_describe_storage(n, t) for n in names for t in list_tensors(arguments[n]))


def _describe_storage(name: str, tensor: Tensor) -> Operand:
    if tensor.is_nested or tensor.is_mkldnn:
        return Operand.create(name, (tensor.numel(),), tensor.element_size())
    if tensor.layout != torch.strided:
        return describe_tensor(name, tensor._values() if tensor.is_sparse else tensor.values())
    return describe_tensor(name, undo_expansion(tensor) if name in _ATTENTION_MASKS else tensor)


def _build_call(
    overload: Overload,
    arguments: Arguments,
    device: torch.device | None,
    inputs: Operands,
    outputs: Operands,
) -> Call:
    # An index or a length may be on the CPU when the data is not.
    devices = (tensor.device for tensor in list_tensors(arguments) if not tensor.is_cpu)
    device = device or next(devices, torch.device("cpu"))
    variant = " ".join(
        "grouped" if name == "groups" else f"{name}={value}"
        for name, default in _VARIANT_DEFAULTS.items()
        if (value := arguments.get(name, default)) != default
    )
    rule, limits = overload.rule, overload.rule.host_limits if overload.rule else ()
    if rule and device.type != "cpu":
        if rule.intermediate_shapes and any(any(o.axes) for o in inputs + outputs):
            inputs += tuple(
                Operand.create(INTERMEDIATE_NAME, shape, inputs[0].itemsize, axes=axes)
                for shape, axes in rule.intermediate_shapes(inputs + outputs, arguments)
                if any(axes) or prod(shape) > INT32_MAX
            )
        # A conditional limit is part of the variant, so evidence on other variants does not apply.
        conditional = rule.conditional_limits(arguments)
        limits, variant = rule.limits + conditional, " ".join([*variant.split(), *conditional])
    target = get_target(device)
    return Call(overload.name, target, inputs, outputs, limits, variant, overload.aliases)


def _run_meta_kernel(overload: Overload, arguments: Arguments) -> tuple[ShapeStatus, Any]:
    def to_meta(tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")

    op, data_tags = overload.op, {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    if (
        data_tags & set(op.tags)
        or not op._schema.returns
        or (overload.rule and overload.list_parameters)
    ):
        return ShapeStatus.UNKNOWN, ()
    try:
        with warnings.catch_warnings(action="ignore"):
            return ShapeStatus.INFERRED, op(**tree_map_only(Tensor, to_meta, arguments))
    except NotImplementedError:
        return ShapeStatus.UNKNOWN, ()
    except Exception:
        return ShapeStatus.INVALID, ()


def _apply_rule(overload: Overload, rule: Rule, arguments: Arguments) -> tuple[Operands, Operands]:
    tensors = {name: arguments[name] for name in overload.tensor_parameters}
    shapes = [None if tensor is None else tuple(tensor.shape) for tensor in tensors.values()]
    output_shapes = rule.compute_output_shapes(shapes, arguments)
    if any(n < 0 for shape in output_shapes for n in shape):
        raise MismatchError(f"the output shapes {output_shapes} have a negative size")
    # An expanded axis that the rule allows to broadcast counts as size 1.
    terms = rule.expand_terms(shapes, [], arguments)
    for i, (tensor, tokens) in enumerate(zip(tensors.values(), terms, strict=True)):
        if tensor is not None and 0 in tensor.stride():
            axes = zip(tensor.shape, tensor.stride(), tokens, strict=True)
            shapes[i] = tuple(min(n, 1) if not s and t[0] == "?" else n for n, s, t in axes)
    labels = rule.label_axes(shapes, output_shapes, arguments)
    inputs = tuple(
        Operand.create(name, shape, tensor.element_size(), tensor.stride(), axes)
        for (name, tensor), shape, axes in zip(tensors.items(), shapes, labels, strict=False)
        if shape is not None
    )
    inputs += _describe_arguments(overload.list_parameters, arguments)

    def describe_output(index: int, shape: Shape, axes: Axes) -> Operand:
        if not overload.result_parameters:
            name = f"output {index}" if len(output_shapes) > 1 else "output"
            return Operand.create(name, shape, inputs[0].itemsize, axes=axes)
        name = overload.result_parameters[index]
        if arguments[name].shape == shape:
            return describe_tensor(name, arguments[name], axes)
        if not overload.out_parameters:
            raise MismatchError(f"the in-place output's shape {shape} differs from that of {name}")
        return Operand.create(name, shape, arguments[name].element_size(), axes=axes)

    return inputs, tuple(map(describe_output, count(), output_shapes, labels[len(shapes) :]))
