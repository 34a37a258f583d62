"""Parses the arguments of each run method into a `RunRequest`. Parameters keep ORT's names."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnxruntime
from onnxruntime import IOBinding

from bigsafe.settings import Settings
from bigsafe.unparsed_calls import run_unparsed

from .execution.buffers import HOST, Buffer, Buffers, Device, RunOptions, Session, to_onnx_type
from .guard import OriginalRun, RunRepair, RunRequest, SessionGuard
from .registry import attach_value, guards_by_native_session
from .run_options import get_run_config
from .session_options import Args, Kwargs, Method
from .shape_inference.symbolic_dims import Feeds


def get_guard(session: Session) -> SessionGuard:
    guard: SessionGuard | None = guards_by_native_session.get(id(session._sess))
    return guard or attach_value(guards_by_native_session, session._sess, SessionGuard(session))


def dispatch_run(
    name: str, method: Method, settings: Settings, session: Session, args: Args, kwargs: Kwargs
) -> object:
    run, limit = partial(method, session), settings.limit
    try:
        guard = get_guard(session)
    except (AttributeError, TypeError):  # A subclass has no native session, or not yet.
        return run_unparsed("onnxruntime", "onnx.run", run, args, kwargs)
    try:
        readback = guard.run_with_last_readback(limit, *args, **kwargs) if name == "run" else None
    except Exception:  # The slow path accepts other feeds, and raises the runtime's own errors.
        readback = None
    if readback:
        results, shapes = readback
        if shapes is None:
            return results
        request = _parse_run(*args, **kwargs)
        repaired = guard.recheck(session, settings, request, shapes)
        return request.deliver(lambda: repaired) if repaired else results
    try:
        request = _REQUEST_PARSERS[name](*args, **kwargs)
    except (TypeError, AttributeError):
        return run_unparsed("onnxruntime", "onnx.run", run, args, kwargs)
    if name in ("run", "run_with_ort_values"):  # The other methods ignore LoRA adapters.
        adapter_feeds = get_run_config(request.run_options).adapter_feeds
        request = request._replace(feeds={**request.feeds, **adapter_feeds})
    return _run_guarded(session, settings, request, lambda: run(*args, **kwargs))


def _run_guarded(
    session: Session, settings: Settings, request: RunRequest, run_original: OriginalRun
) -> object:
    native_session = session._sess
    result = get_guard(session).run(session, settings, request, run_original)
    if session._sess is native_session:
        return result
    # The provider failed and another one ran the model, which has limits of its own.
    return _run_guarded(session, settings, request, lambda: result)


def _order_outputs(names: Sequence[str] | None, results: Buffers) -> list[Buffer]:
    return [results[name] for name in names or results]


def _parse_run(output_names: Any, input_feed: Feeds, run_options: RunOptions = None) -> RunRequest:
    def deliver(repair: RunRepair) -> list[object]:
        return [buffer.owner.numpy() for buffer in _order_outputs(output_names, repair())]

    outputs = dict.fromkeys(output_names or (), HOST)
    return RunRequest(dict(input_feed.items()), outputs, run_options, deliver, list)


def _parse_run_async(
    output_names: Any, input_feed: Feeds, callback: Any, user_data: object, run_options: Any = None
) -> RunRequest:
    request = _parse_run(output_names, input_feed, run_options)

    def run_and_call_back(repair: RunRepair) -> None:
        try:
            results, error = request.deliver(repair), ""
        except Exception as failure:
            results, error = [], str(failure)
        callback(results, user_data, error)

    def deliver(repair: RunRepair) -> None:
        threading.Thread(target=run_and_call_back, args=(repair,)).start()

    return request._replace(deliver=deliver, list_outputs=lambda _: ())


def _parse_run_with_ort_values(
    output_names: Sequence[str] | None, input_dict_ort_values: Feeds, run_options: RunOptions = None
) -> RunRequest:
    def deliver(repair: RunRepair) -> list[onnxruntime.OrtValue]:
        return [buffer.owner for buffer in _order_outputs(output_names, repair())]

    return _parse_run(output_names, input_dict_ort_values, run_options)._replace(deliver=deliver)


def _parse_run_with_ortvaluevector(
    run_options: RunOptions,
    feed_names: Sequence[str],
    feeds: Any,
    fetch_names: Sequence[str],
    fetches: Any,
    fetch_devices: Any,
) -> RunRequest:
    def list_values(vector: Any) -> list[onnxruntime.OrtValue]:
        return [onnxruntime.OrtValue(vector[i]) for i in range(len(vector))]

    def deliver(repair: RunRepair) -> None:
        for buffer in _order_outputs(fetch_names, repair())[len(fetches) :]:
            fetches.push_back(buffer.owner._get_c_value())

    destinations: list[Buffer | Device] = [*map(Buffer.from_value, list_values(fetches))] or [
        HOST if device.device_type() == device.cpu() else Device("cuda", device.device_id())
        for device in fetch_devices
    ]
    outputs = dict(zip(fetch_names, destinations or [HOST] * len(fetch_names), strict=False))
    inputs = dict(zip(feed_names, list_values(feeds), strict=False))
    return RunRequest(inputs, outputs, run_options, deliver, lambda _: list_values(fetches))


def _parse_run_with_iobinding(iobinding: IOBinding, run_options: RunOptions = None) -> RunRequest:
    def parse_bindings(direction: str) -> dict[str, Any]:
        calls = vars(iobinding).get(f"_bigsafe_{direction}", {}).items()
        return {n: _BINDING_PARSERS[bind](*args, **kwargs) for n, (bind, args, kwargs) in calls}

    inputs, outputs = parse_bindings("inputs"), parse_bindings("outputs")

    def deliver(repair: RunRepair) -> None:
        for name, buffer in repair().items():
            if isinstance(outputs.get(name), Device):
                iobinding._iobinding.bind_ortvalue_output(name, buffer.owner._get_c_value())

    return RunRequest(inputs, outputs, run_options, deliver, lambda _: iobinding.get_outputs())


def _parse_pointer_binding(
    name: str,
    device_type: str = "cpu",
    device_id: int = 0,
    element_type: Any = None,
    shape: Any = None,
    buffer_ptr: int | None = None,
) -> Buffer | Device:
    device = Device(device_type, device_id)
    if buffer_ptr is None:
        return device
    return Buffer(tuple(map(int, shape)), to_onnx_type(element_type), device, buffer_ptr)


_BINDING_PARSERS: dict[str, Callable[..., object]] = {
    "bind_cpu_input": lambda name, arr_on_cpu: arr_on_cpu,
    "bind_ortvalue_input": lambda name, ortvalue: ortvalue,
    "bind_ortvalue_output": lambda name, ortvalue: Buffer.from_value(ortvalue),
    "bind_input": _parse_pointer_binding,
    "bind_output": _parse_pointer_binding,
}
_REQUEST_PARSERS: dict[str, Callable[..., RunRequest]] = {
    "run": _parse_run,
    "run_async": _parse_run_async,
    "run_with_ort_values": _parse_run_with_ort_values,
    "run_with_ortvaluevector": _parse_run_with_ortvaluevector,
    "run_with_iobinding": _parse_run_with_iobinding,
}
