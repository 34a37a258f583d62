"""The torch fuzzer notices each kind of wrong result."""

import pytest
import torch

from fuzz.torch_calls.comparison import Observation, assert_equivalent


def observe(tensor):
    return [Observation("output", tensor, tensor, is_exact=False)]


DEFECTS = {
    "one element": lambda x: x.index_put((torch.tensor(1), torch.tensor(2)), x[1, 2] + 1e-3),
    "NaN": lambda x: x.index_put((torch.tensor(1), torch.tensor(2)), x[1, 2] * torch.nan),
    "strides": lambda x: x.T.contiguous().T,
    "dtype": lambda x: x.cdouble(),
    "conjugate bit": lambda x: x.conj_physical().conj(),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_comparison_rejects(name):
    x = torch.randn(3, 4, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    assert_equivalent(observe(x + 1e-7), observe(x), lambda: observe(x.cdouble()))
    with pytest.raises(AssertionError, match="output"):
        assert_equivalent(observe(DEFECTS[name](x)), observe(x), lambda: observe(x.cdouble()))
