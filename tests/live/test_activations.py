"""Our activations against a running neural-tangents."""

import jax
import numpy as np
import pytest
from support.activations import ACTIVATIONS, SHARED, hermite, side_by_side
from support.agreement import assert_close, serving
from support.compiling import unoptimized
from support.networks import conv, dense

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("x64")]
BOTH = ("nngp", "ntk")
X1, X2 = (np.random.RandomState(n).normal(size=(n, 3, 2, 3)) / 2 for n in (3, 2))


def assert_same(nt, build, backends=None):
    ours = build(stax).kernel_fn
    with unoptimized():
        expected = jax.jit(build(nt.stax)[2], static_argnums=2)(X1, X2, BOTH)
        for backend in backends or serving(ours, X1, X2):
            found = ours(X1, X2, BOTH, backend=backend)
            jax.tree.map(lambda a, b: assert_close(a, b, 1e-9), list(found), list(expected))


@pytest.mark.parametrize("name", SHARED)
def test_between_a_convolution_and_a_readout(nt, name):
    # The reference rules are compared with stored outputs every day.
    assert_same(
        nt,
        lambda s: s.serial(conv(s, (2, 2)), SHARED[name](s), s.Flatten(), dense(s)),
        ["auto"],
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_compositions(nt, seed):
    # Steps are left out: next to one, neural-tangents' own variances are off by more than 1e-9.
    smooth = [n for n in SHARED if not n.startswith(("Sign", "Rectified", "ElementwiseNumerical"))]
    first, second = (SHARED[name] for name in np.random.RandomState(seed).choice(smooth, 2))
    assert_same(
        nt,
        lambda s: s.serial(
            *(conv(s, (2, 1)), first(s), s.GlobalAvgPool(), dense(s, W_std=0.3), second(s)),
        ),
    )


DEGREES = {
    "Hermite": (hermite, [0, 1, 2, 6]),
    "Monomial": (lambda s, n: s.Monomial(n), [0, 1, 2, 3, 5]),
    "RectifiedMonomial": (lambda s, n: s.RectifiedMonomial(n), [2, 4]),
    "Polynomial": (lambda s, n: s.Polynomial(np.cos(np.arange(n))), [1, 2, 7]),
    "ElementwiseNumerical": (lambda s, n: s.ElementwiseNumerical(jax.nn.sigmoid, n), [1, 2, 9]),
}


@pytest.mark.parametrize("name", DEGREES)
def test_degrees(nt, name):
    make, degrees = DEGREES[name]
    for n in degrees:
        assert_same(nt, lambda s, n=n: s.serial(dense(s), make(s, n)), ["reference"])
        assert_close(make(stax, n)[1]((), X1), make(nt.stax, n)[1]((), X1), 1e-12)


def test_the_series_gives_what_the_double_sum_converges_to(nt):
    # At the same `deg`, neural-tangents' own sum is still off by 3e-9.
    def build(s):
        return s.serial(dense(s), s.ElementwiseNumerical(jax.nn.sigmoid, 25 if s is stax else 100))

    assert_same(nt, build)


def test_float32_agrees_with_float64_at_small_and_large_variances():
    """Rows are equal, opposite, blank and unrelated. Each scale is judged by its own entries."""
    names = set(ACTIVATIONS) - {"Gaussian_growing", "Exp"}
    names = sorted(name for name in names if not name.startswith("Elementwise"))
    network = side_by_side(stax, stax.Dense(1), [ACTIVATIONS[name](stax) for name in names])
    points = X1[:, 0, 0].astype(np.float32)
    x = np.concatenate([points, points[:1], -points[:1], 0 * points[:1]])
    for scale in np.float32([2**-10, 1, 2**8]):
        with unoptimized():
            expected = jax.tree.map(np.asarray, network.kernel_fn(scale * x, None, BOTH))
            with compat.enable_x64(False):
                found = network.kernel_fn(scale * x, None, BOTH)
        for name, kernel, right in zip(names, found, expected, strict=True):
            for part, right_part in zip(kernel, right, strict=True):
                tolerance = 3e-6 * np.abs(right_part).max()
                np.testing.assert_allclose(part, right_part, 0, tolerance, False, f"{name} {scale}")


def test_quadrature_of_a_function_that_closes_over_a_traced_value():
    x = X1[:, 0, 0]

    def total(a):
        network = stax.serial(stax.Dense(1), stax.ElementwiseNumerical(lambda x: a * x, 2))
        return nb.batch(network.kernel_fn, 2, 1)(x, None, "ntk").sum()

    with unoptimized():
        assert_close(jax.jit(jax.grad(total))(1.5), (x @ x.T).sum(), 1e-12)
