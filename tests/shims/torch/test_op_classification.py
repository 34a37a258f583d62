"""Every aten op has a category."""

import inspect
from functools import partial
from pathlib import Path

import torch
import torchgen
import yaml

from bigsafe_shims.torch import op_classification, op_tables, overloads
from bigsafe_shims.torch.fast_path.cache_keys import build_cache_key_function
from bigsafe_shims.torch.rules import RULES


def test_no_op_of_the_installed_torch_is_unknown():
    assert [
        name
        for name, category in op_classification.classify_overloads().items()
        if category is op_classification.OpCategory.UNKNOWN
    ] == []


def test_no_op_with_a_cuda_kernel_is_unknown():
    """A CPU build registers none of them, but ships their declarations."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    names = [
        op["func"].partition("(")[0]
        for op in yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)
        if "CUDA" in ", ".join(op.get("dispatch", ())).split(", ")
    ]
    assert len(names) > 700
    assert [
        name
        for name in names
        if op_classification.classify_overload(name) is op_classification.OpCategory.UNKNOWN
    ] == []


def test_no_op_is_in_two_categories():
    tables = [
        "NO_INDEXING",
        "TENSOR_ITERATOR",
        "INT64_INDEXING",
        "DELEGATING",
        "NO_REPAIR",
        "UNBOUNDED_OUTPUT",
    ]
    names = [*RULES, *(name for table in tables for name in getattr(op_tables, table))]
    assert sorted(names) == sorted(set(names))


def test_unknown_op_is_refused_above_the_limit(python):
    script = """
        import torch
        library = torch.library.Library("aten", "FRAGMENT")
        library.define("new_op(Tensor self) -> Tensor")
        library.impl("new_op", torch.neg, "CPU")
        import bigsafe
        print(torch.ops.aten.new_op(torch.ones(2)).tolist(), bigsafe.status())
        torch.ops.aten.new_op(torch.ones(1).expand(2**31))
    """
    result = python(script, check=False)
    assert result.stdout.startswith("[-1.0, -1.0]")
    assert "1 new to bigsafe" in result.stdout
    assert "IndexOverflowError: aten.new_op" in result.stderr


def test_every_checked_overload_has_a_cache_key_function():
    for name, category in op_classification.classify_overloads().items():
        if category in op_classification.CHECKED_CATEGORIES:
            overload = overloads.get_overload(name)
            keyword_only = {a.name for a in overload.op._schema.arguments if a.kwarg_only}
            parameters = inspect.signature(build_cache_key_function(overload)).parameters
            assert keyword_only <= parameters.keys() - {
                "backend",
                "limit",
                "type",
                "tuple",
                "map",
                "get_metadata",
            }


def test_cache_key_distinguishes_calls():
    build_key = partial(build_cache_key_function(overloads.get_overload("index_put")), "CPU", 9)
    x, index = torch.ones(2, 3), torch.tensor([0])
    calls = [
        *((table, [index], x[0]) for table in (x, x[:1], x.T.contiguous().T, x.half())),
        *((x, indices, x[0]) for indices in ([index.expand(2)], [None, index], [index, None])),
        (x, [index], x[0], True),
        (x, [index], None),
    ]
    assert len({build_key(*call) for call in calls} - {None}) == len(calls)
    assert build_key(x.clone(), [index + 1], x[1]) == build_key(*calls[0])
    assert build_key(x, [index], 1.0) is None
    build_arange_key = partial(
        build_cache_key_function(overloads.get_overload("arange.start_out")), "CPU", 9, out=x
    )
    assert build_arange_key(0, 4) != build_arange_key(0, 4.0)
