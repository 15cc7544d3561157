"""Every activation against stored neural-tangents outputs, quadrature, and the other backends."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.activations import SHARED, erf_kernel, side_by_side, stored_case
from support.agreement import assert_close
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._network.state import spread

with np.load(pathlib.Path(__file__).parents[2] / "oracle" / "activations.npz") as archive:
    STORED = dict(archive)
BOTH = ("nngp", "ntk")
POINTS = np.random.RandomState(0).normal(size=(4, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def compile_quickly():
    with unoptimized():
        yield


def test_stored_outputs_of_neural_tangents(x64):
    first, layers, x1, x2 = stored_case(stax)
    finite = {n: a for n, a in zip(SHARED, layers, strict=True) if f"{n}/outputs" in STORED}
    assert set(SHARED) - set(finite) == {"ExpNormalized"}
    for name, outputs in jax.jit(lambda x: {n: a[1]((), x) for n, a in finite.items()})(x1).items():
        assert_close(outputs, STORED[f"{name}/outputs"], 1e-12)

    # The formulas alone, which compile three times faster than the layers around them.
    k = first.kernel_fn(x1, x2)
    variances = (np.einsum("nhhww->nhw", cov) for cov in (k.cov1, k.cov2))
    sides = spread(*variances, batch=True, spatial=True)
    moments = jax.jit(lambda *args: [layer._moments(*args) for layer in layers])(k.nngp, *sides)
    for name, (value, slope) in zip(SHARED, moments, strict=True):
        assert_close(value, STORED[f"{name}/nngp"], 1e-9)
        assert_close(slope * k.ntk, STORED[f"{name}/ntk"], 1e-9)


def test_coefficients_can_be_traced(x64):
    layers = [layer for layer in stored_case(stax)[1] if jax.tree.leaves(layer)]
    cov, q1, q2 = np.float64([0.3, 0.9, 0.5])

    def moments(h):
        scaled = jax.tree.map(lambda leaf: h * leaf, layers)
        return jnp.array([layer._moments(jnp.asarray(cov), q1, q2) for layer in scaled])

    function = jax.jit(jax.vmap(lambda h: jax.jvp(moments, (h,), (1.0,))))
    values, slopes = function(np.array([1 - 1e-5, 1, 1 + 1e-5]))
    assert_close(slopes[1], (values[2] - values[0]) / 2e-5, 1e-8)


def test_where_neural_tangents_is_wrong():
    x = np.random.RandomState(0).normal(size=(2, 3, 2)).astype(np.float32)
    layers = stax.Sign(), stax.RectifiedMonomial(1), stax.Relu(), stax.RectifiedMonomial(2)
    sign, rectified, relu, square = side_by_side(stax, stax.Dense(1), layers).kernel_fn(x)
    unit = x / np.linalg.norm(x.astype(float), axis=-1, keepdims=True)
    cosine = np.where(np.eye(3), 1, np.einsum("npc,nqc->npq", unit, unit))
    assert_close(sign.cov1, 2 / np.pi * np.arcsin(cosine), 1e-6)
    np.testing.assert_array_equal(sign.cov1, np.einsum("nnpq->npq", sign.nngp))
    assert_close(rectified.nngp, relu.nngp, 1e-6)
    assert_close(rectified.ntk, relu.ntk, 1e-6)
    q = (x**2).mean(-1)
    assert_close(np.einsum("nnpp->np", square.nngp), 1.5 * q**2, 1e-6)  # E[x^4] / 2
    assert_close(np.einsum("nnpp->np", square.ntk), 2 * q**2, 1e-6)


def test_a_blank_input_gives_the_finite_networks_kernel():
    layers = stax.RectifiedMonomial(0), stax.Sign(), stax.Polynomial([2, 1, 3]), stax.Polynomial([])
    found = side_by_side(stax, stax.Dense(1), layers).kernel_fn([[0.0], [1.0]], None, "nngp")
    expected = [[1, 0.5], [0.5, 0.5]], [[0, 0], [0, 1]], [[4, 10], [10, 44]], [[0, 0], [0, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_fused_against_reference(x64):
    s, x = stax, np.random.RandomState(1).normal(size=(2, 3, 2))
    network = s.serial(
        *(s.Dense(1, 1.2, 0.2), s.Exp(1, 0.5), s.Dense(1), s.GlobalAvgPool()),
        *(s.Polynomial([0.1, 1, 0.3]), s.Dense(1), s.Polynomial([0.2, 0.8, -0.1]), s.Dense(1)),
    )
    fused, right = (network.kernel_fn(x, None, "ntk", backend=b) for b in ("xla", "reference"))
    assert_close(fused, right, 1e-12)


def test_the_native_backend_declines_and_keeps_the_layers_before():
    head = stax.Conv(1, (2, 2)), stax.Relu(), stax.Flatten(), stax.Dense(1)
    kernel_fn, x = stax.serial(*head, stax.Polynomial([1.0] * 9)).kernel_fn, np.ones((2, 3, 3, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(ValueError, match="Polynomial of up to 8"):
            kernel_fn(x, backend="native")
        assert kernel_fn._traits(x).backend == "native+reference"


def test_a_new_layer_shares_no_program_even_for_the_same_function():
    class Scaled:
        def __eq__(self, other):
            return True

        def __call__(self, cov, q1, q2):
            return self.factor * cov

    function = Scaled()
    for factor in (2, 3):
        function.factor = factor
        network = stax.serial(stax.Dense(1), stax.Elementwise(nngp_fn=function))
        found = network.kernel_fn(POINTS, None, "ntk", backend="reference")
        assert_close(found, factor * POINTS @ POINTS.T / 3, 1e-6)
    assert len({jax.tree.structure(stax.ElementwiseNumerical(jnp.tanh, 3)) for _ in "ab"}) == 1


def test_a_function_that_closes_over_a_traced_value_under_batch():
    def make(a):
        return stax.Elementwise(nngp_fn=lambda cov, q1, q2: a * a * cov)

    def total(a):
        return nb.batch(stax.serial(stax.Dense(1), make(a)).kernel_fn, 2, 1)(
            POINTS, None, "ntk"
        ).sum()

    a, linear = np.float32([1.5, 2]), (POINTS @ POINTS.T).sum() / 3
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(a)
    assert_close(values, a * a * linear, 1e-5)
    assert_close(slopes, 2 * a * linear, 1e-5)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (NotImplementedError, "at least 0", lambda: stax.Monomial(-1)),
        (NotImplementedError, "integer", lambda: stax.RectifiedMonomial(1.5)),
        (TypeError, "concrete integer", lambda: stax.Hermite("2")),
        (UserWarning, "variance 1", lambda: stax.Hermite(2)),
        (TypeError, "sequence of numbers", lambda: stax.Polynomial(2.0)),
        (ValueError, "needs `fn`", stax.Elementwise),
        (TypeError, "must be a function", lambda: stax.Elementwise("tanh")),
        (ValueError, "at least 1", lambda: stax.ElementwiseNumerical(jnp.tanh, 0)),
        (NotImplementedError, "no `apply_fn`", lambda: stax.ExpNormalized()[1]((), POINTS)),
        (NotImplementedError, "`fn`", lambda: stax.Elementwise(None, erf_kernel)[1]((), POINTS)),
        (ValueError, "one scalar", lambda: stax.Elementwise(jnp.atleast_1d)[1]((), POINTS)),
        (ValueError, "Tanh needs Gaussian input", lambda: stax.Tanh().kernel_fn(POINTS)),
        (
            NotImplementedError,
            r"Elementwise at serial\[1\] has no kernel",
            lambda: stax.serial(stax.Dense(1), stax.Elementwise(jnp.sin)).kernel_fn(POINTS),
        ),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()
