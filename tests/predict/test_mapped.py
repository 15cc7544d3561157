"""Prediction under `vmap`: a loop's answers, in the memory of one of its steps."""

import contextlib
import functools
import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import regression
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, program_bytes

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._core import compat
from ntkbatch._predict.linalg import lapack

X, Y, Z = examples(12, 5), examples(12, 2, seed=1), examples(6, 5, seed=2)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True}
WS = np.float32([1, 1.25])
LIMIT = 2**24
CG = {"solver": "cg", "compute_dtype": "float32"}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def one_device(network, **options):
    return nb.batch(network.kernel_fn, device_count=1, **options)


def fitted(w, y=Y, **options):
    return predict.fit(one_device(mlp(w)), X, y, **RIDGE | options)


def expected(w):
    mean, covariance = regression.posterior("ntk", X, Y, Z, 0.1 / w**4)
    return mean, w**4 * covariance.diagonal()


@contextlib.contextmanager
def told():
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
        jax.effects_barrier()
    assert all(warning.category is predict.AccuracyWarning for warning in caught)
    messages += [str(warning.message) for warning in caught]


def large(name, w):
    x, y = examples(700, 5), examples(700, 8, seed=1)
    kernel_fn = one_device(stax.Dense(1, w), memory_limit=LIMIT)
    if name.startswith("ensemble"):
        count = 600 if name == "ensemble in time" else 700
        predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x[:count], y[:count], 1, 1e-3)
        return predict_fn(1e3 if count == 600 else None, Z, "ntk", count == 700)[-1]
    posterior = predict.fit(kernel_fn, x, y, **CG if name == "cg" else {})
    if name in ("mean", "cg", "variance"):
        return (posterior.variance if name == "variance" else posterior.mean)(Z)
    return getattr(posterior, name)()


def slopes(function):
    return jax.vmap(jax.grad(function))


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("mean", jax.vmap),
        ("ensemble", jax.vmap),
        thorough("mean", slopes),
        thorough("variance", jax.vmap),
        thorough("leave_one_out_error", jax.vmap),
        thorough("cg", jax.vmap),
        thorough("ensemble in time", jax.vmap),
    ],
)
def test_a_thousand_values_keep_to_the_limit(name, transform):
    mapped = transform(lambda w: (large(name, w) ** 2).sum())
    assert 700**2 * 4 < program_bytes(mapped, np.ones(1000, "f")) <= LIMIT


def test_a_stack_of_posteriors_holds_no_factors_and_serves_later(tmp_path):
    stack = jax.vmap(fitted)(WS)
    assert max(leaf.size for leaf in jax.tree.leaves(stack)) < len(WS) * len(X) ** 2
    weights = [np.linalg.solve(w**4 * mlp_ntk(X) + 0.1 * np.eye(12), Y) for w in WS]
    assert_close(stack.weights, np.array(weights), 1e-4)
    assert stack.log_marginal_likelihood().shape == stack.jitter.shape == (2,)
    means = jax.vmap(lambda posterior: posterior.mean(Z))(stack)
    assert_close(means, np.array([expected(w)[0] for w in WS]), 1e-4)
    with pytest.raises(ValueError, match="stack of several"):
        stack.variance(Z)
    second = jax.tree.map(lambda leaf: leaf[1], stack)
    second.save(tmp_path / "second.npz")
    for posterior in (second, predict.load(tmp_path / "second.npz")):
        assert_close((posterior.mean(Z), posterior.variance(Z)), expected(WS[1]), 1e-4)


@pytest.mark.thorough
def test_a_stack_is_pickled_and_has_variances():
    stack = jax.vmap(fitted)(WS)
    for each in (stack, pickle.loads(pickle.dumps(stack))):
        variances = jax.vmap(lambda posterior: posterior.variance(Z))(each)
        assert_close(variances, np.array([expected(w)[1] for w in WS]), 1e-4)


@pytest.mark.parametrize("way", ["cholesky", *map(thorough, ("direct", "cg", None, np.inf))])
def test_a_nearly_singular_kernel_gives_what_float64_gives(way):
    x = np.linspace(-3, 3, 40, dtype=np.float32)[:, None]
    y = np.random.default_rng(0).standard_normal((40, 1)).astype(np.float32)
    kernel_fn = one_device(stax.serial(stax.Dense(1, 1.5, 0.5), stax.Erf(), stax.Dense(1)))

    def mean(diag_reg):
        if not isinstance(way, str):
            predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x, y, diag_reg=diag_reg)
            return predict_fn(way, x + 0.01, "ntk")
        options = {"diag_reg": diag_reg, "solver": way, "tolerance": 1e-5}
        posterior = predict.fit(kernel_fn, x, y, **options)
        if way == "direct":  # From kept weights, of which only some are in float64.
            posterior = jax.tree.map(lambda leaf: leaf, posterior)
        return posterior.mean(x + 0.01)

    ridges = np.float32([1e-1, 1e-7])
    with compat.enable_x64(True):
        both = np.asarray(kernel_fn(np.r_[x, x + 0.01].astype(float), None, "ntk"))
    train, cross = both[:40, :40], both[40:, :40]
    shifts = ridges * train.diagonal().mean()
    exact = [cross @ np.linalg.solve(train + shift * np.eye(40), y) for shift in shifts]
    assert_close(jax.vmap(mean)(ridges), np.array(exact), 1e-3, scale=1)


def test_a_value_that_fails_is_nan_and_named_and_the_others_are_kept():
    def mean(w, diag_reg):
        return fitted(w, diag_reg=diag_reg).mean(Z)

    with told() as messages:
        means = jax.vmap(jax.vmap(mean, (None, 0)), (0, None))(
            np.float32([1.25, 1e12]), np.float32([-0.01, 0.1])
        )
    assert_close(means[0, 1], expected(1.25)[0], 1e-4)
    assert np.isnan(means[1]).all() and np.isnan(means[0, 0]).all()
    assert len(messages) == 2 and re.match("At index 0 .*`diag_reg` must be", messages[0])
    assert re.match(r"At index \(1, 1\) .*W_std=1e\+12.*kernel has non-finite", messages[1])


def test_a_users_function_with_jitter_or_no_solution_at_some_values():
    x, y = np.float32([[1, 0], [0, 1]]), np.float32([1, 1])

    def total(correlation, scale):
        def kernel_fn(a, b):
            same = a @ (a if b is None else b).T
            return same + correlation * (1 - same)

        batched = nb.batch(kernel_fn, device_count=1)
        return predict.fit(batched, x, scale * y, None, diag_reg=0).weights.sum()

    def kept(correlations, scale):
        totals = jax.vmap(total, (0, None))(correlations, scale)
        return jnp.nansum(totals), totals

    with told() as messages:
        (in_each, in_scale), totals = jax.grad(kept, (0, 1), True)(np.float32([0.5, 1, 2]), 1.0)
    np.testing.assert_allclose(totals, [2 / 1.5, 1, np.nan], rtol=1e-3)
    np.testing.assert_allclose(in_each, [-2 / 1.5**2, -0.5, 0], rtol=1e-3)
    assert in_scale == pytest.approx(2 / 1.5 + 1, 1e-3)
    assert len(messages) == 2 and re.match("At index 1 .*jitter of", messages[0])
    assert re.match("At index 2 .*not positive semi-definite", messages[1])


def test_labels_and_test_sets_share_a_factorization(monkeypatch):
    def counted(matrix, *args, cholesky=lapack.cholesky):
        jax.debug.callback(lambda _: count.append(None), matrix[0, 0])
        return cholesky(matrix, *args)

    def mean(y, z):
        return predict.fit(kernel_fn, X[:7], y, **RIDGE, compute_dtype="float32").mean(z)

    count, kernel_fn = [], one_device(mlp())
    monkeypatch.setattr(lapack, "cholesky", counted)
    ys, zs = np.stack([Y[:7], -Y[:7], 2 * Y[:7]]), np.stack([Z, Z[::-1]])
    means = jax.vmap(jax.vmap(mean, (None, 0)), (0, None))(ys, zs)
    jax.effects_barrier()
    exact = [[regression.posterior("ntk", X[:7], y, z, 0.1)[0] for z in zs] for y in ys]
    assert_close(means, np.array(exact), 1e-4)
    assert len(count) == 1


@pytest.mark.parametrize("order", [1, thorough(2)])
def test_derivatives_of_the_weights_and_the_scores(order):
    kernel, change = (mlp_ntk(examples(12, 5, seed=seed)).astype("f") for seed in (0, 3))

    def traced(w):
        matrix, ridge = kernel + w * change, {"diag_reg": w**2, "diag_reg_absolute_scale": True}
        scores = predict.log_marginal_likelihood, predict.leave_one_out_error
        first = predict.gp_inference(matrix, Y, **ridge)("nngp", np.eye(12)[:1])[0, 0]
        return jnp.stack([first, *(score(matrix, Y, **ridge) for score in scores)])

    def exact(w):
        inverse = np.linalg.inv(kernel + w * change.astype(float) + w**2 * np.eye(12))
        weights, volume = inverse @ Y, 12 * np.log(2 * np.pi) - np.linalg.slogdet(inverse)[1]
        left_out = np.mean((weights / inverse.diagonal()[:, None]) ** 2)
        return np.array([weights[0, 0], -(Y * weights).sum() / 2 - volume, left_out])

    for _ in range(order):
        traced, exact = jax.jacrev(traced), functools.partial(regression.slope, exact, step=1e-4)
    assert_close(jax.jit(traced)(0.5), exact(0.5), 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        predict.leave_one_out_error,
        thorough(lambda kernel, y: predict.gp_inference(kernel, y)("nngp", kernel[:1])),
        thorough(lambda kernel, y: predict.gradient_descent_mse(kernel, y)(1.0).sum()),
    ],
)
def test_given_kernels_are_decomposed_one_at_a_time(function):
    kernels, y = jax.ShapeDtypeStruct((50, 200, 200), np.float32), np.ones(200, "f")
    assert program_bytes(jax.vmap(lambda kernel: function(kernel, y)), kernels) < 64 * 200**2
