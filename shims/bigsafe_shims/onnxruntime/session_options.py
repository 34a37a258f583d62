"""Which options of a session carry over to an auxiliary session.

`SessionOptions` has few getters, so its setters are wrapped.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from math import prod
from typing import Any

import onnxruntime
from onnxruntime import InferenceSession, OrtValue, SessionOptions

from bigsafe.patching import Patch, wrap_callable

from .registry import attach_value

type Method = Callable[..., object]
type Args = tuple[Any, ...]
type Kwargs = dict[str, Any]

# These are part of the copy of its options that a session returns.
COPIED_SETTERS = {
    *("add_free_dimension_override_by_denotation", "add_free_dimension_override_by_name"),
    *("clear_ep_context_data_read_func", "set_ep_context_data_read_func"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    *("execution_mode", "execution_order", "graph_optimization_level"),
    *("inter_op_num_threads", "intra_op_num_threads", "use_per_session_threads"),
    *("log_severity_level", "log_verbosity_level", "logid", "profile_file_prefix"),
    *("set_load_cancellation_flag", "use_deterministic_compute"),
}
# An auxiliary session must not write the user's files.
RESET_PROPERTIES = {"optimized_model_filepath": "", "enable_profiling": False}
# These choose providers, with options that a session does not report.
UNSUPPORTED_SETTERS = {
    *("add_provider", "add_provider_for_devices"),
    *("set_provider_selection_policy", "set_provider_selection_policy_delegate"),
}
GETTERS = {"get_session_config_entry", "has_providers"}
EXTERNAL_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
# Entries that tune threads, memory, kernels and optimisers, and name no tensor, node or file.
_COPIED_CONFIG_PREFIXES = (
    *("mlas.", "optimization.", "session.inter_op.", "session.intra_op", "session.qdq"),
    *("session.allow_released_opsets_only", "session.disable_aot_function_inlining"),
    *("session.disable_double_qdq_remover", "session.disable_prepacking"),
    *("session.disable_quant_qdq", "session.dynamic_block_base"),
    *("session.enable_quant_qdq_cleanup", "session.force_spinning_stop"),
    *("session.optimized_model_external_initializers", "session.save_model_format"),
    *("session.set_denormal_as_zero", "session.strict_shape_type_inference"),
    *("session.use_device_allocator_for_initializers", "session.use_env_allocators"),
    *("session.use_ort_model_bytes", "session.x64quantprecision"),
    *("session.disable_qdq_constant_folding", "session.enable_dq_matmulnbits_fusion"),
    *("session.external_data_loader.", "session.function_expansion_", "session.prepack."),
    *("session.graph_optimizations_loop_level", "session.record_ep_graph_assignment_info"),
)
_KNOWN_SESSION_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
# The options of other providers can name a model's tensors, or a cache of its compiled form.
_MODEL_INDEPENDENT_PROVIDERS = "CPU", "CUDA", "ROCM", "WebGpu"
GRAPH_CAPTURE_SUFFIXES = "cuda_graph", "cuda_graph_enable", "hip_graph", "enablegraphcapture"
_MAX_RECORDED_ELEMENTS = 1024


@dataclass(frozen=True)
class SessionConfig:
    """What was set for a session, beyond what the copy of its options holds."""

    unsupported_options: tuple[str, ...] = ()  # those that are not known to carry over
    custom_op_libraries: tuple[str, ...] = ()
    # Initializers that replace the model's, each with its contents if it is small.
    supplied_initializers: Mapping[str, Any] = field(default_factory=dict)
    replaces_external_data: bool = False
    provider_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    disabled_optimizers: list[str] | None = None

    def add_unsupported(self, *options: str) -> "SessionConfig":
        return replace(self, unsupported_options=(*self.unsupported_options, *options))


_configs_by_options: dict[int, SessionConfig] = {}
_configs_by_native_session: dict[int, SessionConfig] = {}
_UNTRACKED_CONFIG = SessionConfig(("a SessionOptions object whose creation bigsafe did not see",))


def _record_config_entry(config: SessionConfig, key: str, value: str) -> SessionConfig:
    if key.startswith(_COPIED_CONFIG_PREFIXES):
        return config
    if key == EXTERNAL_DATA_DIRECTORY_KEY:
        config = replace(config, replaces_external_data=True)
    return config.add_unsupported(f"the session config entry {key!r}")


def _record_library(config: SessionConfig, path: str) -> SessionConfig:
    path = os.path.abspath(path) if os.path.exists(path) else path
    return replace(config, custom_op_libraries=(*config.custom_op_libraries, path))


def _record_initializers(config: SessionConfig, names: Any, values: Any) -> SessionConfig:
    contents = dict(zip(names, map(_read_if_small, values), strict=True))
    config = replace(config, supplied_initializers={**config.supplied_initializers, **contents})
    is_first = len(config.supplied_initializers) == len(contents)
    return config.add_unsupported(*["initializers supplied through SessionOptions"] * is_first)


def _read_if_small(value: OrtValue) -> object:
    try:
        return value.numpy().copy() if prod(value.shape()) <= _MAX_RECORDED_ELEMENTS else None
    except RuntimeError:  # NumPy lacks the element type.
        return None


def _record_files(config: SessionConfig, names: Any, buffers: Any, lengths: Any) -> SessionConfig:
    config = replace(config, replaces_external_data=True)
    return config.add_unsupported("external data supplied through SessionOptions")


RECORDED_SETTERS: dict[str, Callable[..., SessionConfig]] = {
    "add_external_initializers": _record_initializers,
    "add_external_initializers_from_files_in_memory": _record_files,
    "add_initializer": lambda config, name, value: _record_initializers(config, [name], [value]),
    "add_session_config_entry": _record_config_entry,
    "register_custom_ops_library": _record_library,
}


def list_public_members(options_class: type) -> dict[str, object]:
    return {name: member for name, member in vars(options_class).items() if name[0] != "_"}


def _list_unlisted_members() -> dict[str, object]:
    members = list_public_members(onnxruntime.SessionOptions)
    known = {*COPIED_SETTERS, *RESET_PROPERTIES, *GETTERS}
    return {name: member for name, member in members.items() if name not in known}


def declare_patches() -> list[Patch]:
    """A method that is in no table is wrapped too, and counts as unsupported."""
    methods = [n for n, member in _list_unlisted_members().items() if callable(member)]
    wrappers = {"__init__": _record_creation} | {n: partial(_record_setter, n) for n in methods}
    return [wrap_callable(f"onnxruntime:SessionOptions.{n}", w) for n, w in wrappers.items()]


def _record_creation(init: Method, options: SessionOptions, args: Args, kwargs: Kwargs) -> None:
    init(*args, **kwargs)
    if not (args or kwargs):
        attach_value(_configs_by_options, options, SessionConfig())


def _record_setter(
    name: str, setter: Method, options: SessionOptions, args: Args, kwargs: Kwargs
) -> object:
    config = _configs_by_options.get(id(options), _UNTRACKED_CONFIG)
    # A call that raises may still have set a part of its arguments.
    attach_value(_configs_by_options, options, config.add_unsupported(f"SessionOptions.{name}"))
    result = setter(*args, **kwargs)
    with suppress(Exception):  # An unknown method or argument stays unsupported.
        _configs_by_options[id(options)] = RECORDED_SETTERS[name](config, *args, **kwargs)
    return result


def get_session_config(session: InferenceSession) -> SessionConfig:
    if (config := _configs_by_native_session.get(id(session._sess))) is not None:
        return config
    config = SessionConfig() if session._sess_options_initial is None else _UNTRACKED_CONFIG
    providers = [p for p in session.get_providers() if not p.startswith(("CPU", "CUDA"))]
    return config.add_unsupported(*(f"{p} in a session that predates bigsafe" for p in providers))


def record_session_config(
    session: Any, /, providers: Any = None, provider_options: Any = None, **keywords: Any
) -> None:
    """Call this right after the native session is created: its options can change later."""
    options, config = session._sess_options_initial, SessionConfig()
    if options is not None:
        config = _configs_by_options.get(id(options), _UNTRACKED_CONFIG)
        config = config.add_unsupported(*_list_changed_unknown_properties(options))
    pairs = zip(providers or (), provider_options or repeat({}), strict=False)
    requested: dict[str, Any] = dict(p if isinstance(p, tuple) else (p, v) for p, v in pairs)
    in_use = {
        name: {key: str(value) for key, value in requested.get(name, {}).items()}
        for name in session.get_providers()
    }
    config = config.add_unsupported(
        *(f"the argument {name!r}" for name in keywords if name not in _KNOWN_SESSION_KEYWORDS),
        *(f"the options of {name}" for name in in_use if not _can_copy_options(name, in_use[name])),
    )
    disabled = keywords.get("disabled_optimizers")
    config = replace(config, provider_options=in_use, disabled_optimizers=disabled and [*disabled])
    attach_value(_configs_by_native_session, session._sess, config)


def record_unknown_config(session: InferenceSession) -> None:
    config = SessionConfig(("session arguments that bigsafe cannot parse",))
    attach_value(_configs_by_native_session, session._sess, config)


def _list_changed_unknown_properties(options: SessionOptions) -> list[str]:
    names = [n for n, member in _list_unlisted_members().items() if isinstance(member, property)]
    changed = (n for n in names if getattr(options, n) != getattr(onnxruntime.SessionOptions(), n))
    return [f"SessionOptions.{name}" for name in changed]


def enables_graph_capture(provider_options: Mapping[str, str]) -> bool:
    return any(
        value.lower() in ("1", "true") and name.lower().endswith(GRAPH_CAPTURE_SUFFIXES)
        for name, value in provider_options.items()
    )


def _can_copy_options(provider: str, options: Mapping[str, str]) -> bool:
    # WebGPU's options are stored in the session's config entries, where they cannot be removed.
    if provider.startswith("WebGpu") and enables_graph_capture(options):
        return False
    return not options or provider.startswith(_MODEL_INDEPENDENT_PROVIDERS)
