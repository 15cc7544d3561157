"""Derivatives of the fused backends, against those of the reference rules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

from ntkbatch import stax

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(autouse=True)
def quick_and_on_cpu_if_native(request):
    native = "auto" in request.node.name
    with jax.default_device(jax.devices("cpu")[0] if native else None), unoptimized():
        yield


def dense():
    hidden = [stax.Dense(1, 1.3, 0.2), stax.LeakyRelu(0.2)] * 2
    return stax.serial(*hidden, stax.Dense(1), stax.Erf(1.1, 0.8, 0.2)), (6,)


def pooled():
    def conv(*options):
        return stax.Conv(1, (3,), *options, W_std=1.3, b_std=0.2)

    shortcut = stax.parallel(stax.serial(stax.Relu(), conv(None, "SAME")), stax.Identity())
    return stax.serial(
        *(conv(), stax.FanOut(2), shortcut, stax.FanInSum(), stax.AvgPool((2,), (2,))),
        *(stax.Relu(), stax.Flatten()),
    ), (6, 2)


def loss(backend):
    def weighted(network, x1, x2):
        nngp, ntk = network.kernel_fn(x1, x2, ("nngp", "ntk"), backend=backend)
        return jnp.sum((nngp + ntk) * jnp.cos(jnp.arange(ntk.size)).reshape(ntk.shape))

    return weighted


def arguments(build):
    network, example = build()
    x = np.random.default_rng(0).normal(size=(5, *example))
    return network, x[:3], x[3:]


def assert_trees_close(found, expected):
    found, expected = (
        np.hstack([np.ravel(a) for a in jax.tree.leaves(t)]) for t in (found, expected)
    )
    assert_close(found, expected, 1e-9)


@functools.cache
def value_and_gradient(build, backend):
    return jax.jit(jax.value_and_grad(loss(backend), (0, 1, 2)))(*arguments(build))


@pytest.mark.parametrize(("build", "backend"), [(dense, "xla"), (pooled, "xla"), (dense, "auto")])
def test_gradient_in_inputs_and_hyperparameters(build, backend):
    assert_trees_close(value_and_gradient(build, backend), value_and_gradient(build, "reference"))


@pytest.mark.parametrize(("backend", "outer"), [("xla", jax.jacrev), ("auto", jax.jacfwd)])
def test_second_derivatives_through_a_loop(backend, outer):
    x = np.random.default_rng(0).normal(size=(3, 2))

    def of(values):
        hidden = [stax.Dense(1, values[0], values[1]), stax.Relu()] * 3
        return loss(backend)(stax.serial(*hidden, stax.Dense(1), stax.Erf()), values[None, 2:], x)

    values, gradient = np.array([1.3, 0.2, 0.5, -0.7]), jax.jit(jax.grad(of))
    differences = [(gradient(values + h) - gradient(values - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
    assert_close(jax.jit(outer(gradient))(values), np.array(differences), 1e-7)


def test_blank_pixels_have_a_gradient():
    network = stax.serial(stax.Conv(1, (3,), b_std=0.1), stax.Relu(), stax.GlobalAvgPool())
    x = np.random.default_rng(0).normal(size=(3, 5, 1))
    x[0, 1:3] = 0
    function = jax.jit(loss("xla"))
    step = np.zeros((1, 5, 1))
    step[0, 1] = 1e-6
    slope = (function(network, x[:1] + step, x[1:]) - function(network, x[:1] - step, x[1:])) / 2e-6
    np.testing.assert_allclose(jax.grad(function, 1)(network, x[:1], x[1:])[0, 1], slope, rtol=1e-6)


def test_second_derivatives_are_finite_at_identical_and_zero_inputs():
    def of(values):
        network = stax.serial(*[stax.Dense(1, values[0], values[1]), stax.Relu()] * 2)
        return loss("xla")(network, values[2:].reshape(3, 2), None)

    values = np.array([1.3, 0, 1, 2, 1, 2, 0, 0])
    assert np.isfinite(jax.jit(jax.hessian(of))(values)).all()
