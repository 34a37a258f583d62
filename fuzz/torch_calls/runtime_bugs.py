"""The classes of call that torch gets wrong without bigsafe.

tests/shims/torch/test_runtime_bugs.py shows each of them.
"""

import re

import torch
from torch._prims_common import suggest_memory_format

from fuzz.runner import KnownRuntimeBugError
from fuzz.torch_calls.op_call import OpCall
from fuzz.torch_calls.sampler import TensorSpec

NON_CONTIGUOUS_OUT = "the kernel misplaces elements in, or changes the strides of, a strided out="
NON_CONTIGUOUS_INPUT = "the kernel ignores the strides of an input"
HALF_HISTOGRAM = "histc computes the bins of 16-bit floats in 16 bits"
BATCH_STRIDE = "the kernel steps through all batch axes by the stride of the last one"
BROADCAST_PIVOTS = "ldl_solve does not broadcast its pivots"
FRACTIONAL_RANGE = "an integer range divides by a step that it has truncated to 0"
NON_FINITE_GRID = "grid_sampler_2d_backward writes out of bounds for a NaN coordinate"
BYTE_IMAGE_OUT = "uint8 interpolation writes out of bounds of a strided out="
NARROW_IMAGE = "antialiased or uint8 interpolation misreads an image that is one pixel wide"
WINDOW_INDEX = "channels-last max_pool3d omits the depth from the index of a lowest value"
CONJUGATE_OUT = "a batched product mishandles a column-major output with the conjugate bit"
EMPTY_ADDMV = "addmv does not broadcast its addend if the matrix has no columns"
EMPTY_MARGIN_LOSS = "a margin loss leaves its reduction of an empty batch uninitialized"
HALF_SGD = "fused SGD does not update the vectorized part of 16-bit parameters"

_ZEROS_PADDING = 0
_NO_REDUCTION = 0
# For each leading argument of an op, the number of its axes that are not batch axes.
_CORE_RANKS = {
    **dict.fromkeys(("tril", "triu"), (2,)),
    **dict.fromkeys(("linalg_lu_solve", "linalg_ldl_solve", "lu_unpack"), (2, 1)),
}
_SMOOTH_UPSAMPLES = re.compile(r"_?upsample_(bilinear|bicubic|lanczos|inter_area)2d(_aa)?")
_MISREADING_OPS = re.compile(
    r"_ctc_loss|attention|_masked_softmax|(batch|native_group)_norm|median.dim"
)
_MISWRITING_OPS = re.compile(r"softmax|_pad|pool|im2col|col2im|bicubic2d_backward|_aa")


def find_layout_bug(op_name: str, form: str) -> str | None:
    """Return the bug to assume if the unguarded result differs from that of contiguous copies."""
    if op_name in ("bmm", "baddbmm") and form in ("out", "in_place"):
        return CONJUGATE_OUT
    if _MISREADING_OPS.search(op_name):
        return NON_CONTIGUOUS_INPUT
    return NON_CONTIGUOUS_OUT if form == "out" and _MISWRITING_OPS.search(op_name) else None


def _has_uniform_batch(spec: TensorSpec, core_rank: int) -> bool:
    """Whether the stride of the last batch axis leads from each matrix to the next."""
    axes = list(zip(spec.values.shape, spec.strides, strict=True))[:-core_rank]
    expected_stride = axes[-1][1] if axes else 0
    for length, stride in reversed(axes):
        if length > 1 and stride != expected_stride:
            return False
        expected_stride *= length
    return True


def _is_dense_batch(spec: TensorSpec) -> bool:
    """Whether a kernel uses the tensor with no copy."""
    tensor = spec.build_tensor()
    return tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())


def _may_run_channels_last(spec: TensorSpec) -> bool:
    """With one channel, a tensor is contiguous and channels-last at once."""
    tensor = spec.build_tensor()
    return not tensor.is_contiguous() or suggest_memory_format(tensor) == torch.channels_last_3d


def check_call(call: OpCall, form: str) -> None:
    """Raise KnownRuntimeBugError before `call` runs, as most of these bugs corrupt the heap."""
    args = call.args
    for spec, core_rank in zip(args, _CORE_RANKS.get(call.name, ()), strict=False):
        if _is_dense_batch(spec) and not _has_uniform_batch(spec, core_rank):
            raise KnownRuntimeBugError(BATCH_STRIDE)
    if call.name == "histc":
        x, options = args[0].build_tensor(), args[1:]
        if x.element_size() == 2 and (x.histc(*options) != x.float().histc(*options)).any():
            raise KnownRuntimeBugError(HALF_HISTOGRAM)
    elif call.name == "linalg_ldl_solve":
        batches = [spec.values.shape[:-2] for spec in args[::2]]
        if batches[0].numel() < torch.broadcast_shapes(*batches).numel():
            raise KnownRuntimeBugError(BROADCAST_PIVOTS)
    elif call.name == "max_pool3d_with_indices" and _may_run_channels_last(args[0]):
        x = args[0].build_tensor()
        maxima, indices = call.op(x, *args[1:])
        is_lowest = maxima == (-torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
        if x.shape[-3] > 1 and (is_lowest & (indices < x.shape[-2] * x.shape[-1])).any():
            raise KnownRuntimeBugError(WINDOW_INDEX)
    elif call.name == "addmv" and not args[1].values.numel():
        if (
            call.op(*(spec.build_tensor() for spec in args), **call.kwargs).shape
            != args[1].values.shape[:1]
        ):
            raise KnownRuntimeBugError(EMPTY_ADDMV)
    elif call.name in ("multi_margin_loss", "multilabel_margin_loss_forward"):
        if not args[0].values.numel() and args[-1] != _NO_REDUCTION:
            raise KnownRuntimeBugError(EMPTY_MARGIN_LOSS)
    elif call.name == "_fused_sgd_":
        if args[0][0].values.element_size() == 2 and torch.__version__ < "2.16":
            raise KnownRuntimeBugError(HALF_SGD)
    elif call.name == "range.step":
        dtype = call.kwargs["dtype"]
        if dtype and not dtype.is_floating_point and abs(args[2]) < 1:
            raise KnownRuntimeBugError(FRACTIONAL_RANGE)
    elif _SMOOTH_UPSAMPLES.fullmatch(call.name):
        x, output_width = args[0], args[1][-1]
        is_byte = x.values.dtype == torch.uint8
        has_odd_stride = x.values.shape[-1] == 1 and x.strides[-1] != 1
        is_separable = is_byte or call.name.endswith("_aa")
        is_narrow = is_separable and output_width == 1 and torch.__version__ < "2.16"
        if is_narrow or (is_byte and has_odd_stride):
            raise KnownRuntimeBugError(NARROW_IMAGE)
    elif call.name == "grid_sampler_2d" and "backward" in form:
        grid, padding_mode = args[1].values, args[3]
        if padding_mode != _ZEROS_PADDING and not grid.isfinite().all():
            raise KnownRuntimeBugError(NON_FINITE_GRID)


def check_out(call: OpCall, out_specs: list[TensorSpec]) -> None:
    """Raise KnownRuntimeBugError if the kernel would write out of the bounds of an `out=`."""
    if call.name in ("tril", "triu", "lu_unpack", "linalg_lu"):
        if not all(_has_uniform_batch(spec, 2) for spec in out_specs):
            raise KnownRuntimeBugError(BATCH_STRIDE)
    elif _SMOOTH_UPSAMPLES.fullmatch(call.name) and out_specs:
        out = out_specs[0].build_tensor()
        # An image that is one pixel wide is contiguous whatever its last stride is.
        if out.dtype == torch.uint8 and not (out.is_contiguous() and out.stride(-1) == 1):
            raise KnownRuntimeBugError(BYTE_IMAGE_OUT)
