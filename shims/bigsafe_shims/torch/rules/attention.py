"""The four fused attention kernels, and the ops of the transformer fast path."""

from bigsafe.planning.calls import Shape
from bigsafe.planning.split_rules import Params, Rule, Shapes

from .shape_functions import copy_shapes, format_term, require, require_shape, wrap_dim

_PREFIX = "_scaled_dot_product_"
EFFICIENT, FLASH = f"{_PREFIX}efficient_attention", f"{_PREFIX}flash_attention"
FORWARD_OPS = (EFFICIENT, FLASH, f"{_PREFIX}cudnn_attention", f"{FLASH}_for_cpu")
BACKWARD_OPS = tuple(f"{name}_backward" for name in FORWARD_OPS)
_GRID_LIMITS = ("grid size",)


def _format_terms(params: Params) -> tuple[str, str, str]:
    """Return the query, key and mask terms. Grouped heads and causal queries stay unsplit."""
    query, key, value = (params[name].shape for name in ("query", "key", "value"))
    require(len(query) == len(key) == 4 and key[:3] == value[:3] and query[3] == key[3], "4D qkv")
    require(key[1] and not query[1] % key[1], "a multiple of the key head count")
    h = "h" if query[1] == key[1] else "_"
    q = "_" if params["is_causal"] else "q"
    return f"b {h} {q} _", f"b {h} _ _", f"?b ?{h} ?{q} _"


def _build_forward_rule(has_mask: bool) -> Rule:
    def format_signature(inputs: Shapes, params: Params) -> str:
        query, key, mask = _format_terms(params)
        return f"{query}, {key}, {key}, {mask if has_mask else '*'} -> {query}"

    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        return [(*require_shape(inputs[0])[:-1], *require_shape(inputs[2])[-1:])]

    return Rule(format_signature, shape_function=infer_shapes, limits=_GRID_LIMITS)


def _build_backward_rule(trailing_terms: str) -> Rule:
    def format_signature(inputs: Shapes, params: Params) -> str:
        query, key, mask = _format_terms(params)
        others = trailing_terms.format(query=query, mask=mask)
        return f"{query}, {query}, {key}, {key}, {others} -> {query}, {key}, {key}, {query}"

    def infer_shapes(inputs: Shapes, params: Params) -> list[Shape]:
        q, k, v = map(require_shape, inputs[1:4])
        has_mask_grad = "grad_input_mask" in params and params["grad_input_mask"][3] and inputs[4]
        return [q, k, v] + [(*q[:3], k[2])] * bool(has_mask_grad)

    return Rule(format_signature, shape_function=infer_shapes, summed=True, limits=_GRID_LIMITS)


def _format_softmax(inputs: Shapes, params: Params) -> str:
    x, mask = require_shape(inputs[0]), require_shape(inputs[-1])
    axis = wrap_dim(x, -1 if params["dim"] is None else params["dim"])
    if mask == x:
        term = format_term(x, axis)
        return f"{term} -> {term}"
    require(len(x) == 4 and len(inputs) == 2 and axis == 3, "4D attention scores with dim=3")
    return f"b h _ _, {'b _' if params['mask_type'] == 1 else '*'} -> b h _ _"


def _infer_qkv(inputs: Shapes, params: Params) -> list[Shape]:
    qkv, head_count = require_shape(inputs[0]), params["num_heads"]
    require(len(qkv) == 3 and head_count > 0, "3D qkv and num_heads > 0")
    return [(qkv[0], head_count, qkv[1], qkv[2] // (3 * head_count))] * 3


RULES = {
    **{name: _build_forward_rule(has_mask=name != FLASH) for name in FORWARD_OPS},
    BACKWARD_OPS[0]: _build_backward_rule("{mask}, {query}, b *, *"),
    BACKWARD_OPS[1]: _build_backward_rule("{query}, b *, *"),
    BACKWARD_OPS[2]: _build_backward_rule("{query}, b *, *, *, {mask}, *"),
    BACKWARD_OPS[3]: _build_backward_rule("{query}, b *, {mask}"),
    "_masked_softmax": Rule(_format_softmax, shape_function=copy_shapes(0)),
    "_masked_softmax_backward": Rule(_format_softmax, shape_function=copy_shapes(0)),
    "_transform_bias_rescale_qkv": Rule("b t _, * -> b _ t _", shape_function=_infer_qkv),
}
