"""Guards every GEMM and GEMV binding of a module, identified by its name and parameter names."""

import re
from functools import partial
from types import ModuleType
from typing import Any

from bigsafe import headroom, policy, settings
from bigsafe.patching import IncompatibleRuntimeError, Patch, Shim

from .describe import Arguments, Gemm, describe_gemm, format_version
from .fast_path import Binding, add_fast_path
from .groups import expand_groups
from .repair import Library, find_repair

_BINDING_NAME = re.compile(r"[sdcz]?gem[mv](3m)?(Grouped)?(Strided)?(Batched)?(Ex)?(_64)?")


def declare_shim(cublas: ModuleType) -> Shim:
    is_cupy = hasattr(cublas, "gemmEx")
    attributes = {_to_camel_case(name): name for name in dir(cublas)}
    required = "gemmEx", "gemmStridedBatchedEx", "getVersion", "getPointerMode"
    if missing := [name for name in required if name not in attributes]:
        raise IncompatibleRuntimeError(f"{cublas.__name__} has no binding of {', '.join(missing)}")
    gemm, strided, version, mode = (getattr(cublas, attributes[name]) for name in required)
    library = Library(gemm, strided, version, mode, None if is_cupy else cublas.get_stream)
    prefixes = ("cupy", "cupy.cublas") if is_cupy else ("nvmath",)
    patches = [
        Patch(
            f"{cublas.__name__}:{attribute}",
            partial(_build_guard, library, name, tuple(f"{p}.{attribute}" for p in prefixes)),
        )
        for name, attribute in attributes.items()
        if _BINDING_NAME.fullmatch(name)
    ]
    description = f"{len(patches)} GEMM and GEMV bindings. Other cuBLAS calls run unchecked."
    return Shim(description, patches)


def _to_camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def normalize_name(name: str) -> str:
    return name.lower().replace("_", "")


def parse_parameters(binding: Binding) -> list[str]:
    """Parse the C signature that starts a Cython docstring. Return [] if it has other syntax."""
    signature = (binding.__doc__ or "").partition("\n")[0]
    is_supported = re.fullmatch(r"\w+\([\w ,]*\).*", signature)
    return re.findall(r"(\w+)[,)]", signature) if is_supported else []


def _build_guard(
    library: Library, name: str, aliases: tuple[str, ...], original: Binding
) -> Binding:
    parameters = {normalize_name(parameter): parameter for parameter in parse_parameters(original)}
    if "handle" not in parameters:
        raise IncompatibleRuntimeError(f"the signature of {name} cannot be parsed")

    def check_call(*args: Any) -> Any:
        # `arguments` owns the scalar arrays of a grouped GEMM until the repair has run.
        current, arguments = settings.get_settings(), dict(zip(parameters, args, strict=True))
        if current.mode != "off" and (gemms := _parse_gemms(name, arguments)):
            version = format_version(library.get_version(gemms[0].handle))
            calls = [describe_gemm(name, gemm, version, aliases) for gemm in gemms]
            if headroom.is_tracking_enabled:
                headroom.record_headroom(lambda: calls)
            if repair := policy.check_calls(calls, current, partial(find_repair, library, gemms)):
                return repair.run()
        return original(*args)

    return add_fast_path(original, parameters, check_call)


def _parse_gemms(name: str, arguments: dict[str, Any]) -> list[Gemm]:
    """Return [] for `arguments` that the binding or cuBLAS rejects with its own error."""
    try:
        groups: list[Arguments] = (
            expand_groups(name, arguments)
            if "Grouped" in name
            # CuPy also takes its own pointer objects, which have no __index__.
            else [{key: value.__int__() for key, value in arguments.items()}]
        )
    except (AttributeError, IndexError, TypeError, ValueError):
        return []
    gemms = [Gemm.from_arguments(name[0], group) for group in groups]
    return list(filter(None, gemms)) if all(gemms) else []
