"""Runs one op at a large size and compares every element with the same op on small chunks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Takes the expression, the inputs, the sizes by name, and poisoned outputs if their shapes are
# known. Returns the outputs.
Runner = Callable[[str, list[Tensor], dict[str, int], list[Tensor]], Sequence[Tensor]]
# The period of the input data. It is prime, so a wrapped index reads a different value. Values
# are unique within a period, so sorts and maxima have no ties.
PERIOD = 2039
CHUNK_BYTES = 2**29
BLOCK_SIZE = 2**25
TOLERANCE = 0.03
GRID_ROWS = 65_472  # For kernels that put the batch on a short axis of the grid.


def evaluate_expression(expression: str, inputs: list[Tensor], names: dict[str, Any]) -> Any:
    base_names = {"torch": torch, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}
    return eval(expression, base_names | names | {f"x{i}": x for i, x in enumerate(inputs)})


def run_torch(
    expression: str, inputs: list[Tensor], sizes: dict[str, int], poisoned: list[Tensor]
) -> Sequence[Tensor]:
    poisoned.clear()  # The allocator reuses this memory for the op.
    results = evaluate_expression(expression, inputs, sizes)
    results = results if isinstance(results, tuple | list) else [results]
    return [result for result in results if isinstance(result, Tensor)]


def create_pattern(seed: int, dtype: torch.dtype, high: int | None) -> Tensor:
    order = torch.randperm(PERIOD, generator=torch.Generator().manual_seed(seed))
    if dtype.is_floating_point:
        return ((order - PERIOD // 2) / 512).to(dtype)
    return (order % high if high else order % 120 + 1).to(dtype)


class DifferentialTest:
    """`spec["cut"]` names the size to split, such as "N". Shapes and the expression may use it."""

    def __init__(self, spec: dict[str, Any], run: Runner) -> None:
        self.spec, self.run, self.split_dim = spec, run, spec["cut"]
        self.device = spec["device"]

    def get_sizes(self, n: int, start: int = 0) -> dict[str, Any]:
        return {**self.spec["sizes"], self.split_dim: n, "start": start, "T": self.get_dtype()}

    def get_dtype(self, name: str | None = None) -> torch.dtype:
        return getattr(torch, name or self.spec["dtype"])  # type: ignore[no-any-return]

    def get_input_layouts(self, n: int, strided: bool = False) -> list[Tensor]:
        """Return the inputs as meta tensors. If `strided`, apply `spec["stride"]`."""
        tensors = []
        for operand in self.spec["inputs"]:
            shape = [self.get_sizes(n).get(dim, dim) for dim in operand["shape"]]
            dtype = self.get_dtype(operand.get("dtype"))
            tensors.append(torch.empty(shape, dtype=dtype, device="meta"))
        if self.spec.get("permuted"):  # channels last, or a transposed matrix
            tensors[0] = tensors[0].movedim(1, -1).contiguous().movedim(-1, 1)
            tensors[0] = tensors[0].T.contiguous().T if tensors[0].dim() == 2 else tensors[0]
        for i in self.spec.get("spread", [0]) if strided and "stride" in self.spec else ():
            strides = list(tensors[i].stride())
            strides[self.spec["inputs"][i]["shape"].index(self.split_dim)] = self.spec["stride"]
            tensors[i] = tensors[i].new_empty_strided(tensors[i].shape, strides)
        return tensors

    def create_inputs(self, n: int, strided: bool = False) -> list[Tensor]:
        tensors = []
        for seed, layout in enumerate(self.get_input_layouts(n, strided)):
            values = create_pattern(seed, layout.dtype, self.spec["inputs"][seed].get("high"))
            values, count = values.to(self.device), layout.numel()
            flat = values.new_empty(count)
            flat[: count // PERIOD * PERIOD].view(-1, PERIOD).copy_(values)
            flat[count // PERIOD * PERIOD :] = values[: count % PERIOD]
            if layout.untyped_storage().nbytes() == flat.nbytes:
                tensors.append(flat.as_strided(layout.shape, layout.stride()))
            else:
                padded = values.new_empty_strided(layout.shape, layout.stride())
                tensors.append(padded.copy_(flat.view(layout.shape)))
        return tensors

    def run_small(self) -> int:
        """Measure output growth at two small sizes. Return the mismatch count of the larger."""
        self.unit = unit = self.spec["unit"]
        self.prototypes, outputs = (
            self.run(self.spec["call"], self.create_inputs(n), self.get_sizes(n), [])
            for n in (unit, 2 * unit)
        )
        self.growth = [
            [b - a for a, b in zip(small.shape, large.shape, strict=True)]
            for small, large in zip(self.prototypes, outputs, strict=True)
        ]
        return self.compare_chunks(self.create_inputs(2 * unit), outputs, 2 * unit, unit * 2 // 3)

    def get_output_layouts(self, n: int) -> list[Tensor]:
        layouts = []
        for prototype, growth in zip(self.prototypes, self.growth, strict=True):
            dims = zip(prototype.shape, growth, strict=True)
            shape = [max(dim + delta * (n - self.unit) // self.unit, 0) for dim, delta in dims]
            layouts.append(prototype.new_empty(shape, device="meta"))
        return layouts

    def run_large(self, n: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        inputs = self.create_inputs(n, strided=True)
        outputs = self.run(self.spec["call"], inputs, self.get_sizes(n), self.create_poisoned(n))
        if self.device != "cpu":
            torch.cuda.synchronize()
        return inputs, outputs

    def create_poisoned(self, n: int) -> list[Tensor]:
        """Return outputs with all bits set (NaN or -1), to detect unwritten elements."""
        return [
            torch.full((layout.nbytes,), 255, dtype=torch.uint8, device=self.device)
            .view(layout.dtype)
            .view(layout.shape)
            for layout in self.get_output_layouts(n)
        ]

    def compare_chunks(
        self, inputs: list[Tensor], outputs: Sequence[Tensor], n: int, step: int
    ) -> int:
        """An output whose shape does not depend on `n` is assumed to be a sum over the chunks."""
        reference = self.spec.get("reference")
        mismatch_count = 0
        totals: dict[int, Tensor] = {}
        for start in range(0, n, n if reference else step):
            count = n if reference else min(step, n - start)
            chunks = list(inputs)
            for i, operand in enumerate(self.spec["inputs"]):
                if self.split_dim in operand["shape"]:
                    chunk = inputs[i].narrow(operand["shape"].index(self.split_dim), start, count)
                    # Always copy: a single row counts as contiguous, but keeps its large stride.
                    chunks[i] = chunk.clone(memory_format=torch.contiguous_format)
            sizes = self.get_sizes(count, start)
            if reference:
                expected = run_torch(reference, chunks, sizes, [])
            else:
                expected = self.run(self.spec["call"], chunks, sizes, self.create_poisoned(count))
            for i, (actual, chunk) in enumerate(zip(outputs, expected, strict=True)):
                axis = next((axis for axis, delta in enumerate(self.growth[i]) if delta), None)
                if axis is None:
                    totals[i] = totals.get(i, 0) + chunk.double()
                else:
                    per_row = actual.shape[axis] / n
                    rows = actual.narrow(axis, round(start * per_row), round(count * per_row))
                    mismatch_count += count_mismatches(rows, chunk)
        return mismatch_count + sum(count_mismatches(outputs[i], totals[i]) for i in totals)

    def check_outputs(self, inputs: list[Tensor], outputs: Sequence[Tensor], n: int) -> int:
        if "stride" in self.spec:
            return self.compare_chunks(inputs, outputs, n, n)
        max_bytes = max(tensor.nbytes for tensor in (*inputs, *outputs))
        # Up to 2^24, an element count is exact in float32.
        chunk_bytes = 2**24 if self.spec.get("rounded") else CHUNK_BYTES
        step = max(min(chunk_bytes * n // max_bytes, n // 2), 1)
        step = step // self.unit * self.unit or step
        try:
            return self.compare_chunks(inputs, outputs, n, step)
        except RuntimeError as error:
            if step <= GRID_ROWS or isinstance(error, torch.OutOfMemoryError):
                raise
            return self.compare_chunks(inputs, outputs, n, GRID_ROWS)


def count_mismatches(actual: Tensor, expected: Tensor) -> int:
    if actual.shape != expected.shape or not actual.numel():
        return actual.numel()
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return 0
    if not (actual.is_floating_point() or actual.is_complex()):
        return int((actual != expected).sum())
    dtype = torch.promote_types(actual.dtype, torch.float32)
    bound = torch.finfo(actual.dtype).max
    mismatch_count = 0
    for pair in zip(*(x.reshape(-1).split(BLOCK_SIZE) for x in (actual, expected)), strict=True):
        a, b = (x.to(dtype) if x.is_complex() else x.to(dtype).clamp(-bound, bound) for x in pair)
        magnitude = float(b[: 2**16].abs().nan_to_num(0).clamp(max=2**15).mean())
        atol = TOLERANCE * magnitude + torch.finfo(actual.dtype).tiny / 256
        mismatch_count += int((~torch.isclose(a, b, TOLERANCE, atol, equal_nan=True)).sum())
    return mismatch_count
