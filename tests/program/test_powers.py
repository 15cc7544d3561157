"""A power multiplies any error in the levels that choose the units."""

import jax
import numpy as np
import pytest
from support.compiling import unoptimized
from support.kernels import examples

from ntkbatch import stax


@pytest.mark.parametrize("backend", ["native", pytest.param("xla", marks=pytest.mark.thorough)])
def test_large_entries_of_ordinary_examples_do_not_upset_deep_monomials(backend):
    x, depth, w, b = examples(2, 784), 8, 0.5, 0.05
    x[0, 0] = 6

    def kernels(w, x):
        network = stax.serial(*[stax.Dense(1, w, b), stax.Monomial(2)] * depth, stax.Dense(1))
        return network.kernel_fn(x, None, "nngp", backend=backend)

    k = np.float64(x) @ x.T / x.shape[1]
    for _ in range(depth):
        k = w**2 * k + b**2
        k = np.outer(k.diagonal(), k.diagonal()) + 2 * k**2  # Isserlis' theorem
    with unoptimized():
        np.testing.assert_allclose(jax.jit(kernels)(w, x), k, rtol=1e-5)
