"""Patches the names through which CuPy calls its own routines, so that every caller is guarded."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from bigsafe.patching import IncompatibleRuntimeError, Patch, Shim
from bigsafe.unparsed_calls import tolerate_unknown_arguments

from . import concatenate, matmul, quantiles, routines

Guard = Callable[..., Any]  # Takes the original, then the original's arguments.
# The parameters up to CuPy 14.2, and from 14.3. The number is their count.
_TAKE_GUARDS: dict[str, Guard] = {
    "a indices ldim_ cdim_ rdim_ index_range_ out": partial(routines.check_take, 7),
    "a indices out_block_size rdim_ index_range_ out": partial(routines.check_take, 6),
}
_PACKBITS_GUARDS = dict.fromkeys(("a a_size packed", "a a_size_ packed"), routines.check_packbits)


def declare_shim(cupy: ModuleType) -> Shim:
    """CuPy's other routines run on its elementwise and reduction kernels, which are 64-bit."""
    patches = [
        _patch_routine("cupy._core:matmul", "matmul", matmul.check_matmul),
        _patch_routine("cupy:matmul._func", "matmul", matmul.check_matmul),
        _patch_routine("cupy:matmul._ops_register._default_func", "matmul", matmul.check_matmul),
        _patch_routine("cupy:ndarray.__matmul__", "matmul", matmul.check_matmul),
        _patch_routine("cupy:ndarray.dot", "matmul", matmul.check_dot),
        _patch_routine("cupy._core:tensordot_core", "matmul", matmul.check_tensordot),
        _patch_routine("cupy._core:array", "concatenate", concatenate.check_array),
        _patch_routine(
            "cupy._core:concatenate_method", "concatenate", concatenate.check_concatenate
        ),
        _patch_routine("cupy._core._routines_math:scan_core", "cumsum", routines.check_scan),
        _patch_routine(
            "cupy._core._routines_statistics:_nanmedian", "nanmedian", routines.check_nanmedian
        ),
        _patch_routine(
            "cupy._statistics.order:_quantile_unchecked", "quantile", quantiles.check_quantile
        )._replace(parameters="a q"),
        _patch_kernel("cupy._core._routines_indexing:_take_kernel", "take", _TAKE_GUARDS),
        _patch_kernel("cupy._creation.matrix:_tri_kernel", "tri", {"m k out": routines.check_tri}),
        *(
            _patch_kernel(
                "cupy._binary.packing:_packbits_kernel", "packbits", _PACKBITS_GUARDS, order
            )
            for order in ("big", "little")
        ),
        _patch_kernel(
            "cupy.random._generator:RandomState._kernel_get_indices",
            "randint",
            {"csum indices": routines.check_randint},
        ),
    ]
    return Shim(
        "CuPy's own routines that count in 32 bits. "
        "Its calls of cuFFT, cuRAND, cuSOLVER and cuSPARSE, and cupyx, run unchecked.",
        patches,
    )


def _bind_guard(op: str, guard: Guard, original: Any) -> Callable[..., Any]:
    return tolerate_unknown_arguments("cupy", f"cupy.{op}", original, partial(guard, original))


def _patch_routine(target: str, op: str, guard: Guard) -> Patch:
    return Patch(target, partial(_bind_guard, op, guard))


def _patch_kernel(
    target: str, op: str, guards_by_parameters: Mapping[str, Guard], key: Hashable = None
) -> Patch:
    def build_replacement(kernel: Any) -> Any:
        parameters = " ".join(p.name for p in (*kernel.in_params, *kernel.out_params))
        if parameters not in guards_by_parameters:
            raise IncompatibleRuntimeError(f"{target} has the parameters {parameters!r}")
        # Like a kernel, and unlike a function, this does not bind to an instance.
        return staticmethod(_bind_guard(op, guards_by_parameters[parameters], kernel))

    return Patch(target, build_replacement, key=key)
