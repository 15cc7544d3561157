"""`backend="cuda"` as users call it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from support.agreement import assert_close
from support.compiling import unoptimized
from support.exporting import exported
from support.kernels import examples, program_bytes

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._backends.cuda import gpu

X, W = examples(6, 4, 3, 2), np.float32([0.9, 1.3])


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


def network(w):
    layers = stax.Conv(1, (3, 3), None, "SAME", w, 0.1), stax.Relu(), stax.GlobalAvgPool()
    return stax.serial(*layers, stax.Dense(1, w))


def ntk(w, x, backend="cuda"):
    return network(w).kernel_fn(x, x[:2], "ntk", backend=backend)


@functools.cache
def right(w):
    return np.asarray(ntk(float(w), X, "reference"))


def test_a_sweep():
    assert_close(jax.jit(jax.vmap(ntk, (0, None)))(W, X), np.stack([*map(right, W)]))


def test_every_device_at_once():
    weights = np.resize(W, jax.local_device_count())
    assert_close(jax.pmap(ntk, in_axes=(0, None))(weights, X), np.stack([*map(right, weights)]))


def test_a_gradient():
    def gradient(backend):
        return jax.jit(jax.grad(lambda w: jnp.sum(ntk(w, X, backend) ** 2)))(W[0])

    assert_close(gradient("cuda"), gradient("reference"), 1e-4)


def test_an_export_holds_no_call_of_them():
    kernel = functools.partial(ntk, float(W[0]))
    assert f"@{gpu.TARGET}" in jax.jit(kernel).lower(X).as_text()
    kernel_fn = network(float(W[0])).kernel_fn
    call = exported(lambda x1, x2: kernel_fn(x1, x2, "ntk", backend="cuda"), X, X)
    assert_close(call(X, X[:2]), right(W[0]))


def test_tiles_over_a_mesh():
    mesh = Mesh(jax.local_devices()[:2], ("rows",))
    batched = nb.batch(network(float(W[0])).kernel_fn, 2, mesh=mesh)
    assert batched.plan(X, X[:2], "ntk", backend="cuda").backend == "cuda"
    assert_close(batched(X, X[:2], "ntk", backend="cuda"), right(W[0]))


def test_kernels_that_would_overflow_on_the_way():
    layers = stax.Conv(1, (2, 2), W_std=1e20), stax.Relu(), stax.Flatten(), stax.Dense(1, 1e-20)
    ordinary = stax.serial(stax.Conv(1, (2, 2)), *layers[1:3], stax.Dense(1))
    found = stax.serial(*layers).kernel_fn(X, None, "ntk", backend="cuda")
    assert_close(found, ordinary.kernel_fn(X, None, "ntk", backend="reference"))


def test_xla_counts_the_scratch_and_it_stops_growing():
    def scratch(n):
        x = jax.ShapeDtypeStruct((n, *X.shape[1:]), np.float32)
        kernel = functools.partial(network(1.0).kernel_fn, get="ntk", backend="cuda")
        # Some versions of XLA also copy the result, so the scratch is read off the call.
        call = re.search(rf"@{gpu.TARGET}.*<(\d+)xui8>", jax.jit(kernel).lower(x, x).as_text())
        assert program_bytes(kernel, x, x) >= int(call[1]) + 4 * n * n
        return int(call[1])

    few, many, more = map(scratch, (4, 2048, 4096))
    assert few < 2**16 < 2**20 < many == more


def test_the_limit_holds():
    batched = nb.batch(network(1.0).kernel_fn, memory_limit=2**17)
    x = jax.ShapeDtypeStruct((100, *X.shape[1:]), np.float32)
    assert program_bytes(lambda x: batched(x, None, "ntk", backend="cuda"), x) <= 2**17
