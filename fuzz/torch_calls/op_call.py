"""A generated call, and the `out=` and in-place overloads of its op."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
Canonicalize = Callable[[list[Any], list[Tensor]], list[Tensor]]


@dataclass
class OpCall:
    op: Callable[..., Any]
    args: list[Any]  # Each tensor is a TensorSpec.
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Whether the outputs involve no rounding, so that they are compared with no tolerance.
    is_exact: bool = False
    is_differentiable: bool = True
    # Maps the arguments and the outputs to the values that torch specifies, where it leaves some
    # open: those of random ops, the order of ties, and uninitialized padding.
    canonicalize: Canonicalize | None = None

    @property
    def name(self) -> str:
        return self.op.__name__.removesuffix(".default")


def _list_parameters(op: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]


def list_out_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


@cache
def find_overload(op: Callable[..., Any], is_in_place: bool) -> Any:
    """Return the in-place or the `out=` overload with the parameters of `op`, or None."""
    if not isinstance(op, OpOverload):
        return None
    packet = getattr(aten, op.overloadpacket.__name__ + "_" * is_in_place, None)
    for name in packet.overloads() if packet else ():
        overload = getattr(packet, name)
        is_candidate = is_in_place != bool(list_out_names(overload))
        if is_candidate and _list_parameters(overload) == _list_parameters(op):
            return overload
    return None
