"""Swaps bigsafe's dispatcher kernels for baselines, so that one process can time all variants.

Separate processes differ by more than a guard costs. Kernels are deregistered here, which is
safe only because no other thread is running.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import torch

import bigsafe  # noqa: F401
from bigsafe_shims.dynamo import hide_from_dynamo
from bigsafe_shims.torch import hooks, overloads

warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")


@contextmanager
def replace_guards(
    overload_names: Iterable[str], build_kernel: Callable[[str], object]
) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in overload_names:
            kernel = build_kernel(name)
            library.impl(name, kernel, "BackendSelect", with_keyset=True, allow_override=True)
        yield


def disable_guards(overload_names: Iterable[str]) -> AbstractContextManager[None]:
    """The dispatcher skips a fallthrough kernel, as it skips `BackendSelect` without bigsafe."""
    return replace_guards(overload_names, lambda _: torch.library.fallthrough_kernel)


@cache
def build_empty_kernel(name: str) -> Callable[..., object]:
    """Return a kernel that only redispatches: the minimum cost of any guard written in Python."""
    redispatch = overloads.get_overload(name).redispatch
    dispatch_infos = hooks._dispatch_infos

    def kernel(keyset, /, *args, **kwargs):
        info = dispatch_infos.get(keyset.raw_repr()) or hooks._build_dispatch_info(keyset)
        return redispatch(info.redispatch_keyset, *args, **kwargs)

    hide_from_dynamo(kernel)
    return kernel


def list_hooked_overloads() -> list[str]:
    return [key.split("/")[1] for key in hooks._library._op_impls]


def find_called_overloads(workload: Callable[[], object]) -> set[str]:
    called_names = set()

    def record_call(name, /, *args, **kwargs):
        called_names.add(name)
        return build_empty_kernel(name)(*args, **kwargs)

    hide_from_dynamo(record_call)
    with replace_guards(list_hooked_overloads(), lambda name: partial(record_call, name)):
        workload()
    return called_names


# Each context manager takes the names of the overloads that the workload calls.
VARIANT_CONTEXTS = {
    "unguarded": disable_guards,
    "control": disable_guards,
    "guarded": nullcontext,
    "empty kernels": partial(replace_guards, build_kernel=build_empty_kernel),
}
