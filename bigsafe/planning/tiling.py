"""Splits one shape into tiles, for repairs that iterate over it with ops that are 64-bit safe."""

from collections.abc import Collection, Iterator, Sequence
from math import prod
from typing import Any

from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Target

# Tiles are upcast, and several temporaries of their size are alive at once.
TILE_ELEMENTS = 2**24
Slices = tuple[slice, ...]


def iterate_tile_groups(
    shape: Sequence[int],
    limit: int,
    reduced_axes: Collection[int] = (),
    unsplit_axes: Collection[int] = (),
    order: Sequence[int] = (),
    max_elements: int = TILE_ELEMENTS,
) -> Iterator[list[Slices]]:
    """Yield lists of the tiles that differ only along `reduced_axes`. Axes split in `order`."""
    labels = tuple(None if axis in unsplit_axes else str(axis) for axis in range(len(shape)))
    order = order or range(len(shape))
    permuted = Operand.create(
        "", tuple(shape[a] for a in order), 1, axes=tuple(labels[a] for a in order)
    )
    min_elements = prod(shape[axis] for axis in unsplit_axes)
    plan = planner.plan_chunks(
        Call("", Target("", "", ""), (permuted,), ()), max(min(limit, max_elements), min_elements)
    )
    assert plan is not None
    tiled = Operand.create("", tuple(shape), 1, axes=labels)
    for group in plan._replace(summed_labels=frozenset(map(str, reduced_axes))).iterate_groups():
        yield [tiled.get_slices(chunk) for chunk in group]


def iterate_tiles(
    shape: Sequence[int],
    limit: int,
    unsplit_axes: Collection[int] = (),
    max_elements: int = TILE_ELEMENTS,
) -> Iterator[Slices]:
    """Yield tiles in row-major order."""
    return (
        tile
        for (tile,) in iterate_tile_groups(
            shape, limit, unsplit_axes=unsplit_axes, max_elements=max_elements
        )
    )


def slice_broadcast(tensor: Any, tile: Slices) -> Any:
    """Return the view of `tensor` that broadcasts to `tile`."""
    pairs = zip(tensor.shape, tile[len(tile) - tensor.ndim :], strict=True)
    return tensor[tuple(slice(None) if n == 1 else span for n, span in pairs)]
