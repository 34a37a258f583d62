"""What a `RunOptions` adds to a run.

A repair passes the user's own object to every chunk. That carries everything over but LoRA
adapters, which the runtime ignores in a run through `IOBinding`. Their parameters become feeds.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import onnxruntime
from onnxruntime import OrtValue, RunOptions

from bigsafe.patching import Patch, Wrapper, wrap_callable

from .registry import attach_value
from .session_options import Args, Kwargs, Method, list_public_members

FORWARDED_SETTERS = {
    *("add_run_config_entry", "log_severity_level", "log_verbosity_level", "logid"),
    *("only_execute_path_to_fetches", "terminate"),
}
ADAPTER_SETTER = "add_active_adapter"
GETTERS = {"get_run_config_entry"}


class RunConfig(NamedTuple):
    adapter_feeds: Mapping[str, OrtValue] = {}
    adapter_shapes: Mapping[str, SimpleNamespace] = {}  # the same, in the form that is read fastest
    owners: tuple[object, ...] = ()  # of the memory of `adapter_feeds`
    unsupported_option: str | None = None


_DEFAULT_CONFIG = RunConfig()
UNTRACKED_CONFIG = RunConfig(
    unsupported_option="a RunOptions object whose creation bigsafe did not see"
)
_configs_by_options: dict[int, RunConfig] = {}
_configs_by_adapter: dict[int, RunConfig] = {}


def get_run_config(run_options: RunOptions | None) -> RunConfig:
    if run_options is None:
        return _DEFAULT_CONFIG
    return _configs_by_options.get(id(run_options), UNTRACKED_CONFIG)


def add_adapter_shapes(feeds: Mapping[str, object], run_options: object) -> Mapping[str, object]:
    """Raise LookupError if what `run_options` adds to `feeds` is not known."""
    config = get_run_config(run_options)
    if config is _DEFAULT_CONFIG:
        return feeds
    if config.unsupported_option:
        raise LookupError(config.unsupported_option)
    return {**feeds, **config.adapter_shapes}  # As in the runtime, an adapter overrides a feed.


def declare_patches() -> list[Patch]:
    """A method that is in no table is wrapped too, and counts as unsupported."""
    known = {*FORWARDED_SETTERS, *GETTERS, ADAPTER_SETTER}
    members = list_public_members(onnxruntime.RunOptions)
    unknown = [name for name, member in members.items() if name not in known and callable(member)]
    wrappers: dict[str, Wrapper] = {
        "LoraAdapter.Load": _record_adapter,
        "RunOptions.__init__": _record_creation,
        f"RunOptions.{ADAPTER_SETTER}": _record_activation,
        **{f"RunOptions.{name}": partial(_record_unknown_setter, name) for name in unknown},
    }
    return [wrap_callable(f"onnxruntime:{name}", wrapper) for name, wrapper in wrappers.items()]


def _record_creation(init: Method, options: RunOptions, args: Args, kwargs: Kwargs) -> None:
    init(*args, **kwargs)
    attach_value(
        _configs_by_options, options, UNTRACKED_CONFIG if args or kwargs else _DEFAULT_CONFIG
    )


def _record_unknown_setter(
    name: str, setter: Method, options: RunOptions, args: Args, kwargs: Kwargs
) -> object:
    attach_value(_configs_by_options, options, RunConfig(unsupported_option=f"RunOptions.{name}"))
    return setter(*args, **kwargs)


def _record_adapter(load: Method, adapter: object, args: Args, kwargs: Kwargs) -> object:
    """A `LoraAdapter` has no getter for its parameters, and its file may be deleted later."""
    result = load(*args, **kwargs)
    _configs_by_adapter.pop(id(adapter), None)
    with suppress(Exception):  # The adapter then stays unknown.
        contents = onnxruntime.AdapterFormat.read_adapter(*args, **kwargs)
        feeds = contents.get_parameters()
        shapes = {name: SimpleNamespace(shape=tuple(feed.shape())) for name, feed in feeds.items()}
        attach_value(_configs_by_adapter, adapter, RunConfig(feeds, shapes, (contents,)))
    return result


def _record_activation(activate: Method, options: RunOptions, args: Args, kwargs: Kwargs) -> object:
    result = activate(*args, **kwargs)
    active = get_run_config(options)
    added = _configs_by_adapter.get(id(args[0])) if len(args) == 1 and not kwargs else None
    if added is None or active.adapter_feeds.keys() & added.adapter_feeds.keys():
        config = RunConfig(unsupported_option="a LoRA adapter whose parameters are not known")
    else:
        config = active._replace(
            adapter_feeds={**active.adapter_feeds, **added.adapter_feeds},
            adapter_shapes={**active.adapter_shapes, **added.adapter_shapes},
            owners=active.owners + added.owners,
        )
    attach_value(_configs_by_options, options, config)
    return result
