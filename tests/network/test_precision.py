"""The arithmetic guarantees, on every backend: range, exact diagonals, derivatives, float64."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.activations import ACTIVATIONS
from support.agreement import assert_close
from support.compiling import unoptimized
from support.networks import residual

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._network import rescaling

BOTH = ("nngp", "ntk")
POINTS = np.random.RandomState(0).normal(size=(200, 3)).astype(np.float32)
# Left to choose, a call takes float64 if it sees extreme values, which it cannot under `jit`.
SINGLE = {"compute_dtype": "float32"}
LINE = np.linspace(-30, 30, 100)[:, None]


@pytest.fixture(params=["reference", "xla", "native"])
def backend(request):
    device = jax.local_devices(backend="cpu")[0] if request.param == "native" else None
    with jax.default_device(device):
        yield request.param


def mlp(weights, bias=None):
    layers = [layer for w in weights for layer in (stax.Dense(1, w, bias), stax.Relu())]
    return stax.serial(*layers[:-1])


def by_hand(weights, x, bias=0.0):
    """The NNGP and NTK of `mlp`, in NumPy's float64."""
    x = np.asarray(x, float)
    ntk = nngp = weights[0] ** 2 * (x @ x.T / x.shape[1]) + bias**2
    for w in weights[1:]:
        s = np.sqrt(nngp.diagonal())
        t = np.arccos(np.clip(nngp / s / s[:, None], -1, 1)) * (1 - np.eye(len(x)))
        slope = w**2 * (np.pi - t) / (2 * np.pi)
        nngp = w**2 * s * s[:, None] * np.sin(t) / (2 * np.pi) + slope * nngp + bias**2
        ntk = nngp + slope * ntk
    return np.array([nngp, ntk])


def assert_like(found, expected, tolerance):
    """Each entry of both kernels, relative to the diagonal entries of its row and column."""
    for part, right in zip(found, expected, strict=True):
        s = np.sqrt(np.diagonal(np.asarray(right, float)))
        error = (np.asarray(part, float) - np.asarray(right, float)) / s / s[:, None]
        np.testing.assert_allclose(error, 0, 0, tolerance)


def test_the_diagonal_and_its_gradient(backend):
    x, kernel_fn = POINTS, functools.partial(mlp([1, 1]).kernel_fn, get="ntk", backend=backend)
    tiled = nb.batch(kernel_fn, 100, 1, strategy="jit-before-batch")
    for ntk in (kernel_fn(x, x), tiled(x, x.copy())):
        np.testing.assert_allclose(np.diag(ntk), (x.astype(float) ** 2).mean(1), rtol=1e-6)
    with unoptimized():
        gradient = jax.jit(jax.grad(lambda x: jnp.trace(kernel_fn(x, x + 0))))(x)
    assert_close(gradient, 2 * x / 3, 1e-6)


def test_large_variances_and_depth(backend):
    with unoptimized():
        found = mlp([*range(1, 16), 1]).kernel_fn(np.ones((2, 3)), None, BOTH, backend=backend)
    np.testing.assert_allclose(found.nngp, math.factorial(15) ** 2 / 2**15, rtol=1e-5)
    np.testing.assert_allclose(found.ntk, 16 * found.nngp, rtol=1e-5)


def test_scaling_in_the_weights(backend):
    def ntk(w):
        return mlp([w, w]).kernel_fn(POINTS[:3], None, "ntk", backend=backend)

    w = np.float32([1e-6, 0.5, 3, 1e6])
    with unoptimized():
        values, slopes = jax.jit(jax.vmap(lambda w: jax.jvp(ntk, (w,), (1.0,))))(w)
    for each, value, slope in zip(w.astype(float), values, slopes, strict=True):
        right = each**4 * by_hand([1, 1], POINTS[:3])[1]
        assert_close(value, right, 1e-6)
        assert_close(slope, 4 * right / each, 1e-5)


# The scales of the three examples, the three weights, and the bias. One compilation serves all.
EXTREMES = [
    (1e25, (1e-25, 1, 1), 0),
    (1e-25, (1e25, 1, 1), 0.1),
    (1e25, (1, 1, 1e-25), 0.1),
    (1e-25, (1, 1e10, 1e15), 0),
    (1e-35, (1e-30, 1e30, 1e35), 0),
    (1, (1e25, 1e25, 1e-35), 0),
    (1e-30, (1, 1, 1), 1),
    (1e10, (1, 1, 1e-27), 0),
    (1e-10, (1, 1, 1e29), 0),
    ((1e17, 1, 1e-14), (1, 1, 1), 0),
    ((1e25, 1e10, 1), (1, 1, 1e-10), 0),
    ((0, 1, 1), (1e-20, 1e30, 1e-20), 1e-3),
    (0, (1e30, 1, 1), 1),
]


def test_extreme_scales(backend):
    for scales, weights, bias in EXTREMES:
        x = np.float32(POINTS[:3] * np.reshape(scales, (-1, 1)))
        found = mlp(weights, bias).kernel_fn(x, None, BOTH, backend=backend, **SINGLE)
        assert_like(found, by_hand(weights, x, bias), 2e-6)


def test_extreme_scales_in_float64(backend, x64):
    for scale in (1e200, 1e-200):
        with unoptimized():
            kernel_fn = mlp([1, 1 / scale]).kernel_fn
            found = kernel_fn(scale * POINTS[:3].astype(float), None, BOTH, backend=backend)
        assert_like(found, by_hand([1, 1], POINTS[:3]), 1e-13)


def test_extreme_scales_in_windows_sums_and_erf(backend):
    def network(first, middle, last):
        s = stax
        return s.serial(
            *(s.Conv(1, (2,), None, "SAME"), residual(s, s.Relu(), s.Dense(1, 2))),
            *(s.GlobalAvgPool(), s.Dense(1, first), s.Erf(1, middle), s.Dense(1, last)),
        )

    def kernels(scale, *weights, backend=backend):
        x = np.float32(scale) * POINTS[:9].reshape(3, 3, 3)
        return network(*weights).kernel_fn(x, None, BOTH, backend=backend, **SINGLE)

    with unoptimized():
        ordinary = kernels(1, 1, 1, 1, backend="auto")
        for scale in (1e25, 1e-25):
            assert_like(kernels(scale, 1 / scale, 1, 1), ordinary, 2e-6)
            assert_like(kernels(scale, 1, 1 / scale, 1), ordinary, 2e-6)
        linear = kernels(1e-4, 1, 1, 1e4, backend="auto")
        assert_like(kernels(1e-25, 1, 1, 1e25), linear, 2e-6)


@pytest.mark.parametrize("backend", ["xla", "native"], indirect=True)
def test_a_thousand_layers_that_shrink_and_grow(backend):
    weights = [1.0] * 500 + [2.0] * 501  # The variance halves 500 times, then doubles.
    found = mlp(weights).kernel_fn(POINTS[:3], None, BOTH, backend=backend)
    assert_like(found, by_hand(weights, POINTS[:3]), 1e-4)


def test_layers_that_take_any_scale():
    x = POINTS[:3]
    powers = stax.Monomial(2), stax.Dense(1), stax.ExpNormalized(), stax.Dense(1), stax.Sign()
    for layers, backend in ((powers, "xla"), ((stax.LayerNorm(), *powers), "reference")):
        kernel_fn = stax.serial(stax.Dense(1), *layers).kernel_fn
        with unoptimized():
            found = [
                kernel_fn(s * x, None, "nngp", backend=backend, **SINGLE) for s in (1e12, 1e30)
            ]
        cosines = np.asarray(found[0])
        assert_close(found[1], cosines, 1e-5)
        assert np.abs(cosines - np.eye(3)).max() < 0.9 < cosines.diagonal().min()


def test_extreme_inputs_to_layers_that_are_not_homogeneous():
    x = POINTS[:3].astype(float)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    signs = np.where(np.eye(3), 1, 2 / np.pi * np.arcsin(np.clip(unit @ unit.T, -1, 1)))
    saturated = nb.batch(stax.serial(stax.Dense(1), stax.Erf()).kernel_fn, 2, 1)
    linear = stax.serial(stax.Dense(1), stax.Sin(), stax.Dense(1, 1e25)).kernel_fn
    with unoptimized():
        assert_close(saturated(np.float32(1e25 * x), None, "nngp"), signs, 1e-6)
        assert_close(linear(np.float32(1e-25 * x), None, "nngp"), x @ x.T / 3, 1e-6)


def test_one_tiny_example_and_inputs_that_are_traced():
    kernel_fn = functools.partial(stax.serial(stax.Dense(1), stax.Sign()).kernel_fn, get="nngp")
    x = POINTS[:3]
    with unoptimized():
        assert_close(kernel_fn(x * np.float32([[1e-30], [1], [1]])), kernel_fn(x), 1e-6)
        assert_close(jax.jit(kernel_fn)(x * np.float32(1e-25)), kernel_fn(x), 1e-6)


def test_hidden_entries_do_not_count_as_extreme():
    x = np.float32([[-1e30, 2], [np.nan, 0.5]])
    assert rescaling.reach(x[:1], 0, -1e30) == rescaling.reach(x[1:], 0, np.nan) == 2


def test_the_standard_parameterization_has_an_ntk_of_another_size():
    layers = stax.Dense(3, 1e-15, 0.0, parameterization="standard"), stax.Relu()
    found = stax.serial(*layers * 2).kernel_fn(np.ones((1, 3)), None, BOTH, **SINGLE)
    assert_close(found.ntk, [[0.5]], 1e-6)


def test_first_and_second_derivatives_of_every_activation(x64):
    """Finite at identical, opposite and blank inputs, and like finite differences elsewhere."""
    # Of layers that share a formula, one is enough.
    twins = {"Cos", "Gelu_approximate", "Gaussian_growing", "Sigmoid_like", "ABRelu", "Monomial"}
    twins |= {"RectifiedMonomial_1", "Elementwise_slopes", "ElementwiseNumerical_df"}
    layers = [make(stax) for name, make in ACTIVATIONS.items() if name not in twins]

    def total(x):
        cov, q1, q2 = (jnp.sum(x[i] * x[j]) for i, j in ((0, 1), (0, 0), (1, 1)))
        moments = [layer._moments(cov, q1, q2) for layer in layers]
        return sum(value + cov * slope for value, slope in moments)

    step, x = np.array([[0.3, -0.8], [0.5, 0.1]]), np.array([[0.9, 0.2], [-0.1, 0.7]])
    function = jax.jit(lambda x: jax.jvp(jax.value_and_grad(total), (x,), (step,)))
    with unoptimized():
        for rows in ([1, 1], [1, -1], [1, 0], [0, 0]):
            found = function(np.outer(rows, [1.0, 2.0]))
            assert all(np.isfinite(array).all() for array in jax.tree.leaves(found))
        (_, gradient), (_, curvature) = function(x)
        above, below = (function(x + h * step)[0] for h in (1e-5, -1e-5))
    assert_close((gradient * step).sum(), (above[0] - below[0]) / 2e-5, 1e-7)
    assert_close(curvature, (above[1] - below[1]) / 2e-5, 1e-7)


def test_second_derivatives_inside_a_loop():
    """Reverse mode drops `custom_jvp` rules inside a `scan`. Here the trace is a quadratic."""
    network = stax.repeat(stax.serial(stax.Dense(3, 2**0.5), stax.Relu()), 3)

    def trace(x):
        return jnp.trace(network.kernel_fn(x, None, "ntk", backend="reference"))

    x, step = POINTS[[0, 0]], POINTS[1:3]
    with unoptimized():
        curvature = jax.jit(lambda x: jax.jvp(jax.grad(trace), (x,), (step,))[1])(x)
    assert_close(curvature, 2 * step, 1e-5)


def test_compute_dtype_keeps_the_least_eigenvalue(backend):
    """These inputs lie on a line, so most angles between them are tiny."""
    kernel_fn = mlp([1.5] * 3, 0.05).kernel_fn
    ntk = kernel_fn(LINE, None, "ntk", backend=backend, compute_dtype="float64")
    assert ntk.dtype == np.float32 and not jax.config.jax_enable_x64
    np.testing.assert_allclose(ntk, by_hand([1.5] * 3, LINE, 0.05)[1], rtol=7e-8)
    assert np.linalg.eigvalsh(np.asarray(ntk, float))[0] == pytest.approx(0.034, abs=0.002)


def test_compute_dtype_under_transforms(backend):
    x, w = np.float32(100 + 1e-2 * POINTS[:2]), np.float32([1, 1.5])  # Near duplicates.

    def entry(w, x):
        options = {"backend": backend, "compute_dtype": np.float64}
        return mlp([w, 1.0]).kernel_fn(x, None, "ntk", **options)[0, 1]

    with unoptimized():
        function = jax.jit(jax.vmap(jax.value_and_grad(entry, (0, 1)), (0, None)))
        values, (by_w, by_x) = function(w, x)
    steps = 1e-4 * np.eye(6).reshape(6, 2, 3)
    right, *shifted = (by_hand([1, 1], x + step)[1, 0, 1] for step in (0, *steps, *-steps))
    slopes = np.subtract(shifted[:6], shifted[6:]).reshape(2, 3) / 2e-4
    assert_close(values, w**2 * right, 1e-7)
    assert_close(by_w, 2 * w * right, 2e-7)
    assert_close(by_x, np.multiply.outer(w**2, slopes), 1e-5)


def test_compute_dtype_through_batch_and_sweep():
    """Rounding these inputs to float32 would change their distances by 1e-3."""
    x, options = 1 + 1e-4 * POINTS[:5].astype(float), {"compute_dtype": "float64"}
    distances = ((x[:, None] - x) ** 2).mean(-1)

    def network(gamma):
        return stax.serial(stax.Dense(1), stax.Rbf(gamma))

    gammas = np.array([1e7, 3e7])
    with unoptimized():
        tiled = nb.batch(network(1e7).kernel_fn, 2, 1)(x, None, "nngp", **options)
        swept = nb.sweep(network, {"gamma": gammas}, x, x[:2], "nngp", device_count=1, **options)
    assert_close(tiled, np.exp(-1e7 * distances), 1e-7)
    assert_close(swept, np.exp(-gammas[:, None, None] * distances[:, :2]), 1e-7)


def test_compute_dtype_is_checked():
    with pytest.raises(ValueError, match='"float32" or "float64"'):
        mlp([1]).kernel_fn(POINTS, compute_dtype="float16")


def test_compute_dtype_can_be_narrower_than_the_flag(x64):
    found = mlp([1.5, 1], 0.1).kernel_fn(POINTS[:3], None, BOTH, compute_dtype="float32")
    assert found.ntk.dtype == np.float32
    assert_like(found, by_hand([1.5, 1], POINTS[:3], 0.1), 1e-6)


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_a_device_without_float64_refuses_it_and_stays_in_float32(platform, monkeypatch):
    device = types.SimpleNamespace(platform=platform)
    monkeypatch.setattr("ntkbatch._network.kernel_fn.device_of", lambda *arrays: device)
    kernel_fn, x = mlp([1e-20, 1]).kernel_fn, 1e20 * POINTS[:3]
    with pytest.raises(ValueError, match=f"float64, which a '{platform}' device lacks"):
        kernel_fn(x, compute_dtype="float64")
    for options in {}, SINGLE:
        assert_like(kernel_fn(x, None, BOTH, **options), by_hand([1, 1], POINTS[:3]), 2e-6)
