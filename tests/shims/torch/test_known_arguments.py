"""An argument that bigsafe does not know is never dropped, and never breaks a small call."""

import pytest
import torch

from bigsafe_shims.torch import op_classification, overloads
from bigsafe_shims.torch.known_arguments import KNOWN_ARGUMENTS, find_unknown_arguments
from bigsafe_shims.torch.rules import RULES, attention
from bigsafe_shims.torch.rules.tensor_lists import runs_generic_kernel

# Overloads such as a later torch could add. They must exist before the guard is installed.
NEW_OVERLOADS = """
        import torch
        def compute_softmax(x, dim, half_to_float, *, temperature=1.0):
            powers = (x / temperature).exp()
            return powers / powers.sum(dim, keepdim=True)
        library = torch.library.Library("aten", "FRAGMENT")
        library.define(
            "_softmax.new(Tensor self, int dim, bool half_to_float, *, float temperature=1.)"
            " -> Tensor"
        )
        library.impl("_softmax.new", compute_softmax, "CPU")
        library.define("roll.new(Tensor self, int[][] shifts) -> Tensor")
        library.impl("roll.new", lambda x, shifts: x + len(shifts), "CPU")
        library.define("_foreach_new(Tensor self) -> Tensor")
        library.impl("_foreach_new", torch.neg, "CPU")
        import bigsafe
        aten = torch.ops.aten
"""


def test_every_rule_has_an_allow_list():
    expected = {
        family for family, rule in RULES.items() if rule.is_exempt is not runs_generic_kernel
    }
    assert KNOWN_ARGUMENTS.keys() == expected


def test_every_argument_of_the_installed_torch_is_known():
    splittable_names = (
        name
        for name, category in op_classification.classify_overloads().items()
        if category is op_classification.OpCategory.SPLITTABLE
    )
    unknown = {
        (overload.family, name)
        for overload in map(overloads.get_overload, splittable_names)
        for name in set(overload.parameters)
        - KNOWN_ARGUMENTS.get(overload.family, {*overload.parameters})
    }
    assert unknown == {(attention.FLASH, f"{name}_descale") for name in "qkv"}


def test_new_argument_is_repaired_only_at_its_default_or_by_forwarding(python):
    script = """
        def run_softmax(x, **options):
            try:
                with bigsafe.override(limit=16):
                    result = aten._softmax.new(x, 1, False, **options)
            except bigsafe.IndexOverflowError:
                return "refused"
            torch.testing.assert_close(result, compute_softmax(x, 1, False, **options))
            return bigsafe.events()[-1].action
        long_rows = torch.rand(2, 40)
        large_stride = torch.empty_strided((2, 4), (1000, 1)).copy_(long_rows[:, :4])
        print(
            run_softmax(long_rows),
            run_softmax(long_rows, temperature=2.0),
            run_softmax(large_stride, temperature=2.0),
        )
    """
    assert python(NEW_OVERLOADS + script).stdout == "chunked refused chunked\n"


def test_small_call_with_new_arguments_is_unchanged(python):
    script = """
        x = torch.ones(1, 2)
        print(aten._softmax.new(x, 1, False, temperature=2.0).tolist())
        print(aten.roll.new(x, [[1], [2, 3]]).tolist(), aten._foreach_new(x).tolist())
        print(bigsafe.events())
    """
    result = python(NEW_OVERLOADS + script)
    assert result.stdout == "[[0.5, 0.5]]\n[[3.0, 3.0]] [[-1.0, -1.0]]\n[]\n"
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("padding_mode", "expected"), [(2, []), (3, ["padding_mode"])])
def test_new_enumerated_value_is_unknown(padding_mode, expected):
    overload = overloads.get_overload("grid_sampler_2d")
    arguments = overload.bind((torch.ones(1), torch.ones(1), 0, padding_mode, True), {})
    assert find_unknown_arguments(overload, arguments) == expected
