"""LayerNorm of inputs whose mean doesn't vanish: the data, and the outputs of activations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import for_long_runs, unoptimized
from support.networks import residual

from ntkbatch import stax as s

X = np.random.default_rng(0).normal(1.0, 1.0, (3, 4, 3)).astype("float32")
HIDDEN = X.copy()
HIDDEN[0, 2:] = HIDDEN[1, 0] = 9
WIDE, NORM, WHOLE = s.Dense(256, 1.2, 0.3), s.LayerNorm(), s.LayerNorm((1, 2), eps=0.1)
thorough = pytest.mark.thorough


@pytest.mark.parametrize("norm", [NORM, pytest.param(WHOLE, marks=thorough)], ids=repr)
def test_on_the_data_it_is_a_function_of_the_data(norm):
    """With a large mean, a position whose channels are equal, and one that is partly hidden."""
    x = HIDDEN + np.float32(100) * (HIDDEN != 9)
    x[2, 0], x[2, 1, 0] = 0.1, 9
    rest = s.serial(WIDE, s.Relu(), s.GlobalAvgPool())
    y = np.ma.masked_equal(x.astype(float), 9)
    y -= y.mean(norm.axis, keepdims=True)
    y = (y / np.sqrt(norm.eps + (y * y).mean(norm.axis, keepdims=True))).filled(9)
    with unoptimized():
        found = s.serial(norm, rest).kernel_fn(x, x[1:], ("nngp", "ntk"), mask_constant=9)
        assert_close(found, rest.kernel_fn(y, y[1:], ("nngp", "ntk"), mask_constant=9))


@thorough
def test_on_flattened_data():
    y = X.reshape(3, -1).astype(float)
    y = (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True)
    assert_close(s.serial(s.Flatten(), NORM).kernel_fn(X, None, "nngp"), y @ y.T / 12)


def test_after_relu_it_has_a_closed_form():
    x = X[:, 0]
    unit = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    t = np.arccos(np.clip(unit @ unit.T, -1, 1)) * (1 - np.eye(3))
    nngp = (np.sin(t) + (np.pi - t) * np.cos(t) - 1) / (np.pi - 1)
    ntk = (np.pi - t) * np.cos(t) / (np.pi - 1)
    kernel_fn = s.serial(s.Dense(1), s.Relu(), NORM).kernel_fn
    with unoptimized():
        assert_close(tuple(kernel_fn(x, None, ("nngp", "ntk"))), (nngp, ntk))


@thorough
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_mean_keeps_its_unit(size):
    skip = residual(s, s.Dense(3), s.Relu(), s.Dense(3))
    network = s.serial(skip, s.LayerNorm(eps=1e-30 * (size > 1)), s.Dense(1), s.Relu(), NORM)
    expected = network.kernel_fn(X, None, "ntk")
    dtype = "float32" if size > 1 else None
    assert_close(network.kernel_fn(size * X, None, "ntk", compute_dtype=dtype), expected)


@thorough
def test_a_constant_becomes_zero():
    x = np.concatenate([X[:, 0], np.zeros((1, 3), "float32")])
    kernel_fn = s.serial(s.Dense(1), s.Erf(c=0.7), NORM).kernel_fn
    assert not kernel_fn(x, None, "nngp")[3].any()


@thorough
def test_a_constant_that_an_activation_adds_changes_nothing():
    def total(c, x):
        network = s.serial(WIDE, s.Erf(c=c), WHOLE, s.Dense(1), s.Relu(), s.GlobalAvgPool())
        return network.kernel_fn(x, None, "ntk").sum()

    (plain, (_, slope)), (shifted, (moved, other)) = (
        jax.jit(jax.value_and_grad(total, (0, 1)))(c, X) for c in (0.0, -0.6)
    )
    assert_close((shifted, other), (plain, slope), 1e-4)
    assert abs(moved) < 1e-4 * plain


MLP = WIDE, s.Gelu(), WIDE
ATTENTION = s.GlobalSelfAttention(256, 64, 8, 16, W_out_std=1.2)
SHIFTED = s.ElementwiseNumerical(lambda x: jnp.cos(x) - 0.3, 40)
NETWORKS = {
    "after an activation": (WIDE, s.Relu(), NORM, WIDE, s.Sin(c=0.5), s.Dropout(0.8), WHOLE),
    "means of both signs": (s.Dense(256, 2.0), SHIFTED, WHOLE),
    "after a pool": (WIDE, s.Relu(), s.AvgPool((2,), padding="SAME"), WHOLE),
    "after Flatten": (WIDE, s.Relu(), s.Flatten(), NORM),
    "norms first": (residual(s, NORM, ATTENTION), s.repeat(residual(s, NORM, *MLP), 2), NORM),
    "norms last": (s.repeat(s.serial(residual(s, *MLP), NORM), 3),),
}


@thorough
@pytest.mark.parametrize(("name", "masked"), list(zip(NETWORKS, [False, True] * 3, strict=True)))
@for_long_runs()
def test_against_a_wide_finite_network(name, masked):
    layers, x, options = NETWORKS[name], HIDDEN if masked else X, {"mask_constant": 9}
    if name.startswith("norms"):  # A skip from the data needs data as wide as the network.
        x = np.tile(x, 86)[..., :256]
    init_fn, apply_fn, kernel_fn = s.serial(*layers, s.Flatten(), s.Dense(16))

    def empirical(key):
        first, second, third = jax.random.split(key, 3)
        params = init_fn(first, x.shape)[1]
        y, pull = jax.vjp(lambda p: s.unmask_fn(apply_fn)(p, x, rng=second, **options), params)
        signs = jax.random.rademacher(third, (16,), y.dtype) / 4
        rows = jax.tree.leaves(jax.vmap(pull)(jnp.eye(3)[:, :, None] * signs[None, None]))
        return y @ y.T / 16, sum(j.reshape(3, -1) @ j.reshape(3, -1).T for j in rows)

    keys = jax.random.split(jax.random.PRNGKey(0), 64)
    nngp, ntk = (k.mean(0) for k in jax.jit(lambda keys: jax.lax.map(empirical, keys))(keys))
    expected = kernel_fn(x, None, ("nngp", "ntk"), **options)
    assert_close(ntk, expected.ntk, 0.03)
    assert_close(nngp, expected.nngp, 0.12)
