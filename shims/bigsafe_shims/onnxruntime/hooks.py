"""Wrappers for ONNX Runtime's five run methods, and on the calls that bind their buffers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from bigsafe.patching import Patch, Shim, wrap_callable
from bigsafe.settings import get_settings

from . import run_options, session_options
from .registry import guards_by_native_session
from .run_options import add_adapter_shapes
from .session_options import Args, Kwargs, Method

# Each run method's feeds, by name. Only two of the methods apply LoRA adapters.
_FEED_READERS: dict[str, Callable[..., Mapping[str, object]]] = {
    "run": lambda self, output_names, input_feed, run_options=None: (
        input_feed if run_options is None else add_adapter_shapes(input_feed, run_options)
    ),
    "run_async": lambda self, output_names, input_feed, callback, user_data, run_options=None: (
        input_feed
    ),
    "run_with_iobinding": lambda self, iobinding, run_options=None: iobinding._bigsafe_shapes,
    "run_with_ort_values": lambda self, output_names, input_dict_ort_values, run_options=None: (
        input_dict_ort_values
        if run_options is None
        else add_adapter_shapes(input_dict_ort_values, run_options)
    ),
    "run_with_ortvaluevector": lambda self, run_options, feed_names, feeds, *args, **kwargs: {
        name: feeds[i] for i, name in enumerate(feed_names)
    },
}
_SHAPE_READERS: dict[str, Method] = {
    "bind_cpu_input": lambda name, arr_on_cpu: arr_on_cpu,
    "bind_ortvalue_input": lambda name, ortvalue: (
        SimpleNamespace(shape=tuple(ortvalue.shape())) if ortvalue.is_tensor() else None
    ),
    "bind_input": lambda name, device_type, device_id, element_type, shape, buffer_ptr: (
        SimpleNamespace(shape=tuple(map(int, shape)))
    ),
}
_OUTPUT_BIND_METHODS = "bind_output", "bind_ortvalue_output"


def declare_shim(onnxruntime: ModuleType) -> Shim:
    session, binding = onnxruntime.InferenceSession, onnxruntime.IOBinding
    patches = [
        wrap_callable(
            "onnxruntime:InferenceSession.__init__",
            _wrap_init,
            "path_or_bytes sess_options providers",
        ),
        wrap_callable(_format_target(session, "set_providers"), _wrap_set_providers, "providers"),
        *(
            _declare_hot_patch(session, n, partial(_wrap_run, n), read)
            for n, read in _FEED_READERS.items()
        ),
        *session_options.declare_patches(),
        *run_options.declare_patches(),
    ]
    for direction, names in ("inputs", _SHAPE_READERS), ("outputs", _OUTPUT_BIND_METHODS):
        target = _format_target(binding, f"clear_binding_{direction}")
        patches.append(wrap_callable(target, partial(_wrap_clear_binding, direction)))
        for name in names:
            wrap = partial(_wrap_bind, direction, name)
            patches.append(_declare_hot_patch(binding, name, wrap, _SHAPE_READERS.get(name)))
    return Shim(
        "All five run methods of InferenceSession. "
        "ROCm and MIGraphX get CUDA's rules, which have not been run on them.",
        patches,
    )


def _format_target(cls: type, name: str) -> str:
    """Name the class that defines the method `name`, since that is where pickle looks for it."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
    return f"{owner.__module__}:{owner.__qualname__}.{name}"


def _declare_hot_patch(
    cls: type, name: str, wrap: Callable[[Method], Method], read_arguments: Method | None
) -> Patch:
    """For methods on the hot path, where a wrapt `FunctionWrapper` would add 0.5 µs."""
    code = read_arguments and read_arguments.__code__
    names = code.co_varnames[: code.co_argcount] if code else ("name",)
    parameters = " ".join(name for name in names if name != "self")
    return Patch(_format_target(cls, name), lambda method: wraps(method)(wrap(method)), parameters)


@cache
def _import_run_methods() -> ModuleType:
    """Deferred until the first session, because the analysis libraries take a second to import."""
    from . import run_methods

    return run_methods


def _wrap_init(init: Method, session: object, args: Args, kwargs: Kwargs) -> object:
    result = init(*args, **kwargs)
    keywords = {k: v for k, v in kwargs.items() if k not in ("path_or_bytes", "sess_options")}
    _prepare_session(session, args[2:], keywords)
    return result


def _wrap_set_providers(set_providers: Method, session: object, args: Args, kwargs: Kwargs) -> Any:
    result = set_providers(*args, **kwargs)
    _prepare_session(session, args, kwargs)
    return result


def _prepare_session(session: object, provider_args: Args, provider_kwargs: Kwargs) -> None:
    # After an error here, each run reports the session's options as unknown.
    with suppress(Exception):
        session_options.record_unknown_config(session)
        session_options.record_session_config(session, *provider_args, **provider_kwargs)
    # Load eagerly: the file may be deleted before the first run, which should not be delayed.
    if get_settings().mode != "off":
        with suppress(Exception):
            _import_run_methods().get_guard(session)


def _wrap_run(name: str, run: Method) -> Method:
    read_feeds = _FEED_READERS[name]

    def run_guarded(*args: Any, **kwargs: object) -> object:
        try:
            feeds = read_feeds(*args, **kwargs)
            upper_bound = guards_by_native_session[id(args[0]._sess)].upper_bounds[len(feeds)]
            is_small = upper_bound(feeds) <= get_settings().limit
        except Exception:
            is_small = False
        if is_small or not args or (settings := get_settings()).mode == "off":
            return run(*args, **kwargs)
        return _import_run_methods().dispatch_run(name, run, settings, args[0], args[1:], kwargs)

    return run_guarded


def _wrap_bind(direction: str, method: str, bind: Method) -> Method:
    """Record the arguments of `bind`, because `IOBinding` has no getter for them."""
    attribute, read_shape = f"_bigsafe_{direction}", _SHAPE_READERS.get(method)

    def record_binding(self: object, /, *args: object, **kwargs: object) -> object:
        result = bind(self, *args, **kwargs)
        name, state = args[0] if args else kwargs.get("name"), self.__dict__
        state.setdefault(attribute, {})[name] = method, args, kwargs
        if read_shape:
            try:
                shape = read_shape(*args, **kwargs)
            except Exception:  # With no shape, the run leaves the fast path and reports this call.
                shape = None
            state.setdefault("_bigsafe_shapes", {})[name] = shape
        return result

    return record_binding


def _wrap_clear_binding(direction: str, clear: Method, binding: Any, args: Any, kwargs: Any) -> Any:
    result = clear(*args, **kwargs)
    vars(binding).pop(f"_bigsafe_{direction}", None)
    if direction == "inputs":
        vars(binding).pop("_bigsafe_shapes", None)
    return result
