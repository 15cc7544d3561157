"""`batch` around the kernel functions of neural-tangents itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, program_bytes

import ntkbatch as nb

# The peer's own diagonal is off by about the square root of the rounding error.
TOLERANCE = 1e-7


def cnn(stax, W_std=1.5):
    conv = stax.Conv(4, (3, 2), padding="SAME", W_std=W_std, b_std=0.1)
    return stax.serial(conv, stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1, W_std))[2]


def tiled(function):
    return nb.batch(function, 3, device_count=1)


@pytest.mark.parametrize("get", [None, "ntk", ("ntk", "nngp"), "cov1"])
@pytest.mark.parametrize("n2", [None, 5])
def test_every_form_of_get(nt, x64, get, n2):
    kernel_fn, x1, x2 = cnn(nt.stax), examples(7, 3, 4, 2), n2 and examples(n2, 3, 4, 2, seed=1)
    assert_close(tiled(kernel_fn)(x1, x2, get), kernel_fn(x1, x2, get), TOLERANCE)


def test_under_partial_and_jit_on_a_mesh(nt, x64):
    kernel_fn, x = jax.jit(functools.partial(cnn(nt.stax), get="ntk")), examples(7, 3, 4, 2)
    assert_close(nb.batch(kernel_fn, 2, device_count=2)(x, None), kernel_fn(x, None), TOLERANCE)


def test_a_kernel_as_input(nt, x64):
    kernel = nt.stax.Dense(3, b_std=0.1)[2](examples(7, 3), examples(5, 3, seed=1))
    rest = nt.stax.serial(nt.stax.Relu(), nt.stax.Dense(1))[2]
    assert_close(tiled(rest)(kernel), rest(kernel))


def test_a_sweep_keeps_to_the_limit(nt):
    def ntk(w, x, wrap=lambda f: nb.batch(f, memory_limit="4MiB")):
        return wrap(cnn(nt.stax, w))(x, x[:8] + 1, "ntk")

    ws, x = jnp.linspace(1, 2, 32), examples(32, 8, 8, 1)
    assert program_bytes(jax.vmap(ntk, (0, None)), ws, x) <= 4 * 2**20
    assert_close(jax.vmap(ntk, (0, None))(ws, x)[-1], ntk(2.0, x, lambda f: f), 1e-4)


def test_dropout_does_not_depend_on_the_tile(nt, x64):
    stax = nt.stax
    kernel_fn = stax.serial(stax.Dense(2), stax.Relu(), stax.Dropout(0.5), stax.Dense(1))[2]
    for size in (1, 2):
        nngp = nb.batch(kernel_fn, size, 1)(np.ones((4, 3)), None, "nngp")
        assert_close(nngp[0] / nngp[0, 0], np.array([1, 0.5, 0.5, 0.5]), TOLERANCE)


def test_a_graph_pattern_is_sliced(nt, x64):
    stax = nt.stax
    kernel_fn = stax.serial(stax.Dense(2), stax.Aggregate(), stax.GlobalAvgPool())[2]
    x1, x2 = examples(7, 4, 2), examples(5, 4, 2, seed=1)
    pattern = examples(7, 4, 4), examples(5, 4, 4, seed=1)
    expected = kernel_fn(x1, x2, "ntk", pattern=pattern)
    assert_close(tiled(kernel_fn)(x1, x2, "ntk", pattern=pattern), expected)


def test_empirical_kernels(nt, x64):
    x, weights = examples(8, 3), examples(3, 3, seed=1)
    ntk_fn = nt.empirical_ntk_fn(lambda w, x: x @ w)
    assert_close(tiled(ntk_fn)(x, None, params=weights), x @ x.T)
    diagonal = nt.empirical_ntk_fn(lambda w, x: x @ w, trace_axes=(), diagonal_axes=(0,))
    expected = np.multiply.outer((x * x).sum(1), np.eye(3))
    assert_close(tiled(diagonal)(x, None, weights), expected)
