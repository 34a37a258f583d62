"""Softmax, scans, sorts, selections, FFTs and other ops along rows."""

from bigsafe.planning.calls import Shape
from bigsafe.planning.planner import Chunk
from bigsafe.planning.split_rules import Params, Rule, Shapes, along

from .shape_functions import format_term, replace_axis, require, require_shape, wrap_dim

# Sorting keeps a second copy of the keys, and two of the indices and their rows.
_SORT_WORKSPACE = 3


def _format_selection(inputs: Shapes, params: Params) -> str:
    term = format_term(inputs[0], params["dim"])
    output_labels = [label for label in term.split() if params["keepdim"] or label != "_"]
    return f"{term} -> {' '.join(output_labels)}"


def _infer_selection(inputs: Shapes, params: Params) -> list[Shape]:
    require("dim" in params, "a dim argument")
    return [replace_axis(inputs[0], params["dim"], *[1] * params["keepdim"])] * 2


def _infer_topk(inputs: Shapes, params: Params) -> list[Shape]:
    row_length = (inputs[0] or (1,))[wrap_dim(inputs[0], params["dim"])]
    require(params["k"] <= row_length, "k at most the row length")
    return [replace_axis(inputs[0], params["dim"], params["k"])] * 2


def _infer_fft(inputs: Shapes, params: Params) -> list[Shape]:
    x, dim = require_shape(inputs[0]), params["dim"]
    if "last_dim_size" in params:
        return [replace_axis(x, dim[-1], params["last_dim_size"])]
    return [replace_axis(x, dim[-1], x[dim[-1]] // 2 + 1) if params.get("onesided") else x]


def _shift_diagonal(params: Params, chunk: Chunk, outputs: Shapes) -> Params:
    return {"diagonal": params["diagonal"] + chunk["m"].start - chunk["n"].start}


_ROWWISE = Rule("... -> ...", along("dim"))
_WITH_INDICES = Rule("... -> ..., ...", along("dim"))
_SELECTION = Rule(
    _format_selection, shape_function=_infer_selection, workspace_factor=_SORT_WORKSPACE
)
_FFT = Rule("... -> ...", lambda inputs, params: params["dim"], _infer_fft, workspace_factor=2)
_TRIANGLE = Rule("... m n -> ... m n", chunk_arguments=_shift_diagonal)
RULES = {
    **dict.fromkeys(("_softmax", "_log_softmax"), _ROWWISE._replace(limits=("row length",))),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _ROWWISE),
    **dict.fromkeys(("cumsum", "cumprod", "logcumsumexp"), _ROWWISE),
    **dict.fromkeys(("cummax", "cummin"), _WITH_INDICES),
    "sort": _WITH_INDICES._replace(workspace_factor=_SORT_WORKSPACE),
    "topk": _WITH_INDICES._replace(shape_function=_infer_topk, workspace_factor=1),
    **dict.fromkeys(("kthvalue", "median", "nanmedian", "mode"), _SELECTION),
    **dict.fromkeys(("_fft_c2c", "_fft_c2r", "_fft_r2c"), _FFT),
    **dict.fromkeys(("tril", "triu"), _TRIANGLE),
    "roll": Rule("... -> ...", lambda inputs, p: p["dims"] or range(len(require_shape(inputs[0])))),
    "histc": Rule(
        # If `min` equals `max`, torch takes the bounds from the data.
        lambda inputs, params: "* -> _" if params["min"] == params["max"] else "... -> _",
        shape_function=lambda inputs, params: [(params["bins"],)],
        summed=True,
    ),
    "multinomial": Rule(
        "... _ -> ... _",
        shape_function=lambda inputs, params: [replace_axis(inputs[0], -1, params["num_samples"])],
        workspace_factor=_SORT_WORKSPACE,
    ),
}
