"""Meshes as `jax.make_mesh` and `jax.set_mesh` give them, whose axes are a part of types."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support.agreement import assert_close
from support.devices import at_least
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb

pytestmark = pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="No explicit meshes.")
X, V, WS = examples(8, 3), 1 + examples(8, 2, seed=1) ** 2, np.float32([1, 2, 3, 1])
K, SCALES = mlp_ntk(X), WS.astype(float) ** 4


@contextlib.contextmanager
def sharded(way):
    """Sharded data on the last two devices, perhaps with `jax.set_mesh`, and then `mesh=`."""
    mesh = jax.make_mesh((2,), ("data",), devices=at_least(2)[-2:])
    options = {"batch_size": 3} | ({"mesh": mesh} if way == "option" else {})
    x, v, ws = jax.device_put((X, V, WS), NamedSharding(mesh, PartitionSpec("data")))

    def batch(function, **more):
        return nb.batch(function, **options, **more)

    def ntk(w=1.0, x=x, **more):
        return batch(mlp(w).kernel_fn, **more)(x, None, "ntk")

    def sweep(grid, **more):
        return nb.sweep(mlp, grid, x, **options, **more)

    with contextlib.nullcontext() if way == "data" else jax.set_mesh(mesh):
        yield types.SimpleNamespace(x=x, v=v, ws=ws, batch=batch, ntk=ntk, sweep=sweep)


def in_numpy(x1, x2):
    return np.exp(np.asarray(x1) @ np.asarray(x2).T)


def scaled_product(x1, x2, scale):
    return scale * x1 @ x2.T


# For each name: what is computed, and its value.
CASES = {
    "out": (lambda s: s.ntk(out="k.zarr")[...], K),
    "host loop": (lambda s: 2 * s.ntk(strategy="jit-before-batch"), 2 * K),
    "grad": (lambda s: jax.grad(lambda w: s.ntk(w).sum())(1.0), 4 * K.sum()),
    "to host": (lambda s: 2 * s.ntk(store_on_device=False), 2 * K),
    "numpy": (lambda s: s.batch(in_numpy)(s.x, s.x), in_numpy(X, X)),
    "closure": (
        lambda s: s.batch(lambda x1, x2: scaled_product(x1, x2, s.ws.sum()))(s.x, s.x),
        WS.sum() * X @ X.T,
    ),
    "traced closure": (
        lambda s: jax.vmap(lambda w: s.batch(lambda a, b: scaled_product(a, b, w))(X, X))(s.ws),
        np.multiply.outer(WS, X @ X.T),
    ),
    "one set": (
        lambda s: jax.jit(lambda x: s.batch(mlp().kernel_fn)(x, x + 1, "cov1"))(s.x),
        (X**2).mean(1) / 2,
    ),
    "matvec": (
        lambda s: s.batch(mlp().kernel_fn, strategy="jit-before-batch").matvec(
            s.x, None, s.v, "ntk"
        ),
        K @ V,
    ),
    "grid": (
        lambda s: 2 * s.sweep({"W_std": s.ws, "b_std": [None, 0.0]}),
        2 * np.multiply.outer(np.outer(SCALES, [1, 1]), K),
    ),
    "sharded vmap": (
        lambda s: jax.vmap(lambda w: s.ntk(w, X))(s.ws),
        np.multiply.outer(SCALES, K),
    ),
    "grad of sweep": (
        lambda s: jax.grad(lambda ws: s.sweep({"W_std": ws}, reduce=jnp.sum).sum())(s.ws),
        4 * WS**3 * K.sum(),
    ),
    "grad in x": (
        lambda s: jax.grad(lambda x: s.batch(scaled_product)(x, x, 1.0).sum())(s.x),
        np.tile(2 * X.sum(0), (8, 1)),
    ),
}
EVERYDAY = [("data", "out"), ("ambient", "host loop"), ("option", "grad"), ("data", "numpy")]
THOROUGH = [
    ("ambient", "to host"),
    ("option", "closure"),
    ("ambient", "traced closure"),
    ("data", "one set"),
    ("data", "grad"),
    ("option", "matvec"),
    ("option", "grid"),
    ("option", "sharded vmap"),
    ("ambient", "grad of sweep"),
    ("option", "grad in x"),
]


@pytest.mark.parametrize(
    ("way", "name"),
    [*EVERYDAY, *(pytest.param(*case, marks=pytest.mark.thorough) for case in THOROUGH)],
)
def test_as_on_one_device(way, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compute, expected = CASES[name]
    with sharded(way) as setting:
        result = compute(setting)
    assert_close(np.asarray(result), np.asarray(expected))


def test_without_set_mesh_a_closure_is_right_or_refused_and_an_argument_serves():
    with sharded("data") as setting:
        try:  # Whether JAX can move it to one device depends on its version.
            kernel = setting.batch(lambda x1, x2: scaled_product(x1, x2, setting.ws.sum()))(X, X)
        except ValueError as error:
            assert "Pass the array as an argument" in str(error)
        else:
            assert_close(kernel, WS.sum() * X @ X.T)
        assert_close(setting.batch(scaled_product)(X, X, setting.ws.sum()), WS.sum() * X @ X.T)


def test_the_gradient_in_sharded_data_without_batch():
    gradient = jax.jit(jax.grad(lambda w, x: mlp(w).kernel_fn(x, None, "ntk").sum(), (0, 1)))
    of_weight, of_data = gradient(1.0, X)
    with sharded("mesh") as s:
        found = gradient(1.0, s.x)
    assert_close(found[0], of_weight, 1e-5)
    assert_close(found[1], of_data, 1e-5, scale=np.abs(of_data).max())
