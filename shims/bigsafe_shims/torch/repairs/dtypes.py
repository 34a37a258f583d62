"""The dtypes in which repairs compute and accumulate."""

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
_ACCUMULATION_DTYPES = {
    **dict.fromkeys(HALF_DTYPES, torch.float32),
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.is_mps and tensor.dtype not in HALF_DTYPES:
        return tensor.dtype  # MPS has no 64-bit floats.
    return _ACCUMULATION_DTYPES.get(tensor.dtype, tensor.dtype)


def upcast_to_opmath(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor
