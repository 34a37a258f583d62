"""Splits labelled operands into chunks that are within the limits."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, product
from typing import NamedTuple

from bigsafe.planning.calls import Call, Operand
from bigsafe.planning.limits import LIMITS, find_operand_violations, find_violations

# A grid-stride loop adds its step to an index, which can wrap from here on.
MAX_CHUNK_ELEMENTS = 2**30
# Leaves room within 1 GiB for contiguous copies, upcast copies and accumulators.
CHUNK_BYTES = 2**28
IN_PLACE_CHUNK_BYTES = 2**30
UNLIMITED_BYTES = sys.maxsize  # Only the limits then cause splits.
# A sum's chunks are read and written in higher precision, so other axes are split first.
_SUM_PENALTY = 4

Sizes = dict[str, int]
Chunk = dict[str, slice]


class Halo(NamedTuple):
    """Along `label`, each step of a chunk moves `stride` through `operand` and reads `extent`."""

    operand: str
    label: str
    stride: int
    extent: int
    length: int = sys.maxsize  # of the operand's axis


class ChunkPlan(NamedTuple):
    extents: Sizes
    sizes: Sizes
    summed_labels: frozenset[str]  # reduced labels that are actually split

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Chunks that accumulate into the group slice of an output are consecutive."""
        labels = sorted(self.extents, key=lambda label: label in self.summed_labels)
        for slices in product(*(self.list_slices(label) for label in labels)):
            yield dict(zip(labels, slices, strict=True))

    def iterate_groups(self) -> Iterator[list[Chunk]]:
        """Yield lists of the chunks that differ only along the summed labels."""
        output_labels = [label for label in self.extents if label not in self.summed_labels]
        return (
            list(group)
            for _, group in groupby(self.iterate_chunks(), lambda p: [p[a] for a in output_labels])
        )

    def starts_sum(self, chunk: Chunk) -> bool:
        return not any(chunk[label].start for label in self.summed_labels)

    def completes_sum(self, chunk: Chunk, output: Operand) -> bool:
        """Whether `chunk` is the last one that accumulates into its slice of `output`."""
        return all(
            chunk[a].stop == self.extents[a] for a in self.summed_labels if a not in output.axes
        )

    def list_slices(self, label: str) -> list[slice]:
        extent, size = self.extents[label], self.sizes[label] or 1
        return [slice(start, min(start + size, extent)) for start in range(0, extent or 1, size)]


def get_chunk_sizes(chunk: Chunk) -> Sizes:
    return {label: span.stop - span.start for label, span in chunk.items()}


def get_extents(operands: Sequence[Operand]) -> Sizes:
    return {a: n for o in operands for a, n in zip(o.axes, o.shape, strict=True) if a}


@lru_cache(maxsize=256)
def fits_in_place(view: Operand, limit: int, extra: tuple[str, ...]) -> bool:
    """Whether a kernel may take `view` without a copy. Slicing never shrinks a stride."""
    return not find_operand_violations(view, min(limit, MAX_CHUNK_ELEMENTS), extra)


@lru_cache(maxsize=256)
def plan_chunks(
    call: Call, limit: int, chunk_bytes: int = CHUNK_BYTES, halos: tuple[Halo, ...] = ()
) -> ChunkPlan | None:
    """Return chunk sizes start which every operand, once contiguous, is within the limits.

    An operand with a halo is described by its steps along that label, not by its length.
    """
    extents = get_extents(call.operands)
    reduced = {label for label in extents if any(label not in o.axes for o in call.outputs)}
    sizes = dict(extents)
    while True:
        chunks = [_describe_chunk(operand, sizes, halos) for operand in call.operands]
        labels = _find_labels_for_limits(chunks, call, limit)
        labels = labels or _find_labels_for_memory(chunks, chunk_bytes)
        if not labels:
            break
        # An operand without the label is read once per slice. Ties go to the outermost axis.
        label = min(
            labels,
            key=lambda label: (
                sum(chunk.nbytes for chunk in chunks if label not in chunk.axes)
                * (_SUM_PENALTY if label in reduced else 1)
            ),
        )
        sizes[label] = round_down_to_power_of_two(sizes[label])
    if any(find_operand_violations(chunk, limit, call.limits) for chunk in chunks):
        return None
    return ChunkPlan(extents, sizes, frozenset(a for a in reduced if sizes[a] < extents[a]))


def _describe_chunk(operand: Operand, sizes: Sizes, halos: tuple[Halo, ...]) -> Operand:
    """Return a contiguous chunk of `operand`, labelled only where it can be split further."""
    lengths = {
        halo.label: min((sizes[halo.label] - 1) * halo.stride + halo.extent, halo.length)
        for halo in halos
        if halo.operand == operand.name
    }
    axes = tuple(label if label and sizes[label] > 1 else None for label in operand.axes)
    return operand.resize_axes(sizes | lengths).to_contiguous()._replace(axes=axes)


def round_down_to_power_of_two(size: int) -> int:
    """Return the largest power of two strictly under `size`. It keeps the chunks aligned."""
    return 1 << ((size - 1).bit_length() - 1)


def _find_labels_for_limits(chunks: list[Operand], call: Call, limit: int) -> list[str]:
    for chunk in chunks:
        for violation in find_operand_violations(
            chunk, min(limit, MAX_CHUNK_ELEMENTS), call.limits
        ):
            measure = LIMITS[violation.quantity].measure
            extents = get_extents([chunk])
            reducing = [
                a
                for a in extents
                if measure(chunk.resize_axes({a: 1}).to_contiguous()) < violation.value
            ]
            # Two axes can tie for the longest, so that no single split lowers the quantity.
            if reducing or extents:
                return reducing or [max(extents, key=extents.__getitem__)]
    return []


def _find_labels_for_memory(chunks: list[Operand], chunk_bytes: int) -> list[str]:
    splittable = [chunk for chunk in chunks if get_extents([chunk])]
    if sum(chunk.nbytes for chunk in splittable) <= chunk_bytes:
        return []
    return list(get_extents([max(splittable, key=lambda chunk: chunk.nbytes)]))


def find_largest_size(fits: Callable[[int], bool], too_large: int) -> int:
    """Return the largest size under `too_large` for which `fits` holds, or 0."""
    return bisect_left(range(1, too_large), True, key=lambda size: not fits(size))


def format_size_hint(call: Call, limit: int) -> str:
    """Name the largest size of one axis start which `call` would be within the limits."""
    if not any(
        find_operand_violations(o.to_contiguous(), limit, call.limits) for o in call.operands
    ):
        return "Contiguous copies of the strided tensors would fit."
    for label, extent in get_extents(call.operands).items():

        def fits(size: int, label: str = label) -> bool:
            views = tuple(operand.resize_axes({label: size}) for operand in call.operands)
            return not find_violations(call._replace(inputs=views, outputs=()), limit)

        if size := find_largest_size(fits, extent):
            operand = next(o for o in call.operands if label in o.axes)
            return format_axis_hint(size, operand.axes.index(label), operand.name, extent)
    return f"The largest tensor that fits has {limit} elements."


def format_axis_hint(size: int, axis: int, name: str, extent: int) -> str:
    return f"The largest size that fits is {size} on axis {axis} of {name!r} (now {extent})."
