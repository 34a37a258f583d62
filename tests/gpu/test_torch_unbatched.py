"""One row, one image or one table past the limit."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import bigsafe
from tests.support.gpu_checks import (
    ABOVE_2_31,
    ABOVE_2_32,
    assert_rows_match,
    create_random_tensor,
    run_and_assert_repaired,
    run_within_memory_budget,
)

SIDE = 47_360  # The square is past 2^31.
STRIP, HALO = 4736, 32


@pytest.mark.parametrize("length", [2**31 - 1, 2**31 + 8])
def test_softmax(length):
    x = torch.full((length,), -torch.inf, dtype=torch.half, device="cuda")
    x[[0, 2**30, -2, -1]] = 3
    result = run_within_memory_budget(x.softmax, 0)
    assert result[[0, 2**30, -2, -1]].tolist() == [0.25] * 4
    assert result.count_nonzero() == 4


def test_scan():
    x = torch.ones(ABOVE_2_32, dtype=torch.uint8, device="cuda")
    result = run_and_assert_repaired(lambda: x.cumsum(0, dtype=torch.uint8))
    assert (result.view(-1, 256) == torch.arange(1, 257, device="cuda").to(torch.uint8)).all()


def test_sort():
    x = torch.randint(-128, 128, (2**31 + 8,), dtype=torch.int8, device="cuda")
    values, indices = run_within_memory_budget(x.sort)
    assert torch.equal(x[indices], values)
    # Indices increase among equal values, so none is duplicated.
    ties = (values[1:] == values[:-1]) & (indices[1:] > indices[:-1])
    assert ((values[1:] > values[:-1]) | ties).all()


def test_topk():
    x, positions = create_random_tensor(ABOVE_2_32), [ABOVE_2_32 - 1, 5, 2**31 + 1]
    x[positions] = x.new_tensor([30, 20, 10])
    values, indices = run_and_assert_repaired(x.topk, 3)
    assert (values.tolist(), indices.tolist()) == ([30, 20, 10], positions)


@pytest.mark.parametrize("aligned", [False, True])
def test_bilinear_from_a_huge_height(aligned):
    x = create_random_tensor(1, 1, 2**32, 1)
    result = functional.interpolate(x, (2, 1), mode="bilinear", align_corners=aligned)
    quarters = x.view(4, -1).float()
    expected = quarters[[0, 3], [0, -1]] if aligned else (quarters[::2, -1] + quarters[1::2, 0]) / 2
    assert torch.equal(result.flatten(), expected.half())


def run_forward_and_backward(function, x, run=lambda step, *arguments: step(*arguments)):
    x = x.detach().requires_grad_()
    y = run(function, x)
    return y.detach(), *run(torch.autograd.grad, y, x, y.detach())


KERNEL = torch.tensor([[[[1.0, -2, 0], [3, 1, -1], [0, 2, 1]]]]) / 4
IMAGE_OPS = {
    "pad": lambda x: functional.pad(x, (2, 3, 0, 0), "reflect")[..., 1:-4],
    "avg_pool": lambda x: functional.avg_pool2d(x, 3, 2, 1),
    "max_pool": lambda x: functional.max_pool2d(x, 2),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "conv": lambda x: functional.conv2d(x, KERNEL.to(x), stride=2, padding=1),
}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_image(name):
    def run(step, *arguments):
        with bigsafe.override(limit=2**31 - 2):  # The slice in "pad" has a gradient of its own.
            return step(*arguments) if name == "pad" else run_and_assert_repaired(step, *arguments)

    x, function = create_random_tensor(1, 1, SIDE, SIDE), IMAGE_OPS[name]
    results = run_forward_and_backward(function, x, run)
    for start in range(0, SIDE, STRIP):
        low = max(start - HALO, 0)
        strips = run_forward_and_backward(function, x[:, :, low : start + STRIP + HALO])
        for full, strip in zip(results, strips, strict=True):
            step = SIDE // full.shape[2]
            actual = full.narrow(2, start // step, STRIP // step)
            expected = strip.narrow(2, (start - low) // step, STRIP // step)
            torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)


def test_grid_sample():
    x = create_random_tensor(1, 1, SIDE, SIDE)
    corners = x.new_tensor([[[[-1, -1], [1, -1], [1, 1]]]])
    result = run_and_assert_repaired(lambda: functional.grid_sample(x, corners, align_corners=True))
    assert torch.equal(result.flatten(), x[0, 0, [0, 0, -1], [0, -1, -1]])


NORMS = {
    "layer": lambda x: functional.layer_norm(x, x.shape[1:]),
    "rms": lambda x: functional.rms_norm(x, x.shape[1:], eps=1e-5),
    "group": lambda x: functional.group_norm(x, 1),
    "batch": lambda x: functional.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    """Repeating the data changes no statistic."""
    base, grad_output = create_random_tensor(2, 1, 2, 1021)
    repeats = ABOVE_2_31 // base.numel()
    x = (base + 3).repeat(1, 1, repeats).requires_grad_()
    y = run_and_assert_repaired(NORMS[name], x)
    (dx,) = run_and_assert_repaired(torch.autograd.grad, y, x, grad_output.repeat(1, 1, repeats))
    reference_input = (base + 3).float().requires_grad_()
    expected = NORMS[name](reference_input)
    for actual, reference in (
        (y, expected),
        (dx, torch.autograd.grad(expected, reference_input, grad_output.float())[0]),
    ):
        errors = actual.detach().view(2, repeats, -1) - reference.detach().half().view(2, 1, -1)
        assert errors.abs_().max() < 1e-2


def test_cross_entropy():
    def compute_loss(x, target):
        x = x.detach().requires_grad_()
        terms = functional.cross_entropy(x, target, reduction="none")
        return terms.detach(), *torch.autograd.grad(terms.sum(), x)

    x = create_random_tensor(33_000, 131_072)
    target = torch.randint(131_072, (33_000,), device="cuda")
    with bigsafe.override(limit=2**31 - 2):
        assert_rows_match(compute_loss(x, target), compute_loss, x, target, tolerance=1e-2)


@pytest.mark.parametrize("deterministic", [False, True])
def test_table(deterministic):
    table = torch.zeros(ABOVE_2_32 // 64, 64, dtype=torch.half, device="cuda")
    rows = torch.tensor([len(table) - 1, 3, 2**25 + 1], device="cuda")
    values = create_random_tensor(3, 64).round()
    torch.use_deterministic_algorithms(deterministic)
    try:
        run_and_assert_repaired(table.index_copy_, 0, rows, values)
        run_and_assert_repaired(table.index_add_, 0, rows, values)
        run_and_assert_repaired(table.index_put_, (rows.repeat(2),), values.repeat(2, 1), True)
        run_and_assert_repaired(table.view(-1).scatter_add_, 0, rows * 64 + 63, values[:, 63])
    finally:
        torch.use_deterministic_algorithms(False)
    expected = values * torch.tensor([4] * 63 + [5]).to(values)
    assert torch.equal(table[rows], expected)
    assert table.count_nonzero() == expected.count_nonzero()
    assert torch.equal(run_and_assert_repaired(functional.embedding, rows, table), expected)
    assert torch.equal(
        run_and_assert_repaired(functional.embedding_bag, rows[:, None], table), expected
    )
    (gradient,) = run_and_assert_repaired(
        lambda t: torch.autograd.grad(functional.embedding(rows, t), t, values),
        table.requires_grad_(),
    )
    assert torch.equal(gradient[rows], values)
    assert gradient.count_nonzero() == values.count_nonzero()


def test_masks():
    mask = torch.zeros(2, ABOVE_2_32 // 2, dtype=torch.bool, device="cuda")
    positions = torch.tensor([[0, 7], [1, 0], [1, mask.shape[1] - 1]], device="cuda")
    mask[positions.unbind(1)] = True
    assert torch.equal(run_and_assert_repaired(mask.nonzero), positions)
    x = run_and_assert_repaired(
        torch.zeros_like(mask, dtype=torch.half).masked_scatter_, mask, positions[:, 0].half() + 1
    )
    assert x[positions.unbind(1)].tolist() == [1, 2, 2]


@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_optimizer_step(implementation, events):
    def run_step(weight):
        weight.grad = weight.sin()
        torch.optim.AdamW([weight], lr=0.1, eps=1e-3, **{implementation: True}).step()
        return weight

    x = create_random_tensor(ABOVE_2_31 // 1024, 1024, dtype=torch.bfloat16)
    assert_rows_match(run_step(x.clone()), lambda rows: run_step(rows.clone()), x, tolerance=2e-2)
    assert {event.action for event in events} == {
        "chunked" if implementation == "fused" else "rerouted"
    }


def test_ops_that_are_safe_by_construction(events):
    x = torch.zeros(ABOVE_2_32, dtype=torch.half, device="cuda")
    x[-2] = 64
    last = torch.tensor([ABOVE_2_32 - 2], device="cuda")
    with bigsafe.override(mode="strict"):
        assert (x.sum(), x.argmax(), x.max(0)[1], x.norm(), x.flip(0)[1]) == (
            64,
            last,
            last,
            64,
            64,
        )
        assert x.take(last) == x.put_(last, x[last]).amax() == torch.cat([x[:8], x])[-2] == 64
        for fill in (x.uniform_, x.exponential_, x.bernoulli_, partial(x.normal_, 1)):
            x.zero_()
            assert fill()[-(2**20) :].mean() > 0.4
        del x, fill
        pairs = torch.tril_indices(2**16 + 2**15, 2**16 + 2**15, dtype=torch.int32, device="cuda")
        assert pairs[:, -1].tolist() == [2**16 + 2**15 - 1] * 2
    assert events == []
