"""The activations that have no closed form, against quadrature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import quadrature
from support.agreement import TOLERANCE, assert_close, serving
from support.compiling import unoptimized
from support.kernels import examples

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat
from ntkbatch._program.pair import Pair

BOTH = ("nngp", "ntk")
VARIANCES = 10.0 ** np.array([-8, -2, -0.5, 0, 0.25, 0.5, 0.8, 1, 2, 4, 8])
COSINES = np.array([1, 0.9999, 0.9, 0.3, -0.6, -1])
CASES = [(i, j, k) for i, j, k in np.ndindex(11, 11, 6) if j in (i, 3)]
# As docs/activations.md states them.
ERRORS = {
    "Tanh": {"float32": 2e-6, "float64": 5e-11},
    "Silu": {"float32": 1e-6, "float64": 5e-11},
    "Softplus": {"float32": 2e-6, "float64": 1e-10},
    "Elu": {"float32": 1e-6, "float64": 1e-10},
}
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _compile_quickly():
    with unoptimized(), jax.default_device(jax.devices("cpu")[0]):
        yield


def after_dense(activation):
    return stax.serial(stax.Dense(1), activation).kernel_fn


@functools.cache
def by_quadrature(name):
    """K' and T' for each of `CASES`, and the geometric mean of their diagonal entries."""

    def kernels(i, j, k):
        q1, q2, cosine = VARIANCES[i], VARIANCES[j], COSINES[k]
        moments = quadrature.moments(quadrature.FUNCTIONS[name], q1, q2, cosine)
        return moments * (1, cosine * (q1 * q2) ** 0.5)

    right = {case: kernels(*case) for case in CASES}
    scales = [np.sqrt(right[i, i, 0] * right[j, j, 0]) for i, j, _ in CASES]
    return np.array(list(right.values())), np.array(scales)


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=thorough)])
@pytest.mark.parametrize("name", ERRORS)
def test_the_stated_error_holds_at_any_variance(name, backend, dtype):
    directions = np.sqrt(2) * np.stack([COSINES, np.sqrt(1 - COSINES**2)], -1)
    x = (VARIANCES[:, None, None] ** 0.5 * directions).reshape(-1, 2)
    found = after_dense(getattr(stax, name)())(x[:: len(COSINES)], x, BOTH, backend=backend)
    found = np.reshape(found, (2, len(VARIANCES), len(VARIANCES), len(COSINES)))
    right, scales = by_quadrature(name)
    errors = np.abs(np.array([found[:, i, j, k] for i, j, k in CASES]) - right) / scales
    assert errors.max() < ERRORS[name][dtype]


@pytest.mark.parametrize("name", ERRORS)
def test_an_entry_does_not_depend_on_its_neighbours(name):
    x = (examples(6, 3) * 10.0 ** np.arange(-2, 4)[:, None]).astype("float32")
    kernel_fn = after_dense(getattr(stax, name)())
    whole = kernel_fn(x, x.copy(), "ntk")
    for j in range(len(x)):
        alike = kernel_fn(x, np.repeat(x[j : j + 1], len(x), 0), "ntk")
        np.testing.assert_array_equal(alike[:, 0], whole[:, j])


@thorough
@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("deg", [10, 25])
def test_the_series_is_no_worse_than_the_double_sum(name, deg, x64):
    layer = stax.ElementwiseNumerical(getattr(stax, name)()._function, deg)
    q1, q2 = np.array([(0.3, 0.3), (1, 2), (4, 4), (30, 10)]).T[..., None]
    cosines, functions = np.linspace(-1, 1, 21), quadrature.FUNCTIONS[name]
    right = np.vectorize(quadrature.moments, excluded=[0], signature="(),(),()->(2)")
    right = np.moveaxis(right(functions, q1, q2, cosines), -1, 0)

    @jax.jit
    def errors(cov):
        pair, rules = Pair.of(cov, q1, q2), (layer._series, layer._double_sum)
        return [abs(jnp.array(rule(pair, q1**0.5, q2**0.5)) - right).max(-1) for rule in rules]

    series, double = errors(cosines * (q1 * q2) ** 0.5)
    assert (series <= double + 1e-13).all(), series / double


def test_past_its_table_a_function_gets_the_same_series():
    """The deviations run from 0 to far past 32, and one entry of the map is all inside."""
    x = examples(6, 3) * np.array([0, 1e-6, 0.3, 1, 5, 300])[:, None]
    x, kernel_fn = x.astype("float32"), after_dense(stax.ElementwiseNumerical(jax.nn.silu, 10))
    scales = np.float32([0.01, 1])

    def mapped(backend):
        return jax.jit(jax.vmap(lambda h: kernel_fn(h * x, None, "ntk", backend=backend)))(scales)

    for found, right in zip(mapped("auto"), mapped("reference"), strict=True):
        assert_close(found, right, TOLERANCE["float32"])


@thorough
@pytest.mark.parametrize(
    "function",
    [jnp.sin, jnp.exp, jnp.square, jnp.abs, jax.nn.relu, jax.nn.selu, jax.nn.mish, jax.nn.relu6],
)
def test_every_backend_agrees_on_any_function(function):
    x = examples(7, 3) * np.array([0, 1e-9, 1e-3, 0.3, 1, 2, 4])[:, None]
    x, kernel_fn = x.astype("float32"), after_dense(stax.ElementwiseNumerical(function, 16))
    with compat.enable_x64(True):
        right = jax.tree.map(np.asarray, kernel_fn(x, None, BOTH, backend="reference"))
        for backend in serving(kernel_fn, x):
            assert_close(kernel_fn(x, None, BOTH, backend=backend), right, 1e-10)
    ordinary = np.ix_(*[[0, 2, 3, 4, 5]] * 2)
    assert_close(
        [k[ordinary] for k in kernel_fn(x, None, BOTH)], [k[ordinary] for k in right], 1e-5
    )


@thorough
def test_the_table_follows_what_the_function_reads():
    """Also once it has a kink, and so no table."""
    read, x = [2.0, 100.0], examples(3, 4).astype("float32")
    layer = stax.ElementwiseNumerical(lambda u: read[0] * jnp.clip(u, -read[1], read[1]), 10)
    kernel_fn = after_dense(layer)
    for read[0] in (2.0, 3.0):
        assert_close(kernel_fn(x, None, "ntk"), read[0] ** 2 * x @ x.T / 4, 1e-5)
    read[1] = 0.5
    assert_close(kernel_fn(x, None, "ntk"), kernel_fn(x, None, "ntk", backend="reference"), 1e-5)


@thorough
def test_a_function_of_a_traced_value_under_batch():
    x = examples(4, 3).astype("float32")

    def total(a):
        kernel_fn = after_dense(stax.ElementwiseNumerical(lambda u: a * u, 10))
        return nb.batch(kernel_fn, 2, 1)(x, None, "ntk").sum()

    linear = (x @ x.T).sum() / 3
    assert_close(jax.jit(jax.value_and_grad(total))(1.5), (2.25 * linear, 3 * linear), 1e-5)
    assert_close(jax.grad(total)(1.5), 3 * linear, 1e-5)


@thorough
@pytest.mark.parametrize("name", ["Silu", "Softplus", "Elu"])
def test_derivatives_against_differences(name, x64):
    """Of the layer and of the series for its function, at a copy and at a right angle too."""
    x = np.array([[1, 0.5], [1, 0.5], [-0.5, 1], [3, -4.0]])
    layer = getattr(stax, name)()
    for activation in (layer, stax.ElementwiseNumerical(layer._function, 12)):

        def total(h, activation=activation):
            network = stax.serial(stax.Dense(1, h, h - 1), activation)
            return network.kernel_fn(x + (h - 1), None, "ntk").sum()

        slope = (total(1 + 1e-5) - total(1 - 1e-5)) / 2e-5
        assert_close(jax.grad(total)(1.0), slope, 1e-7)
