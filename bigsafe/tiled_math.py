"""Elementwise maps, reductions, softmax and moments in tiles, for any array library."""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from math import prod
from types import ModuleType
from typing import Any, Literal, NamedTuple

from bigsafe.planning.tiling import Slices, iterate_tile_groups, slice_broadcast

Array = Any  # A torch, NumPy or CuPy array.
Elementwise = Callable[..., Array]
Reduction = Literal["sum", "max", "min"]
_BINARY_OP_NAMES = {"sum": "add", "max": "maximum", "min": "minimum"}


class ArrayHooks(NamedTuple):
    namespace: ModuleType  # Provides exp, log, add, maximum and minimum.
    upcast: Callable[[Array], Array]  # Converts half precision to float32.
    # Reduces a tile along the axes, if any, and keeps them. Returns the accumulation dtype.
    reduce_tile: Callable[[Array, Reduction, tuple[int, ...]], Array]
    # Allocates the shape on the array's device, in the dtype that `upcast` gives the array.
    allocate: Callable[[Array, Sequence[int]], Array]
    # The order in which to split the array's axes. Empty means row-major.
    get_axis_order: Callable[[Array], Sequence[int]] = lambda array: ()


def identity(x: Array) -> Array:
    return x


class TiledMath(NamedTuple):
    """Each `function` receives upcast tiles of `arrays`, of at most `limit` elements.

    `axes` are non-negative. Arithmetic is in place where possible, to bound the temporaries.
    """

    hooks: ArrayHooks
    limit: int

    def _apply(self, function: Elementwise, arrays: Sequence[Array], tile: Slices) -> Array:
        return function(*(self.hooks.upcast(slice_broadcast(array, tile)) for array in arrays))

    def map_tiles(self, out: Array, function: Elementwise, *arrays: Array) -> None:
        """Compute ``out[...] = function(*arrays)``."""
        order = self.hooks.get_axis_order(out)
        for (tile,) in iterate_tile_groups(out.shape, self.limit, order=order):
            out[(*tile, ...)] = self._apply(function, arrays, tile)

    def reduce_tiles(
        self, out: Array, function: Elementwise, *arrays: Array, reduction: Reduction = "sum"
    ) -> Array:
        """Reduce ``function(*arrays)`` into `out`, which broadcasts to the shape of `arrays[0]`."""
        x, combine = arrays[0], getattr(self.hooks.namespace, _BINARY_OP_NAMES[reduction])
        axes = [a for a, n in enumerate((1,) * (x.ndim - out.ndim) + out.shape) if n == 1]

        def reduce_tile(tile: Slices) -> Array:
            tile_axes = tuple(a for a in axes if tile[a].stop - tile[a].start != 1)
            return self.hooks.reduce_tile(self._apply(function, arrays, tile), reduction, tile_axes)

        order = self.hooks.get_axis_order(x)
        for group in iterate_tile_groups(x.shape, self.limit, axes, order=order):
            target = slice_broadcast(out, group[0])
            target[...] = reduce(combine, map(reduce_tile, group)).reshape(target.shape)
        return out

    def allocate_statistic(self, x: Array, axes: Collection[int]) -> Array:
        """Allocate the result of reducing `x` along `axes`, which are kept with length 1."""
        return self.hooks.allocate(x, [1 if a in axes else n for a, n in enumerate(x.shape)])

    def compute_mean(self, axes: Collection[int], function: Elementwise, *arrays: Array) -> Array:
        mean = self.reduce_tiles(self.allocate_statistic(arrays[0], axes), function, *arrays)
        mean /= prod(arrays[0].shape[axis] for axis in axes)
        return mean

    def compute_moments(
        self, x: Array, axes: Collection[int], is_centered: bool = True
    ) -> tuple[Array, Array]:
        """Return the mean (zero unless `is_centered`) and the mean squared deviation from it."""

        def square_deviation(x: Array, mean: Array) -> Array:
            deviation = x - mean
            deviation *= deviation
            return deviation

        if is_centered:
            mean = self.compute_mean(axes, identity, x)
        else:
            mean = self.allocate_statistic(x, axes)
            mean[...] = 0
        return mean, self.compute_mean(axes, square_deviation, x, mean)

    def compute_softmax(
        self, out: Array, x: Array, axes: Collection[int], is_log: bool, maximum: Array = None
    ) -> None:
        """Pass the `maximum` of `x` along `axes` if the library can compute it without tiles."""
        namespace = self.hooks.namespace

        def exponentiate(x: Array, maximum: Array) -> Array:
            shifted = x - maximum
            return namespace.exp(shifted, out=shifted)

        def normalize(x: Array, maximum: Array, normalizer: Array) -> Array:
            if is_log:
                result = x - maximum
                result -= normalizer
            else:
                result = exponentiate(x, maximum)
                result /= normalizer
            return result

        if maximum is None:
            maximum = self.allocate_statistic(x, axes)
            self.reduce_tiles(maximum, identity, x, reduction="max")
        normalizer = self.reduce_tiles(self.allocate_statistic(x, axes), exponentiate, x, maximum)
        if is_log:
            namespace.log(normalizer, out=normalizer)
        self.map_tiles(out, normalize, x, maximum, normalizer)
