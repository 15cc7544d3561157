"""A program is used again exactly as long as the user's function computes the same."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.agreement import assert_close
from support.kernels import examples

import ntkbatch as nb
from ntkbatch import stax

X, W = examples(5, 3), examples(3, 2, seed=1)
GRAM = X @ X.T
GAIN = 1.0
thorough = pytest.mark.thorough


@dataclasses.dataclass
class Gain:
    value: float = 1.0

    def __call__(self, y):
        return self.value * y

    def method(self, y):
        return self.value * y


def an_object(_):
    gain = Gain()
    return gain, lambda: setattr(gain, "value", 2.0)


def a_method(_):
    gain = Gain()
    return gain.method, lambda: setattr(gain, "value", 2.0)


def an_array(_):
    gain = np.ones(1, "float32")
    return lambda y: y * gain[None], lambda: gain.fill(2)


def a_global(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 1.0)
    return lambda y: GAIN * y, lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0)


def as_argument(g):
    batched = nb.batch(lambda a, b, g: g(a @ b.T) ** 2, 2, 1)
    return lambda: batched(X, X, g=g), GRAM**2


def in_the_kernel(g):
    batched = nb.batch(lambda a, b: g(a @ b.T) ** 2, 2, 1)
    return lambda: batched(X, None), GRAM**2


def in_matvec(g):
    batched = nb.batch(lambda a, b: g(a @ b.T) ** 2, 2, 1)
    return lambda: batched.matvec(X, X, np.ones(5, "float32")), (GRAM**2).sum(1)


def under_vmap(g):
    batched = nb.batch(lambda a, b: g(a @ b.T) ** 2, 2, 1)
    return lambda: jax.vmap(batched)(X[None], X[None])[0], GRAM**2


def in_a_layer(g):
    layer = stax.serial(stax.Dense(1), stax.Elementwise(nngp_fn=lambda k, q1, q2: g(k) ** 2))
    batched = nb.batch(layer.kernel_fn, 2, 1)
    return lambda: batched(X, None, "nngp"), GRAM**2 / 9


def in_the_network(g):
    ntk_fn = nb.empirical_ntk_fn(lambda w, x: g(x @ w), implementation=1)
    return lambda: ntk_fn(X, None, W), GRAM


def in_a_module(g):
    class Module(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W))

        def __call__(self, x):
            return g(x @ self.w[...])

    ntk_fn = nb.empirical_ntk_fn(Module(), implementation=1)
    return lambda: ntk_fn(X), GRAM


def as_a_keyword_of_the_network(g):
    batched = nb.batch(nb.empirical_ntk_fn(lambda w, x, g: g(x @ w), implementation=1), 2, 1)
    return lambda: batched(X, None, W, g=g), GRAM


def in_a_product(g):
    ntk_vp_fn = nb.empirical_ntk_vp_fn(lambda w, x: g(x @ w), X, None, W)
    return lambda: ntk_vp_fn(X @ W), GRAM @ X @ W


def in_the_initializer(g):
    sampled = nb.monte_carlo_kernel_fn(
        lambda key, shape: (None, g(jnp.eye(3))), lambda w, x: x @ w, jax.random.key(0), 1
    )
    return lambda: sampled(X, None, "nngp"), GRAM / 3


def in_a_sampled_network(g):
    sampled = nb.monte_carlo_kernel_fn(
        lambda key, shape: (None, jnp.eye(3)), lambda w, x: g(x @ w), jax.random.key(0), 1
    )
    return lambda: sampled(X, None, "nngp"), GRAM / 3


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        (as_argument, an_object),
        (in_the_kernel, an_array),
        (in_the_kernel, a_global),
        (in_the_network, a_method),
        (in_the_initializer, a_global),
        (in_a_module, an_object),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                (as_argument, a_method),
                (in_matvec, an_object),
                (under_vmap, an_array),
                (in_a_layer, an_object),
                (in_the_network, an_array),
                (as_a_keyword_of_the_network, an_object),
                (in_a_product, a_global),
                (in_a_sampled_network, a_method),
            ]
        ),
    ],
)
def test_a_change_is_seen(place, kind, monkeypatch):
    g, double = kind(monkeypatch)
    call, expected = place(g)
    assert_close(call(), expected)
    double()
    assert_close(call(), 4 * expected)


def test_a_change_that_only_one_set_shows():
    noise = Gain()
    batched = nb.batch(
        lambda a, b: a @ a.T + noise(jnp.eye(len(a))) if b is None else a @ b.T, 2, 1
    )
    batched(X, None)
    noise.value = 2.0
    assert_close(batched(X, None), GRAM + 2 * np.eye(5))


def test_a_change_to_a_backward_rule_alone():
    gain, f = Gain(), jax.custom_vjp(lambda y: y)
    f.defvjp(lambda y: (y, None), lambda _, cotangent: (gain(cotangent),))
    ntk_fn = nb.empirical_ntk_fn(lambda w, x: f(x @ w), implementation=1)
    ntk_fn(X, None, W)
    gain.value = 2.0
    assert_close(ntk_fn(X, None, W), 4 * GRAM)


def test_a_numpy_function_whose_result_changes_its_shape():
    powers = [1]
    batched = nb.batch(lambda a, b: np.stack([np.inner(a, b) ** p for p in powers], -1), 2, 1)
    batched(X, None)
    powers.append(2)
    assert_close(batched(X, None), np.stack([GRAM, GRAM**2], -1))


@pytest.mark.parametrize("state", [[0, 1.0], {0: 0, 1: 1.0}])
def test_a_setting_beside_a_count_of_calls(state):
    def kernel(a, b):
        state[0] += 1
        return state[1] * a @ b.T

    batched = nb.batch(kernel, 0, 1)
    batched(X, None)
    state[1] = 2.0
    assert_close(batched(X, None), 2 * GRAM)


def test_nothing_is_traced_or_planned_again_without_a_change():
    calls, gain, trainer = [], Gain(), Gain(0)

    def kernel(a, b, g):
        calls.append(trainer.value)
        return g(a @ b.T)

    batched = nb.batch(kernel, 2, 1)
    ntk_fn = nb.empirical_ntk_fn(lambda w, x: kernel(x, w.T, gain), implementation=1)
    for call in (lambda: ntk_fn(X, None, W), lambda: batched(X, None, gain)):
        call()
        count = len(calls)
        call()
        assert len(calls) == count
    plan = batched.plan(X, None, gain)
    trainer.value += 1  # It is read, but changes no result.
    assert batched.plan(X, None, gain) is plan
