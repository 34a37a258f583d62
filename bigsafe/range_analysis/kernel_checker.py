"""Analyses the launches of a hand-written kernel, and passes each overflow to the policy."""

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache

from bigsafe import guard_status, policy
from bigsafe.bounded_cache import BoundedCache
from bigsafe.eventlog import logger
from bigsafe.planning.calls import Operand
from bigsafe.policy import OverflowReport
from bigsafe.range_analysis.backward import find_overflows
from bigsafe.range_analysis.forward import Ranges
from bigsafe.range_analysis.ir import Graph
from bigsafe.range_analysis.launch import Launch
from bigsafe.settings import Settings

_LAUNCH_CACHE_SIZE = 8192  # About the number of distinct token counts in a server's batches.


class IRUnavailableError(Exception):
    """The kernel has no IR that can be analysed."""


class WideningError(Exception):
    """The kernel cannot be recompiled safely with 64-bit indices."""


class KernelChecker[WidenedKernel]:
    """Checks one compiled kernel. A subclass loads its IR, and may recompile it in 64 bits."""

    guard_name: str
    fix_hint: str

    def __init__(self, kernel_name: str) -> None:
        self.op = f"{self.guard_name}.{kernel_name}"
        self._load_error: str | None = None
        self._known_safe = BoundedCache[Hashable, None](_LAUNCH_CACHE_SIZE)
        cache = lru_cache(_LAUNCH_CACHE_SIZE)
        self._is_safe = cache(lambda graph, launch: not find_overflows(Ranges(graph, launch)))
        self._get_report = cache(self._build_report)

    def load_graph(self) -> Graph:
        raise NotImplementedError

    def widen_kernel(self, launch: Launch) -> WidenedKernel | None:
        return None

    def check_cached(
        self,
        describe_launch: Callable[[], tuple[Launch, list[Operand]]],
        build_key: Callable[[], Hashable],
        settings: Settings,
    ) -> WidenedKernel | None:
        """Return the kernel to launch in place of this one, or None to launch this one, or raise.

        `build_key` cheaply returns all that `describe_launch` reads: model layers repeat a launch.
        """
        try:
            if (key := (settings.limit, build_key())) in self._known_safe:
                return None
        except Exception:  # An argument has a type that `build_key` does not support.
            key = None
        if policy.is_exempt(self.op, settings):
            return None
        try:
            graph, (launch, operands) = self._graph, describe_launch()
            # A server's sizes differ between launches, so most are found safe by size class.
            is_safe = self._is_safe(graph, launch.size_class)
            report = None if is_safe else self._get_report(graph, launch)
        except Exception as error:
            reason = f"{self.op}: {_format_error(error)}"
            guard_status.record_unchecked(self.guard_name, reason)
            policy.refuse_if_strict(self.op, reason, settings)
            return None
        if report is None:
            self._known_safe[key] = None
            return None
        return policy.decide_launch(self.op, operands, report, settings)

    @cached_property
    def _graph(self) -> Graph:
        if self._load_error is None:
            try:
                return self.load_graph()
            except Exception as error:  # Cached, so that later launches do not retry.
                self._load_error = _format_error(error)
        raise IRUnavailableError(self._load_error)

    def _build_report(self, graph: Graph, launch: Launch) -> OverflowReport[WidenedKernel] | None:
        if not (sites := find_overflows(Ranges(graph, launch))):
            return None
        site, kernel, reason = sites[0], None, None
        try:
            kernel = self.widen_kernel(launch)
        except WideningError as error:
            reason = str(error)
        except Exception:  # An internal error must end in a refusal, not an unchecked launch.
            logger.exception("bigsafe: widening %s failed", self.op)
            reason = "Recompiling it with 64-bit indices failed."
        quantity = f"32-bit index at {site.line}"
        return OverflowReport(quantity, site.value, site.limit, self.fix_hint, kernel, reason)


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, IRUnavailableError) else repr(error)
