"""Each class of call that the fuzzer excludes is wrong in a process that never imports bigsafe."""

import signal
import textwrap

import pytest
import torch

from fuzz.torch_calls import runtime_bugs

# Each script sets `actual` and `expected`. Out-of-bounds accesses stay inside a larger buffer.
WRONG_RESULTS = {
    "NON_CONTIGUOUS_OUT": """
        x, actual = torch.arange(6.0).view(2, 3), torch.zeros(3, 2).T
        torch.ops.aten._softmax.out(x, 1, False, out=actual)
        expected = x.softmax(1)
    """,
    "NON_CONTIGUOUS_INPUT": """
        x, mask = torch.arange(6.0).view(2, 3).square().T, torch.zeros(3, 2, dtype=torch.bool)
        actual, expected = torch._masked_softmax(x, mask, 1, 2), x.softmax(1)
    """,
    "HALF_HISTOGRAM": """
        x = torch.tensor([1.6640625], dtype=torch.bfloat16)  # Bin 5 starts at 5 / 3.
        actual, expected = x.histc(9, 0, 3).float(), x.float().histc(9, 0, 3)
    """,
    "BATCH_STRIDE": """
        x = torch.arange(1.0, 19).view(2, 1, 3, 3)
        actual = torch.zeros(18).as_strided(x.shape, (9, 1, 3, 1))
        torch.tril(x, out=actual)
        expected = x.tril()
    """,
    "BROADCAST_PIVOTS": """
        a, b = torch.tensor([[[2.0, 1], [1, 3]]]), torch.tensor([[1.0], [5]]).repeat(2, 1, 1)
        factors, pivots = torch.linalg.ldl_factor(a)
        buffer = torch.cat([pivots, torch.tensor([[2, 2]], dtype=torch.int32)])
        actual, expected = torch.linalg.ldl_solve(factors, buffer[:1], b), a.inverse() @ b
    """,
    "BYTE_IMAGE_OUT": """
        x = torch.arange(48, dtype=torch.uint8).view(1, 3, 4, 4)
        actual = torch.zeros(9999, dtype=torch.uint8)[:108].view(1, 3, 6, 6).mT
        torch.ops.aten.upsample_bilinear2d.out(x, [6, 6], False, out=actual)
        expected = torch.ops.aten.upsample_bilinear2d(x, [6, 6], False)
    """,
    "NARROW_IMAGE": """
        buffer = torch.arange(250, dtype=torch.uint8)
        x = buffer.as_strided((2, 3, 7, 1), (21, 7, 1, 7))
        actual = torch.ops.aten._upsample_bilinear2d_aa(x, [9, 2], False).float()
        expected = torch.ops.aten._upsample_bilinear2d_aa(x.float(), [9, 2], False)
        tolerance = 1
    """,
    "WINDOW_INDEX": """
        x = torch.full((1, 2, 2, 1, 2), -torch.inf).to(memory_format=torch.channels_last_3d)
        actual = torch.nn.functional.max_pool3d(x, 1, return_indices=True)[1].flatten()
        expected = torch.arange(4).repeat(2)
    """,
    "CONJUGATE_OUT": """
        a = torch.full((2, 12, 12), 1 + 2j)
        actual = torch.zeros_like(a).mT.conj()
        torch.bmm(a, a, out=actual)
        expected = a @ a
    """,
    "EMPTY_ADDMV": """
        result = torch.addmv(torch.ones(1), torch.ones(9, 0), torch.ones(0), beta=2)
        actual, expected = torch.tensor(len(result)), torch.tensor(9)
    """,
    "EMPTY_MARGIN_LOSS": """
        x, targets, actual = torch.ones(0, 1), torch.ones(0).long(), torch.tensor(7.0)
        torch.ops.aten.multi_margin_loss.out(x, targets, reduction=2, out=actual)
        expected = torch.tensor(0.0)
    """,
    "HALF_SGD": """
        actual, gradient, momentum = torch.ones(3, 64, dtype=torch.float16)
        options = dict(weight_decay=0, momentum=0.5, lr=0.5, dampening=0, nesterov=False)
        torch._fused_sgd_(
            [actual], [gradient], [momentum], maximize=False, is_first_step=False, **options
        )
        expected = torch.full_like(actual, 0.25)
    """,
}
FIXED_IN = {"HALF_SGD": "2.16"}
CRASHES = {
    "FRACTIONAL_RANGE": "torch.range(0, 3, 0.5, dtype=torch.int32)",
    "NON_FINITE_GRID": """
        x = torch.ones(1, 1, 3, 3, dtype=torch.float64, requires_grad=True)
        grid = torch.tensor([[[[torch.nan, 0]]]], dtype=torch.float64)
        torch.nn.functional.grid_sample(x, grid, "bilinear", "border", False).sum().backward()
    """,
}


def test_every_excluded_class_has_a_test():
    classes = {name for name in vars(runtime_bugs) if name.isupper() and name[0] != "_"}
    assert classes == {*WRONG_RESULTS, *CRASHES}


@pytest.mark.parametrize("name", WRONG_RESULTS)
def test_result_is_wrong_without_bigsafe(name, python):
    script = "import torch\ntolerance = 1e-3\n" + textwrap.dedent(WRONG_RESULTS[name])
    script += "print(torch.allclose(actual, expected, atol=tolerance))"
    is_fixed = name in FIXED_IN and torch.__version__ >= FIXED_IN[name]
    assert python(script).stdout == f"{is_fixed}\n"


@pytest.mark.parametrize("name", CRASHES)
def test_process_crashes_without_bigsafe(name, python):
    result = python("import torch\n" + textwrap.dedent(CRASHES[name]), check=False)
    assert -result.returncode in (signal.SIGFPE, signal.SIGSEGV)
