"""Decides between passing, repairing and refusing, for every runtime."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from bigsafe import evidence
from bigsafe.errors import IndexOverflowError
from bigsafe.eventlog import Action, Event, find_user_site, logger, record_event
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand
from bigsafe.planning.limits import LimitViolation, find_violations
from bigsafe.settings import INT32_MAX, Settings

_ALLOW_HINT = "BIGSAFE_ALLOW={} runs it unchanged, at the risk of a wrong result."
_REPAIR_HINT, _NO_REPAIR = "BIGSAFE_MODE=repair would repair it.", "bigsafe has no repair for it."
_LOWERED_LIMIT = "The limit is lowered to {}."


class Repair(NamedTuple):
    action: Action
    run: Callable[[], Any]


class Hazard(NamedTuple):
    call: Call
    violation: LimitViolation
    evidence_match: evidence.EvidenceMatch


class OverflowReport[Kernel](NamedTuple):
    """A 32-bit index in a hand-written kernel that can reach `value`, and its repair."""

    quantity: str
    value: int
    limit: int
    fix_hint: str
    widened_kernel: Kernel | None
    failure_reason: str | None


def is_exempt(op: str, settings: Settings) -> bool:
    return settings.mode == "off" or settings.allows([op])


def find_hazards(calls: Iterable[Call], settings: Settings) -> list[Hazard]:
    """Return the calls that are past a limit, not allowed, and not verified by evidence."""
    hazards = []
    for call in calls:
        violations = find_violations(call, settings.limit)
        if not violations or settings.allows((call.op, *call.aliases)):
            continue
        match = evidence.look_up_evidence(call)
        if settings.limit < INT32_MAX:
            match = match._replace(is_verified=False)
        if match.known_bug or not match.is_verified:
            hazards.append(
                Hazard(call, max(violations, key=lambda e: e.value / (e.bound or 1)), match)
            )
    return hazards


def check_calls(
    calls: Sequence[Call],
    settings: Settings,
    find_repair: Callable[[], Repair | None],
    get_size_hint: Callable[[], str | None] = lambda: None,
) -> Repair | None:
    """Return the repair to run in place of `calls`, or None to run them unchanged, or raise."""
    hazards = find_hazards(calls, settings)
    if not hazards:
        return None
    repair = _search_safely(find_repair)
    if repair is None:
        hazards = [hazard for hazard in hazards if not hazard.evidence_match.is_verified]
        if not hazards:
            return None
    worst = max(hazards, key=lambda h: (h.evidence_match.known_bug is not None, h.violation.value))
    event = _record_hazard(worst, _select_action(settings, repair.action if repair else None))
    if event.action != "raised":
        return None if event.action == "reported" else repair
    size_hint = _search_safely(get_size_hint)
    size_hint = size_hint or planner.format_size_hint(worst.call, settings.limit)
    raise IndexOverflowError(
        _format_refusal(worst, event, settings, size_hint, repair is not None), event
    )


def decide_launch[Kernel](
    op: str, operands: Sequence[Operand], report: OverflowReport[Kernel], settings: Settings
) -> Kernel | None:
    """Return the kernel to launch in place of `op`, or None to launch it unchanged, or raise."""
    quantity, value, limit, fix_hint, kernel, failure_reason = report
    action = _select_action(settings, None if kernel is None else "rerouted")
    event = _record_event(op, action, operands, quantity, value, limit)
    if action != "raised":
        return None if action == "reported" else kernel
    summary = [
        f"{op} is too large for 32-bit indexing: the {quantity} can reach {value:,}, "
        f"past the limit of {limit:,}.",
        f"Operands: {', '.join(map(str, operands)) or 'none'}",
    ]
    notes = [_LOWERED_LIMIT.format(settings.limit)] if settings.limit < INT32_MAX else []
    notes += failure_reason or (_NO_REPAIR if kernel is None else _REPAIR_HINT), fix_hint
    raise IndexOverflowError(_format_lines(event, summary, *notes, _ALLOW_HINT.format(op)), event)


def _select_action(settings: Settings, repair_action: Action | None) -> Action:
    if settings.mode == "report":
        return "reported"
    return repair_action if repair_action and settings.mode == "repair" else "raised"


def build_repair_failure(
    calls: Sequence[Call], settings: Settings, cause: Exception
) -> IndexOverflowError:
    """Record a refusal of `calls`, whose repair started and raised `cause`. Return the error."""
    hazards = find_hazards(calls, settings._replace(allow=()))
    if hazards:
        event = _record_hazard(max(hazards, key=lambda hazard: hazard.violation.value), "raised")
    else:
        event = _record_unknown_sizes(calls[0].op, settings)
    summary = f"{event.op} is too large for 32-bit indexing, and its repair failed: {cause}"
    return IndexOverflowError(_format_lines(event, [summary]), event)


def _record_unknown_sizes(op: str, settings: Settings) -> Event:
    return _record_event(op, "raised", (), "unknown sizes", 0, settings.limit)


def refuse_if_strict(op: str, gap: str, settings: Settings) -> None:
    """Refuse `op` in strict mode, for a call whose intermediate sizes cannot be determined."""
    if settings.mode == "strict" and not settings.allows([op]):
        event = _record_unknown_sizes(op, settings)
        summary = f"{op} is refused in strict mode, because bigsafe cannot check {gap}."
        raise IndexOverflowError(_format_lines(event, [summary], _ALLOW_HINT.format(op)), event)


def _search_safely[Result](search: Callable[[], Result | None]) -> Result | None:
    """An internal error in `search` must end in a refusal, never in an unchecked call."""
    try:
        return search()
    except Exception:
        logger.exception("bigsafe: searching for a repair failed")
        return None


def _record_hazard(hazard: Hazard, action: Action) -> Event:
    call, violation, _ = hazard
    return _record_event(call.op, action, call.operands, *violation[1:])


def _record_event(
    op: str, action: Action, operands: Iterable[Operand], quantity: str, value: int, limit: int
) -> Event:
    shapes = tuple(operand.shape for operand in operands)
    event = Event(op, action, shapes, quantity, value, limit, find_user_site())
    record_event(event)
    return event


def _format_refusal(
    hazard: Hazard, event: Event, settings: Settings, size_hint: str, is_repairable: bool
) -> str:
    call, violation, match = hazard
    if settings.limit < INT32_MAX:
        reason = _LOWERED_LIMIT.format(settings.limit)
    elif match.known_bug:
        version = match.known_bug.call.target.version
        reason = (
            f"{call.target} has a known bug in this op "
            f"({match.known_bug.verdict} on {version}: {match.known_bug.source})."
        )
    else:
        reason = f"No evidence record verifies {call.op} at this size for {call.target}."
    node = f" (node {call.node!r})" if call.node else ""
    summary = [
        f"{call.op}{node} is too large for 32-bit indexing: {violation.quantity} of "
        f"{violation.operand.name!r}: {violation.value:,}, past the limit of {violation.bound:,}.",
        f"Inputs: {', '.join(map(str, call.inputs)) or 'none'}",
        f"Outputs: {', '.join(map(str, call.outputs)) or 'none'}",
    ]
    repair_note = _REPAIR_HINT if is_repairable else _NO_REPAIR
    return _format_lines(
        event, summary, reason, size_hint, repair_note, _ALLOW_HINT.format(call.op)
    )


def _format_lines(event: Event, summary: list[str], *notes: str) -> str:
    return "\n  ".join([*summary, f"Called from {event.site}", *notes])
