"""A function that begins in NumPy gives what it gives when called directly on 64-bit arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close

import ntkbatch as nb

STEPS = np.arange(6)[:, None]
# The examples, and a length over which the kernel falls.
DELICATE = {
    "time stamps": (1.7e9 + 20.0 * STEPS, 30.0),
    "far apart but for a pair": (1.7e9 + np.array([[1.0], [1e6], [3e6], [3e6 + 20], [7e6]]), 30.0),
    "latitudes": (52.5 + 1e-4 * STEPS, 1e-4),
    "prices": (40_000 * STEPS, 1e5),
}


def rbf(a, b, length):
    return jnp.exp(-(((a[:, None] - b[None]) ** 2).sum(-1)) / length**2)


@pytest.mark.parametrize("name", DELICATE)
def test_examples_that_need_their_64_bits_keep_them(name):
    x, length = DELICATE[name]
    found = nb.batch(rbf, 3, 1)(x, x, length)
    assert_close(found, np.exp(-np.square((x - x.T) / length)))


def test_each_call_is_judged_by_its_own_examples():
    batched = nb.batch(rbf, 3, 1)
    for step in 1, 40_000:
        found = batched(step * STEPS, step * STEPS, 1e5)
        assert isinstance(found, jax.Array) == (step == 1)
        assert_close(found, np.exp(-np.square(step * (STEPS - STEPS.T) / 1e5)))
