"""The solver "features", against a Gaussian process on its own features, and the exact kernel."""

import functools
import logging
import pathlib
import pickle
import threading
import tracemalloc

import jax
import numpy as np
import pytest
import zarr
from scipy.stats import multivariate_normal
from support import regression
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, pooled_cnn, rbf

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._core import compat
from ntkbatch._predict.linalg import triangle
from ntkbatch._predict.linalg.normal_equations import NormalEquations, RidgePath
from ntkbatch._predict.solvers.features import RIDGES

X, Z = examples(60, 5), examples(6, 5, seed=2)
Y = np.sin(X[:, :2]) + 0.3 * examples(60, 2, seed=1)
NOISE = np.linspace(0.05, 0.5, 60)
FIXTURE = pathlib.Path(__file__).with_name("posterior_features.npz")
"""`fit(mlp().kernel_fn, X[:12], Y[:12], **ALL)`. Never to be written again."""
ALL = {"solver": "features", "rank": 64, "diag_reg": 0.1, "diag_reg_absolute_scale": True}
"""With a feature for each example, the answers are the exact kernel's."""
thorough = pytest.mark.thorough


def fit(x=X, y=Y, get="ntk", **options):
    return predict.fit(mlp().kernel_fn, x, y, get, **{"solver": "features", "rank": 20} | options)


fitted = functools.cache(fit)


class Process:
    """The Gaussian process of a posterior's features, by n x n matrices in float64."""

    def __init__(self, posterior, diag_reg, noise=0.0, x=X, y=Y):
        self.of = lambda x: np.asarray(posterior.feature_map(x), float)
        self.features, self.y = self.of(x), y.astype(float)
        kernel = self.features @ self.features.T
        self.matrix = kernel + np.eye(len(x)) * (diag_reg * kernel.diagonal().mean() + noise)
        self.inverse = np.linalg.inv(self.matrix)

    def mean(self, z):
        return self.of(z) @ self.features.T @ self.inverse @ self.y

    def errors(self):
        return self.inverse @ self.y / self.inverse.diagonal()[:, None]

    def evidence(self):
        return multivariate_normal(cov=self.matrix).logpdf(self.y.T).sum()

    def check(self, posterior):
        assert_close(posterior.mean(Z), self.mean(Z), 1e-4, 1)
        assert_close(posterior.log_marginal_likelihood(), np.asarray(self.evidence()), 1e-4)
        assert_close(posterior.leave_one_out_error(), np.asarray(np.mean(self.errors() ** 2)), 1e-4)


@pytest.mark.parametrize(("count", "width"), [(200, 270), (150, 130), (9, 1)])
def test_the_normal_equations(count, width):
    features, y = (examples(count, n, seed=n).astype(float) for n in (width, 2))
    equations = NormalEquations.empty(width, 2)
    for rows in (slice(5), slice(5, None)):
        equations.add(features[rows], y[rows])
    path, matrix = RidgePath(equations, [1e-3, 3]), features @ features.T + 3 * np.eye(count)
    inverse = np.linalg.inv(matrix)
    assert_close(path.weights()[:, 2:], features.T @ inverse @ y, scale=1)
    errors = inverse @ y / inverse.diagonal()[:, None]
    assert_close(path.left_out_errors(features, y)[1], errors, scale=1)
    evidence = multivariate_normal(cov=matrix).logpdf(y.T).sum()
    assert path.log_evidences(count)[1] == pytest.approx(evidence, 1e-10)
    equations.gram.rescale(1, 3)
    equations.gram.factorize()
    weights = triangle.solve(equations.gram.rows, equations.moments)
    assert_close(weights, features.T @ inverse @ y, scale=1)
    square = triangle.Triangle.zeros(width)
    square.add_square(equations.gram.rows, 2)
    assert_close(square[0:, 0:width], 2 * (features.T @ features + 3 * np.eye(width)), scale=count)


@pytest.mark.parametrize("noise", [None, 0.2, NOISE], ids=["none", "one", "each"])
def test_it_is_the_process_of_its_features(noise):
    posterior = fit(get="ntkgp", diag_reg=1e-2, noise=noise)
    process = Process(posterior, 1e-2, 0 if noise is None else noise)
    process.check(posterior)
    assert (posterior.solver, posterior.weights.shape) == ("features", (20, 2))
    assert posterior.diag_reg == np.float32(1e-2)
    cross = process.of(Z) @ process.features.T
    covariance = mlp_ntk(Z) - cross @ process.inverse @ cross.T
    assert_close(posterior.variance(Z), covariance.diagonal(), 1e-3)
    assert_close(posterior.covariance(Z), covariance, 1e-3)


@pytest.mark.parametrize("get", ["ntk", pytest.param("nngp", marks=thorough)])
def test_at_full_rank_it_is_exact(get):
    posterior = fit(get=get, noise=NOISE, **ALL)
    mean, covariance = regression.posterior(get, X, Y, Z, 0.1 + NOISE)
    assert_close(posterior.mean(Z), mean, 1e-3)
    assert_close(posterior.variance(Z), covariance.diagonal(), 1e-2)
    assert_close(posterior.covariance(Z), covariance, 1e-2)
    draws = np.asarray(posterior.sample(jax.random.key(0), Z, 2000))
    assert_close(draws.var(0).mean(-1), covariance.diagonal(), 0.1)


def test_the_default_ridge_has_the_least_leave_one_out_error():
    posterior = fitted()
    errors = [np.mean(Process(posterior, ridge).errors() ** 2) for ridge in RIDGES]
    best = RIDGES[np.argmin(errors)]
    assert RIDGES[0] < best < RIDGES[-1] and posterior.diag_reg == np.float32(best)
    Process(posterior, best).check(posterior)
    assert_close(fit(diag_reg_absolute_scale=True).mean(Z), posterior.mean(Z), scale=1)
    assert fit(diag_reg=1e-4).diag_reg == np.float32(1e-4)


def test_a_tiny_ridge_is_kept_and_none_gets_jitter():
    posterior = fit(diag_reg=1e-9)
    features = np.asarray(posterior.feature_map(X), float)
    assert posterior.jitter == 0
    assert_close(posterior.weights, np.linalg.lstsq(features, Y)[0], 1e-4, 1)
    with pytest.warns(predict.AccuracyWarning, match="jitter"):
        assert_close(fit(diag_reg=0).weights, posterior.weights, 1e-4, 1)


@pytest.mark.parametrize("noise", [None, 0.3])
def test_an_update_keeps_the_features_and_the_ridge(noise):
    old = fitted()
    x, y = examples(3, 5, seed=3), examples(3, 2, seed=4)
    new = old.update(x[:1], y[:1], noise=noise).update(x[1:], y[1:], noise=noise)
    noises = np.repeat([0, noise or 0], [60, 3])
    Process(old, float(old.diag_reg), noises, np.vstack([X, x]), np.vstack([Y, y])).check(new)
    assert new.solver == "features" and new.diag_reg == old.diag_reg


def test_files_and_pickles(tmp_path):
    saved = fitted()
    saved.save(tmp_path / "posterior.npz")
    for twin in (predict.load(tmp_path / "posterior.npz"), pickle.loads(pickle.dumps(saved))):
        assert (twin.solver, twin.diag_reg) == ("features", saved.diag_reg)
        assert np.array_equal(twin.mean(Z), saved.mean(Z))
        assert_close(twin.variance(Z), saved.variance(Z))
        assert twin.log_marginal_likelihood() == saved.log_marginal_likelihood()
        assert_close(*(each.update(Z, Y[:6]).weights for each in (twin, saved)))


def test_a_released_file_predicts_as_it_did():
    posterior = predict.load(FIXTURE)
    mean, covariance = regression.posterior("ntk", X[:12], Y[:12], Z, 0.1)
    assert_close(posterior.mean(Z), mean, 1e-3)
    assert_close(posterior.variance(Z), covariance.diagonal(), 1e-2)


def test_transforms():
    posterior = fit(get="ntkgp", diag_reg=1e-2)
    assert_close(jax.jit(predict.Posterior.mean)(posterior, Z), posterior.mean(Z), 1e-4, 1)
    assert_close(jax.jit(posterior.variance)(Z), posterior.variance(Z), 1e-3)
    slope = jax.jit(jax.grad(lambda scale: posterior.mean(scale * Z).sum()))(1.0)
    assert_close(slope, posterior.mean(Z).sum(), 1e-3)  # The mean is homogeneous.
    with pytest.raises(ValueError, match="cannot fit under"):
        jax.jit(lambda y: fit(y=y).weights)(Y)
    with pytest.raises(ValueError, match='or use get="ntkgp"'):
        jax.jit(fitted().variance)(Z)


@thorough
def test_its_mean_is_exported(tmp_path):
    nb.export(fitted().mean, tmp_path / "mean.jax", X)
    program = jax.export.deserialize(bytearray((tmp_path / "mean.jax").read_bytes()))
    assert_close(program.call(Z), fitted().mean(Z), 1e-4, 1)


def test_data_on_disk_stay_there_and_a_mesh_agrees(tmp_path):
    np.save(tmp_path / "x.npy", X)
    stored = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(7, 5))
    for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), stored):
        posterior = fit(x)
        assert posterior._regression.source.train.x is x
        assert_close(posterior.mean(x), fitted().mean(X), 1e-4, 1)
    assert posterior.mean(X[:0]).shape == (0, 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[1:3]), ("tiles",))
    assert_close(fit(mesh=mesh).mean(X[:7]), fitted().mean(X[:7]), 1e-4, 1)


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=thorough)])
def test_the_devices_of_a_mesh_work_at_the_same_time(wide, monkeypatch):
    together, call, met = threading.Barrier(2, timeout=100), nb.FeatureMap.__call__, []

    def meeting(phi, x):
        if threading.current_thread() is not threading.main_thread():
            met.append(together.wait())
        return call(phi, x)

    monkeypatch.setattr(nb.FeatureMap, "__call__", meeting)
    monkeypatch.setattr("ntkbatch._predict.kernels.feature_stream._MOST_ROWS", 16)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[1:3]), ("tiles",))
    with compat.enable_x64(wide):
        posterior = fit(mesh=mesh, diag_reg=1e-2)
        assert sorted(met) == [0, 1]
        assert_close(posterior.mean(Z), Process(posterior, 1e-2).mean(Z), 1e-4, 1)


@pytest.mark.parametrize("score", ["mse", "log_likelihood", "validation"])
def test_search_gives_the_scores_of_fit(score):
    options = {"validation": (Z, Y[:6])} if score == "validation" else {"score": score}
    ridges, grid = [1e-3, 1e-1], {"W_std": [2.0, 1.0]}
    found = predict.search(mlp, grid, X, Y, diag_reg=ridges, solver="features", rank=20, **options)
    for value, ridge in zip(found.scores[1], ridges, strict=True):
        process = Process(fitted(), ridge)
        errors = process.errors() if score == "mse" else process.mean(Z) - Y[:6]
        expected = process.evidence() if score == "log_likelihood" else np.mean(errors**2)
        assert value == pytest.approx(expected, 1e-4)
    assert found.posterior.weights.shape == (20, 2)
    assert found.posterior.diag_reg == np.float32(found.best["diag_reg"])


def test_search_tries_the_ridges_of_fit_and_tells_ranks_apart(tmp_path):
    search = functools.partial(predict.search, mlp, [{"W_std": 1.0}], X, Y, solver="features")
    found = search(rank=20, out=tmp_path / "study")
    assert found.scores.shape == (1, len(RIDGES))
    assert np.float32(found.best["diag_reg"]) == fitted().diag_reg
    with pytest.raises(ValueError, match="different search"):
        search(rank=21, out=tmp_path / "study")
    noisy = search(rank=20, diag_reg=0.01, noise=NOISE)
    assert noisy.best_score == pytest.approx(
        np.mean(Process(fitted(), 0.01, NOISE).errors() ** 2), 1e-4
    )


@thorough
@pytest.mark.parametrize("get", ["ntk", "nngp"])
def test_a_pooled_network_approaches_the_exact_posterior(get):
    x, z = np.split(examples(240, 4, 4, 1), [200])
    y, kernel_fn = np.tanh(x.mean((1, 2)) * 4), pooled_cnn(depth=2).kernel_fn
    exact, gaps = predict.fit(kernel_fn, x, y, get, diag_reg=1e-2), []
    for rank in (64, 2048):
        near = predict.fit(kernel_fn, x, y, get, diag_reg=1e-2, solver="features", rank=rank)
        assert_close(near.mean(z), Process(near, 1e-2, 0, x, y).mean(z), 1e-3, 1)
        ratios = np.log(near.variance(z) / exact.variance(z))
        gaps.append([np.abs(near.mean(z) - exact.mean(z)).mean(), np.abs(ratios).mean()])
    assert np.less(gaps[1], gaps[0]).all(), gaps
    assert_close(near.covariance(z).diagonal(), near.variance(z), 1e-2)
    assert np.linalg.eigvalsh(near.covariance(z))[0] > -1e-6


@thorough
def test_float64_and_keys():
    with compat.enable_x64(True):
        posterior = fit(diag_reg=1e-6, key=jax.random.key(1))
        assert_close(posterior.mean(Z), Process(posterior, 1e-6).mean(Z), 1e-7, 1)
    weights = [fit(key=key).weights for key in (jax.random.key(1), jax.random.PRNGKey(1), 5)]
    assert np.array_equal(*weights[:2]) and not np.allclose(*weights[1:])


@thorough
def test_memory_is_flat_and_within_the_limit(tmp_path):
    np.save(tmp_path / "x.npy", examples(40_000, 20))
    x, y, peaks = np.load(tmp_path / "x.npy", mmap_mode="r"), examples(40_000, seed=1), []
    for count in (40_000, 10_000, 10_000, 40_000):  # Compiling allocates too.
        tracemalloc.start()
        fit(x[:count], y[:count], rank=256, memory_limit="16MiB")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[3] < min(2**24, peaks[2] + 30_000 * 32)


def test_a_kernel_that_would_take_days_mentions_it(caplog, monkeypatch):
    kernel_fn, x = pooled_cnn().kernel_fn, jax.ShapeDtypeStruct((10**5, 32, 32, 1), np.float32)
    plan = nb.batch(kernel_fn, 16, 1, out="unused.zarr").plan(x, None, "ntk")
    assert 'solver="features"' in plan.reason
    assert "features" not in nb.batch(mlp().kernel_fn, 0, 1).plan(X, None, "ntk").reason
    monkeypatch.setattr("ntkbatch._predict.solvers.solving.DAY", 1e-9)
    monkeypatch.setattr("ntkbatch._predict.solvers.solving._FEW_EXAMPLES", 1)
    with caplog.at_level(logging.WARNING, "ntkbatch"):
        assert predict.fit(mlp().kernel_fn, X, Y).solver == "cholesky"
    assert 'solver="features"' in caplog.text


def test_poor_features_are_announced(caplog):
    with caplog.at_level(logging.WARNING, "ntkbatch"):
        fit()
        assert not caplog.text
        error = fit(rank=1).feature_map.error
    assert f"miss the NTK by {error:.0%}" in caplog.text


def test_bad_arguments_are_named(tmp_path):
    for options, error, message in [
        ({"rank": 0}, ValueError, "at least 1"),
        ({"rank": 2.5}, TypeError, "integer"),
        ({"key": "a"}, TypeError, "random key"),
        ({"solver": "auto"}, ValueError, 'goes with solver="features"'),
        ({"out": tmp_path / "k.zarr"}, ValueError, "`out`"),
        ({"mask_constant": 0.0}, ValueError, "`mask_constant`"),
        ({"memory_limit": "10KiB"}, nb.MemoryBudgetError, "lower `rank`"),
    ]:
        with pytest.raises(error, match=message):
            fit(**options)
    with pytest.raises(TypeError, match="`stax` network"):
        predict.fit(rbf, X, Y, None, solver="features")
    with pytest.raises(NotImplementedError, match="Dropout"):
        network = stax.serial(stax.Dense(1), stax.Dropout(0.5), stax.Dense(1))
        predict.fit(network.kernel_fn, X, Y, solver="features")


def test_a_function_of_the_users_still_gets_rank_and_key():
    def linear(a, b, rank, key):
        return key * a[:, :rank] @ b[:, :rank].T

    mean = predict.fit(linear, X, X[:, 1], None, rank=2, key=3.0).mean(Z)
    assert_close(mean, Z[:, 1], 1e-3)
