"""The guards against torch's own samples of all its ops."""

import json
import subprocess
import sys
from collections import Counter, defaultdict

import pytest
import torch

import bigsafe
from tests.support import opinfo_samples
from tests.support.opinfo_samples import (
    DEVICE,
    FAMILIES,
    OPS,
    compute_digests,
    get_family,
    list_samples,
    run_sample,
)
from tests.support.torch_samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
parametrize_ops = pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
# A random op in chunks keeps its distribution, but not its bits.
RANDOM = {
    f"aten.{name}"
    for name in ("multinomial", "native_dropout", "_fused_dropout", "bernoulli", "exponential")
}
outcomes = defaultdict(Counter)


@pytest.fixture(scope="module")
def unguarded_digests():
    if DEVICE != "cpu":
        pytest.skip("on a GPU, atomics add in any order")
    return json.loads(subprocess.check_output([sys.executable, "-m", opinfo_samples.__name__]))


@parametrize_ops
def test_samples_are_bit_identical_at_the_real_limit(op, unguarded_digests, events):
    assert compute_digests(op) == unguarded_digests[op.full_name]
    assert events == []


@parametrize_ops
def test_samples_match_or_are_refused_at_a_low_limit(op, events):
    for sample in list_samples(op):
        try:
            with bigsafe.override(mode="off"):
                expected = run_sample(op, sample)
        except (RuntimeError, TypeError):
            continue  # torch itself cannot run or differentiate this sample.
        limit = max(max((t.numel() for t in expected), default=0) * 2 // 3, 2)
        # One matrix has no batch to split.
        batch = sample.input.shape[:-2].numel() if isinstance(sample.input, torch.Tensor) else 0
        counts = outcomes[
            get_family(op) if get_family(op) != "linear algebra" or batch > 1 else None
        ]
        events.clear()
        try:
            with bigsafe.override(limit=limit):
                actual = run_sample(op, sample)
        except bigsafe.IndexOverflowError:
            counts["refused"] += 1
            continue
        counts["repaired"] += bool(events)
        if not RANDOM & {event.op for event in events}:
            assert_same(actual, expected, rtol=1e-3, atol=1e-3)


def test_most_samples_of_the_repaired_families_were_repaired():
    if not outcomes.keys() >= FAMILIES.keys():
        pytest.skip("needs the tests above")
    print(*(f"{name}: {dict(counts)}" for name, counts in outcomes.items()), sep="\n")
    total = sum((outcomes[name] for name in FAMILIES), Counter())
    assert total["repaired"] >= 0.9 * total.total()
