"""Checks each context that llama-cpp-python creates. Its graphs are built in C++."""

import ctypes
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from bigsafe import guard_status, headroom, policy
from bigsafe.patching import Shim
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.limits import find_violations
from bigsafe.settings import Settings, get_settings
from bigsafe.unparsed_calls import run_unparsed

from . import bindings
from .describe import describe_loop_index

OP = "llama.context"
_PADDING = 256


class ContextSizes(NamedTuple):
    """The sizes of the largest attention mask that a context can build."""

    cell_count: int
    token_count: int
    # Sparse attention adds the mask to its indexer's scores, with the binary kernel.
    has_indexer: bool = False

    def describe(self, target: Target) -> Call:
        mask = Operand.create("mask, n_ubatch by n_ctx", (self.token_count, self.cell_count), 4)
        internal = describe_loop_index(mask.element_count, target) if self.has_indexer else ()
        return Call(OP, target, (mask,), internal)

    def format_size_hint(self, target: Target, limit: int) -> str:
        def fits(token_count: int) -> bool:
            return not find_violations(
                self._replace(token_count=token_count).describe(target), limit
            )

        if max_tokens := planner.find_largest_size(fits, self.token_count):
            return f"The largest n_ubatch that fits is {max_tokens} (currently {self.token_count})."
        return "No n_ubatch fits with this n_ctx."


def declare_shim(llama: ModuleType) -> Shim:
    # A symbol lookup in the llama library also searches ggml, which it loads.
    version = bindings.get_version(llama.llama_cpp._lib)
    guard = partial(_guard_context, llama, version)
    wrappers = {"llama_init_from_model": guard}
    # In later releases the old name is Python code that calls the new one.
    legacy = getattr(llama, "llama_new_context_with_model", None)
    if "llama_init_from_model" not in getattr(getattr(legacy, "__code__", None), "co_names", ()):
        wrappers["llama_new_context_with_model"] = guard
    description = (
        f"n_ctx times n_ubatch when a context is made, on ggml {version}. Its graphs run "
        "unchecked. Which GPU builds are affected comes from reports, not from runs."
    )
    return bindings.declare_wrappers(llama, description, wrappers)


def resolve_sizes(llama: ModuleType, model: Any, params: Any) -> ContextSizes | None:
    """Resolve `params` as llama.cpp does. Return None if `model` has no attention."""
    if llama.llama_model_is_recurrent(model):
        return None
    n_ctx = params.n_ctx or llama.llama_model_n_ctx_train(model)
    stream_count = 1 if getattr(params, "kv_unified", True) else max(params.n_seq_max, 1)
    cell_count = -(-n_ctx // (stream_count * _PADDING)) * _PADDING
    token_count = min(params.n_ubatch or params.n_batch, params.n_batch, n_ctx)
    key = ctypes.create_string_buffer(256)
    for index in range(llama.llama_model_meta_count(model)):
        llama.llama_model_meta_key_by_index(model, index, key, len(key))
        if b".attention.indexer." in key.value:
            return ContextSizes(cell_count, token_count, has_indexer=True)
    return ContextSizes(cell_count, token_count)


def _guard_context(
    llama: ModuleType, version: str, create: Callable[..., Any], _: None, args: Any, kwargs: Any
) -> Any:
    settings = get_settings()
    if kwargs or len(args) != 2 or not isinstance(args[1], llama.llama_context_params):
        return run_unparsed("llama.cpp", OP, create, args, kwargs)
    if settings.mode != "off" and args[0]:
        try:
            sizes = resolve_sizes(llama, *args)
            target = Target("ggml", version, _find_device(llama.llama_cpp._lib))
            if sizes and target.device != "cpu":
                _check_scores(sizes, llama.llama_model_n_head(args[0]), args[1], settings)
        except Exception as error:
            gap = f"a context whose sizes could not be read ({error!r})"
            guard_status.record_unchecked("llama.cpp", gap)
            policy.refuse_if_strict(OP, gap, settings)
            sizes = None
        if sizes:
            call = sizes.describe(target)
            if headroom.is_tracking_enabled:
                headroom.record_headroom(lambda: [call])
            format_hint = partial(sizes.format_size_hint, target, settings.limit)
            policy.check_calls([call], settings, lambda: None, format_hint)
    return create(*args, **kwargs)


def _check_scores(sizes: ContextSizes, head_count: int, params: Any, settings: Settings) -> None:
    flash = getattr(params, "flash_attn_type", None) or getattr(params, "flash_attn", False)
    if not flash and sizes.cell_count * sizes.token_count * head_count > settings.limit:
        guard_status.record_unchecked(
            "llama.cpp", "attention scores past the limit; flash_attn=True has none"
        )


def _find_device(library: ctypes.CDLL) -> str:
    """Any GPU counts: large batches are offloaded to it even if it holds no layer."""
    bind = partial(bindings.bind_function, library)
    get_count = bind("ggml_backend_dev_count", ctypes.c_size_t)
    get_device = bind("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    get_name = bind("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
    devices = (bindings.parse_device_name(get_name(get_device(i))) for i in range(get_count()))
    return next((device for device in devices if device != "cpu"), "cpu")
