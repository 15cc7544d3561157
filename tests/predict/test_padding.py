"""Sets that grow by one compile nothing, and the examples that fill them up never show."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special
from support.agreement import assert_close
from support.compiles import compiled
from support.kernels import examples, mlp, mlp_ntk, rbf

from ntkbatch import predict, stax
from ntkbatch._predict.predictors import loss_gradient

X, Y, Z = examples(30, 5), examples(30, 2, seed=1), examples(40, 5, seed=2)


def assert_compiles_once(step, sizes=(20, 21, 22, 23)):
    step(sizes[0])
    with compiled() as programs:
        for size in sizes[1:]:
            step(size)
    assert not programs


@pytest.mark.parametrize(
    ("get", "options"),
    [("ntk", {}), pytest.param("nngp", {"compute_dtype": "float64"}, marks=pytest.mark.thorough)],
)
def test_fitting_and_updating_sets_that_grow(get, options):
    kernel_fn = mlp().kernel_fn

    def step(n):
        pool = Z[n - 20 :]
        fitted = predict.fit(kernel_fn, X[:n], Y[:n, 0], get, noise=np.full(n, 0.1), **options)
        for posterior in (fitted, None):
            posterior = posterior or fitted.update(pool[:1], Y[:1, 0], noise=0.1)
            posterior.mean(pool), posterior.variance(pool), posterior.covariance(pool)
            posterior.weights, posterior.leave_one_out_error()

    assert_compiles_once(step)


def test_updating_with_a_function_of_ones_own():
    posteriors = [predict.fit(rbf, X[:20], Y[:20], None)]

    def step(n):
        posteriors.append(posteriors.pop().update(X[n : n + 1], Y[n : n + 1]))
        posteriors[0].variance(Z[n:])

    assert_compiles_once(step)


def test_dropout_tells_the_sets_apart_as_they_were_given():
    kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1)).kernel_fn
    posterior = predict.fit(kernel_fn, X[:3], Y[:3], diag_reg=0.1)
    for z in (X[:3], X[[0, 1, 2, 0]]):  # The second is the first as it would be filled up.
        expected = np.asarray(kernel_fn(z, X[:3], "ntk")) @ np.asarray(posterior.weights)
        assert_close(posterior.mean(z), expected)


def noisy_if_square(x1, x2):
    kernel = rbf(x1, x2)
    return kernel + jnp.eye(len(x1)) if len(x1) == kernel.shape[1] else kernel


@pytest.mark.parametrize(
    "kernel_fn",
    [
        lambda x1, x2: rbf(x1, x2) / len(x1),
        lambda x1, x2: rbf(x1, x2) / jnp.abs(x1).mean(),
        noisy_if_square,
    ],
    ids=["count", "coupled", "square"],
)
def test_a_function_that_looks_at_a_whole_set_is_given_the_true_one(kernel_fn):
    posterior = predict.fit(kernel_fn, X[:7], Y[:7], None, diag_reg=1, diag_reg_absolute_scale=True)
    weights = np.linalg.solve(np.asarray(kernel_fn(X[:7], None)) + np.eye(7), Y[:7])
    assert_close(posterior.mean(Z[:5]), np.asarray(kernel_fn(Z[:5], X[:7])) @ weights, 1e-4)


def test_gradient_descent_on_a_set_that_grows():
    def step(n):
        def loss(f, y):
            return -jnp.mean(y * (f - jnp.log(jnp.exp(f).sum(1, keepdims=True))))

        kernels = np.float32(mlp_ntk(np.concatenate([X[:n], Z[: n - 10]]), X[:n]))
        y = np.eye(2, dtype=np.float32)[np.arange(n) % 2]
        found = predict.gradient_descent(loss, kernels[:n], y)(5.0, 0.0, 0.0, kernels[n:])

        def velocity(_, f):
            slope = scipy.special.softmax(f.reshape(-1, 2)[:n], 1) - y
            return -(kernels @ slope).ravel() / y.size

        path = scipy.integrate.solve_ivp(velocity, (0, 5), np.zeros(2 * len(kernels)), rtol=1e-9)
        np.testing.assert_allclose(np.concatenate(found), path.y[:, -1].reshape(-1, 2), atol=1e-5)

    assert_compiles_once(step)


@pytest.mark.parametrize(
    "loss",
    [
        lambda f, y: jnp.linalg.norm(f - y),
        lambda f, y: ((f - y) ** 2).sum() / jnp.ones(len(f)).sum(),
        lambda f, y: ((f - y) ** 2 * jnp.arange(len(f))[::-1, None]).sum(),
        lambda f, y: ((f - y) ** 2 * np.arange(len(f))[:, None]).sum(),
        lambda f, y: ((f - y) ** 2 * X[:5, :1]).sum(),
        lambda f, y: ((f - y).reshape(2, -1).sum(0) ** 2).sum(),
        lambda f, y: ((f - y) ** (2 if len(f) < 6 else 4)).sum(),
    ],
)
def test_a_loss_that_is_not_a_sum_of_like_terms_keeps_its_size(loss):
    assert loss_gradient.resized(loss, Y[:5], (16, 2), 0) is None
