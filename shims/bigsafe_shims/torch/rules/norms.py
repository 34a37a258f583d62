"""Layer, RMS, group, batch and weight norm."""

from math import prod

from bigsafe.planning.calls import Shape
from bigsafe.planning.split_rules import Params, Rule, Shapes

from .shape_functions import copy_shapes, require, require_shape, wrap_dim

_LONG_ROW = 4096  # torch's short-row kernel handles up to 16 values per multiprocessor.
BATCH_NORMS = (
    *("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
    *("cudnn_batch_norm", "miopen_batch_norm"),
)
BATCH_NORM_BACKWARDS = (
    *("native_batch_norm_backward", "batch_norm_backward"),
    *("cudnn_batch_norm_backward", "miopen_batch_norm_backward"),
)


def _get_row_axes(inputs: Shapes, params: Params) -> range:
    return range(-len(params["normalized_shape"]), 0)


def _infer_statistics(shape: Shape | None, params: Params) -> Shape:
    x, row = require_shape(shape), tuple(params["normalized_shape"])
    for name in ("weight", "bias"):
        require(params.get(name) is None or params[name].shape == row, f"a {name} of one row")
    require(row and x[-len(row) :] == row, "an input shape that ends with normalized_shape")
    return x[: -len(row)] + (1,) * len(row)


def _build_norm_rule(stat_count: int) -> Rule:
    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        return [require_shape(inputs[0])] + [_infer_statistics(inputs[0], params)] * stat_count

    return Rule("..., * -> ...", _get_row_axes, infer_shapes)


def _build_norm_backward_rule(stat_count: int, weight_count: int) -> Rule:
    def format_signature(inputs: Shapes, params: Params) -> str:
        expected = _infer_statistics(inputs[1], params)
        if any(shape != expected for shape in inputs[2 : 2 + stat_count]):
            return "* -> *"  # The kernel flattens the statistics, but they cannot be split.
        return "..., " * (2 + stat_count) + "* -> ..., *"

    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        return [require_shape(inputs[1])] + [tuple(params["normalized_shape"])] * weight_count

    def get_limits(params: Params) -> tuple[str, ...]:
        """Above the row limit, these write out of bounds on CUDA: pytorch/pytorch#193016."""
        row, weight, bias = params["normalized_shape"], params["weight"], params.get("bias")
        if not any(params["output_mask"][1:]) or prod(row) >= _LONG_ROW:
            return ()
        has_known_bug = bias is not None if weight is None else prod(row[:-1]) > 1
        return ("rows",) if has_known_bug else ()

    return Rule(
        format_signature, _get_row_axes, infer_shapes, summed=True, conditional_limits=get_limits
    )


def _check_channels(params: Params) -> Shape:
    """Return the channel shape, after checking the weights and statistics against it."""
    x = tuple(params["input"].shape)
    require(len(x) > 1, "a channel axis")
    for name in ("weight", "bias", "running_mean", "running_var"):
        require(params.get(name) is None or params[name].shape == x[1:2], f"{name} per channel")
    return x[1:2]


def _build_group_norm_rule(is_backward: bool) -> Rule:
    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        channels, x = _check_channels(params), tuple(params["input"].shape)
        sizes = params["N"], params["C"], params["HxW"]
        require(sizes == (*x[:2], prod(x[2:])) and params["group"] > 0, "valid N, C and HxW")
        require(not x[1] % params["group"] and inputs[0] == x, "C divisible by group")
        return [x] + [channels if is_backward else (x[0], params["group"])] * 2

    return Rule(
        "n *, n *, n G, n G, * -> n *, *" if is_backward else "n *, * -> n *",
        shape_function=infer_shapes,
        summed=is_backward,
        chunk_arguments=lambda params, chunk, outputs: {"N": outputs[0][0]},
    )


def _infer_batch_norm(inputs: Shapes, params: Params) -> list[Shape]:
    _check_channels(params)
    return [require_shape(inputs[0])]


def _infer_batch_norm_grad(inputs: Shapes, params: Params) -> list[Shape]:
    require(inputs[0] == inputs[1], "grad_out with the input's shape")
    return _infer_batch_norm(inputs, params)


def _format_weight_norm(inputs: Shapes, params: Params) -> str:
    axis = wrap_dim(inputs[0], params["dim"])
    term = " ".join("r" if i == axis else "_" for i in range(len(require_shape(inputs[0]))))
    return f"{term} -> {term}"


RULES = {
    "native_layer_norm": _build_norm_rule(stat_count=2),
    "native_layer_norm_backward": _build_norm_backward_rule(stat_count=2, weight_count=2),
    "_fused_rms_norm": _build_norm_rule(stat_count=1),
    "_fused_rms_norm_backward": _build_norm_backward_rule(stat_count=1, weight_count=1),
    "native_group_norm": _build_group_norm_rule(is_backward=False),
    "native_group_norm_backward": _build_group_norm_rule(is_backward=True),
    # Their other outputs have one value for each channel, or none.
    **dict.fromkeys(BATCH_NORMS, Rule("_ c *, * -> _ c *", shape_function=_infer_batch_norm)),
    **dict.fromkeys(
        BATCH_NORM_BACKWARDS,
        Rule("_ c *, _ c *, * -> _ c *", shape_function=_infer_batch_norm_grad),
    ),
    "_weight_norm_interface": Rule(_format_weight_norm, shape_function=copy_shapes(0, 1)),
    "_weight_norm_interface_backward": Rule(_format_weight_norm, shape_function=copy_shapes(1, 2)),
}
