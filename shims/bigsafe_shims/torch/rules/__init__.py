"""Split rules by op family. One entry covers an op's overloads and its in-place form.

A `_format_*` function returns an op's signature, and an `_infer_*` function its output shapes.
"""

from bigsafe.planning.split_rules import Rule

from . import attention, generators, indexing, linalg, losses, norms, rowwise, spatial, tensor_lists

_MODULES = (attention, generators, indexing, linalg, losses, tensor_lists, norms, rowwise, spatial)
RULES: dict[str, Rule] = {name: rule for m in _MODULES for name, rule in m.RULES.items()}


def get_rule(family: str) -> Rule | None:
    return tensor_lists.GENERIC if family.startswith("_foreach_") else RULES.get(family)
