"""Posteriors that grow, against regression on the joined set written out in NumPy."""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import regression
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._core import compat
from ntkbatch._predict.linalg import factor

# The later examples are larger, so that a relative ridge moves.
X = examples(16, 5) * np.float32([1] * 12 + [2] * 4)[:, None]
Y, Z = examples(16, 2, seed=1), examples(6, 5, seed=2)
NOISE = np.linspace(0, 0.2, 16)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True, "tolerance": 1e-5}
FORMAT_1 = pathlib.Path(__file__).with_name("posterior_format_1.npz")
FORMAT_2 = FORMAT_1.with_name("posterior_format_2.npz")
"""`grown(diag_reg=0.1)`, as first written. Never to be written again."""


def grown(get="ntk", kernel_fn=None, **options):
    posterior = predict.fit(kernel_fn or mlp().kernel_fn, X[:12], Y[:12], get, **options)
    return posterior.update(X[12:13], Y[12:13]).update(X[13:], Y[13:])


def relative(get="ntk", x=X):
    return 0.1 * np.diagonal((regression.mlp_nngp if get == "nngp" else mlp_ntk)(x)).mean()


def assert_is_joined(posterior, shift, tolerance=1e-4):
    mean, covariance = regression.posterior(posterior.get or "ntkgp", X, Y, Z, shift)
    assert_close(np.asarray(posterior.mean(Z)), mean, tolerance)
    for count in (2, 6):  # Few points are refined against the old factor, and many get a new one.
        assert_close(posterior.variance(Z[:count]), covariance.diagonal()[:count], tolerance)


def assert_scores(posterior, shift):
    matrix = mlp_ntk(X) + shift * np.eye(16)
    inverse = np.linalg.inv(matrix)
    likelihood = scipy.stats.multivariate_normal(cov=matrix).logpdf(Y.T).sum()
    error = np.mean((inverse @ Y / inverse.diagonal()[:, None]) ** 2)
    found = posterior.log_marginal_likelihood(), posterior.leave_one_out_error()
    np.testing.assert_allclose(found, (likelihood, error), rtol=1e-5)


@pytest.fixture
def factorizations(monkeypatch):
    def factorize(kernel, *args, original=factor.factorize):
        sides.append(kernel.shape[0])
        return original(kernel, *args)

    sides = []
    monkeypatch.setattr(factor, "factorize", factorize)
    return sides


@pytest.mark.parametrize("get", ["ntk", "nngp", "ntkgp"])
def test_a_relative_ridge_follows_the_joined_set(get, factorizations):
    assert relative(get) > 1.4 * relative(get, X[:12])
    assert_is_joined(grown(get, diag_reg=0.1), relative(get))
    assert factorizations == [12]


@pytest.mark.parametrize("absolute", [True, False])
def test_scores_files_and_pickles(absolute, tmp_path):
    posterior = grown(diag_reg=0.1, diag_reg_absolute_scale=absolute)
    posterior.save(tmp_path / "grown.npz")
    shift = 0.1 if absolute else relative()
    for each in (
        posterior,
        predict.load(tmp_path / "grown.npz"),
        pickle.loads(pickle.dumps(posterior)),
    ):
        assert_is_joined(each, shift)
        assert_scores(each, shift)


def test_a_file_of_format_2_predicts_as_it_did_and_grows():
    posterior = predict.load(FORMAT_2)
    assert_is_joined(posterior, relative())
    x, y = np.concatenate([X, Z[:1]]), np.concatenate([Y, Y[:1]])
    expected = regression.posterior("ntk", x, y, Z, relative("ntk", x))[0]
    assert_close(posterior.update(Z[:1], Y[:1]).mean(Z), expected, 1e-4)


def test_a_file_of_format_1_grows_though_it_has_no_labels():
    assert_is_joined(predict.load(FORMAT_1).update(X[12:], Y[12:]), 0.1)


def test_the_old_posterior_stays_and_nothing_may_be_added():
    old = predict.fit(mlp().kernel_fn, X[:12], Y[:12])
    before, x = (old.mean(Z), old.variance(Z)), X[12:].copy()
    new = old.update(x, Y[12:])
    after, x[:] = new.mean(Z), 0
    assert all(map(np.array_equal, (*before, after), (old.mean(Z), old.variance(Z), new.mean(Z))))
    assert old.update(X[:0], Y[:0]) is old


def test_the_kept_prior_grows_too():
    posterior = predict.fit(mlp().kernel_fn, X[:12], Y[:12], **RIDGE)
    with logged_plans() as first:
        posterior.variance(Z)
    posterior = posterior.update(X[12:], Y[12:])
    with logged_plans() as second:
        assert_close(
            posterior.variance(Z), regression.posterior("ntk", X, Y, Z, 0.1)[1].diagonal(), 1e-4
        )
    assert len(second) == len(first) - 1


def test_noise():
    kernel_fn = mlp().kernel_fn
    each = predict.fit(kernel_fn, X[:12], Y[:12], diag_reg=0.1, noise=NOISE[:12])
    assert_is_joined(each.update(X[12:], Y[12:], noise=NOISE[12:]), relative() + NOISE)
    with pytest.raises(ValueError, match="give `noise`"):
        each.update(X[12:], Y[12:])
    one = predict.fit(kernel_fn, X[:12], Y[:12], noise=0.2, **RIDGE)
    assert_is_joined(one.update(X[12:], Y[12:]), 0.3)
    assert_is_joined(one.update(X[12:], Y[12:], noise=0), np.r_[[0.3] * 12, [0.1] * 4])


@pytest.mark.thorough
def test_float64_with_and_without_the_flag():
    assert_is_joined(grown(diag_reg=0.1, compute_dtype="float64"), relative(), 3e-7)
    with compat.enable_x64(True):
        assert_is_joined(grown(diag_reg=0.1), relative(), 1e-8)


def test_a_function_of_ones_own():
    assert_is_joined(grown(None, mlp_ntk, diag_reg=0.1), relative())


def test_a_repeated_example_without_a_ridge_is_treated_as_by_fit():
    x, y, options = X[[*range(12), 3]], Y[[*range(12), 3]], {"diag_reg": 0}
    posterior = predict.fit(mlp().kernel_fn, x[:12], y[:12], **options)
    with pytest.warns(predict.AccuracyWarning, match="jitter"):
        posterior = posterior.update(x[12:], y[12:])
    assert posterior.jitter > 0 and "float64" in posterior.reason
    with pytest.warns(predict.AccuracyWarning, match="jitter"):
        posterior = posterior.update(X[12:], Y[12:])
    assert_close(posterior.mean(Z), regression.posterior("ntk", X, Y, Z, 0)[0], 1e-4)


def test_an_example_on_another_scale_is_fitted_again(factorizations):
    x = np.concatenate([X[:12], 1000 * X[12:13]])
    posterior = predict.fit(mlp().kernel_fn, x[:12], Y[:12], diag_reg=0.1).update(x[12:], Y[12:13])
    expected = regression.posterior("ntk", x, Y[:13], Z, relative("ntk", x))[0]
    assert_close(posterior.mean(Z), expected, 1e-4)
    assert factorizations == [12, 13]


def assert_as_fit(kernel_fn, x, old, pattern=None):
    def paired(rows):
        return {} if pattern is None else {"pattern": (pattern[rows],) * 2}

    first, later, every = slice(old), slice(old, None), slice(None)
    posterior = predict.fit(kernel_fn, x[first], Y[first], diag_reg=0.1, **paired(first))
    posterior = posterior.update(x[later], Y[old : len(x)], **paired(later))
    kernel = np.asarray(kernel_fn(x, None, "ntk", **paired(every)), float)
    shift = 0.1 * kernel.diagonal().mean() * np.eye(len(x))
    assert_close(posterior.weights, np.linalg.solve(kernel + shift, Y[: len(x)]), 1e-4)


def test_dropout_does_not_take_a_copy_of_the_old_set_for_that_set():
    layers = stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1)
    assert_as_fit(stax.serial(*layers).kernel_fn, X[[0, 1, 2] * 2], 3)


@pytest.mark.thorough
def test_graphs():
    layers = stax.Dense(1), stax.Aggregate(1, 0, 2), stax.GlobalAvgPool(), stax.Dense(1)
    assert_as_fit(stax.serial(*layers).kernel_fn, examples(5, 3, 2), 3, examples(5, 3, 3, seed=4))


def test_a_kernel_that_couples_examples_is_computed_again():
    def counted(x1, x2, get):
        return jnp.matmul(x1 / jnp.abs(x1).max(), (x1 if x2 is None else x2).T)

    assert_as_fit(counted, X, 12)


@pytest.mark.thorough
def test_conjugate_gradients_start_from_their_weights():
    x, y = examples(300, 5), np.sin(examples(300, 5)[:, :1])
    options = {"solver": "cg", "diag_reg": 0.01, "memory_limit": "256KiB"}
    posterior = predict.fit(mlp().kernel_fn, x[:299], y[:299], **options).update(x[299:], y[299:])
    assert (
        posterior.converged
        and posterior.passes < predict.fit(mlp().kernel_fn, x, y, **options).passes
    )
    expected = regression.posterior("ntk", x, y, Z, relative("ntk", x) / 10)[0]
    assert_close(posterior.mean(Z), expected, 1e-2)


@pytest.mark.thorough
def test_a_set_that_outgrows_cholesky_goes_on_within_the_limit():
    x, y = examples(300, 5), examples(300, 1, seed=1)
    posterior = predict.fit(mlp().kernel_fn, x[:100], y[:100], memory_limit="256KiB", **RIDGE)
    with logged_plans() as plans:
        larger = posterior.update(x[100:], y[100:])
    assert (posterior.solver, larger.solver) == ("cholesky", "cg")
    assert max(plan.peak_bytes for plan in plans) < 2**18
    assert_close(larger.mean(Z), regression.posterior("ntk", x, y, Z, 0.1)[0], 1e-3)


@pytest.mark.thorough
def test_under_jit_and_grad():
    posterior = predict.fit(mlp().kernel_fn, X[:15], Y[:15], "nngp", diag_reg=0.1)

    def after(s):
        larger = posterior.update(s * X[15:], Y[15:])
        return larger.mean(Z[:2]).sum() + larger.variance(Z[:2]).sum()

    def expected(s):
        x = np.concatenate([X[:15], s * X[15:].astype(float)])
        mean, covariance = regression.posterior("nngp", x, Y, Z[:2], relative("nngp", x))
        return mean.sum() + covariance.trace()

    found = jax.jit(jax.value_and_grad(after))(1.0)
    np.testing.assert_allclose(found, (expected(1), regression.slope(expected, 1)), rtol=1e-3)


@pytest.mark.thorough
def test_under_jit_a_repeated_example_without_a_ridge_warns():
    posterior = predict.fit(mlp().kernel_fn, X, Y, diag_reg=0)
    with pytest.warns(predict.AccuracyWarning, match="singular"):
        updated = jax.jit(predict.Posterior.update)(posterior, X[:1], Y[:1])
        assert np.isnan(updated.weights).all()
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x_new": X[0]}, ValueError, r"x\[i : i \+ 1\]"),
        ({"x_new": X[:1, :4]}, ValueError, r"must have shape \(n, 5\)"),
        ({"x_new": X[:1] * np.inf}, ValueError, "`x_new` has non-finite"),
        ({"y_new": Y[0]}, ValueError, r"must have shape \(1, 2\)"),
        ({"y_new": Y[:1] * np.nan}, ValueError, "`y_new` has non-finite"),
        ({"noise": -1}, ValueError, "`noise` must be finite"),
        ({"noise": [1, 1]}, ValueError, "each of the 1 examples"),
        ({"diag_reg": 1}, KeyError, "were not given"),
    ],
)
def test_misuse_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        predict.fit(mlp().kernel_fn, X, Y).update(**{"x_new": X[:1], "y_new": Y[:1]} | changes)


def test_no_solver_may_fit():
    posterior = predict.fit(mlp_ntk, X[:4], Y[:4], None, memory_limit="32KiB")
    with pytest.raises(nb.MemoryBudgetError, match="Conjugate gradients need"):
        posterior.update(examples(400, 5), examples(400, 2))


def test_a_function_whose_diagonal_depends_on_the_size_of_the_set():
    def kernel(a, b):
        return a @ b.T if b is not None else a @ a.T + 0.1 * len(a) * jax.numpy.eye(len(a))

    x, y, z = examples(9, 3), examples(9, 1, seed=1), examples(2, 3, seed=2)
    grown = predict.fit(kernel, x[:6], y[:6], None, diag_reg=0).update(x[6:], y[6:])
    assert_close(grown.mean(z), z @ x.T @ np.linalg.solve(x @ x.T + 0.9 * np.eye(9), y), 1e-4)
