"""Prediction from more than 512 examples. With fewer, a GPU leaves the linear algebra to NumPy."""

import numpy as np
import pytest
from support import regression
from support.agreement import assert_close
from support.kernels import examples, mlp

from ntkbatch import predict

pytestmark = pytest.mark.thorough
X, Z = examples(600, 5), examples(6, 5, seed=1)
Y = 2 + np.sin(X[:, :2])
RIDGE = {"diag_reg": 1.0, "diag_reg_absolute_scale": True}


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_fit(solver):
    posterior = predict.fit(mlp().kernel_fn, X, Y, "ntkgp", solver=solver, tolerance=1e-5, **RIDGE)
    mean, covariance = regression.posterior("ntkgp", X, Y, Z, 1.0)
    assert (posterior.solver, posterior.jitter, posterior.converged) == (solver, 0, True)
    assert_close(posterior.mean(Z), mean, 1e-4)
    assert_close(posterior.variance(Z), np.diagonal(covariance), 1e-3)


@pytest.mark.parametrize("t", [None, 100.0])
def test_the_ensemble(t):
    predict_fn = predict.gradient_descent_mse_ensemble(mlp().kernel_fn, X, Y, **RIDGE)
    mean, covariance = regression.posterior("ntk", X, Y, Z, 1.0, t and t / Y.size)
    found = predict_fn(t, Z, "ntk", True)
    assert_close(found.mean, mean, 1e-4)
    assert_close(found.covariance, covariance, 1e-3)
