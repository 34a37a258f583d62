"""Compares the tensors of a guarded run with those of the unguarded run."""

import re
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# Relative to the largest finite magnitude in the expected tensor, or to 1 if that is larger.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# In an ill-conditioned case, the guarded error may be this many times the unguarded error.
_ERROR_RATIO = 8


class NanPolicy(IntEnum):
    """How far the results may differ when an input is not finite."""

    EXACT = auto()
    # Equivalent formulas, such as (x - mean) * w and x * w - mean * w, give NaN or an infinity.
    NAN_OR_INFINITY = auto()
    # Also, kernels differ in whether they skip a masked or zero-weight term, or multiply it by 0.
    FEWER_NANS = auto()
    # The same, where the sizes select the kernel, or the blocks that it skips or vectorizes.
    MORE_OR_FEWER_NANS = auto()
    # As FEWER_NANS, and a weight that is exactly 0 in theory can round to either sign.
    FEWER_NON_FINITE = auto()


_NAN_POLICIES = {
    "convolution|attention|_fused_adam": NanPolicy.MORE_OR_FEWER_NANS,
    "_aa": NanPolicy.FEWER_NON_FINITE,
    "grid_sampler": NanPolicy.FEWER_NANS,
    "(layer|rms|group|batch)_norm": NanPolicy.NAN_OR_INFINITY,
}


def get_nan_policy(op_name: str, alpha: complex) -> NanPolicy:
    if alpha == 0 and re.search("add(mm|mv|bmm)", op_name):
        return NanPolicy.MORE_OR_FEWER_NANS
    policies = (policy for pattern, policy in _NAN_POLICIES.items() if re.search(pattern, op_name))
    return next(policies, NanPolicy.EXACT)


class Observation(NamedTuple):
    name: str
    tensor: Tensor  # for its metadata
    values: Tensor
    is_exact: bool


def _get_metadata(tensor: Tensor) -> dict[str, object]:
    """The stride of an axis is compared only if the axis has two elements to separate."""
    is_strided = tensor.layout == torch.strided and tensor.numel()
    pairs = zip(tensor.shape, tensor.stride(), strict=True) if is_strided else ()
    return {
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "strides": [stride if length > 1 else None for length, stride in pairs],
        "is_conj": tensor.is_conj(),
        "is_neg": tensor.is_neg(),
    }


def _get_values(observation: Observation) -> Tensor:
    values = observation.values.detach().to_dense().resolve_conj().resolve_neg()
    return values.to(torch.complex64) if values.dtype == torch.complex32 else values


def _compute_max_magnitude(values: Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0, 0).max())


def _find_mismatches(
    actual: Tensor, expected: Tensor, tolerance: float, policy: NanPolicy
) -> Tensor:
    if expected.is_complex():  # C leaves the other part of a non-finite complex number open.
        actual, expected = (t.where(t.isfinite(), torch.nan) for t in (actual, expected))
    matches = torch.isclose(actual, expected, 0, tolerance, equal_nan=True)
    if policy >= NanPolicy.NAN_OR_INFINITY:
        matches |= (actual.isnan() & expected.isinf()) | (actual.isinf() & expected.isnan())
    if policy >= NanPolicy.FEWER_NANS:
        matches |= expected.isnan()
    if policy is NanPolicy.MORE_OR_FEWER_NANS:
        matches |= actual.isnan()
    if policy is NanPolicy.FEWER_NON_FINITE:
        matches |= expected.isinf()
    return ~matches


def assert_equivalent(
    actual: list[Observation],
    expected: list[Observation],
    compute_reference: Callable[[], list[Observation]],
    nan_policy: NanPolicy = NanPolicy.EXACT,
    compare_metadata: bool = True,
    tolerance_factor: float = 1,
) -> None:
    """`compute_reference` runs the call unguarded in double precision, to measure its rounding."""
    assert [o.name for o in actual] == [o.name for o in expected]
    compute_reference = cache(compute_reference)
    dtypes = {o.tensor.dtype.to_real() for o in expected}
    relative_tolerance = tolerance_factor * max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)
    for index, (guarded, unguarded) in enumerate(zip(actual, expected, strict=True)):
        if compare_metadata:
            metadata = _get_metadata(guarded.tensor), _get_metadata(unguarded.tensor)
            assert metadata[0] == metadata[1], f"{guarded.name}: {metadata[0]}, not {metadata[1]}"
        values, expected_values = _get_values(guarded), _get_values(unguarded)
        if torch.equal(values, expected_values):
            continue
        tolerance = 0.0
        if values.is_floating_point() or values.is_complex():
            dtype = torch.promote_types(values.dtype, torch.float64)
            values, expected_values = values.to(dtype), expected_values.to(dtype)
            if not guarded.is_exact:
                tolerance = relative_tolerance * max(_compute_max_magnitude(expected_values), 1)
            mismatches = _find_mismatches(values, expected_values, tolerance, nan_policy)
        else:
            mismatches = values != expected_values
        if tolerance and mismatches.any():
            reference = _get_values(compute_reference()[index])
            tolerance += _ERROR_RATIO * _compute_max_magnitude(expected_values - reference)
            mismatches = _find_mismatches(values, expected_values, tolerance, nan_policy)
            mismatches &= _find_mismatches(values, reference.to(dtype), tolerance, nan_policy)
        assert not mismatches.any(), (
            f"{guarded.name}: {int(mismatches.sum())} of {values.numel()} elements differ, from "
            f"index {mismatches.nonzero()[0].tolist()}: {values[mismatches][:4].tolist()}, "
            f"not {expected_values[mismatches][:4].tolist()} (tolerance {tolerance:.2g})"
        )
