"""A posterior's covariance, and draws from it."""

import jax
import numpy as np
import pytest
from support import regression
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import predict

X, Y, Z = examples(12, 5), examples(12, 2, seed=1), examples(6, 5, seed=2)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True, "tolerance": 1e-5}
KEY = jax.random.key(0)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("get", ["ntk", "nngp", "ntkgp", None])
def test_the_covariance(get, solver):
    kernel_fn = mlp().kernel_fn if get else mlp_ntk
    posterior = predict.fit(kernel_fn, X, Y, get, solver=solver, **RIDGE)
    covariance = np.asarray(posterior.covariance(Z))
    assert_close(covariance, regression.posterior(get or "ntkgp", X, Y, Z, 0.1)[1], 1e-4)
    assert_close(covariance.diagonal(), posterior.variance(Z))
    assert np.array_equal(covariance, covariance.T)


def test_draws_have_the_moments_and_independent_outputs():
    draws = np.asarray(predict.fit(mlp().kernel_fn, X, Y, **RIDGE).sample(KEY, Z, 5000))
    mean, covariance = regression.posterior("ntk", X, Y, Z, 0.1)
    assert draws.shape == (5000, 6, 2)
    white = np.linalg.solve(np.linalg.cholesky(covariance), draws - mean).reshape(5000, 12)
    assert np.abs(white.mean(0)).max() < 4 / 5000**0.5
    assert np.abs(np.cov(white.T) - np.eye(12)).max() < 5 / 5000**0.5


def test_shapes_and_keys():
    posterior = predict.fit(mlp().kernel_fn, X, Y[:, 0], "nngp", **RIDGE)
    one = posterior.sample(KEY, Z)
    assert one.shape == (6,) and posterior.sample(KEY, Z, (2, 3)).shape == (2, 3, 6)
    assert np.array_equal(one, posterior.sample(jax.random.PRNGKey(0), Z))
    assert not np.allclose(one, posterior.sample(jax.random.key(1), Z))
    assert posterior.sample(KEY, Z[:0], 2).shape == (2, 0)
    assert posterior.covariance(Z[:0]).shape == (0, 0)
    with pytest.raises(TypeError, match="comes before `x`"):
        posterior.sample(Z, KEY)
    with pytest.raises(TypeError, match="`shape` must"):
        posterior.sample(KEY, Z, 1.5)


def test_a_singular_covariance():
    """Equal inputs get equal draws, and a network without biases doubles with its input."""
    posterior = predict.fit(mlp().kernel_fn, X, Y, "nngp", **RIDGE)
    draws = np.asarray(posterior.sample(KEY, np.stack([Z[0], Z[1], Z[0], 2 * Z[0]]), 4))
    np.testing.assert_allclose(draws[:, 2:], draws[:, :1] * [[[1], [2]]], atol=2e-3)


@pytest.mark.thorough
def test_under_jit_and_grad():
    posterior = predict.fit(mlp().kernel_fn, X, Y, "nngp", **RIDGE)
    z, change = Z[[0, 1, 1]], Z[[2, 3, 3]]

    def totals(s):
        moved = z + s * change
        return posterior.covariance(moved).sum() + posterior.sample(KEY, moved).sum()

    value, slope = jax.jit(jax.value_and_grad(totals))(0.0)
    assert value == pytest.approx(float(totals(0.0)), abs=2e-3)
    assert slope == pytest.approx(float(regression.slope(totals, 0.0, 0.05)), rel=0.02)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_too_many_points_are_refused(solver):
    posterior = predict.fit(mlp().kernel_fn, X, Y, solver=solver, memory_limit="1MiB", **RIDGE)
    with pytest.raises(nb.MemoryBudgetError, match="covariance of 500 points"):
        posterior.covariance(examples(500, 5))
    with pytest.raises(nb.MemoryBudgetError, match="fewer points or draws"):
        posterior.sample(KEY, Z, 10**5)


def test_the_training_prior_is_computed_once_and_never_under_a_transform():
    posterior = predict.fit(mlp().kernel_fn, X, Y, **RIDGE)
    jax.eval_shape(posterior.variance, Z)
    counts = []
    for _ in range(2):
        with logged_plans() as plans:
            variance = posterior.variance(Z)
        counts.append(len(plans))
        assert_close(variance, regression.posterior("ntk", X, Y, Z, 0.1)[1].diagonal(), 1e-4)
    assert counts == [3, 2]  # What is left is the test set's kernels.
