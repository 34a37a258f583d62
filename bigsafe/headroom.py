"""How close each op has come to a real limit. Only the pytest plugin enables tracking."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from typing import NamedTuple

from bigsafe.eventlog import find_user_site
from bigsafe.planning.calls import Call
from bigsafe.planning.limits import find_nearest_limit


class Headroom(NamedTuple):
    factor: float  # by which the quantity may still grow
    op: str
    quantity: str
    value: int
    limit: int
    site: str


is_tracking_enabled = False
records: deque[Headroom] = deque()  # each is closer than any before it for its op
_min_factor_by_op: dict[str, float] = {}


def record_headroom(describe: Callable[[], Iterable[Call]]) -> None:
    # An invalid call has no headroom, and must still be checked.
    with suppress(Exception):
        for call in describe():
            nearest = find_nearest_limit(call)
            min_factor = _min_factor_by_op.get(call.op, inf)
            if nearest and (factor := nearest.bound / nearest.value) < min_factor:
                _min_factor_by_op[call.op] = factor
                records.append(Headroom(factor, call.op, *nearest[1:], find_user_site()))
