"""Matrix products, distances and batched linear algebra."""

from collections.abc import Callable, Sequence
from math import comb

from bigsafe.planning.calls import Axes, Operand, Shape
from bigsafe.planning.split_rules import GEMM, Params, Rule, Shapes, along

from .shape_functions import copy_shapes, require, require_shape

_ADDMM = GEMM._replace(signature="?m ?n, m k, k n -> m n", addend_scale_name="beta")


def _build_solver_rule(signature: str | Callable[[Params], str]) -> Rule:
    """In `signature`, K stands for min(M, N) of the first matrix."""

    def format_signature(inputs: Shapes, params: Params) -> str:
        sizes = require_shape(inputs[0])[-2:]
        text = signature if isinstance(signature, str) else signature(params)
        return text.replace("K", "M" if sizes[:1] < sizes[1:] else "N")

    # Solvers copy their inputs and allocate workspaces of a similar size.
    return Rule(format_signature, workspace_factor=2)


def _format_solve(params: Params) -> str:
    a, b = params["A"].shape, params["B"].shape
    rhs = "N" if len(b) == 1 or b == a[:-1] else "N R" if params["left"] else "R N"
    if len(a) == 2:
        return f"N N, ... {rhs} -> ... {rhs}, = N N, = N, ="
    require(len(b) == 1 or a[:-2] == b[: len(b) - len(rhs.split())], "equal batch shapes")
    return f"... N N, ... {rhs} -> ... {rhs}, ... N N, ... N, ..."


def _format_svd(params: Params) -> str:
    u, v = ("... M M", "... N N") if params["full_matrices"] else ("... M K", "... K N")
    return f"... M N -> {u}, ... K, {v}" if params["compute_uv"] else "... M N -> = 0, ... K, = 0"


def _format_qr(params: Params) -> str:
    outputs = {"complete": "... M M, ... M N", "r": "= 0, ... K N"}
    return f"... M N -> {outputs.get(params['mode'], '... M K, ... K N')}"


def _format_lu_unpack(params: Params) -> str:
    pivots = "... _" if params["unpack_pivots"] else "*"
    permutation = "... M M" if params["unpack_pivots"] else "= 0"
    factors = "... M K, ... K N" if params["unpack_data"] else "= 0, = 0"
    return f"... M N, {pivots} -> {permutation}, {factors}"


def _list_cdist_buffers(operands: Sequence[Operand], params: Params) -> list[tuple[Shape, Axes]]:
    """The kernel keeps every pair's gradient until it sums them."""
    gradient, points = operands[:2]
    return [((*gradient.shape, points.shape[-1]), (*gradient.axes, None))]


def _infer_pdist(inputs: Shapes, params: Params) -> list[Shape]:
    require(len(require_shape(inputs[0])) == 2, "a 2D input")
    return [(comb(require_shape(inputs[0])[0], 2),)]


def _list_pdist_buffers(operands: Sequence[Operand], params: Params) -> list[tuple[Shape, Axes]]:
    row_count, column_count = operands[1].shape
    return [((row_count * row_count * column_count,), (None,))]


_SOLVER_SIGNATURES: dict[str, str | Callable[[Params], str]] = {
    "_linalg_det": "... N N -> ..., ... N N, ... N",
    "_linalg_slogdet": "... N N -> ..., ..., ... N N, ... N",
    "_linalg_eigh": lambda p: f"... N N -> ... N, {'... N N' if p['compute_v'] else '= 0'}",
    **dict.fromkeys(("_linalg_eigvals", "linalg_eigvals"), "... N N -> ... N"),
    "linalg_eig": "... N N -> ... N, ... N N",
    "_linalg_svd": _format_svd,
    "linalg_qr": _format_qr,
    "geqrf": "... M N -> ... M N, ... K",
    "ormqr": "... _ _, ... _, ... R C -> ... R C",
    "linalg_householder_product": "... M N, ... _ -> ... M N",
    **dict.fromkeys(("linalg_inv_ex", "linalg_cholesky_ex"), "... N N -> ... N N, ..."),
    **dict.fromkeys(("linalg_matrix_exp", "linalg_matrix_sqrth"), "... N N -> ... N N"),
    "linalg_polar": "... M N -> ... M N, ... N N",
    **dict.fromkeys(("cholesky", "cholesky_inverse"), "... N N -> ... N N"),
    "_cholesky_solve_helper": "... N R, ... N N -> ... N R",
    "linalg_lu": lambda p: f"... M N -> {'... M M' if p['pivot'] else '= 0'}, ... M K, ... K N",
    "linalg_lu_factor_ex": "... M N -> ... M N, ... K, ...",
    "lu_unpack": _format_lu_unpack,
    "linalg_lu_solve": "... N N, ... N, ... R C -> ... R C",
    "linalg_ldl_factor_ex": "... N N -> ... N N, ... N, ...",
    "linalg_ldl_solve": "... N N, ... N, ... N R -> ... N R",
    "_linalg_solve_ex": _format_solve,
    "linalg_solve_triangular": "... N N, ... R C -> ... R C",
    "triangular_solve": "... N R, ... N N -> ... N R, ... N N",
}
RULES = {
    "mm": GEMM,
    "bmm": GEMM._replace(signature="b m k, b k n -> b m n"),
    "addmm": _ADDMM,
    "baddbmm": _ADDMM._replace(signature="?b ?m ?n, b m k, b k n -> b m n"),
    "addmv": _ADDMM._replace(signature="?m, m k, k -> m"),
    **dict.fromkeys(("dot", "vdot"), GEMM._replace(signature="k, k ->")),
    "_addmm_activation": _ADDMM._replace(summed=False, addend_scale_name=None),
    # These require aligned tiles of a minimum size, so they have output shapes but no split axes.
    "_int_mm": Rule("M K, K N -> M N", limits=GEMM.limits),
    "_scaled_mm": Rule("M K, K N, * -> M N", limits=GEMM.limits),
    "_weight_int8pack_mm": Rule("m K, N K, N -> m N"),
    "_cdist_forward": Rule("... p M, ... r M -> ... p r"),
    "_cdist_backward": Rule(
        "... p r, ... p M, ... r M, ... p r -> ... p M",
        summed=True,
        intermediate_shapes=_list_cdist_buffers,
        # For an empty input, it returns `zeros_like(x1)`.
        is_exempt=lambda p: not (p["x1"].numel() and p["x2"].numel()),
    ),
    "_pdist_forward": Rule("* -> *", shape_function=_infer_pdist),
    "_pdist_backward": Rule(
        "P, N M, P -> N M", shape_function=copy_shapes(1), intermediate_shapes=_list_pdist_buffers
    ),
    "linalg_cross": Rule("... -> ...", along("dim")),
    **{name: _build_solver_rule(signature) for name, signature in _SOLVER_SIGNATURES.items()},
}
