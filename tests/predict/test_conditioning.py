"""Kernels that are singular or nearly so: never a silent NaN, and never a negative variance."""

import contextlib
import re
import warnings

import jax
import numpy as np
import pytest
from support.agreement import assert_close

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._core import compat
from ntkbatch.predict import AccuracyWarning

TWINS, LABELS, TEST = np.ones((2, 1)), np.array([[1.0], [3.0]]), np.array([[2.0]])
BOTH = ("nngp", "ntk")
LINEAR = stax.Dense(1).kernel_fn


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def deep(activation, depth):
    dense = stax.Dense(1, 1.5, 0.05)
    return stax.serial(*[dense, activation()] * depth, dense).kernel_fn


def gaussian(way, **ridge):
    """The mean and variance at `TEST`, of one Dense layer trained on `TWINS`."""
    if way in ("cholesky", "cg"):
        posterior = predict.fit(LINEAR, TWINS, LABELS, "nngp", solver=way, **ridge)
        return posterior.mean(TEST).item(), posterior.variance(TEST).item()
    if way == "kernels":
        kernels = [LINEAR(*sets, "nngp") for sets in ((TWINS, None), (TEST, TWINS), (TEST, None))]
        found = predict.gp_inference(kernels[0], LABELS, **ridge)("nngp", *kernels[1:])
    else:
        ensemble = predict.gradient_descent_mse_ensemble(LINEAR, TWINS, LABELS, **ridge)
        found = ensemble({"end": None, "infinity": np.inf}[way], TEST, "nngp", True)
    return found.mean.item(), found.covariance.item()


@pytest.mark.parametrize("way", ["cholesky", "cg", "kernels", "end", "infinity"])
@pytest.mark.parametrize("dtype", ["float32", thorough("float64")], indirect=True)
def test_repeated_examples(way, dtype):
    with_ridge = gaussian(way, diag_reg=0.5, diag_reg_absolute_scale=True)
    assert with_ridge == pytest.approx((3.2, 0.8), abs=1e-5)
    with pytest.warns(AccuracyWarning) as caught:  # The variance of 0 is below the rounding, too.
        assert gaussian(way, diag_reg=0) == pytest.approx((4, 0), abs=2e-4)
    assert re.search(r"singular.*jitter of \d", str(caught[0].message))
    assert caught[0].filename == __file__


def test_under_jit_the_jitter_is_a_warning_and_the_derivative_is_finite():
    def mean(scale):
        kernel = scale * LINEAR(TWINS, None, "nngp")
        return predict.gp_inference(kernel, LABELS)("nngp", LINEAR(TEST, TWINS, "nngp")).sum()

    with pytest.warns(AccuracyWarning, match="jitter"):
        value, slope = jax.jit(jax.value_and_grad(mean))(1.0)
        jax.effects_barrier()
    assert value == pytest.approx(4, abs=2e-4)
    assert np.isfinite(slope)


def test_float32_regression_on_scalars_is_near_float64():
    x = np.linspace(-30, 30, 100)[:, None]
    kernel_fn, y, z = deep(stax.Relu, 2), np.sin(x), x[:-1] + 0.3

    def means():
        ensemble = predict.gradient_descent_mse_ensemble(kernel_fn, x, y, diag_reg=1e-4)
        return *ensemble(x_test=z), predict.fit(kernel_fn, x, y, diag_reg=1e-4).mean(z)

    with compat.enable_x64(True):
        expected = [np.asarray(mean) for mean in means()]
    for found, mean in zip(means(), expected, strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, mean, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.* variances are near or below the rounding")
@pytest.mark.parametrize("diag_reg", [thorough(1e-3), thorough(1e-5), 1e-7])
def test_variances_of_a_smooth_kernel(diag_reg):
    x = np.linspace(-3, 3, 40, dtype=np.float32)[:, None]
    kernel_fn, y, z = deep(stax.Erf, 3), np.sin(x), x + np.float32(0.01)
    prior = np.diagonal(kernel_fn(z, None, "nngp"))

    def ensemble(kernel_fn):
        predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x, y, diag_reg=diag_reg)
        return predict_fn(None, z, None, True)

    with compat.enable_x64(True):
        expected = jax.tree.map(np.asarray, ensemble(kernel_fn))
    with warnings.catch_warnings():  # Under `jit` it cannot compute the kernel again.
        warnings.simplefilter("ignore", AccuracyWarning)
        traced = jax.block_until_ready(jax.jit(ensemble)(kernel_fn))
        jax.effects_barrier()
    eager = ensemble(kernel_fn)
    for found, tolerance in ((eager, 2e-3), (traced, 2e-2)):
        nngp, ntk = (np.diagonal(gaussian.covariance) for gaussian in found)
        assert (nngp >= 0).all() and (nngp <= prior).all() and (ntk >= 0).all()
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, atol=tolerance)
    variance = predict.fit(kernel_fn, x, y, "nngp", diag_reg=diag_reg).variance(z)
    np.testing.assert_allclose(variance, np.diagonal(expected.nngp.covariance), atol=1e-5)
    assert (variance >= 0).all()


@pytest.mark.parametrize(
    ("way", "get", "diag_reg", "dtype", "warns"),
    [
        ("cholesky", "ntk", 1e-4, "float32", True),
        ("cholesky", "nngp", 1e-5, "float32", True),
        ("cholesky", "nngp", 1e-1, "float32", False),
        ("cg", "nngp", 1e-1, "float32", False),
        ("kernels", "ntk", 1e-4, "float32", True),
        thorough("cg", "ntk", 1e-4, "float32", True),
        thorough("cholesky", "ntk", 1e-4, "float64", False),
    ],
)
def test_a_small_variance_is_right_or_reported(way, get, diag_reg, dtype, warns):
    network = stax.serial(stax.Dense(1, 1.5, 0.1), stax.Relu(), stax.Dense(1))
    kernel_fn = nb.batch(network.kernel_fn, device_count=1)
    x, z = np.linspace(-2, 2, 300, dtype=np.float32)[:, None], np.float32([[-1.5], [0.9]])
    with compat.enable_x64(True):
        both = jax.tree.map(np.asarray, network.kernel_fn(np.r_[x, z].astype(float), None, BOTH))
    ridge = diag_reg * getattr(both, get).diagonal()[:-2].mean() * np.eye(300)
    m = np.linalg.solve(getattr(both, get)[:-2, :-2] + ridge, getattr(both, get)[:-2, -2:])
    spread = (both.nngp[:-2, :-2] + ridge * (get == "nngp")) @ m
    expected = both.nngp.diagonal()[-2:] - (m * (2 * both.nngp[:-2, -2:] - spread)).sum(0)

    def variance():
        if way == "kernels":
            train, *test = (kernel_fn(*sets, BOTH) for sets in ((x, None), (z, x), (z, None)))
            return predict.gp_inference(train, x, diag_reg)(get, *test).covariance.diagonal()
        options = {"diag_reg": diag_reg, "solver": way, "compute_dtype": dtype}
        if way == "cg":  # A weak preconditioner, and a solve that stops early.
            options |= {"memory_limit": "200KiB", "tolerance": 1e-2}
        return predict.fit(kernel_fn, x, x, get, **options).variance(z)

    if warns:
        with pytest.warns(AccuracyWarning) as caught:
            variance()
        assert any("2 of 2 variances are near or below" in str(w.message) for w in caught)
    else:
        assert_close(variance(), expected, 1e-2)


def test_noisy_labels_that_float32_cannot_fit_are_fitted_in_float64_or_reported():
    x = np.linspace(-3, 3, 40, dtype=np.float32)[:, None]
    kernel_fn, y = deep(stax.Erf, 3), np.random.default_rng(0).standard_normal(40)
    with compat.enable_x64(True):
        expected = np.asarray(predict.fit(kernel_fn, x, y, diag_reg=1e-5).mean(x + 0.01))
    for solver in ("cholesky", "cg"):
        posterior = predict.fit(kernel_fn, x, y, diag_reg=1e-5, solver=solver, tolerance=1e-5)
        assert "float32 was not enough" in posterior.reason
        assert_close(jax.jit(predict.Posterior.mean)(posterior, x + 0.01), expected, 1e-3)
    kernel = kernel_fn(x, None, "ntk")
    for t in (None, np.inf):
        with pytest.warns(AccuracyWarning, match="rounding errors may move predictions"):
            predict.gradient_descent_mse(kernel, y, diag_reg=1e-5)(t, None, 0.0, kernel)


def test_conjugate_gradients_on_a_smooth_kernel_with_no_ridge():
    x = np.linspace(-3, 3, 300, dtype=np.float32)[:, None]
    kernel_fn, y = nb.batch(deep(stax.Erf, 3), device_count=1), np.c_[np.sin(x), 0 * x]
    with compat.enable_x64(True):  # Either kernel errs by far more than float64's last digit.
        for dtype, diag_reg in (("float64", 0), ("float32", 1e-4)):
            options = {"diag_reg": diag_reg, "compute_dtype": dtype, "tolerance": 1e-3}
            posterior = predict.fit(kernel_fn, x, y, solver="cg", **options)
            np.testing.assert_allclose(posterior.mean(x), y, atol=1e-2)


def test_examples_of_very_different_sizes_need_no_jitter():
    scales = np.float32([1e-6, 1, 1e6])
    kernel = np.outer(scales, scales) * np.float32(0.5 + 0.5 * np.eye(3))
    mean = predict.gp_inference(kernel, scales)("nngp", kernel)
    np.testing.assert_allclose(mean, scales, rtol=1e-5)


@pytest.mark.parametrize("t", [None, 1.0])
def test_a_matrix_that_is_no_kernel_is_refused(t):
    matrix = np.array([[1.0, 2.0], [2.0, 1.0]])
    with pytest.raises(np.linalg.LinAlgError, match="not positive semi-definite"):
        predict.gradient_descent_mse(matrix, LABELS)(t, 0.0, 0.0, matrix)


def test_conjugate_gradients_refuse_it_too():
    def distance(a, b):
        return 1 + np.abs(np.subtract(a, (a if b is None else b).T))

    with pytest.raises(np.linalg.LinAlgError, match="not positive semi-definite"):
        predict.fit(distance, LABELS, LABELS, None, solver="cg")


def test_kernels_of_different_networks_give_a_warning_not_a_negative_variance():
    with pytest.warns(AccuracyWarning, match="variance came out negative"):
        found = predict.gp_inference(np.eye(2), LABELS)("nngp", np.eye(2), 0.5 * np.eye(2))
    assert np.array_equal(found.covariance, np.zeros((2, 2)))


def test_a_singular_kernel_needs_no_jitter_at_a_finite_time():
    flow = predict.gradient_descent_mse(np.ones((2, 2), np.float32), LABELS)
    assert_close(flow(1.0), np.full((2, 1), 2 * (1 - np.exp(-1))))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.array([[1.0], [np.nan]]), LABELS, "`x_train` has non-finite entries"),
        (np.eye(2), np.array([[np.inf], [0.0]]), "`y_train` has non-finite entries"),
    ],
)
def test_non_finite_data_are_named(x, y, message, traced):
    def mean(x, y):
        return predict.gradient_descent_mse_ensemble(LINEAR, x, y)(x_test=x, get="ntk")

    with contextlib.ExitStack() as stack:
        if traced:
            caught = stack.enter_context(pytest.warns(AccuracyWarning))
        else:
            stack.enter_context(pytest.raises(ValueError, match=message))
        jax.block_until_ready((jax.jit(mean) if traced else mean)(x, y))
        jax.effects_barrier()
        assert any(message in str(warning.message) for warning in caught)
