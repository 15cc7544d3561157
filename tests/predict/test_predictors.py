"""The predictors of neural-tangents under transforms, with other kernel functions, and misused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import regression
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import predict
from ntkbatch._runtime import memory

X, Y, Z = examples(8, 5), examples(8, 2, seed=1), examples(6, 5, seed=2)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True}


def ensemble(kernel_fn, x=X, y=Y):
    return predict.gradient_descent_mse_ensemble(kernel_fn, x, y, **RIDGE)


def half_mse(fx, y):
    return jnp.mean((fx - y) ** 2) / 2


@pytest.mark.parametrize("t", [None, 40.0])
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.thorough)], indirect=True
)
def test_built_inside_jit_grad_and_vmap(t, dtype):
    def total(w):
        gaussian = ensemble(mlp(w).kernel_fn)(t, Z, "ntk", True)
        return gaussian.mean.sum() + gaussian.covariance.sum()

    def expected(w):  # The kernels are w⁴ times those at w = 1.
        time = t and t * w**4 / Y.size
        mean, covariance = regression.posterior("ntk", X, Y, Z, 0.1 / w**4, time)
        return mean.sum() + w**4 * covariance.sum()

    ws = np.array([1.0, 1.25])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(ws)
    tolerance = 1e-8 if dtype == "float64" else 1e-4
    assert_close(values, np.array([expected(w) for w in ws]), tolerance)
    assert_close(slopes, np.array([regression.slope(expected, w) for w in ws]), 10 * tolerance)


def test_a_predictor_built_outside_serves_inside_and_after():
    predict_fn = ensemble(mlp().kernel_fn)
    expected = regression.posterior("ntk", X, Y, Z, 0.1, 3 / Y.size)[0]
    with logged_plans() as plans:
        assert_close(jax.jit(predict_fn, static_argnums=2)(3.0, Z, "ntk"), expected)
        assert_close(predict_fn(3.0, Z, "ntk"), expected)
    # Outside `jit` the sets are filled up to 64 examples.
    assert [plan.result_bytes for plan in plans] == [4 * 64 * 64, 4 * Z.shape[0] * 2, 4 * 64 * 2]


def test_a_known_kernel_serves_under_pmap():
    predict_fn = predict.gp_inference(mlp_ntk(X), Y, **RIDGE)
    found = jax.pmap(lambda cross: predict_fn("ntk", cross))(mlp_ntk(Z, X).reshape(2, 3, 8))
    assert_close(
        np.reshape(np.asarray(found), (6, 2)), regression.posterior("ntk", X, Y, Z, 0.1)[0]
    )


def test_a_store_serves_for_the_first_kernel_and_the_other_is_computed(tmp_path):
    predict_fn = ensemble(nb.batch(mlp().kernel_fn, out=tmp_path / "k.zarr"))
    for get in ("ntk", "nngp"):
        assert_close(predict_fn(None, Z, get), regression.posterior(get, X, Y, Z, 0.1)[0])


def test_the_test_set_may_have_a_key_of_its_own():
    def kernel_fn(x1, x2, get, rng):
        first, second = rng if isinstance(rng, tuple) else (rng, rng)
        return first * second * mlp_ntk(x1, x2)

    predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, X, Y, rng=1, **RIDGE)
    mean, covariance = regression.posterior("ntkgp", X, Y, Z, 0.1)
    found = predict_fn(None, Z, "nngp", True, rng=2)
    assert_close(tuple(found), (2 * mean, 4 * covariance), 1e-4)


def test_the_derivative_at_equal_eigenvalues():
    def total(k):
        return predict.gradient_descent_mse(k, Y[:3])(6.0)[0, 0]

    slope = jax.jit(jax.grad(total))(np.eye(3, dtype=np.float32))
    expected = np.outer([1, 0, 0], Y[:3, 0]) / np.e  # d(1 - exp(-K)) = exp(-1) dK at K = I.
    assert_close(slope, (expected + expected.T) / 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: nb.batch(f, 4, device_count=2),
        lambda f: nb.batch(f, 3, store_on_device=False),
        lambda f: lambda x1, x2, get: f(x1, x2),
    ],
    ids=["mesh", "host", "whole Kernel"],
)
def test_over_other_kernel_functions(wrap):
    predict_fn = ensemble(wrap(mlp().kernel_fn))
    for get, found in predict_fn(x_test=Z, compute_cov=True)._asdict().items():
        assert_close(tuple(found), regression.posterior(get, X, Y, Z, 0.1))
    assert_close(predict_fn(x_test=Z).ntk, regression.posterior("ntk", X, Y, Z, 0.1)[0])


def test_over_an_empirical_kernel_with_params():
    kernel_fn = nb.empirical_kernel_fn(lambda w, x: x @ w, trace_axes=())
    predict_fn = predict.gradient_descent_mse_ensemble(
        kernel_fn, X, Y, trace_axes=(), params=np.ones((5, 2), np.float32), **RIDGE
    )
    expected = Z @ np.linalg.solve(X.T @ X + 0.1 * np.eye(5), X.T @ Y)
    assert_close(predict_fn(x_test=Z, get="ntk"), expected, 1e-4)


def test_predictors_and_results_can_be_pickled():
    kernel, cross = mlp_ntk(X), mlp_ntk(Z, X)
    calls = [
        (ensemble(mlp().kernel_fn), (None, Z, None, True)),
        (predict.gp_inference(kernel, Y), (None, cross)),
        (predict.gradient_descent_mse(kernel, Y), (1.0,)),
        (predict.fit(mlp().kernel_fn, X, Y).mean, (Z,)),
    ]
    for function, args in calls:
        result = function(*args)
        assert_close(pickle.loads(pickle.dumps(result)), result, 1e-30)
        assert_close(pickle.loads(pickle.dumps(function))(*args), result, 1e-30)


def test_the_ode_follows_the_closed_form_to_the_end():
    kernel, cross, times = mlp_ntk(X), mlp_ntk(Z, X), np.array([50.0, 0.0, np.inf, 2.0])
    found = predict.gradient_descent(half_mse, kernel, Y, 0.5)(times, 0.0, 0.0, cross)
    assert_close(found, predict.gradient_descent_mse(kernel, Y, 0.5)(times, 0.0, 0.0, cross), 2e-4)


def test_an_ode_that_never_ends_says_so():
    flow = predict.gradient_descent(lambda fx, y: jnp.exp(-fx * y).sum(), np.eye(2), np.ones(2))
    with pytest.warns(predict.AccuracyWarning, match="still moving"):
        assert (flow() > 10).all()


def test_a_slow_mode_is_not_taken_for_the_end():
    with pytest.warns(predict.AccuracyWarning, match="still moving"):
        predict.gradient_descent(half_mse, np.diag([1, 1e-7]), np.ones(2))()


def test_the_largest_learning_rate_is_where_descent_turns_unstable():
    kernel = mlp_ntk(X)
    rate = float(predict.max_learning_rate(kernel, Y.size))
    assert np.abs(np.linalg.eigvalsh(np.eye(8) - rate / Y.size * kernel)).max() == pytest.approx(
        1, 1e-5
    )
    paired = np.multiply.outer(kernel, np.eye(2))
    assert predict.max_learning_rate(paired, momentum=0.5) == pytest.approx(1.5 * rate, 1e-5)


def test_a_solve_that_would_not_fit_is_refused_before_its_kernel_is_computed(monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 2**30)
    predict_fn = ensemble(mlp().kernel_fn, examples(20_000, 5), examples(20_000, 1))
    with logged_plans() as plans, pytest.raises(nb.MemoryBudgetError, match=r"predict\.fit"):
        predict_fn(x_test=Z)
    assert not plans


K = np.eye(8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ensemble(mlp().kernel_fn, y=Y[:7]), ValueError, "one label for each"),
        (lambda: predict.gp_inference(K, Y[:7]), ValueError, "one label for each"),
        (lambda: predict.gp_inference(K, Y, -1), ValueError, "`diag_reg` must be finite and not"),
        (lambda: predict.gp_inference(K, Y)("ntk", K[:, :3]), ValueError, "`k_test_train` has"),
        (lambda: predict.gp_inference(K, Y)("nngp", K, K[:3]), ValueError, "`k_test_test` has"),
        (lambda: predict.gp_inference(K, Y)("ntk", K, K), ValueError, "needs both kernels"),
        (lambda: predict.gp_inference(K * np.nan, Y)("ntk", K), ValueError, "non-finite"),
        (lambda: predict.gradient_descent_mse(K, Y)(-1.0), ValueError, "`t` must be"),
        (lambda: predict.gradient_descent_mse(K, Y, 0), ValueError, "`learning_rate` must be"),
        (lambda: predict.gradient_descent_mse(K, Y)(1.0, None), ValueError, "both None"),
        (lambda: predict.gradient_descent_mse(K, Y)(1.0, 0, 0), ValueError, "need `k_test_train`"),
        (lambda: predict.gradient_descent_mse(K, Y)(1.0, Y[:, 0]), ValueError, "`fx_train_0` has"),
        (lambda: ensemble(mlp().kernel_fn)(get="ntkgp"), NotImplementedError, "nngp, ntk"),
        (lambda: ensemble(mlp().kernel_fn)(x_test=Z, rng=1), KeyError, "with the training set"),
        (lambda: ensemble(mlp().kernel_fn)(x_test=Z * np.inf), ValueError, "`x_test` has non-"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
