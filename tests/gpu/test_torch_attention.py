import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import bigsafe
from tests.support.gpu_checks import (
    assert_refused_before_any_launch,
    assert_rows_match,
    create_random_tensor,
    run_and_assert_repaired,
)
from tests.support.torch_samples import assert_same, make_tensors, with_gradients

EFFICIENT, FLASH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION


def attend(q, k, v, mask=None, backend=EFFICIENT, **options):
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, k, v, mask, **options)


def test_huge_mask():
    q, k, v = create_random_tensor(3, 1, 1, 66048, 32, dtype=torch.bfloat16)
    mask = create_random_tensor(66048, 66048, dtype=torch.bfloat16).mul_(4)
    assert_refused_before_any_launch(lambda: attend(q, k, v, mask))

    def attend_rows(q, mask):
        return attend(q[None, None], k, v, mask)[0, 0]

    assert_rows_match(attend(q, k, v, mask)[0, 0], attend_rows, q[0, 0], mask, tolerance=1e-2)
    causal = run_and_assert_repaired(lambda: attend(q, k, v, mask, is_causal=True))
    assert_rows_match(
        causal[0, 0],
        attend_rows,
        q[0, 0],
        mask.tril_().add_(torch.full_like(mask, -torch.inf).triu_(1)),
        tolerance=3e-2,
    )


def test_65536_heads():
    q, k, v = create_random_tensor(3, 1, 65536, 16, 32, dtype=torch.float32)
    expected = (q @ k.mT / 32**0.5).softmax(-1) @ v
    torch.testing.assert_close(attend(q, k, v), expected, rtol=1e-4, atol=1e-4)


def test_mask_that_is_only_broadcast_is_not_flagged(events):
    q, k, v = create_random_tensor(3, 1, 64, 8192, 32)
    with bigsafe.override(mode="strict"):
        assert attend(q, k, v, create_random_tensor(8192, 8192)).isfinite().all()
    assert events == []


@pytest.mark.parametrize("backend", [FLASH, CUDNN])
def test_many_causal_heads(backend):
    def run_attention(q, k, v):
        return attend(q, k, v, backend=backend, is_causal=True, enable_gqa=True)

    q, k, v = create_random_tensor(1056, 32, 512, 128), *create_random_tensor(2, 1056, 8, 512, 128)
    assert_rows_match(run_and_assert_repaired(run_attention, q, k, v), run_attention, q, k, v)


def test_keys_of_one_head_past_the_limit():
    q, (k, v) = create_random_tensor(1, 1, 4, 128), create_random_tensor(2, 1, 1, 2**24 + 64, 128)
    k[0, 0, -4:] = 4 * q[0, 0]  # Each query attends almost only to one of the last keys.
    result = run_and_assert_repaired(lambda: attend(q, k, v, backend=FLASH))
    torch.testing.assert_close(result, v[:, :, -4:], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("limit", [4000, 600])
@pytest.mark.parametrize(
    ("backend", "heads", "keys", "mask", "causal"),
    [
        (EFFICIENT, 4, 45, None, True),
        (EFFICIENT, 4, 45, (1, 1, 70, 45), False),
        (EFFICIENT, 4, 45, (2, 4, 70, 45), False),
        (FLASH, 2, 70, None, True),
        (FLASH, 4, 45, None, False),
        (CUDNN, 2, 70, None, True),
        (CUDNN, 4, 64, (1, 1, 70, 64), False),
    ],
)
def test_gradients_under_a_lowered_limit(backend, heads, keys, mask, causal, limit, events):
    def run_attention(q, k, v, *bias):
        options = {"backend": backend, "is_causal": causal, "enable_gqa": heads < 4}
        return attend(q, k, v, *bias, **options)

    dtype, tolerance = (torch.float32, 1e-4) if backend == EFFICIENT else (torch.float16, 1e-2)
    shapes = [(2, 4, 70, 16), *[(2, heads, keys, 16)] * 2] + [mask] * bool(mask)
    tensors = make_tensors(shapes, "contiguous", dtype, "cuda")
    constants = [tensors.pop()] if mask and backend == CUDNN else []
    run = with_gradients(lambda *inputs: run_attention(*inputs, *constants))
    with bigsafe.override(limit=limit):
        actual = run(*tensors)
    assert sum("attention" in event.op for event in events) == 2
    assert_same(actual, run(*tensors), rtol=tolerance, atol=tolerance)
