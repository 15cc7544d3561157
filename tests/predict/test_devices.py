"""Prediction on meshes, under `pmap`, and on fakes of the accelerators."""

import contextlib
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import regression
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

from ntkbatch import predict, stax
from ntkbatch._runtime import devices

X, Y, Z = examples(8, 5), examples(8, 2, seed=1), examples(6, 5, seed=2)
K, CROSS = mlp_ntk(X).astype("float32"), mlp_ntk(Z, X).astype("float32")
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True}
thorough = pytest.mark.thorough


def fitted(w, x, y, z, kernel, cross, **options):
    return predict.fit(mlp(w).kernel_fn, x, y, tolerance=1e-5, **RIDGE | options).mean(z)


def ensemble(w, x, y, z, kernel, cross):
    predict_fn = predict.gradient_descent_mse_ensemble(mlp(w).kernel_fn, x, y, **RIDGE)
    return predict_fn(np.inf, z, "ntk", True).mean


def inference(w, x, y, z, kernel, cross):
    return predict.gp_inference(w**4 * kernel, y, **RIDGE)("ntk", w**4 * cross)


def ode(w, x, y, z, kernel, cross):
    kernel = w**4 * kernel + 0.1 * np.eye(8)
    flow = predict.gradient_descent(lambda f, y: ((f - y) ** 2).sum() / 2, kernel, y)
    return flow(300.0, 0 * y, 0.0, w**4 * cross)[1]


def expected(w):
    return regression.posterior("ntk", X, Y, Z, 0.1 / w**4)[0]


@pytest.fixture
def mesh():
    if not hasattr(jax, "set_mesh"):
        pytest.skip("This JAX has no explicit meshes.")
    return jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))


def sharded(mesh):
    return jax.device_put((X, Y, Z, K, CROSS), NamedSharding(mesh, PartitionSpec("data")))


@pytest.mark.parametrize(
    ("ambient", "solver", "stores"),
    [
        (False, "cholesky", False),
        pytest.param(False, "cg", True, marks=thorough),
        pytest.param(True, "cg", False, marks=thorough),
    ],
)
def test_fit_on_an_explicit_mesh(mesh, ambient, solver, stores, tmp_path):
    (x, y, z, *_), (mean, covariance) = sharded(mesh), regression.posterior("ntk", X, Y, Z, 0.1)
    options = {"solver": solver, "out": tmp_path / "k.zarr" if stores else None, "tolerance": 1e-5}
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        posterior = predict.fit(mlp().kernel_fn, x, y, **RIDGE | options)
        assert_close(
            (posterior.mean(z), posterior.variance(z)), (mean, covariance.diagonal()), 1e-4
        )


@thorough
@pytest.mark.parametrize("function", [ensemble, ode])
def test_the_predictors_under_an_explicit_mesh(mesh, function):
    data = sharded(mesh)
    with jax.set_mesh(mesh):
        assert_close(function(1.0, *data), expected(1.0), 1e-4)


@pytest.mark.parametrize("function", [inference, pytest.param(fitted, marks=thorough)])
def test_derivatives_under_an_explicit_mesh(mesh, function):
    data = sharded(mesh)
    with jax.set_mesh(mesh):
        in_w, in_y = jax.grad(lambda *args: function(*args).sum(), (0, 2))(1.0, *data)
    assert_close(in_w, regression.slope(expected, 1.0).sum(), 1e-3)
    gains = CROSS @ np.linalg.inv(K + 0.1 * np.eye(8))
    assert_close(in_y, np.stack([gains.sum(0)] * 2, 1), 1e-4, scale=1)
    assert in_y.sharding.is_equivalent_to(data[1].sharding, 2)


@pytest.mark.parametrize("function", [fitted, pytest.param(ensemble, marks=thorough)])
def test_pmap_of_vmap_gives_lapack_no_stack_to_wait_for(function):
    """Large stacks would hang the test, so it reads the program, and runs small ones."""
    ws = np.float32([[1, 1.25], [1.5, 2]])
    mapped = jax.pmap(jax.vmap(lambda w: function(w, X, Y, Z, K, CROSS)))
    lowered = mapped.lower(ws)
    calls = re.findall(r"custom_call @(?:lapack|blas)_.* : \((.*)\) ->", lowered.as_text())
    assert calls and not any(re.search(r"<(\d+x){3}", operands) for operands in calls)
    assert_close(lowered.compile()(ws), np.array([[*map(expected, row)] for row in ws]), 1e-4)


def test_the_ode_inside_shard_map(mesh):
    def each(ws):
        return ode(ws[0], X, Y, Z, K, CROSS)[None]

    spec, ws = PartitionSpec("data"), np.float32([1, 1.25])
    mapped = jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec)
    means = jax.jit(mapped)(jax.device_put(ws, NamedSharding(mesh, spec)))
    assert_close(means, np.array([*map(expected, ws)]), 1e-4)


def pretend(monkeypatch, platform):
    monkeypatch.setattr(
        "ntkbatch._predict.numerics.precision.devices",
        types.SimpleNamespace(
            default_device=lambda: types.SimpleNamespace(platform=platform),
            has_float64=devices.has_float64,
        ),
    )


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_no_float64_reaches_a_device_that_lacks_it(platform, monkeypatch):
    def total(w):
        y, kernel, cross = (array.astype(float) for array in (Y, K, CROSS))
        outputs = predict.gradient_descent_mse(kernel, y)(w, None, 0.0, cross)
        return fitted(w, X, y, Z, kernel, cross) + outputs

    pretend(monkeypatch, platform)
    assert "f64" not in str(jax.make_jaxpr(total)(1.0))


def test_a_gpu_is_told_what_float64_costs(monkeypatch):
    pretend(monkeypatch, "gpu")
    x = np.linspace(1, 2, 8, dtype="float32")[:, None]
    posterior = predict.fit(stax.Dense(1).kernel_fn, x, Y, diag_reg=1e-7)
    assert re.search('T4.*1/32.*compute_dtype="float32"', posterior.reason)


@pytest.mark.parametrize("t", [None, 3.0])
def test_every_product_runs_at_full_precision(t):
    def total(x):
        def linear(x1, x2, get):
            return x1 @ (x1 if x2 is None else x2).T

        predict_fn = predict.gradient_descent_mse_ensemble(linear, x, Y, **RIDGE)
        return sum(part.sum() for part in predict_fn(t, Z, "nngp", True))

    lines = jax.jit(jax.grad(total)).lower(X).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_without_a_cpu_backend_a_program_has_no_callback_and_says_so(monkeypatch):
    monkeypatch.setattr(devices, "has_cpu_backend", lambda: False)
    with pytest.warns(predict.AccuracyWarning, match="JAX_PLATFORMS=cuda,cpu"):
        program = jax.make_jaxpr(inference)(1.0, X, Y, Z, K, CROSS)
    assert "callback" not in str(program)
