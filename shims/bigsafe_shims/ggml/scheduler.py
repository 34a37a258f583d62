"""Graphs that run through ``ggml_backend_sched``, which assigns and allocates the nodes itself."""

import ctypes
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from . import bindings, repair
from .bindings import Graph, Tensor

_SUCCESS = 0


class SchedulerHooks:
    def __init__(self, ggml: ModuleType) -> None:
        pointer, bind = ctypes.c_void_p, partial(bindings.bind_function, ggml.lib)
        self._ggml = ggml
        self._with_user_callback: set[int | None] = set()
        # ggml-python's binding of this function truncates the returned pointer to an int.
        self._get_assigned = bind("ggml_backend_sched_get_tensor_backend", *[pointer] * 3)
        self._set_callback = bind("ggml_backend_sched_set_eval_callback", None, *[pointer] * 3)
        self._compute = bind("ggml_backend_graph_compute", ctypes.c_int, pointer, pointer)
        names = "ggml_backend_sched_set_eval_callback", "ggml_backend_sched_free"
        self.wrappers = dict.fromkeys(names, self._track_callback)

    def get_backend(self, scheduler: Any, node: Tensor) -> Any:
        """Return the backend assigned to `node`, or else the first one that supports it."""
        ggml = self._ggml
        count = ggml.ggml_backend_sched_get_n_backends(scheduler)
        backends = [ggml.ggml_backend_sched_get_backend(scheduler, i) for i in range(count)]
        capable = (backend for backend in backends if ggml.ggml_backend_supports_op(backend, node))
        return self._get_assigned(scheduler, ctypes.byref(node)) or next(capable, backends[-1])

    def has_user_callback(self, scheduler: Any) -> bool:
        """A scheduler has a single eval callback, which a repair needs."""
        return _get_address(scheduler) in self._with_user_callback

    def run_chunked(
        self, scheduler: Any, launch: Callable[[], int], graph: Graph, splitters: repair.Splitters
    ) -> int:
        """Call `launch`, computing chunks instead of the nodes of `graph` in `splitters`.

        The eval callback runs before (`ask`) and after each node's launch. It cannot skip the
        node, but it can turn the node into a no-op between the two calls.
        """
        by_address = {_get_address(graph.nodes[i]): splitter for i, splitter in splitters.items()}
        ops = {address: self._ggml.ggml_tensor.from_address(address).op for address in by_address}
        statuses: list[int] = []
        errors: list[BaseException] = []

        def eval_callback(tensor: Any, ask: bool, _: object) -> bool:
            node = tensor.contents
            address = ctypes.addressof(node)
            if address not in by_address:
                return False
            node.op = self._ggml.GGML_OP_NONE if ask else ops[address]
            if not ask:
                try:
                    chunks = ctypes.byref(repair.copy_graph(graph, by_address[address]()))
                    statuses.append(self._compute(self.get_backend(scheduler, node), chunks))
                except BaseException as error:  # ctypes would print and discard it.
                    errors.append(error)
            return True

        callback = self._ggml.ggml_backend_sched_eval_callback(eval_callback)
        self._set_callback(scheduler, callback, None)
        try:
            statuses.append(launch())
        finally:
            self._set_callback(scheduler, None, None)
            for address, op in ops.items():  # A failed launch skips the second callback.
                self._ggml.ggml_tensor.from_address(address).op = op
        if errors:
            raise errors[0]
        return next((status for status in statuses if status != _SUCCESS), _SUCCESS)

    def _track_callback(self, original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        scheduler, *callback = [*args, *kwargs.values()][:2]
        if any(callback):
            self._with_user_callback.add(_get_address(scheduler))
        else:
            self._with_user_callback.discard(_get_address(scheduler))
        return result


def _get_address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
