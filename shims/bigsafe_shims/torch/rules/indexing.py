"""Gathers, scatters, embeddings and searches."""

from collections.abc import Sequence
from math import prod
from operator import le

import torch

from bigsafe.planning.calls import Axes, Operand, Shape
from bigsafe.planning.split_rules import Params, Rule, Shapes

from . import shape_functions
from .shape_functions import copy_shapes, require, require_shape, wrap_dim

MASK_DTYPES = (torch.bool, torch.uint8)
MAX_MODE = 2


def _format_gather(inputs: Shapes, params: Params) -> str:
    shapes = [require_shape(shape) for shape in inputs]
    if len(set(map(len, shapes))) > 1:
        return "* -> *"
    axis = wrap_dim(shapes[0], params["dim"])
    columns = enumerate(zip(*shapes, strict=True))
    term = " ".join(f"a{i}" if i != axis and len(set(sizes)) == 1 else "_" for i, sizes in columns)
    return f"{term} -> {term}"


def _infer_gather(inputs: Shapes, params: Params) -> list[Shape]:
    x, index, *source = (require_shape(shape) or (1,) for shape in inputs)
    x = shape_functions.replace_axis(x, params["dim"], index[wrap_dim(index, params["dim"])])
    for bound in (x, *source):
        require(len(bound) == len(index) and all(map(le, index, bound)), "index sizes in bounds")
    return [require_shape(inputs[1 if "sparse_grad" in params else 0])]


def _format_index_op(inputs: Shapes, params: Params) -> str:
    term = shape_functions.format_term(inputs[0], params["dim"])
    return f"{term}, *, {term if inputs[-1] else '*'} -> {term}"


def _infer_index_select(inputs: Shapes, params: Params) -> list[Shape]:
    index = require_shape(inputs[1])
    require(len(index) < 2 and (inputs[0] or prod(index) == 1), "a 1D index")
    return [shape_functions.replace_axis(inputs[0], params["dim"], prod(index))]


def _infer_index_update(inputs: Shapes, params: Params) -> list[Shape]:
    index = require_shape(inputs[1])
    expected = shape_functions.replace_axis(inputs[0] or (1,), params["dim"], prod(index))
    source = inputs[2] or (1,) if "source" in params else expected
    require(len(index) < 2 and source == expected, "one slice of source per index")
    return [require_shape(inputs[0])]


def _list_put_buffers(operands: Sequence[Operand], params: Params) -> list[tuple[Shape, Axes]]:
    """The kernel expands `values` to the indexed shape before it accumulates them."""
    if any(index is not None and index.dtype in MASK_DTYPES for index in params["indices"]):
        return []
    shape = shape_functions.compute_indexed_shape(operands[0].shape, params["indices"])
    return [((prod(shape),), (None,))]


def _format_embedding_grad(inputs: Shapes, params: Params) -> str:
    return "* d, * -> _ d" if params["scale_grad_by_freq"] else "... d, ... -> _ d"


def _infer_weight(inputs: Shapes, params: Params) -> list[Shape]:
    return [(params["num_weights"], *require_shape(inputs[0])[-1:])]


def _infer_bags(inputs: Shapes, params: Params) -> list[Shape]:
    """Outside max mode, the last three outputs do not depend on the columns."""
    require(len(require_shape(inputs[0])) == 2, "a 2D weight")
    bag_count = prod(require_shape(inputs[2])) - int(params["include_last_offset"])
    output = (bag_count, *require_shape(inputs[0])[1:])
    if params["mode"] != MAX_MODE:
        return [output]
    return [output, require_shape(inputs[1]), (bag_count,), output]


def _format_bags_grad(inputs: Shapes, params: Params) -> str:
    return f"_ d, *, *, *, {'_ d' if params['mode'] == MAX_MODE else '*'}, * -> _ d"


def _format_searchsorted(inputs: Shapes, params: Params) -> str:
    require(len(inputs) == 3, "a tensor of values")
    return (
        "_, ..., _ -> ..." if len(require_shape(inputs[0])) == 1 else "... _, ... q, ... _ -> ... q"
    )


def _format_bucketize(inputs: Shapes, params: Params) -> str:
    require(len(inputs) == 2, "a tensor of values")
    return "..., _ -> ..."


GATHER_SCATTER_OPS = ("gather", "scatter", "scatter_add", "scatter_reduce")
BAG_OPS = ("_embedding_bag", "_embedding_bag_forward_only")
INDEX_UPDATE_OPS = ("index_add", "index_copy", "index_fill", "index_reduce")
RULES = {
    **dict.fromkeys(GATHER_SCATTER_OPS, Rule(_format_gather, shape_function=_infer_gather)),
    **dict.fromkeys(INDEX_UPDATE_OPS, Rule(_format_index_op, shape_function=_infer_index_update)),
    "index_select": Rule(_format_index_op, shape_function=_infer_index_select),
    # Without accumulation it runs on TensorIterator.
    "index_put": Rule(
        "* -> *",
        shape_function=copy_shapes(0),
        intermediate_shapes=_list_put_buffers,
        is_exempt=lambda p: not p["accumulate"],
    ),
    "masked_scatter": Rule("* -> *", shape_function=copy_shapes(0)),
    "nonzero": Rule(""),
    "embedding_dense_backward": Rule(
        _format_embedding_grad, shape_function=_infer_weight, summed=True
    ),
    **dict.fromkeys(BAG_OPS, Rule("_ d, * -> _ d, = *, = *, _ d", shape_function=_infer_bags)),
    "_embedding_bag_dense_backward": Rule(_format_bags_grad, shape_function=_infer_weight),
    "_embedding_bag_per_sample_weights_backward": Rule(
        "_ d, _ d, * -> *", shape_function=copy_shapes(2), summed=True
    ),
    "searchsorted": Rule(_format_searchsorted, shape_function=copy_shapes(-2)),
    "bucketize": Rule(_format_bucketize),
}
