"""Parses aten schemas: which arguments are tensors, and which overloads belong together."""

import re
from functools import cache, cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from . import op_classification
from .rules import get_rule

Arguments = dict[str, Any]


class Overload:
    """One overload of an aten op, such as "mm.out"."""

    def __init__(self, name: str) -> None:
        base, _, form = name.partition(".")
        self.op: OpOverload[..., Any] = getattr(getattr(torch.ops.aten, base), form or "default")
        self.redispatch = self.op._handle.redispatch_boxed
        self.family = op_classification.get_family(name)
        self.rule = get_rule(self.family)
        self.name = f"aten.{self.family}"
        public_name = re.sub(r"^(_fused_|native_|_)", "", self.family)
        self.aliases = (f"aten.{public_name}", str(self.op), f"aten.{base}")
        arguments = self.op._schema.arguments
        self.parameters: list[str] = [a.name for a in arguments if not a.is_out]
        self.out_parameters: list[str] = [a.name for a in arguments if a.is_out]
        types = {a.name: str(a.type) for a in arguments if not a.is_out and "Tensor" in str(a.type)}
        self.tensor_parameters = [name for name in types if "List" not in types[name]]
        self.list_parameters = [name for name in types if "List" in types[name]]
        self.mutated_parameters: list[str] = [a.name for a in arguments if a.is_write]
        self.result_parameters = (
            self.out_parameters or self.mutated_parameters[: base.endswith("_")]
        )
        self._defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}

    def bind(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
        return self._defaults | dict(zip(self.parameters, args, strict=False)) | kwargs

    def is_default(self, name: str, value: object) -> bool:
        has_default = name in self._defaults and not isinstance(value, torch.Tensor)
        return has_default and value == self._defaults[name]

    def find_variant(self, parameters: set[str], out: bool) -> "Overload | None":
        """Return the overload with `parameters`: the ``out=`` form if `out`, else functional."""
        for other in (self, *map(get_overload, op_classification.group_by_family()[self.family])):
            if (
                set(other.parameters) == parameters
                and other.tensor_parameters == self.tensor_parameters
                and (other.out_parameters if out else not other.result_parameters)
                # A generated ``out=`` form only copies the result of another overload.
                and torch.Tag.generated not in other.op.tags
                and not re.search("dimname|names", other.op._overloadname)
            ):
                return other
        return None

    @cached_property
    def functional_form(self) -> "Overload":
        return self.find_variant(set(self.parameters), out=False) or self

    @cached_property
    def out_form(self) -> "Overload | None":
        return self.find_variant(set(self.parameters), out=True)

    @cached_property
    def out_dtype_form(self) -> "Overload | None":
        """The overload that can return float32 for half-precision inputs, on CUDA."""
        return self.find_variant({*self.parameters, "out_dtype"}, out=False)


get_overload = cache(Overload)
