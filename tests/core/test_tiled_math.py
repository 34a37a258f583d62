import numpy as np
import pytest

from bigsafe.tiled_math import ArrayHooks, TiledMath, identity

NUMPY_HOOKS = ArrayHooks(
    namespace=np,
    upcast=identity,
    reduce_tile=lambda tile, reduction, axes: getattr(tile, reduction)(axes, keepdims=True),
    allocate=lambda like, shape: np.empty(shape, like.dtype),
)
TILED = TiledMath(NUMPY_HOOKS, limit=8)
X = np.random.default_rng(0).normal(size=(3, 21, 5))
parametrize_axes = pytest.mark.parametrize("axes", [(1,), (0, 2), (0, 1, 2)])


@parametrize_axes
@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
def test_reduction_matches_numpy(reduction, axes):
    out = TILED.reduce_tiles(TILED.allocate_statistic(X, axes), np.square, X, reduction=reduction)
    np.testing.assert_allclose(out, getattr(X**2, reduction)(axes, keepdims=True))


@parametrize_axes
def test_moments_match_numpy(axes):
    mean, variance = TILED.compute_moments(X, axes)
    np.testing.assert_allclose(mean, X.mean(axes, keepdims=True))
    np.testing.assert_allclose(variance, X.var(axes, keepdims=True))


@parametrize_axes
@pytest.mark.parametrize("is_log", [False, True])
def test_softmax_subtracts_the_maximum(is_log, axes):
    out, expected = np.empty_like(X), np.exp(X) / np.exp(X).sum(axes, keepdims=True)
    TILED.compute_softmax(out, X + 1000, axes, is_log)
    np.testing.assert_allclose(out, np.log(expected) if is_log else expected)
