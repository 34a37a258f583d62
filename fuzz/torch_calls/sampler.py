"""Draws shapes, dtypes, values and memory layouts from one seed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FULL_FLOATS = (torch.float32, torch.float64)
FLOATS = (*FULL_FLOATS, *FULL_FLOATS, *HALVES)
COMPLEX = (torch.complex64, torch.complex128)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REALS = (*FLOATS, *INTEGERS)
NUMBERS = (*REALS, *COMPLEX)
ALL_DTYPES = (*NUMBERS, torch.bool)
# Only some ops have kernels for these.
RARE_DTYPES = (torch.uint16, torch.uint32, torch.uint64, torch.complex32)
INDEX_DTYPES = (torch.int64, torch.int64, torch.int32)

_LAYOUTS = ("contiguous", "permuted", "transposed", "channels_last", "strided", "far_apart")
_FAR_STRIDE = 5003
_GAP_VALUE = 1


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """The values and layout of a tensor, from which each run builds its own copy."""

    values: Tensor
    strides: tuple[int, ...]
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False
    is_differentiable: bool = True
    has_fixed_dtype: bool = False  # The op accepts no other, whatever the dtype of its data.

    def build_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        values, shape = self.values, self.values.shape
        span = 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, self.strides, strict=True))
        # Some kernels access any tensor as if it were contiguous, which must not corrupt the heap.
        size = self.offset + max(span, values.numel())
        buffer = torch.full([size], _GAP_VALUE, dtype=dtype or values.dtype)
        tensor = buffer.as_strided(shape, self.strides, self.offset)
        tensor = tensor.conj() if self.is_conj else tensor
        tensor = torch._neg_view(tensor) if self.is_neg else tensor
        self._select_stored(tensor).copy_(self._select_stored(values))
        return tensor.detach()

    def _select_stored(self, tensor: Tensor) -> Tensor:
        if 0 not in self.strides:
            return tensor
        return tensor[tuple(slice(None if stride else 1) for stride in self.strides)]

    def assert_layout_unchanged(self, tensor: Tensor) -> None:
        """Check that `tensor` has its strides, and that the storage around it is unwritten."""
        if tensor.shape == self.values.shape and tensor.numel():
            axes = zip(tensor.shape, tensor.stride(), self.strides, strict=True)
            assert all(n < 2 or new == old for n, new, old in axes), f"{self} has new strides"
        if tensor.shape == self.values.shape and not tensor.is_contiguous():
            buffer = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            changed = buffer != _GAP_VALUE
            changed.as_strided(tensor.shape, self.strides, self.offset).fill_(False)
            assert not changed.any(), f"storage outside {self} was written"

    def __repr__(self) -> str:
        has_non_finite = not self.values.isfinite().all()
        flags = " conj" * self.is_conj + " neg" * self.is_neg + " non-finite" * has_non_finite
        dtype = str(self.values.dtype).removeprefix("torch.")
        return f"<{dtype}{list(self.values.shape)} strides {list(self.strides)}{flags}>"


class Sampler(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.allows_empty = self.draw_bool(0.05)
        self.allows_non_finite = self.draw_bool(0.15)
        self._contiguous_probability = self.choice([1, 0.6, 0.3, 0])

    def draw_bool(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def draw_length(self, maximum: int = 6) -> int:
        if self.allows_empty and self.draw_bool(0.25):
            return 0
        return self.randint(1, maximum)

    def draw_shape(self, rank: int | None = None, max_elements: int = 300) -> list[int]:
        rank = self.choice([0, *[1, 2, 2, 3, 3, 4] * 5]) if rank is None else rank
        shape: list[int] = []
        for remaining in range(rank, 0, -1):
            budget = max_elements // max(prod(shape), 1)
            shape.append(
                self.draw_length(max(min(int(1.6 * budget ** (1 / remaining)), budget), 1))
            )
        self.shuffle(shape)
        return shape

    def draw_axis(self, shape: Sequence[int]) -> int:
        rank = max(len(shape), 1)
        return self.randrange(-rank, rank)

    def draw_ints(self, count: int, low: int, high: int) -> list[int]:
        return [self.randint(low, high) for _ in range(count)]

    def draw_broadcast_shape(self, shape: Sequence[int]) -> list[int]:
        """Return a shape that broadcasts to `shape`."""
        start = self.choice([0, self.randint(0, len(shape))])
        return [1 if self.draw_bool(0.25) else n for n in shape[start:]]

    def draw_scalar(self, dtype: torch.dtype) -> complex:
        if dtype.is_complex:
            return self.choice([0, 1, 0.5, 1 - 2j])
        return self.choice([0, 1, 2, -0.75, 1.3] if dtype.is_floating_point else [0, 1, 2, 3])

    def draw_values(self, shape: Sequence[int], dtype: torch.dtype, ties: bool = False) -> Tensor:
        """Return finite values. With `ties`, many are equal or zero."""
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(tuple(shape), dtype=dtype, generator=self.generator)
            return values.round() if ties and not dtype.is_complex else values
        high = 2 if ties or dtype == torch.bool else self.choice([5, 100])
        return self.draw_indices(shape, high, -high * dtype.is_signed).to(dtype)

    def draw_uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.rand(tuple(shape), dtype=dtype, generator=self.generator)

    def draw_indices(self, shape: Sequence[int], stop: int, start: int = 0) -> Tensor:
        return torch.randint(start, max(stop, start + 1), tuple(shape), generator=self.generator)

    def add_non_finite(self, values: Tensor) -> Tensor:
        is_inexact = values.is_floating_point() or values.is_complex()
        if self.allows_non_finite and is_inexact and values.numel() and self.draw_bool(0.7):
            values = values.clone(memory_format=torch.contiguous_format)
            for _ in range(self.choice([1, 1, 3, 12])):
                special = self.choice([torch.nan, torch.inf, -torch.inf])
                values.view(-1)[self.randrange(values.numel())] = special
        return values

    def draw_tensor(
        self, shape: Sequence[int], dtype: torch.dtype, ties: bool = False
    ) -> TensorSpec:
        values = self.add_non_finite(self.draw_values(shape, dtype, ties))
        return self.draw_layout(values, can_expand=True)

    def draw_optional(self, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec | None:
        return self.draw_tensor(shape, dtype) if self.draw_bool(0.7) else None

    def draw_layout(
        self, values: Tensor, can_expand: bool = False, is_differentiable: bool = True
    ) -> TensorSpec:
        """With `can_expand`, an axis may get stride 0 and so repeat its first values."""
        if self.draw_bool(self._contiguous_probability):
            return make_contiguous_spec(values, is_differentiable)
        layout, shape, order = self.choice(_LAYOUTS), values.shape, list(range(values.dim()))
        if layout == "channels_last":
            order = order[:1] + order[2:] + order[1:2]
        elif layout == "transposed":
            order[-2:] = order[-2:][::-1]
        elif layout == "permuted" or (layout != "contiguous" and self.draw_bool(0.3)):
            self.shuffle(order)
        expanded_axis = self.choice(order) if order and can_expand and self.draw_bool(0.1) else None
        strides, stride = [0] * len(order), 1
        for axis in reversed(order):
            if layout == "strided":
                stride = self.choice([stride, stride + 1, 2 * stride])
            elif layout == "far_apart" and axis == order[0]:
                stride += _FAR_STRIDE
            if axis != expanded_axis:
                strides[axis], stride = stride, stride * max(shape[axis], 1)
        is_inexact = values.is_floating_point() or values.is_complex()
        return TensorSpec(
            values,
            tuple(strides),
            offset=self.choice([0, 0, 3]),
            is_conj=values.is_complex() and self.draw_bool(0.3),
            is_neg=is_inexact and self.draw_bool(0.06),
            is_differentiable=is_differentiable,
        )


def make_contiguous_spec(values: Tensor, is_differentiable: bool = True) -> TensorSpec:
    strides = torch.empty(values.shape, device="meta").stride()
    return TensorSpec(values, strides, is_differentiable=is_differentiable)
