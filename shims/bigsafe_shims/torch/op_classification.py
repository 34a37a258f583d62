"""Assigns an `OpCategory` to each aten op of the installed torch."""

import re
from collections import defaultdict
from enum import Enum
from functools import cache

import torch

from . import op_tables
from .rules import get_rule

_SAFE_FAMILIES = op_tables.NO_INDEXING.union(
    op_tables.TENSOR_ITERATOR, op_tables.INT64_INDEXING, op_tables.DELEGATING
)
_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


class OpCategory(Enum):
    COMPOSITE = "composite"
    SAFE = "safe by construction"
    SPLITTABLE = "has a split rule"
    NO_REPAIR = "passed on evidence or refused"
    UNKNOWN = "new to bigsafe, so passed on evidence or refused"


CHECKED_CATEGORIES = (OpCategory.SPLITTABLE, OpCategory.NO_REPAIR, OpCategory.UNKNOWN)


def get_family(name: str) -> str:
    """Return the name that all forms of an op share: "addmm" for ``addmm_`` and ``addmm.out``."""
    base = name.partition(".")[0]
    base = base if base.endswith("__") else base.removesuffix("_")
    return op_tables.PUBLIC_NAMES.get(base, base)


def _select_aten_names(qualified_names: list[str]) -> set[str]:
    return {name[6:] for name in qualified_names if name.startswith("aten::")}


def list_registered(*keys: str) -> set[str]:
    registrations = map(torch._C._dispatch_get_registrations_for_dispatch_key, keys)
    return {name for names in registrations for name in _select_aten_names(names)}


@cache
def _list_overload_names() -> list[str]:
    return sorted(_select_aten_names(torch._C._dispatch_get_all_op_names()))


@cache
def group_by_family() -> dict[str, list[str]]:
    overload_names = defaultdict(list)
    for name in _list_overload_names():
        overload_names[get_family(name)].append(name)
    return dict(overload_names)


def classify_overloads() -> dict[str, OpCategory]:
    """Return the category of each overload, by a name such as "mm.out"."""
    composites = list_registered(*_COMPOSITE_KEYS) - list_registered("CPU", "CUDA")
    composites -= op_tables.CHECKED_COMPOSITES
    return {
        name: OpCategory.COMPOSITE if name in composites else classify_overload(name)
        for name in _list_overload_names()
    }


def classify_overload(name: str) -> OpCategory:
    """Classify an overload that is not composite."""
    family = get_family(name)
    if get_rule(family):
        return OpCategory.SPLITTABLE
    if family in op_tables.NO_REPAIR or family in op_tables.UNBOUNDED_OUTPUT:
        return OpCategory.NO_REPAIR
    is_safe = family in _SAFE_FAMILIES or _is_tagged_safe(family)
    return OpCategory.SAFE if is_safe else OpCategory.UNKNOWN


@cache
def _is_tagged_safe(family: str) -> bool:
    """Search every overload in `family`, because torch often tags only one."""
    for name in group_by_family()[family]:
        base, _, overload = name.partition(".")
        tags = torch._C._get_operation_overload(f"aten::{base}", overload)[2]
        if any(tag.name in ("pointwise", "reduction") for tag in tags):
            return True
        # A result that aliases an argument without writing to it is a view.
        if re.search(r"-> Tensor\(\w\)", str(torch._C._get_schema(f"aten::{base}", overload))):
            return True
    return False
