"""The losses that have kernels of their own."""

from bigsafe.planning.calls import Shape
from bigsafe.planning.planner import Chunk
from bigsafe.planning.split_rules import Params, Rule, Shapes

from .shape_functions import copy_shapes, require, require_shape

REDUCTION_MEAN, _REDUCTION_SUM = 1, 2


def _use_sum(params: Params, chunk: Chunk, outputs: Shapes) -> Params:
    return {"reduction": _REDUCTION_SUM} if params["reduction"] == REDUCTION_MEAN else {}


def _count_rows(params: Params) -> int:
    is_batch_mean = params["reduction"] == REDUCTION_MEAN and params["self"].dim() > 1
    return len(params["self"]) if is_batch_mean else 1


def _scale_gradient(params: Params, chunk: Chunk, outputs: Shapes) -> Params:
    """The kernel divides by the chunk's row count, so scale `grad_output` to compensate."""
    if params["reduction"] != REDUCTION_MEAN or "b" not in chunk:
        return {}
    fraction = require_shape(outputs[0])[0] / len(params["self"])
    return {"grad_output": params["grad_output"] * fraction}


def _has_batch(params: Params) -> bool:
    shape, weight = params["self"].shape, params["weight"]
    has_batch = len(shape) > 1
    require(shape and (weight is None or weight.shape == (shape[has_batch],)), "a weight per class")
    require(has_batch or params["target"].numel() == 1, "one target")
    return has_batch


def _format_nll(inputs: Shapes, params: Params) -> str:
    if not _has_batch(params):
        return "* -> ,"
    return "b _ ..., b ..., * -> " + ("," if params["reduction"] else "b ...,")


def _format_nll_backward(inputs: Shapes, params: Params) -> str:
    if not _has_batch(params):
        return "* -> *"
    return f"{'*' if params['reduction'] else 'b ...'}, b _ ..., b ..., * -> b _ ..."


def _format_margin(inputs: Shapes, params: Params) -> str:
    if len(require_shape(inputs[0])) < 2:
        return "* ->" if params["reduction"] or not inputs[1] else "*, b, * -> b"
    return "b _, b, * -> " + ("" if params["reduction"] else "b")


def _build_margin_backward_rule(trailing_terms: str) -> Rule:
    def format_signature(inputs: Shapes, params: Params) -> str:
        if len(require_shape(inputs[1])) < 2:
            return "* -> *"
        return f"{'*' if params['reduction'] else 'b'}, b _, {trailing_terms} -> b _"

    return Rule(format_signature, shape_function=copy_shapes(1), chunk_arguments=_scale_gradient)


def _format_multilabel(inputs: Shapes, params: Params) -> str:
    if len(require_shape(inputs[0])) < 2:
        return "* -> *"
    return f"b _ -> {'' if params['reduction'] else 'b'}, b _"


def _infer_multilabel(inputs: Shapes, params: Params) -> list[Shape]:
    return [() if params["reduction"] else require_shape(inputs[0])[:-1], require_shape(inputs[1])]


def _infer_ctc(inputs: Shapes, params: Params) -> list[Shape]:
    log_probs = require_shape(inputs[0])
    targets = require_shape(inputs[1])
    lengths = params["target_lengths"]
    require(len(log_probs) == 3 and len(targets) in (1, 2), "3D log_probs and 1D or 2D targets")
    step_count, batch_size, _ = log_probs
    # Lengths in a tensor are not read. The shape of `targets` bounds them.
    longest = max(lengths, default=0) if isinstance(lengths, list) else min(step_count, targets[-1])
    require(len(lengths) == len(params["input_lengths"]) == batch_size, "one length per sequence")
    return [(batch_size,), (batch_size, step_count, 2 * longest + 1)]


_NLL_BACKWARD = Rule(_format_nll_backward, shape_function=copy_shapes(1))
_MARGIN = Rule(_format_margin, summed=True, chunk_arguments=_use_sum, mean_divisor=_count_rows)
RULES = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), Rule(_format_nll, summed=True)),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _NLL_BACKWARD),
    "multi_margin_loss": _MARGIN,
    "multi_margin_loss_backward": _build_margin_backward_rule("b, *"),
    "multilabel_margin_loss_forward": _MARGIN._replace(
        signature=_format_multilabel, shape_function=_infer_multilabel
    ),
    "multilabel_margin_loss_backward": _build_margin_backward_rule("b _"),
    "_ctc_loss": Rule("_ b _, * -> b, b *", shape_function=_infer_ctc),
    "_ctc_loss_backward": Rule(
        lambda inputs, params: f"b, _ b _, {'*, ' * (len(inputs) - 4)}b, b * -> _ b _",
        shape_function=copy_shapes(1),
    ),
}
