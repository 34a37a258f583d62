"""Checks the matrix layouts that nvmath-python creates for cuBLASLt. There is no repair."""

from functools import partial
from operator import index
from types import ModuleType
from typing import Any

from bigsafe import guard_status, policy, settings
from bigsafe.kernels.view import ITEMSIZES
from bigsafe.patching import Patch, Shim
from bigsafe.planning.calls import Call, Operand, Shape, Target
from bigsafe.planning.limits import find_violations
from bigsafe.planning.split_rules import GEMM
from bigsafe.unparsed_calls import tolerate_unknown_arguments

from .describe import DTYPES, format_version
from .fast_path import Binding

_GUARD_NAME, _OP = "nvmath.cublasLt", "cublas.ltMatmul"
_MAX_ITEMSIZE = max(ITEMSIZES.values())


def declare_shim(lt: ModuleType) -> Shim:
    target = f"{lt.__name__}:matrix_layout_create"
    return Shim(
        "A leading dimension past the limit is refused. Other large matrices run unchecked.",
        [Patch(target, partial(_build_guard, lt), "type rows cols ld")],
        [f"{lt.__name__}:get_version"],
    )


def _build_guard(lt: ModuleType, create_layout: Binding) -> Binding:
    def check_layout(type: int, rows: int, cols: int, ld: int) -> Any:
        current, (short, long) = settings.get_settings(), sorted((index(rows), index(cols)))
        if current.mode != "off" and max(long, _MAX_ITEMSIZE) * index(ld) > current.limit:
            target = Target("cublas", format_version(lt.get_version()), "cuda")
            itemsize = ITEMSIZES.get(DTYPES.get(type, ""), 1)

            def describe_layout(shape: Shape) -> Call:
                matrix = Operand.create("matrix", shape, itemsize, (index(ld), 1))
                return Call(_OP, target, (matrix,), (), GEMM.limits, aliases=("nvmath.matmul",))

            # The axis order is set later, and either order is possible if both axes fit in `ld`.
            wide, tall = describe_layout((short, long)), describe_layout((long, short))
            _check_cases(wide if long <= ld else tall, wide if long == ld else tall, current)
        return create_layout(type, rows, cols, ld)

    return tolerate_unknown_arguments(_GUARD_NAME, _OP, create_layout, check_layout)


def _check_cases(best: Call, worst: Call, current: settings.Settings) -> None:
    has_known_bug = any(
        e.quantity in GEMM.limits for e in find_violations(best, settings.INT32_MAX)
    )
    if current.mode == "strict" or has_known_bug:
        policy.check_calls([best if has_known_bug else worst], current, lambda: None)
    elif find_violations(worst, settings.INT32_MAX) and not current.allows([_OP, *worst.aliases]):
        guard_status.record_unchecked(
            _GUARD_NAME, f"a product with a matrix of {list(worst.inputs[0].shape)}"
        )
