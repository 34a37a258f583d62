"""Hooks aten ops in torch's dispatcher, which every thread and every entry point calls."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch._C import DispatchKey, DispatchKeySet

from bigsafe import settings
from bigsafe.patching import Shim
from bigsafe.planning.limits import SMALL_SPAN
from bigsafe_shims.dynamo import hide_from_dynamo

from . import autograd_hooks, op_classification, overloads
from .fast_path import op_bounds
from .guard import WITHIN_LIMITS, DispatchInfo, Guard, has_torch_function

_KEYS_AFTER_GUARD = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_DENSE_BACKENDS = ("CPU", "CUDA", "XPU", "MPS")
_LAYOUT_PREFIXES = ("", "Sparse", "SparseCsr", "Quantized", "Mkldnn", "NestedTensor")
_STORAGE_BACKENDS = {prefix + backend for prefix in _LAYOUT_PREFIXES for backend in _DENSE_BACKENDS}
# Never released: deregistering a kernel crashes the threads that are running it.
_library = torch.library.Library("aten", "IMPL")
_dispatch_infos: dict[int, DispatchInfo] = {}
# After a failed installation, the kernels that are already registered only redispatch.
_is_rolled_back = False
_REQUIRED_NAMES = [
    f"torch._C:{name}"
    for name in (
        *("DispatchKeySet.raw_repr", "DispatchKeySet.remove", "DispatchKey.PythonDispatcher"),
        *("DispatchKeySet.highestPriorityTypeId", "_DispatchOperatorHandle.redispatch_boxed"),
        *("_DisableAutocast", "_AutoDispatchBelowADInplaceOrView"),
    )
]


def declare_shim(module: ModuleType) -> Shim:
    categories = op_classification.classify_overloads()
    # A factory already has a kernel for this key. It calls its ``out=`` form, which is hooked.
    factories = op_classification.list_registered("BackendSelect")
    kernels = {
        name: _build_fast_kernel(name) if name in op_bounds.BOUNDS else _build_kernel(name)
        for name, category in categories.items()
        if category in op_classification.CHECKED_CATEGORIES and name not in factories
    }
    counts = Counter(categories.values())
    detail = ", ".join(f"{counts[c]} {c.value}" for c in op_classification.OpCategory if counts[c])
    register = partial(_register_kernels, kernels)
    return Shim(f"By aten overload: {detail}.", [autograd_hooks.PATCH], _REQUIRED_NAMES, register)


def _register_kernels(kernels: dict[str, Callable[..., object]]) -> None:
    global _is_rolled_back
    for kernel in (_build_kernel("mm"), _build_fast_kernel("mm")):
        hide_from_dynamo(kernel)
    Guard("mm")  # Guards are built on first use, when an error would fail the user's call.
    try:
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "BackendSelect", with_keyset=True)
    except Exception:
        _is_rolled_back = True
        _dispatch_infos.clear()
        raise


def _build_dispatch_info(keyset: DispatchKeySet) -> DispatchInfo:
    keys = keyset & _KEYS_AFTER_GUARD
    # PythonDispatcher has top priority and stays in every set. Inductor times real calls under it.
    backend = keys.remove(DispatchKey.PythonDispatcher).highestPriorityTypeId().name
    backend = "Undefined" if _is_rolled_back else backend
    has_storage, is_dense = backend in _STORAGE_BACKENDS, backend in _DENSE_BACKENDS
    info = _dispatch_infos[keyset.raw_repr()] = DispatchInfo(keys, backend, has_storage, is_dense)
    return info


def _build_kernel(name: str) -> Callable[..., object]:
    guard: Guard | None = None  # Built on first use, to keep the import fast.

    def run_guarded(keyset: DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        nonlocal guard
        guard = guard or Guard(name)
        info = _dispatch_infos.get(keyset.raw_repr()) or _build_dispatch_info(keyset)
        active_settings = settings.get_settings()
        # Sizes are read only after this test: those of fake tensors are symbolic.
        if info.has_storage and active_settings.mode != "off":
            check = guard.check_call(info, active_settings.limit, args, kwargs)
            if check is not WITHIN_LIMITS:
                return guard.run_call(check, info, active_settings, args, kwargs)
        return guard.redispatch(info.redispatch_keyset, *args, **kwargs)

    return run_guarded


def _build_fast_kernel(name: str) -> Callable[..., object]:
    bound, run_guarded = op_bounds.BOUNDS[name], _build_kernel(name)
    redispatch = overloads.get_overload(name).redispatch

    def run_fast_path(keyset: DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        info = _dispatch_infos.get(keyset.raw_repr()) or _build_dispatch_info(keyset)
        if info.is_dense and not has_torch_function(args, kwargs):
            try:
                is_small = SMALL_SPAN >= bound(*args, **kwargs) <= settings.min_configured_limit
            except Exception:
                is_small = False
            if is_small:
                return redispatch(info.redispatch_keyset, *args, **kwargs)
        return run_guarded(keyset, *args, **kwargs)

    return run_fast_path
