"""`batched.matvec` against the closed form times the vector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import stax

X, Z = examples(11, 3), examples(7, 3, seed=2)
V = np.random.default_rng(1).standard_normal((11, 2)).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"device_count": 1},
        {"device_count": 1, "batch_size": 3},
        {"device_count": 1, "batch_size": 4, "strategy": "jit-before-batch"},
        {"device_count": 3, "batch_size": 3},
        {"device_count": 2, "batch_size": 2, "store_on_device": False},
    ],
    ids=str,
)
def test_it_equals_the_product(options):
    batched = nb.batch(mlp().kernel_fn, **options)
    assert_close(batched.matvec(X, None, V, "ntk"), mlp_ntk(X) @ V)
    assert_close(batched.matvec(Z, X, V[:, 0], get="ntk"), mlp_ntk(Z, X) @ V[:, 0])


@pytest.mark.parametrize("devices", [1, 2])
def test_derivatives_in_the_vector_the_inputs_and_a_mapped_hyperparameter(devices):
    def total(w, x, v):
        batched = nb.batch(mlp(w).kernel_fn, 4, devices)
        return (v * batched.matvec(x, None, v, "ntk")).sum()

    slopes = jax.jit(jax.vmap(jax.grad(total, (0, 1, 2)), (0, None, None)))
    by_w, by_x, by_v = slopes(np.array([1.0, 2.0], np.float32), X, V)
    value = (V * (mlp_ntk(X) @ V)).sum()
    assert_close(by_w, 4 * value * np.array([1, 8]))
    assert_close(by_v[0], 2 * mlp_ntk(X) @ V)
    assert_close((by_x[0] * X).sum(), 2 * value)  # The kernel is homogeneous of degree 2.


def test_several_kernels_paired_axes_and_dropout():
    x = examples(5, 3 * 2).reshape(5, 3, 2)
    kernel_fn = stax.serial(stax.Conv(1, (2,)), stax.Relu(), stax.Dropout(0.5)).kernel_fn
    v = examples(5, 2)
    products = nb.batch(kernel_fn, 2, 1).matvec(x, None, v, ("nngp", "ntk"))
    for product, kernel in zip(products, kernel_fn(x, None, ("nngp", "ntk")), strict=True):
        assert_close(product, np.einsum("ijab,jb->ia", kernel, v))


def test_functions_of_the_users():
    def laplace(a, b):
        return np.exp(-np.abs(np.subtract(a[:, None], b[None])).sum(-1))

    def centred(a, b):
        return (a - a.mean(0)[None]) @ (b - b.mean(0)[None]).T

    assert_close(nb.batch(laplace, 4).matvec(Z, X, V), laplace(Z, X) @ V)
    assert_close(nb.batch(centred).matvec(jnp.asarray(Z), jnp.asarray(X), V), centred(Z, X) @ V)


def test_a_function_with_a_store_writes_nothing_and_is_traced_once(tmp_path):
    def linear(a, b):
        traces.append(None)
        return jnp.matmul(a, b.T)

    traces, counts, batched = [], [], nb.batch(linear, device_count=1, out=tmp_path / "k.zarr")
    for _ in range(2):
        assert_close(batched.matvec(Z, X, V), Z @ X.T @ V)
        counts.append(len(traces))
    assert counts[0] == counts[1] and not any(tmp_path.iterdir())


def test_the_kernel_is_never_held():
    x = jax.ShapeDtypeStruct((200_000, 3), np.float32)
    batched = nb.batch(mlp().kernel_fn, memory_limit="16MiB", progress=False)
    program = jax.jit(lambda x: batched.matvec(x, None, x, "ntk")).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**24


def test_an_empty_set_gives_zeros():
    product = nb.batch(mlp().kernel_fn).matvec(Z, X[:0], V[:0], "ntk")
    assert np.array_equal(product, np.zeros((7, 2)))


@pytest.mark.parametrize(
    ("v", "get", "message"),
    [(V[:5], "ntk", "a row for each example"), (V, "cov1", 'get="ntk"'), (V, None, 'get="ntk"')],
)
def test_what_cannot_be_multiplied_is_named(v, get, message):
    with pytest.raises(ValueError, match=message):
        nb.batch(mlp().kernel_fn).matvec(X, None, v, get)
