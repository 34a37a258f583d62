"""Describes the arguments of a Triton launch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

from bigsafe.planning.calls import Operand
from bigsafe.range_analysis.launch import Buffer, Input, describe_operand

type CompiledKernel = Any  # Triton has no type information.
ArgumentType = str | tuple["ArgumentType", ...]
Signature = dict[str, ArgumentType]


def has_pointer(argument_type: ArgumentType) -> bool:
    if isinstance(argument_type, tuple):
        return any(map(has_pointer, argument_type))
    return argument_type.startswith(("*", "tensordesc"))


def get_storage_size(argument: Any) -> int | None:
    """Return the bytes of the largest storage of `argument`, or None if the size is unknown."""
    if hasattr(argument, "untyped_storage"):
        return int(argument.untyped_storage().nbytes())
    if isinstance(argument, tuple):
        return max((get_storage_size(item) or 0 for item in argument), default=0)
    base = getattr(argument, "base", None)  # of a descriptor, or of a reinterpreted tensor
    return None if base is None else get_storage_size(base)


def build_cache_key_function(signature: Signature) -> Callable[..., Hashable]:
    """A key has the grid and all that `FlatArguments` reads. Tuples and descriptors raise."""
    types = list(enumerate(signature.values()))
    tensor_indices = [i for i, type_ in types if has_pointer(type_)]
    integer_indices = [i for i, type_ in types if isinstance(type_, tuple) or type_[0] in "iu"]

    def build_key(grid: Sequence[int], arguments: Sequence[Any]) -> Hashable:
        key: list[Hashable] = [int(arguments[i]) for i in integer_indices]
        for i in tensor_indices:
            tensor = arguments[i]
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()
        return *map(int, grid), *key

    return build_key


@cache
def _get_descriptor_flags() -> list[None]:
    """Without TMA, a descriptor also passes its padding and, from Triton 3.7, its rounding."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return [None] * (1 + hasattr(TensorDescriptor, "round_f32_to_tf32"))


class FlatArguments:
    """The values of a kernel's IR parameters, in which tuples and descriptors are flattened."""

    def __init__(self, signature: Signature, arguments: Sequence[Any], uses_tma: bool) -> None:
        self.operands: list[Operand] = []
        self._uses_tma = uses_tma
        triples = zip(signature, signature.values(), arguments, strict=True)
        self.inputs = [value for triple in triples for value in self._flatten_argument(*triple)]

    def _flatten_argument(self, name: str, type_: ArgumentType, argument: Any) -> Iterator[Input]:
        if isinstance(type_, tuple):
            for item_type, item in zip(type_, argument, strict=True):
                yield from self._flatten_argument(name, item_type, item)
        elif type_.startswith("tensordesc"):
            layout = [*argument.shape, *argument.strides]
            yield self._add_operand(name, argument.base)
            yield from layout if self._uses_tma else [*layout, *_get_descriptor_flags(), *layout]
        elif type_[0] == "*":
            yield self._add_operand(name, argument)
        elif type_ != "constexpr":
            yield int(argument) if type_[0] in "iu" else None

    def _add_operand(self, name: str, tensor: Any) -> Buffer | None:
        if not (storage_size := get_storage_size(tensor)):
            return None
        layout = tensor.shape, tensor.stride(), tensor.element_size()
        operand, buffer = describe_operand(name, *layout, storage_size)
        self.operands.append(operand)
        return buffer
