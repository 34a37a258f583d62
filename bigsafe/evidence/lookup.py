"""Finds the records that apply to a call."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

from bigsafe.evidence.records import FAILURE_VERDICTS, Record, read_records, read_shipped_records
from bigsafe.planning.calls import Call, Operand, parse_release
from bigsafe.planning.limits import find_violations
from bigsafe.settings import INT32_MAX

# Libraries choose between thread, warp, block and multi-block kernels near these row lengths.
_ROW_CLASSES = (1, 32, 1024, 2**16, 2**24, INT32_MAX)


class EvidenceMatch(NamedTuple):
    is_verified: bool
    known_bug: Record | None  # a failure of this op with no recorded fix up to this version


def _read_user_records() -> list[Record]:
    names = os.environ.get("BIGSAFE_EVIDENCE", "").split(os.pathsep)
    try:
        return [
            e
            for name in names
            if name.strip()
            for e in read_records(Path(name.strip()).expanduser())
        ]
    except (OSError, ValueError) as error:
        raise ValueError(f"bigsafe: bad BIGSAFE_EVIDENCE: {error}") from None


_user_records = _read_user_records()


@cache
def _load_records() -> dict[tuple[str, str, str], list[Record]]:
    records = defaultdict(list)
    for record in (*_user_records, *read_shipped_records()):
        if not record.guarded:
            records[_get_subject(record.call)].append(record)
    return dict(records)


@lru_cache(maxsize=1024)
def look_up_evidence(call: Call) -> EvidenceMatch:
    """Return whether `call` is verified correct, and any applicable bug in `call.op`.

    A record applies to its library version and later ones. A newer pass supersedes a failure.
    """
    applicable = [
        record._replace(call=record.call._replace(limits=call.limits))
        for record in _load_records().get(_get_subject(call), ())
        if _get_release(record.call) <= _get_release(call)
    ]
    passes = [
        record.call
        for record in applicable
        if (record.verdict, record.call.op) == ("right", call.op)
    ]
    failures = [
        record
        for record in applicable
        if record.verdict in FAILURE_VERDICTS
        # A bug that needs, say, a huge stride does not apply to a call that has none.
        and _compute_size_buckets(record.call).keys() <= _compute_size_buckets(call).keys()
        and not any(
            _get_release(r) > _get_release(record.call) and _covers_call(r, record.call)
            for r in passes
        )
    ]
    contradicting = [record for record in failures if _covers_call(call, record.call)]
    is_verified = not contradicting and any(_covers_call(passing, call) for passing in passes)
    return EvidenceMatch(is_verified, next(iter(contradicting + failures), None))


def _get_subject(call: Call) -> tuple[str, str, str]:
    """cuBLAS's GEMM record points lead to the same kernels, so they share their applicable bugs."""
    return (
        re.sub(r"^cublas\..*(gem[mv]).*", r"\1", call.op),
        call.target.library,
        call.target.device,
    )


def _get_release(call: Call) -> tuple[int, ...]:
    return parse_release(call.target.version)


def _compute_size_buckets(call: Call) -> dict[str, int]:
    """Return the bit length of each quantity that is past its limit."""
    buckets: dict[str, int] = {}
    for violation in find_violations(call, INT32_MAX):
        buckets[violation.quantity] = max(
            buckets.get(violation.quantity, 0), violation.value.bit_length()
        )
    return buckets


def _covers_call(larger: Call, smaller: Call) -> bool:
    buckets = _compute_size_buckets(larger)
    return _classify_call(larger) == _classify_call(smaller) and all(
        bit_length <= buckets.get(quantity, 0)
        for quantity, bit_length in _compute_size_buckets(smaller).items()
    )


def _classify_call(call: Call) -> tuple[object, ...]:
    """Return what selects the kernel: the variant, and the large operands with their layouts."""
    large = {violation.operand for violation in find_violations(call, INT32_MAX)}
    return call.variant, *(
        (side, index, _classify_operand(operand))
        for side, operands in enumerate((call.inputs, call.outputs))
        for index, operand in enumerate(operands)
        if operand in large
    )


def _classify_operand(operand: Operand) -> tuple[object, ...]:
    strides = [stride for _, stride in operand.nontrivial_axes]
    layout = operand.span == operand.element_count, strides == sorted(strides, reverse=True)
    unsplit = [n for n, label in zip(operand.shape, operand.axes, strict=True) if not label]
    axis = bool(unsplit), operand.axes[-1] is None
    row = prod(unsplit) if unsplit and any(operand.axes) else operand.shape[-1]
    return operand.itemsize, layout, axis, bisect_left(_ROW_CLASSES, row)
