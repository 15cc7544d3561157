"""The XLA stages in float32, where rounding is amplified: at and near identical inputs."""

import math

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

from ntkbatch import stax
from ntkbatch._core import compat
from ntkbatch._program import angles

RELU = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def strokes(n):
    """Images like handwritten digits: few grey levels, and patches that are blank or shared."""
    random = np.random.default_rng(1)
    images = random.integers(0, 3, (n, 6, 6, 1)) * (random.random((n, 6, 6, 1)) < 0.3) / 2
    images[1:, :3] = images[0, :3]
    return images.astype("float32")


def conv(W_std, b_std):
    return stax.Conv(1, (3, 3), padding="SAME", W_std=W_std, b_std=b_std)


def assert_like_double(network, x1, x2):
    with compat.enable_x64(True), unoptimized():
        exact = np.asarray(network.kernel_fn(x1, x2, "ntk", backend="reference"))
    assert_close(network.kernel_fn(x1, x2, "ntk", backend="xla"), exact, 1e-5)


def test_polynomials_reach_the_rounding_error(dtype):
    gap = np.r_[np.geomspace(1e-20, 1, 200), np.linspace(1, 1.999, 200)].astype(dtype)
    wide = gap.astype("float64")
    t = 2 * np.arctan2(np.sqrt(wide), np.sqrt(2 - wide))
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(jax.jit(angles.angle)(gap), t, rtol=6 * eps)
    found = jax.jit(angles.excess)(t.astype(dtype))
    np.testing.assert_allclose(found, np.sin(t) - t * np.cos(t), rtol=10 * eps, atol=2 * eps)


@pytest.mark.parametrize("features", [3, 784])
@pytest.mark.parametrize("second", [None, np.copy])
def test_diagonal_and_its_gradient_are_exact(features, second):
    x = normal(50, features)

    def trace(x):
        ntk = RELU.kernel_fn(x, second and x + 0, "ntk", backend="xla")
        return ntk.trace(), ntk.diagonal()

    gradient, diagonal = jax.jit(jax.grad(trace, has_aux=True))(x)
    np.testing.assert_allclose(diagonal, (x.astype(float) ** 2).mean(1), rtol=1e-6)
    assert_close(gradient, 2 * x / features, 2e-6)


def test_parallel_and_opposite_inputs():
    x = np.linspace(-3, 3, 9, dtype="float32")[:, None]
    assert_close(RELU.kernel_fn(x, x / 3, "ntk", backend="xla"), np.maximum(x * x.T / 3, 0), 1e-6)


def test_large_variances_do_not_overflow():
    layers = [layer for w in range(1, 16) for layer in (stax.Dense(1, w), stax.Relu())]
    network = stax.serial(*layers, stax.Dense(1))
    nngp, ntk = network.kernel_fn(np.ones((2, 3)), None, ("nngp", "ntk"), backend="xla")
    np.testing.assert_allclose(nngp, math.factorial(15) ** 2 / 2**15, rtol=1e-5)
    np.testing.assert_allclose(ntk, 16 * nngp, rtol=1e-5)


def test_identical_patches():
    x = strokes(6)
    for W_std, b_std in [(1.4, 0.0), (0.1, 0.5), (0.5, 0.5), (1.0, 1.0)]:
        network = stax.serial(*[conv(W_std, b_std), stax.Relu()] * 5, stax.Flatten())
        assert_like_double(network, x, x[:5])


def test_identical_patches_across_pools():
    x, pool = strokes(6), stax.AvgPool((2, 2), (2, 2))
    for W_std, b_std in [(1.4, 0.0), (0.1, 0.5), (0.5, 0.3), (0.5, 1.0), (0.7, 1.0)]:
        stage = [conv(W_std, b_std), stax.Relu()] * 3
        tail = stax.GlobalAvgPool(), stax.Dense(1, W_std, b_std), stax.Relu()
        assert_like_double(stax.serial(*stage, pool, *stage, *tail), x, x[:5])


def test_multiples_stay_parallel_through_a_global_pool(x64):
    tail = stax.GlobalAvgPool(), stax.Dense(1), stax.Relu()
    kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), *tail).kernel_fn
    x = normal(200, 2, 2, 6).astype("float64")
    with unoptimized():
        own, scaled = (kernel_fn(x, c * x, "ntk", backend="xla").diagonal() for c in (1, 1.5))
    assert_close(scaled, 1.5 * own, 1e-13)


def test_smooth_images_of_many_channels_have_an_exact_diagonal():
    network = stax.serial(stax.Dense(1), stax.GlobalAvgPool(), stax.Relu(), stax.Dense(1))
    x = normal(8, 1, 100) + 0.01 * normal(8, 6, 100)
    found = network.kernel_fn(x, x.copy(), "ntk", backend="xla").diagonal()
    np.testing.assert_allclose(found, (x.astype(float).mean(1) ** 2).mean(1), rtol=1e-6)


def test_a_bias_that_drives_all_inputs_together():
    network = stax.serial(*[stax.Dense(1, 1.2, 0.5), stax.Relu()] * 50, stax.Dense(1, 1.2, 0.5))
    x = normal(6, 10)
    ntk = nngp = 1.2**2 * x.astype(float) @ x.T / 10 + 0.25
    for _ in range(50):
        scale = np.sqrt(np.outer(nngp.diagonal(), nngp.diagonal()))
        t = np.arccos(np.minimum(nngp / scale, 1))
        slope = 1.2**2 * (np.pi - t) / (2 * np.pi)
        nngp = 1.2**2 * scale * np.sin(t) / (2 * np.pi) + slope * nngp + 0.25
        ntk = nngp + slope * ntk
    assert_close(network.kernel_fn(x, None, "ntk", backend="xla"), ntk, 2e-6)


def test_erf_of_raw_pixel_values():
    network = stax.serial(stax.Dense(1, 1.5, 0.1), stax.Erf(), stax.Dense(1))
    assert_like_double(network, 200 * normal(6, 10), None)


@pytest.mark.parametrize(
    ("layers", "example"),
    [
        ((stax.Dense(1), stax.Relu()), (9,)),
        ((stax.Conv(1, (2,), (3,)), stax.Relu(), stax.GlobalAvgPool()), (7, 1)),
    ],
)
def test_bad_values_stay_in_their_row_and_column(layers, example):
    kernel_fn = stax.serial(*layers, stax.Dense(1)).kernel_fn
    x = normal(5, *example)
    expected = np.array(kernel_fn(x, None, "ntk", backend="xla"))
    x[1, -1], x[3, 0] = np.nan, np.inf
    expected[[1, 3]] = expected[:, [1, 3]] = np.nan
    np.testing.assert_array_equal(kernel_fn(x, None, "ntk", backend="xla"), expected)
