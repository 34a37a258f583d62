"""ONNX's own node tests."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import bigsafe
from tests.support.onnx_models import create_session


def run_case(case, mode, limit=None):
    try:
        with bigsafe.override(mode=mode, limit=limit):
            model = create_session(case.model)
            inputs = (
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
                for x in case.data_sets[0][0]
            )
            values = (np.asarray(x) if isinstance(x, np.generic) else x for x in inputs)
            return model.run(
                None, dict(zip((i.name for i in case.model.graph.input), values, strict=False))
            )
    except Exception as error:
        return error


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases(None)
    deterministic_cases = (
        c
        for c in all_cases
        if not any(keyword in c.name for keyword in ("bernoulli", "random", "training_dropout"))
    )
    return [(case, run_case(case, "off")) for case in deterministic_cases]


def test_same_outcomes_at_the_default_limit(cases, events):
    for case, expected in cases:
        actual = run_case(case, "repair")
        if isinstance(expected, Exception):
            assert (type(actual), str(actual)) == (type(expected), str(expected)), case.name
        else:
            np.testing.assert_equal(actual, expected, case.name)
    assert events == []
    assert sum(isinstance(expected, list) for _, expected in cases) > 1000


def test_correct_or_refused_at_a_low_limit(cases, events):
    counts = Counter()
    for case, expected in cases:
        if not isinstance(expected, list) or not all(isinstance(x, np.ndarray) for x in expected):
            continue
        events.clear()
        actual = run_case(case, "repair", max(max(x.size for x in expected) // 2, 4))
        if isinstance(actual, bigsafe.IndexOverflowError):
            counts["refused"] += 1
            continue
        assert isinstance(actual, list), (case.name, actual)
        counts["repaired"] += bool(events)
        for a, b in zip(actual, expected, strict=True):
            if b.dtype.kind == "f":
                tolerance = 1e-2 if b.itemsize == 2 else 1e-4
                np.testing.assert_allclose(
                    a, b, tolerance, tolerance, err_msg=case.name, strict=True
                )
            else:
                np.testing.assert_array_equal(a, b, case.name, strict=True)
    assert counts["repaired"] > 500, counts
