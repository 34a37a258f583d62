"""Prevents the reuse of code under settings that would have compiled it differently."""

import hashlib
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch._inductor.codecache import PyCodeCache

from bigsafe import settings
from bigsafe.guard_status import record_unchecked
from bigsafe.instrumentation import install_on_import
from bigsafe.patching import Shim, wrap_callable

from .. import runtime_checks
from ..hooks import GUARD_NAME
from ..method_patches import Wrapped, wrap_method
from ..runtime_checks import KERNEL_OP, TEMPLATE_OP, is_repair_enabled

_PACKAGE_MODULE = "torch.export.pt2_archive._package"
_PACKAGE_DESCRIPTION = "the code of an AOTInductor package"


def track_precompiled_code() -> None:
    patch = wrap_callable(f"{_PACKAGE_MODULE}:AOTICompiledModel.__init__", _record_package)
    install_on_import(GUARD_NAME, _PACKAGE_MODULE, Shim(_PACKAGE_DESCRIPTION, [patch]))
    if PyCodeCache.modules:
        record_unchecked(GUARD_NAME, "graphs that were compiled before the guard was installed")


@cache
def _hash_sources() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _get_repair_flags() -> tuple[bool, bool]:
    return is_repair_enabled(KERNEL_OP), is_repair_enabled(TEMPLATE_OP)


def _extend_cache_key(wrapped: Wrapped, details: Any) -> None:
    wrapped()
    # One string, because the key is a pickle, whose bytes depend on which objects are shared.
    details.bigsafe = f"{_hash_sources()} {_get_repair_flags()} {settings.get_settings().limit}"


def _check_compiled_graph(wrapped: Wrapped, graph: Any) -> None:
    """Runs both for newly compiled code and for cached code."""
    wrapped()
    context, flags = TracingContext.try_get(), _get_repair_flags()
    if context and not all(flags) and runtime_checks.__name__ in graph.source_code:
        guard = Guard(GlobalStateSource(), partial(_guard_repair_flags, flags=flags))
        context.guards_context.dynamo_guards.add(guard)
    if graph.fx_kwargs.get("cpp_wrapper") and settings.get_settings().mode != "off":
        record_unchecked(
            GUARD_NAME, "the calls of aten kernels in graphs compiled with cpp_wrapper"
        )


def _guard_repair_flags(builder: Any, guard: Guard, flags: tuple[bool, bool]) -> None:
    code, scope = [f"bigsafe_repairs() == {flags}"], {"bigsafe_repairs": _get_repair_flags}
    builder.add_python_lambda_leaf_guard_to_root(code, code.copy(), scope)


def _record_package(wrapped: Wrapped, _: object, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if settings.get_settings().mode != "off":
        record_unchecked(GUARD_NAME, _PACKAGE_DESCRIPTION)


PATCHES = [
    # AOTAutograd's cache key is a subclass of this one.
    wrap_method("codecache:FxGraphHashDetails.__init__", _extend_cache_key),
    wrap_method("output_code:CompiledFxGraph.post_compile", _check_compiled_graph),
]
