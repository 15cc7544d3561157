"""Our wrappers of JAX's decompositions, against those themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples

from ntkbatch._predict.linalg import lapack


def ours(a, b):
    lower, (values, vectors) = lapack.cholesky(a @ a.T), lapack.eigh(a @ a.T)
    return lapack.cho_solve(lower.T, b, False) + (vectors * jnp.log(values)[None]) @ vectors.T @ b


def theirs(a, b):
    values, vectors = jnp.linalg.eigh(a @ a.T)
    return jnp.linalg.solve(a @ a.T, b) + (vectors * jnp.log(values)[None]) @ vectors.T @ b


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacrev(f, (0, 1)),
        pytest.param(lambda f: jax.jacrev(jax.jacfwd(f)), marks=pytest.mark.thorough),
    ],
)
def test_stacks_and_derivatives(transform, x64):
    a, b = examples(2, 3, 3) + 3 * np.eye(3)[None], examples(3, 2, 4, seed=1)
    results = [
        jax.jit(jax.vmap(jax.vmap(transform(f), (None, 2)), (0, None)))(a, b)
        for f in (ours, theirs)
    ]
    assert_close(*results, 1e-9)
