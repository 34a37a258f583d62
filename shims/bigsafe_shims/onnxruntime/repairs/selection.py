"""Checks a run that exceeds a limit, and selects its repair."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod

import numpy as np

from bigsafe import policy
from bigsafe.errors import IndexOverflowError
from bigsafe.planning.calls import Call, Operand
from bigsafe.settings import Settings

from ..errors import ShapeMismatchError
from ..execution import memory
from ..execution.buffers import HOST, Buffer, Buffers, Destinations, Device, RunOptions, Session
from ..execution.session_cache import captures_graph
from ..loaded_model import LoadedModel
from ..loading.graph import MAX_VALUE_ELEMENTS, VALUE_TYPES
from ..run_options import UNTRACKED_CONFIG, get_run_config
from ..session_options import get_session_config
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_dims import Feeds
from ..shape_inference.symbolic_shapes import SymbolicShapes
from ..split_rules.independence import is_random
from . import cuda_kernels
from .batch_axes import INVALID_SIZE_ERRORS, BatchSplitter
from .partitioner import ExecutionPlan, build_plan, get_working_device

_MAX_SMALL_FEED_ELEMENTS = 2**22


@dataclass
class _PlanCacheEntry:
    hazards: list[policy.Hazard]
    may_launch: bool
    launch_plan: ExecutionPlan | None = None  # the entire run as one kernel launch
    staged_plan: ExecutionPlan | None = None


@dataclass(frozen=True)
class OversizedRun:
    model: LoadedModel
    session: Session
    feeds: Buffers
    outputs: Destinations
    run_options: RunOptions
    settings: Settings
    readback_shapes: Feeds = field(default_factory=dict)  # from a first run
    extra_output_names: tuple[str, ...] = ()  # intermediates that a repair also returns

    @property
    def unsupported_run_option(self) -> str | None:
        """An option that may add feeds that bigsafe cannot inspect, or otherwise alter the run."""
        config = get_run_config(self.run_options)
        # Untracked options can conceal only an adapter, which needs overridable inputs.
        is_harmless = config is UNTRACKED_CONFIG and not self.model.has_overridable_inputs
        return None if is_harmless else config.unsupported_option

    @property
    def unsupported_options(self) -> list[str]:
        """The active options that are not known to apply to an auxiliary session."""
        options = get_session_config(self.session).unsupported_options
        return [*dict.fromkeys(options), *filter(None, [self.unsupported_run_option])]

    def check_run(self) -> policy.Repair | None:
        """Return a repair that produces a Buffer for each output, or None to run unchanged."""
        try:
            calls = [hazard.call for hazard in self._cache_entry.hazards]
        except Exception:
            # The oversized nodes cannot be identified, but the run is known to be too large.
            return policy.check_calls([self._describe_unsplit_run()], self.settings, lambda: None)
        repair = policy.check_calls(calls, self.settings, self._find_repair, self._format_hint)
        return repair and repair._replace(run=partial(self._run_repair, repair.run))

    @property
    def _splitter(self) -> BatchSplitter:
        return BatchSplitter(self.model, self.feeds, self.settings)

    def _find_repair(self) -> policy.Repair | None:
        if self.unsupported_run_option:
            return None
        if launch := self._create_staged_repair(self._get_launch_plan()):
            return launch
        is_staged = self._cache_entry.staged_plan and not self.unsupported_options
        has_readback = self.readback_shapes or self.extra_output_names
        can_split = not (is_staged or has_readback or captures_graph(self.session))
        if can_split and (
            run := self._splitter.find_split(self._cache_entry.hazards, self.outputs)
        ):
            return policy.Repair("chunked", partial(run, self.session, self.run_options))
        return self._create_staged_repair(self.get_staged_plan())

    def _format_hint(self) -> str | None:
        lines = [self._splitter.format_size_hint()]
        if options := self.unsupported_options:
            lines.append(f"No auxiliary session is known to honour {', '.join(options)}.")
        return "\n  ".join(filter(None, lines))

    def _run_repair(self, run: Callable[[], Buffers]) -> Buffers:
        try:
            return run()
        except ShapeMismatchError as error:
            raise self.build_refusal(error) from error

    def build_refusal(self, cause: Exception) -> IndexOverflowError:
        """Record that the repair of this run failed, and return the error to raise."""
        calls = [Call("onnx.run", self.model.target, (), ())]
        with suppress(Exception):
            calls = [hazard.call for hazard in self._cache_entry.hazards] or calls
        return policy.build_repair_failure(calls, self.settings, cause)

    def _describe_unsplit_run(self) -> Call:
        feeds = {**self.feeds, **self.readback_shapes}
        element_count = int(self._infer_shapes().compute_max_element_count(feeds))
        largest = Operand.create("its largest tensor", (element_count,), 1)
        return Call("onnx.run", self.model.target, (largest,), ())

    def describe_calls(self) -> list[Call]:
        return list(self._splitter.describe_calls(self._resolve_shapes()).values())

    def _infer_shapes(self, decompose: bool = False) -> SymbolicShapes:
        has_readback = bool(self.readback_shapes)
        return self.model.infer_shapes(
            self.feeds, lowered=decompose, reads_back_shapes=has_readback
        )

    def _resolve_shapes(self, decompose: bool = False) -> ResolvedShapes:
        return ResolvedShapes(self._infer_shapes(decompose), {**self.feeds, **self.readback_shapes})

    def _get_launch_plan(self) -> ExecutionPlan | None:
        entry = self._cache_entry
        if entry.may_launch and not entry.launch_plan:
            plan = self._build_plan()
            entry.launch_plan = plan if plan and plan.is_single_launch else None
            entry.may_launch = entry.launch_plan is not None
        return entry.launch_plan

    def get_staged_plan(self) -> ExecutionPlan | None:
        entry = self._cache_entry
        if not entry.staged_plan:
            entry.staged_plan = self._build_plan() or self._build_plan(decompose=True)
        return entry.staged_plan

    def _create_staged_repair(self, plan: ExecutionPlan | None) -> policy.Repair | None:
        if (
            plan is None
            or not all(map(memory.has_array_library, self._get_devices(*self.feeds.values())))
            or not self.model.initializers.are_files_unchanged()
            or self.unsupported_options
        ):
            return None
        for name, output in self.outputs.items():
            planned = plan.sizes.get_shape(plan.outputs[name]), plan.outputs[name].dtype
            if isinstance(output, Buffer) and (output.shape, output.dtype) != planned:
                return None
        extra_outputs = dict.fromkeys(self.extra_output_names, get_working_device(self.session))
        outputs = {**extra_outputs, **self.outputs}
        run = partial(plan.run, self.session, self.feeds, outputs, self.run_options)
        is_rerouted = any(stage.action == "rerouted" for stage in plan.stages)
        return policy.Repair("rerouted" if is_rerouted else "chunked", run)

    def _get_devices(self, *feeds: Buffer) -> set[Device]:
        """Return the devices of `feeds` and of the outputs."""
        return {x if isinstance(x, Device) else x.device for x in (*feeds, *self.outputs.values())}

    @cached_property
    def _is_on_device(self) -> bool:
        """Whether the large feeds and the outputs are all on the session's CUDA device."""
        large_feeds = (f for f in self.feeds.values() if prod(f.shape) > _MAX_SMALL_FEED_ELEMENTS)
        devices = self._get_devices(*large_feeds)
        return HOST not in devices and devices == {get_working_device(self.session)}

    @cached_property
    def _cache_entry(self) -> _PlanCacheEntry:
        feeds = tuple((name, f.shape, _read_shape_data(f)) for name, f in self.feeds.items())
        readback = frozenset((name, value.shape) for name, value in self.readback_shapes.items())
        output_names = *self.outputs, *self.extra_output_names
        key = feeds, readback, output_names, self.settings, self._is_on_device
        if not (entry := self.model.plans.get(key)):
            hazards = policy.find_hazards(self.describe_calls(), self.settings)
            has_kernel = len(hazards) == 1 and hazards[0].call.op in cuda_kernels.KERNEL_OPS
            entry = _PlanCacheEntry(hazards, has_kernel and self._is_on_device)
            self.model.plans[key] = entry
        return entry

    def _build_plan(self, decompose: bool = False) -> ExecutionPlan | None:
        original = self._resolve_shapes()
        try:
            sizes = self._resolve_shapes(decompose)
        except (KeyError, *INVALID_SIZE_ERRORS):
            return None
        # With random ops, a second run would have other shapes than those that were read back.
        if self.readback_shapes and any(map(is_random, sizes.nodes)):
            return None
        for name in self.outputs:
            expected = original.get_shape(original.symbolic.outputs[name])
            if expected not in (None, sizes.get_shape(sizes.symbolic.outputs[name])):
                return None
        calls = self._splitter.describe_calls(sizes).items()
        oversized = {node for node, call in calls if policy.find_hazards([call], self.settings)}
        names = [*self.outputs, *self.extra_output_names]
        use_kernels = self._is_on_device and cuda_kernels.can_compile(
            get_working_device(self.session)
        )
        return build_plan(self.model, sizes, oversized, self.settings.limit, names, use_kernels)


def _read_shape_data(feed: Buffer) -> bytes | None:
    """Return the contents of `feed` if shapes can depend on them."""
    if prod(feed.shape) > MAX_VALUE_ELEMENTS or feed.dtype not in VALUE_TYPES:
        return None
    is_readable = feed.device == HOST or hasattr(feed.owner, "numpy")
    return np.asarray(feed).tobytes() if is_readable and feed.pointer else None
