"""Ops on lists of tensors, and others that fall back to a composite kernel."""

from math import prod

import torch

from bigsafe.planning.calls import Shape
from bigsafe.planning.split_rules import Params, Rule, Shapes

from .shape_functions import require, wrap_dim


def runs_generic_kernel(params: Params) -> bool:
    tensors = (t for v in params.values() for t in (v if isinstance(v, list) else [v]))
    device = next(t.device.type for t in tensors if isinstance(t, torch.Tensor))
    return not params["op"].has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device.upper()))


def _infer_chunk_cat(inputs: Shapes, params: Params) -> list[Shape]:
    shapes, count = [tuple(tensor.shape) for tensor in params["tensors"]], params["num_chunks"]
    require(shapes and all(shapes) and count > 0, "non-scalar tensors and num_chunks > 0")
    axis = wrap_dim(shapes[0], params["dim"])
    width = sum(-(-s[wrap_dim(s, axis)] // count) * prod(s[axis + 1 :]) for s in shapes)
    return [(*shapes[0][:axis], count, width)]


# For ops that have a generic, composite kernel in addition to their device kernels.
GENERIC = Rule("", is_exempt=runs_generic_kernel)
FUSED_OPTIMIZER_OPS = (
    *("_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd"),
    "_amp_foreach_non_finite_check_and_unscale",
)
RULES = {
    **dict.fromkeys(FUSED_OPTIMIZER_OPS, Rule("")),
    **dict.fromkeys(("_grouped_mm", "split_with_sizes_copy"), GENERIC),
    "_chunk_cat": GENERIC._replace(
        signature=lambda inputs, params: "-> b *" if params["dim"] else "-> *",
        shape_function=_infer_chunk_cat,
        limits=("grid size",),
    ),
}
