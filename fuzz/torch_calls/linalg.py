"""Matrix products, distances and batched linear algebra."""

from typing import Any

import torch
from torch import Tensor

from fuzz.torch_calls.op_call import OpCall, aten
from fuzz.torch_calls.sampler import (
    COMPLEX,
    FLOATS,
    FULL_FLOATS,
    NUMBERS,
    Sampler,
    make_contiguous_spec,
)

_SOLVER_DTYPES = (*FULL_FLOATS, *COMPLEX)
_PRODUCT_AXES = {
    "mm": ("mk", "kn"),
    "bmm": ("bmk", "bkn"),
    "addmm": ("mn", "mk", "kn"),
    "_addmm_activation": ("mn", "mk", "kn"),
    "baddbmm": ("bmn", "bmk", "bkn"),
    "addmv": ("m", "mk", "k"),
    "dot": ("k", "k"),
    "vdot": ("k", "k"),
}
# For each factorization: its input (general, square or positive definite), and its bool options.
_FACTORIZATIONS = {
    name: signature
    for name, signature in {
        "_linalg_det": ("square", ()),
        "_linalg_slogdet": ("square", ()),
        "_linalg_eigh": ("definite", ("compute_v",)),
        "_linalg_eigvals": ("square", ()),
        "linalg_eigvals": ("square", ()),
        "linalg_eig": ("square", ()),
        "_linalg_svd": ("general", ("full_matrices", "compute_uv")),
        "linalg_qr": ("general", ()),
        "geqrf": ("general", ()),
        "linalg_inv_ex": ("square", ("check_errors",)),
        "linalg_matrix_exp": ("general square", ()),
        "linalg_matrix_sqrth": ("definite", ()),
        "linalg_polar": ("tall", ()),
        "cholesky": ("definite", ("upper",)),
        "cholesky_inverse": ("square", ("upper",)),
        "linalg_cholesky_ex": ("definite", ("upper", "check_errors")),
        "linalg_lu": ("general", ()),
        "linalg_lu_factor_ex": ("general", ("check_errors",)),
        "linalg_ldl_factor_ex": ("definite", ("hermitian", "check_errors")),
    }.items()
    if hasattr(aten, name)
}


def generate_product(sampler: Sampler) -> OpCall:
    name, dtype = sampler.choice(list(_PRODUCT_AXES)), sampler.choice(NUMBERS)
    lengths = {axis: sampler.draw_length(5 if axis == "b" else 12) for axis in "bmkn"}
    lengths["k"] *= sampler.choice([1, 1, 4])
    shapes = [[lengths[axis] for axis in axes] for axes in _PRODUCT_AXES[name]]
    options: dict[str, Any] = {}
    if "add" in name:
        shapes[0] = sampler.choice([shapes[0], sampler.draw_broadcast_shape(shapes[0])])
        options = {"beta": sampler.draw_scalar(dtype), "alpha": sampler.draw_scalar(dtype)}
    if "activation" in name:
        options["use_gelu"] = dtype.is_floating_point and sampler.draw_bool()
    args = [sampler.draw_tensor(shape, dtype) for shape in shapes]
    return OpCall(
        getattr(aten, name).default, args, options, is_differentiable="activation" not in name
    )


def generate_quantized_product(sampler: Sampler) -> OpCall:
    rows, depth, columns = sampler.draw_length(20), sampler.choice([16, 32]), sampler.randint(1, 4)
    if sampler.draw_bool():
        shapes = [rows, depth], [depth, columns]
        return OpCall(aten._int_mm.default, [sampler.draw_tensor(s, torch.int8) for s in shapes])
    dtype = sampler.choice([torch.float32, torch.float16, torch.bfloat16])
    args = [
        make_contiguous_spec(sampler.draw_values([rows, depth], dtype)),
        make_contiguous_spec(sampler.draw_values([columns, depth], torch.int8)),
        make_contiguous_spec(sampler.draw_values([columns], dtype)),
    ]
    return OpCall(aten._weight_int8pack_mm.default, args, is_differentiable=False)


def generate_distance(sampler: Sampler) -> OpCall:
    dtype, p = sampler.choice(FULL_FLOATS), sampler.choice([0, 0.5, 1, 1.5, 2, 2, 3, torch.inf])
    width = sampler.draw_length(5)
    if sampler.draw_bool():
        points = sampler.draw_tensor([sampler.draw_length(12), width], dtype)
        return OpCall(aten.pdist.default, [points, p])
    batch = sampler.draw_shape(sampler.randint(0, 2), 6)
    shapes = ([*sampler.draw_broadcast_shape(batch), sampler.draw_length(9), width] for _ in "xy")
    args = [sampler.draw_tensor(shape, dtype) for shape in shapes]
    return OpCall(aten._cdist_forward.default, [*args, p, sampler.choice([None, 1, 2])])


def generate_cross(sampler: Sampler) -> OpCall:
    shape = sampler.draw_shape(sampler.randint(1, 4), 100)
    dtype, axis = sampler.choice([*NUMBERS, *FLOATS]), sampler.draw_axis(shape)
    shapes = [[1 if sampler.draw_bool(0.15) else n for n in shape] for _ in range(2)]
    shapes[0][axis] = shapes[1][axis] = 3
    args = [sampler.draw_tensor(shape, dtype) for shape in shapes]
    return OpCall(aten.linalg_cross.default, args, {"dim": axis})


def _draw_batch(sampler: Sampler) -> list[int]:
    return sampler.draw_shape(sampler.choice([0, 1, 1, 1, 1, 2, 2, 2]), 14)


def _draw_matrices(sampler: Sampler, kind: str, batch: list[int], dtype: torch.dtype) -> Tensor:
    """Return well-conditioned matrices."""
    rows = sampler.draw_length(4)
    columns = {"general": sampler.draw_length(4), "tall": min(rows, sampler.draw_length(4))}
    values = sampler.draw_values([*batch, rows, columns.get(kind, rows)], dtype)
    if kind == "general square":
        return values
    if kind == "definite":
        return values @ values.mH / 4 + torch.diag(torch.arange(1.0, 2 * rows + 1, 2))
    return values / 2 + torch.eye(*values.shape[-2:]) * (3 + 2 * torch.arange(values.shape[-1]))


def generate_factorization(sampler: Sampler) -> OpCall:
    name, dtype = sampler.choice(list(_FACTORIZATIONS)), sampler.choice(_SOLVER_DTYPES)
    kind, flags = _FACTORIZATIONS[name]
    matrices = _draw_matrices(sampler, kind, _draw_batch(sampler), dtype)
    if name in ("_linalg_det", "_linalg_slogdet", "linalg_lu", "linalg_lu_factor_ex"):
        matrices = matrices.roll(sampler.randrange(3), -2)  # This makes the pivots nontrivial.
    options: dict[str, Any] = {flag: sampler.draw_bool() for flag in flags}
    if name == "linalg_qr":
        options["mode"] = sampler.choice(["reduced", "complete", "r"])
    elif name == "_linalg_eigh":
        options["UPLO"] = sampler.choice("LU")
    if not any(word in name for word in ("eig", "svd", "polar", "sqrth", "exp")):
        matrices = sampler.add_non_finite(matrices)  # The iterative solvers reject these values.
    # A gradient with respect to the phase of a complex eigenvector or singular vector is undefined.
    has_phase = dtype.is_complex and ("eig" in name or "svd" in name)
    args = [sampler.draw_layout(matrices)]
    has_derivative = not has_phase and name not in (
        "geqrf",
        "_linalg_eigvals",
        "linalg_ldl_factor_ex",
    )
    return OpCall(getattr(aten, name).default, args, options, is_differentiable=has_derivative)


def generate_solve(sampler: Sampler) -> OpCall:
    kind = sampler.choice(
        ["solve", "solve", "lu", "ldl", "cholesky", "triangular", "triangular_legacy"]
    )
    dtype, batch = sampler.choice(_SOLVER_DTYPES), _draw_batch(sampler)
    batches = [sampler.choice([batch, batch, sampler.draw_broadcast_shape(batch)]) for _ in "AB"]
    a = _draw_matrices(sampler, "definite" if kind == "ldl" else "square", batches[0], dtype)
    left = kind not in ("solve", "lu", "triangular") or sampler.draw_bool()
    sides = [a.shape[-1], sampler.draw_length(4)][:: 1 if left else -1]
    is_vector = kind == "solve" and left and sampler.draw_bool(0.3)
    vector_shape = sampler.choice([a.shape[:-1], a.shape[-1:]])
    b = sampler.draw_tensor(vector_shape if is_vector else [*batches[1], *sides], dtype)
    flags = [sampler.draw_bool() for _ in range(3)]
    if kind == "solve":
        args = [sampler.draw_layout(a.roll(1, -2)), b]
        return OpCall(aten._linalg_solve_ex.default, args, {"left": left, "check_errors": flags[0]})
    if kind == "lu":
        factors = map(sampler.draw_layout, torch.linalg.lu_factor(a.roll(1, -2)))
        options = {"left": left, "adjoint": flags[0]}
        return OpCall(aten.linalg_lu_solve.default, [*factors, b], options)
    if kind == "ldl":
        factors = map(sampler.draw_layout, torch.linalg.ldl_factor(a, hermitian=flags[0]))
        options = {"hermitian": flags[0]}
        return OpCall(
            aten.linalg_ldl_solve.default, [*factors, b], options, is_differentiable=False
        )
    if kind == "cholesky":
        return OpCall(aten.cholesky_solve.default, [b, sampler.draw_layout(a), flags[0]])
    if kind == "triangular":
        options = {"upper": flags[0], "left": left, "unitriangular": flags[1]}
        return OpCall(aten.linalg_solve_triangular.default, [sampler.draw_layout(a), b], options)
    return OpCall(aten.triangular_solve.default, [b, sampler.draw_layout(a), *flags])


def generate_factor_op(sampler: Sampler) -> OpCall:
    """Generate a call that takes the outputs of `lu_factor` or `geqrf`."""
    dtype, batch = sampler.choice(_SOLVER_DTYPES), _draw_batch(sampler)
    kind, flags = sampler.randrange(3), [sampler.draw_bool(0.6) for _ in range(2)]
    a = _draw_matrices(sampler, "tall" if kind else "general", batch, dtype)
    factors = torch.geqrf(a) if kind else torch.linalg.lu_factor_ex(a.roll(1, -2))[:2]
    args = [sampler.draw_layout(factor) for factor in factors]
    if kind == 0:
        return OpCall(aten.lu_unpack.default, [*args, *flags])
    if kind == 1:
        return OpCall(aten.linalg_householder_product.default, args)
    sides = [a.shape[-2], sampler.draw_length(4)][:: 1 if flags[0] else -1]
    return OpCall(aten.ormqr.default, [*args, sampler.draw_tensor([*batch, *sides], dtype), *flags])


GENERATOR_WEIGHTS = {
    generate_product: 7,
    generate_quantized_product: 1,
    generate_distance: 2,
    generate_cross: 1,
    generate_factorization: 8,
    generate_solve: 5,
    generate_factor_op: 2,
}
