"""Checks each graph that ggml-python is asked to compute."""

import ctypes
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from bigsafe import guard_status, headroom, policy
from bigsafe.patching import Shim
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Target
from bigsafe.settings import Settings, get_settings
from bigsafe.unparsed_calls import run_unparsed

from . import bindings, repair
from .bindings import Graph, Tensor
from .describe import describe_loop_index, describe_node
from .fast_path import GraphScanner
from .scheduler import SchedulerHooks

# For each entry point: the kind of its first argument. If that is no graph, the second one is.
_ENTRY_POINTS = {
    "ggml_graph_compute": "graph",
    "ggml_graph_compute_with_ctx": "context",
    "ggml_backend_graph_compute": "backend",
    "ggml_backend_graph_compute_async": "backend",
    "ggml_backend_sched_graph_compute": "scheduler",
    "ggml_backend_sched_graph_compute_async": "scheduler",
    # A plan keeps its graph's nodes, so they can be checked here but not replaced temporarily.
    "ggml_backend_graph_plan_create": "planning backend",
}


def declare_shim(ggml: ModuleType) -> Shim:
    guard = _GraphGuard(ggml)
    wrappers = {name: partial(guard.compute_graph, kind) for name, kind in _ENTRY_POINTS.items()}
    description = (
        f"Graphs computed from Python, on ggml {guard.version}. "
        "Those that ggml_opt or other C code computes run unchecked."
    )
    return bindings.declare_wrappers(ggml, description, {**wrappers, **guard.schedulers.wrappers})


class _GraphGuard:
    def __init__(self, ggml: ModuleType) -> None:
        self._ggml = ggml
        self.version = bindings.get_version(ggml.lib)
        self._scanner = GraphScanner(ggml.ggml_tensor)
        self.schedulers = SchedulerHooks(ggml)

    def compute_graph(
        self, executor: str, original: Callable[..., Any], _: None, args: Any, kwargs: Any
    ) -> Any:
        graph_index, settings = 0 if executor == "graph" else 1, get_settings()
        graph = self._unwrap_graph(args[graph_index]) if len(args) > graph_index else None
        if settings.mode == "off" or graph is None:
            return run_unparsed("ggml", "ggml.graph", original, args, kwargs)
        try:
            calls = self._find_hazards(graph, executor, args[0], settings)
        except Exception as error:
            gap = f"a graph that could not be read ({error!r})"
            guard_status.record_unchecked("ggml", gap)
            policy.refuse_if_strict("ggml.graph", gap, settings)
            calls = {}
        if not calls:
            return original(*args, **kwargs)

        is_scheduled = executor == "scheduler"
        has_callback = is_scheduled and self.schedulers.has_user_callback(args[0])
        can_repair = executor != "planning backend" and not has_callback
        splitters: repair.Splitters = {}
        for index, call in calls.items():
            node = graph.nodes[index].contents
            if can_repair and (plan := repair.plan_chunks(self._ggml, node, call, settings.limit)):
                splitters[index] = partial(repair.split_node, node, call, plan)
            else:  # Checked first, so that an error names the node that has no repair.
                policy.check_calls(
                    [call], settings, lambda: None, partial(_format_size_hint, [call])
                )

        def run_chunked() -> Any:
            if is_scheduled:
                launch = partial(original, *args, **kwargs)
                return self.schedulers.run_chunked(args[0], launch, graph, splitters)
            chunked = ctypes.pointer(repair.split_graph(graph, splitters))
            return original(*args[:graph_index], chunked, *args[graph_index + 1 :], **kwargs)

        repairable = [calls[index] for index in splitters]
        format_hint = partial(_format_size_hint, repairable)
        chunked_repair = partial(policy.Repair, "chunked", run_chunked)
        chosen_repair = policy.check_calls(repairable, settings, chunked_repair, format_hint)
        return chosen_repair.run() if chosen_repair else original(*args, **kwargs)

    def _unwrap_graph(self, argument: object) -> Graph | None:
        """Dereference `argument` in any form that ctypes accepts. Return None for other values."""
        graph_type = self._ggml.ggml_cgraph
        if isinstance(argument, ctypes.POINTER(graph_type)):
            return argument.contents if argument else None
        graph = getattr(argument, "_obj", argument)  # `_obj` is what byref() refers to.
        return graph if isinstance(graph, graph_type) else None

    def _find_hazards(
        self, graph: Graph, executor: str, handle: Any, settings: Settings
    ) -> dict[int, Call]:
        calls, limit = {}, 0 if headroom.is_tracking_enabled else settings.limit
        for index in self._scanner.find_large_nodes(graph, limit):
            node = graph.nodes[index].contents
            target = Target("ggml", self.version, self._get_device(executor, handle, node))
            if call := describe_node(self._ggml, node, target):
                calls[index] = call
        if headroom.is_tracking_enabled:
            headroom.record_headroom(calls.values)
        return {
            index: call for index, call in calls.items() if policy.find_hazards([call], settings)
        }

    def _get_device(self, executor: str, handle: Any, node: Tensor) -> str:
        if executor in ("graph", "context"):
            return "cpu"
        backend = self.schedulers.get_backend(handle, node) if executor == "scheduler" else handle
        return bindings.parse_device_name(self._ggml.ggml_backend_name(backend))


def _format_size_hint(calls: list[Call]) -> str | None:
    """The planner's hint cannot derive the loop index from the shapes."""
    if len(calls) != 1 or len(calls[0].outputs) == 1:
        return None
    target, limit = calls[0].target, get_settings().limit
    max_count = planner.find_largest_size(lambda n: not describe_loop_index(n, target), limit + 1)
    return f"The largest tensor that fits has {max_count} elements."
