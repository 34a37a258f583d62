"""Checks and repairs the runs of one session, for every run method."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any, NamedTuple

from bigsafe import headroom, policy
from bigsafe.errors import IndexOverflowError
from bigsafe.guard_status import record_unchecked
from bigsafe.planning.calls import Call, Operand
from bigsafe.settings import INT32_MAX, Settings

from .execution.buffers import HOST, Buffer, Buffers, Device, RunOptions, Session
from .loaded_model import LoadedModel, get_model_name, get_session_target
from .repairs import shape_readback
from .repairs.selection import OversizedRun
from .repairs.shape_readback import ShapeReadback
from .run_options import add_adapter_shapes
from .shape_inference.resolved_shapes import ResolvedShapes
from .shape_inference.symbolic_dims import Feeds
from .shape_inference.symbolic_shapes import SymbolicShapes

RunRepair = Callable[[], Buffers]
OriginalRun = Callable[[], object]


class RunRequest(NamedTuple):
    """One call of a run method."""

    feeds: Feeds
    outputs: Mapping[str, Buffer | Device]  # empty: all outputs, on the host
    run_options: RunOptions
    deliver: Callable[[RunRepair], object]  # runs a repair and returns what the method would
    list_outputs: Callable[[Any], Iterable[object]]  # takes the method's return value


@dataclass
class _CheckOutcome:
    has_run: bool = False  # whether a repair or a shape readback replaced the original call
    return_value: object = None
    unchecked: list[str] = field(default_factory=list)


class SessionGuard:
    def __init__(self, session: Session) -> None:
        self.model: LoadedModel | None = None
        self.name = get_model_name(session)
        # The fast path, by feed count: a bound on the element count of every tensor of a run.
        self.upper_bounds: dict[int, Callable[[Feeds], float]] = {}
        self._last_readback: tuple[SymbolicShapes, ShapeReadback] | None = None
        self._max_recorded_count: float = 0
        try:
            model = LoadedModel.from_session(session)
            if any(node.op == "EPContext" for node in model.graph.nodes):
                raise ValueError("the model is compiled into an EPContext node")
            self._add_fast_path(model, model.default_shapes, model.feed_count)
            self.model = model
        except Exception as error:
            self._load_failure = (
                f"the intermediate tensors of {self.name}: loading raised {error!r}"
            )
            record_unchecked("onnxruntime", self._load_failure)

    def _add_fast_path(self, model: LoadedModel, symbolic: SymbolicShapes, feed_count: int) -> None:
        # The bound reads tensors only, so any other feed could be swapped for an initializer.
        is_unambiguous = feed_count == len(symbolic.feeds) or not model.has_overridable_inputs
        if is_unambiguous and not headroom.is_tracking_enabled:
            self.upper_bounds[feed_count] = symbolic.compute_upper_bound

    def run_with_last_readback(
        self, limit: int, /, output_names: Any, input_feed: Feeds, run_options: RunOptions = None
    ) -> tuple[Sequence[object], Feeds | None] | None:
        """Return the outputs of `run` and any shapes to recheck, or None to take the slow path."""
        if not self._last_readback or add_adapter_shapes(input_feed, run_options) is not input_feed:
            return None
        symbolic, readback = self._last_readback
        has_same_feed_count = len(input_feed) == len(symbolic.feeds)
        if not has_same_feed_count or symbolic.compute_max_element_count(input_feed) > limit:
            return None
        results, shapes = readback.run_without_binding(output_names, input_feed, run_options)
        is_oversized = _count_max_elements(readback.symbolic, input_feed, shapes) > limit
        return results, shapes if is_oversized else None

    def recheck(
        self, session: Session, settings: Settings, request: RunRequest, shapes: Feeds
    ) -> Buffers | None:
        assert self.model is not None
        return _recheck_run(_describe_run(self.model, session, settings, request), shapes)

    def run(
        self, session: Session, settings: Settings, request: RunRequest, run_original: OriginalRun
    ) -> object:
        outcome = _CheckOutcome()
        if self.model is None:
            policy.refuse_if_strict("onnx.run", self._load_failure, settings)
            _check_boundary_tensors(session, settings, request.feeds.values())
        elif (outcome := self._check_request(self.model, session, settings, request)).has_run:
            return outcome.return_value
        # Invalid feeds raise the runtime's own error here, and are not recorded as unchecked.
        return_value = run_original()
        for description in outcome.unchecked:
            record_unchecked("onnxruntime", description)
        if outcome.unchecked or self.model is None:
            _check_boundary_tensors(session, settings, request.list_outputs(return_value))
        return return_value

    def _check_request(
        self, model: LoadedModel, session: Session, settings: Settings, request: RunRequest
    ) -> _CheckOutcome:
        unchecked = []
        try:
            run = _describe_run(model, session, settings, request)
            symbolic = model.infer_shapes(run.feeds)
            if headroom.is_tracking_enabled:
                headroom.record_headroom(lambda: self._list_calls_if_largest(run, symbolic))
            if option := run.unsupported_run_option:
                unchecked.append(f"in {self.name}, the sizes that depend on {option}")
            self._add_fast_path(model, symbolic, len(request.feeds))
            if symbolic.compute_upper_bound(run.feeds) <= settings.limit:
                return _CheckOutcome(unchecked=unchecked)
            extended = model.infer_shapes(
                run.feeds, reads_back_shapes=bool(symbolic.unresolved_nodes)
            )
            extra_names = tuple(tensor.name for tensor in extended.readback_tensors)
            is_oversized = symbolic.compute_max_element_count(run.feeds) > settings.limit
            repair = (
                replace(run, extra_output_names=extra_names).check_run() if is_oversized else None
            )
            needs_readback = not (repair or run.unsupported_options)
            if needs_readback and shape_readback.can_read_back(model, session, extended):
                self._record_unresolved(extended)
                readback = ShapeReadback(model, session, extended)
                self._last_readback = None if headroom.is_tracking_enabled else (symbolic, readback)
                return _CheckOutcome(True, request.deliver(lambda: _run_readback(run, readback)))
        except IndexOverflowError:
            raise
        except Exception as error:
            unchecked.append(f"a run of {self.name}, because shape inference raised {error!r}")
            return _CheckOutcome(unchecked=unchecked)
        if repair:
            self._record_unresolved(extended)
            return _CheckOutcome(True, request.deliver(lambda: _run_repair(run, extended, repair)))
        return _CheckOutcome(unchecked=unchecked + self._describe_unresolved(symbolic))

    def _list_calls_if_largest(self, run: OversizedRun, symbolic: SymbolicShapes) -> Iterable[Call]:
        if (count := symbolic.compute_max_element_count(run.feeds)) <= self._max_recorded_count:
            return ()
        if count <= INT32_MAX:
            self._max_recorded_count = count
        resolved = ResolvedShapes(symbolic, run.feeds)
        return resolved.describe_oversized_nodes(run.model.target, 0).values()

    def _describe_unresolved(self, symbolic: SymbolicShapes) -> list[str]:
        ops = ", ".join(sorted({repr(node.op) for node in symbolic.unresolved_nodes}))
        return [f"in {self.name}, the sizes that depend on {ops}"] if ops else []

    def _record_unresolved(self, symbolic: SymbolicShapes) -> None:
        for description in self._describe_unresolved(symbolic):
            record_unchecked("onnxruntime", description)


def _describe_run(
    model: LoadedModel, session: Session, settings: Settings, request: RunRequest
) -> OversizedRun:
    feeds = model.to_buffers(request.feeds)
    outputs = request.outputs or dict.fromkeys(model.graph.outputs, HOST)
    model.validate_arguments(feeds, outputs)
    return OversizedRun(model, session, feeds, outputs, request.run_options, settings)


def _count_max_elements(symbolic: SymbolicShapes, feeds: Feeds, shapes: Feeds) -> float:
    """Infinite if a rank in `shapes` is not the inferred one, as after a `Squeeze` of a count."""
    try:
        return symbolic.compute_max_element_count({**feeds, **shapes})
    except (ArithmeticError, KeyError, ValueError):
        return inf


def _run_readback(run: OversizedRun, readback: ShapeReadback) -> Buffers:
    results, shapes = readback.run(run.feeds, run.outputs, run.run_options)
    is_oversized = _count_max_elements(readback.symbolic, run.feeds, shapes) > run.settings.limit
    return (is_oversized and _recheck_run(run, shapes)) or results


def _run_repair(run: OversizedRun, symbolic: SymbolicShapes, repair: policy.Repair) -> Buffers:
    results = repair.run()
    shapes = {t.name: Buffer(results[t.name].shape, t.dtype) for t in symbolic.readback_tensors}
    results = {name: results[name] for name in run.outputs}
    return (_recheck_run(run, shapes) if shapes else None) or results


def _recheck_run(run: OversizedRun, shapes: Feeds) -> Buffers | None:
    """Check `run` with its data-dependent `shapes`. Return new outputs if it needed a repair."""
    symbolic = run.model.infer_shapes(run.feeds, reads_back_shapes=True)
    is_consistent = _count_max_elements(symbolic, run.feeds, shapes) < inf
    if symbolic.unresolved_nodes or not is_consistent:
        _check_boundary_tensors(run.session, run.settings, shapes.values())
    if not is_consistent:
        name = get_model_name(run.session)
        record_unchecked("onnxruntime", f"in {name}, the sizes after a data-dependent rank")
        return None
    resolved_run = replace(run, readback_shapes=shapes)
    try:
        if {*resolved_run.describe_calls()} <= {*run.describe_calls()}:
            return None
        repair = resolved_run.check_run()
        return repair.run() if repair else None
    except IndexOverflowError:
        raise
    except Exception as error:  # The first run's outputs may be corrupt and must not be returned.
        raise resolved_run.build_refusal(error) from error


def _check_boundary_tensors(session: Session, settings: Settings, values: Iterable[Any]) -> None:
    """Check the feeds or outputs of a run whose intermediate shapes are not all known."""
    tensors = (value for value in values if not hasattr(value, "is_tensor") or value.is_tensor())
    operands = tuple(
        Operand.create(f"tensor {i}", tuple(shape() if callable(shape) else shape), 1)
        for i, shape in enumerate(getattr(tensor, "shape", ()) for tensor in tensors)
    )
    if any(prod(operand.shape) > settings.limit for operand in operands):
        call = Call("onnx.run", get_session_target(session), operands, ())
        policy.check_calls([call], settings, lambda: None)
