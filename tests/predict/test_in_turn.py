"""The loop that `vmap` becomes, against the same function without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, program_bytes

from ntkbatch._predict.tracing import in_turn

A, B = examples(3, 4), examples(5, 4, seed=1)


def plain(a, b):
    return jnp.sin(a * b).sum() * a, (a > b).sum()


def looped(a, b):
    return in_turn.call(plain, (a, b), (1, 2), is_closed=True)


def closing(a, b):
    return in_turn.call(lambda b: plain(a, b), (b,), (2,))


def grid(f):
    return jax.vmap(jax.vmap(f, (None, 1)), (0, None))


def total(f):
    return lambda a, b: (f(a, b)[0] ** 2).sum()


@pytest.mark.parametrize(
    "transform",
    [
        grid,
        lambda f: grid(jax.grad(total(f), (0, 1))),
        lambda f: jax.grad(total(grid(f)), (0, 1)),
        pytest.param(lambda f: jax.hessian(total(grid(f))), marks=pytest.mark.thorough),
        pytest.param(
            lambda f: jax.jacrev(grid(jax.jacfwd(total(f), 1))), marks=pytest.mark.thorough
        ),
    ],
)
def test_transforms_see_the_same_function(transform):
    expected = jax.jit(transform(plain))(A, B.T)
    for function in (looped, closing):
        assert_close(jax.jit(transform(function))(A, B.T), expected, scale=1)


def test_a_backward_pass_holds_one_value():
    def square(w):
        return in_turn.call(lambda: jnp.sort(jnp.sin(w * jnp.arange(1e4))).sum(), (), ())

    slopes = jax.grad(lambda ws: jax.vmap(square)(ws).sum())
    assert program_bytes(slopes, np.ones(1000, "f")) < 20 * 4e4


def test_a_value_that_is_not_wanted_is_not_computed():
    seen = []

    def noted(x):
        jax.debug.callback(seen.append, x)
        return x

    found = jax.vmap(lambda x: in_turn.call(noted, (x,), (1,), when=x > 1))(jnp.arange(3.0))
    jax.effects_barrier()
    assert seen == [2] and found.tolist() == [0, 0, 2]
