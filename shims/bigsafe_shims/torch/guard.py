"""Checks the calls of one aten overload, and passes, repairs or refuses each."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKeySet, _has_torch_function

from bigsafe import headroom, policy
from bigsafe.bounded_cache import BoundedCache
from bigsafe.eventlog import logger
from bigsafe.planning.calls import Call
from bigsafe.planning.limits import find_violations
from bigsafe.settings import Settings, override_settings

from . import describe, overloads
from .describe import Description, ShapeStatus, describe_unsplit_call
from .fast_path import generic_bounds
from .fast_path.cache_keys import build_cache_key_function
from .overloads import Arguments

_CHECK_CACHE_SIZE = 4096
_LIST_OP_PREFIXES = ("_foreach_", "_fused_ada", "_fused_sgd")


class NoViolation(Enum):
    WITHIN_LIMITS = auto()
    OUTPUTS_UNCHECKED = auto()  # The outputs must be checked after the op runs.


WITHIN_LIMITS, _OUTPUTS_UNCHECKED = NoViolation  # A global is faster to read than an enum member.
CheckResult = Description | NoViolation  # A `Description` is of a call that exceeds a limit.
Args = tuple[Any, ...]


class DispatchInfo(NamedTuple):
    redispatch_keyset: DispatchKeySet
    backend: str
    has_storage: bool
    is_dense: bool


def has_torch_function(args: Args, kwargs: Arguments) -> bool:
    """Return whether a subclass or a mode would intercept size reads. Lists are not searched."""
    return _has_torch_function((*args, *kwargs.values()) if kwargs else args)


class Guard:
    def __init__(self, name: str) -> None:
        self.overload = overload = overloads.get_overload(name)
        self.redispatch = overload.redispatch
        self._build_cache_key = build_cache_key_function(overload)
        self._cache = BoundedCache[Hashable, CheckResult](_CHECK_CACHE_SIZE)
        # An elementwise list op runs its fused kernel only if all its lists are dense and match.
        is_elementwise = name.startswith(_LIST_OP_PREFIXES) and overload.family != "_foreach_mm"
        self._first_list_index: int | None = None
        if is_elementwise and overload.list_parameters:
            self._first_list_index = overload.parameters.index(overload.list_parameters[0])

    def check_call(
        self, info: DispatchInfo, limit: int, args: Args, kwargs: Arguments
    ) -> CheckResult:
        try:
            if info.is_dense and not (
                self.overload.list_parameters or has_torch_function(args, kwargs)
            ):
                return self._check_cached(info, limit, args, kwargs)
            with DisableTorchFunction():
                if not info.is_dense:
                    if generic_bounds.compute_max_extent([*args, *kwargs.values()]) <= limit:
                        return _OUTPUTS_UNCHECKED
                elif self._first_list_index is None:
                    return self._check_cached(info, limit, args, kwargs)
                elif max(map(Tensor.numel, args[self._first_list_index]), default=0) <= limit:
                    return WITHIN_LIMITS
        except (TypeError, LookupError):
            pass  # An argument has a type that the fast paths do not support, or is unhashable.
        with DisableTorchFunction():
            return self._check_uncached(info, limit, self.overload.bind(args, kwargs))

    def _check_cached(
        self, info: DispatchInfo, limit: int, args: Args, kwargs: Arguments
    ) -> CheckResult:
        key = self._build_cache_key(info.backend, limit, *args, **kwargs)
        if (result := self._cache.get(key)) is None:
            result = self._check_uncached(info, limit, self.overload.bind(args, kwargs))
            if key:
                self._cache[key] = result
        return result

    def _check_uncached(self, info: DispatchInfo, limit: int, arguments: Arguments) -> CheckResult:
        overload, rule, description = self.overload, self.overload.rule, None
        try:
            if info.is_dense:
                if rule and rule.is_exempt and rule.is_exempt(arguments | {"op": overload.op}):
                    return WITHIN_LIMITS
                if headroom.is_tracking_enabled:
                    headroom.record_headroom(lambda: [self._describe_without_meta(arguments)])
                if generic_bounds.is_surely_small(overload, arguments, limit):
                    return WITHIN_LIMITS if rule and rule.signature else _OUTPUTS_UNCHECKED
                description = describe.describe_call(overload, arguments)
        except Exception:
            logger.exception("bigsafe: shape inference failed for a call of %s", overload.name)
        call, status = description or (describe_unsplit_call(overload, arguments), None)
        # Kernels return early when every output is empty.
        is_empty = status is ShapeStatus.RULE and not any(o.element_count for o in call.outputs)
        if find_violations(call, limit) and not is_empty:
            return Description(call, status or ShapeStatus.UNKNOWN)
        has_shapes = status in (ShapeStatus.RULE, ShapeStatus.INFERRED)
        return WITHIN_LIMITS if has_shapes else _OUTPUTS_UNCHECKED

    def _describe_without_meta(self, arguments: Arguments) -> Call:
        """Omit the outputs if only torch's slow meta kernels could infer their shapes."""
        if self.overload.rule and self.overload.rule.signature:
            return describe.describe_call(self.overload, arguments).call
        return describe_unsplit_call(self.overload, arguments)

    def run_call(
        self, check: CheckResult, info: DispatchInfo, settings: Settings, args: Args, kwargs: Any
    ) -> object:
        """Run a call whose `check` is not `WITHIN_LIMITS`, as the mode in `settings` requires."""
        overload = self.overload
        if isinstance(check, Description) and check.shape_status is not ShapeStatus.INVALID:
            if repair := self._apply_policy(check, info, settings, overload.bind(args, kwargs)):
                return _run_repair(repair)
            with override_settings(mode="off"):  # The decision covers the ops that this one calls.
                return self.redispatch(info.redispatch_keyset, *args, **kwargs)
        # An invalid call raises torch's own error here. If it does not, its outputs are checked.
        outputs = self.redispatch(info.redispatch_keyset, *args, **kwargs)
        with DisableTorchFunction():
            if check is _OUTPUTS_UNCHECKED and _compute_max_numel(outputs) <= settings.limit:
                return outputs
            arguments = overload.bind(args, kwargs)
            call = describe_unsplit_call(overload, arguments, outputs)
        check = Description(call, ShapeStatus.INFERRED)
        # The op can run again only if it has modified no input.
        can_rerun = overload.mutated_parameters == overload.out_parameters
        repair = self._apply_policy(check, info, settings, arguments, can_rerun)
        return _run_repair(repair) if repair else outputs

    def _apply_policy(
        self,
        description: Description,
        info: DispatchInfo,
        settings: Settings,
        arguments: Arguments,
        is_repairable: bool = True,
    ) -> policy.Repair | None:
        def search_repair() -> policy.Repair | None:
            if not (is_repairable and info.is_dense):
                return None
            # Imported lazily, because most processes never need a repair.
            from .repairs import find_repair
            from .repairs.request import Request

            keyset, limit = info.redispatch_keyset, settings.limit
            return find_repair(Request(self.overload, keyset, *description, arguments, limit))

        with DisableTorchFunction():
            return policy.check_calls([description.call], settings, search_repair)


def _run_repair(repair: policy.Repair) -> object:
    with (
        DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return repair.run()


def _compute_max_numel(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    return max(map(_compute_max_numel, value), default=0) if isinstance(value, list | tuple) else 0
