"""Run with ``pytest examples/test_suite``. The summary shows each op's headroom to a limit."""

import pytest
import torch


def compute_attention(x):
    return (x @ x.mT).softmax(-1) @ x


def test_a_small_request():
    assert compute_attention(torch.ones(8, 512, 16)).allclose(torch.tensor(1.0))


@pytest.mark.bigsafe(limit=4096)
def test_an_oversized_request_gets_the_same_result(bigsafe):
    assert compute_attention(torch.ones(4, 64, 4)).allclose(torch.tensor(1.0))
    assert {event.action for event in bigsafe.events} == {"chunked"}


def test_an_oversized_request_is_refused_in_strict_mode(bigsafe):
    with bigsafe.refusal():
        compute_attention(torch.ones(1, 50_000, 4))
